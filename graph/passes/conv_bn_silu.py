"""For inference, a convolution, its batch norm and a SiLU become one node."""

import functools

from .. import ops
from ..ir import Graph
from .matcher import Is, Match, apply_rules, replaces
from .rewriter import Replacement

_CONV = Is(ops.Conv2d, "x", where=lambda node: not node.op.settings()["bias"], absorb=True)
_NORM = Is(
    ops.BatchNorm2d,
    _CONV,
    where=lambda node: node.op.settings()["track_running_stats"],
    absorb=True,
)


def fuse_conv_bn_silu(graph: Graph) -> Graph:
    fused = apply_rules(graph, [_fuse])
    kept = {name for node in fused.nodes for name in node.weight_names.values()}
    for node in graph.nodes:
        for name in node.weight_names.values():
            if name not in kept:  # A norm's count of batches is unread, but stays in checkpoints.
                fused.add_node(ops.Parameter(node.weights()[name]), name=name)
    return fused


@functools.lru_cache
def _fusion_of(conv: ops.Conv2d, bn: ops.BatchNorm2d) -> tuple[ops.Conv2dBnSilu, list[str]]:
    """The fused op, and the names of its weights."""
    op = ops.Conv2dBnSilu.of(conv, bn)
    return op, list(op.weights())


@replaces(Is(ops.Silu, _NORM))
def _fuse(match: Match) -> Replacement:
    rewriter, (conv, bn, _) = match.rewriter, match.nodes
    op, weights = _fusion_of(conv.op, bn.op)
    parts = ("conv", conv), ("bn", bn)
    names = {f"{scope}.{k}": x for scope, node in parts for k, x in node.weight_names.items()}
    tied = {f"{scope}.{k}": x for scope, node in parts for k, x in node.tied_edges.items()}
    return lambda: rewriter.add(
        op,
        conv.name,
        match.value("x"),
        weights={local: rewriter.value(tied[local]) for local in weights if local in tied},
        weight_names={local: names[local] for local in weights if local in names},
    )
