"""For inference, a convolution, its batch norm and a SiLU become one node."""

import functools
from collections.abc import Mapping
from typing import Any

from .. import ops
from ..ir import Graph, Node
from .rewriter import Replacement, Rewriter, rewrite


def fuse_conv_bn_silu(graph: Graph) -> Graph:
    fused = rewrite(graph, _fuse)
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


def _fuse(rewriter: Rewriter, silu: Node) -> Replacement | None:
    if not (
        type(silu.op) is ops.Silu
        and (bn := rewriter.absorbable(silu.inputs[0], ops.BatchNorm2d))
        and (conv := rewriter.absorbable(bn.inputs[0], ops.Conv2d))
        and bn.op.settings()["track_running_stats"]
        and not conv.op.settings()["bias"]
    ):
        return None
    rewriter.drop(conv, bn)
    op, weights = _fusion_of(conv.op, bn.op)
    names = _under("conv", conv.weight_names) | _under("bn", bn.weight_names)
    tied = _under("conv", conv.tied_edges) | _under("bn", bn.tied_edges)
    return lambda: rewriter.add(
        op,
        conv.name,
        rewriter.value(conv.inputs[0]),
        weights={local: rewriter.value(tied[local]) for local in weights if local in tied},
        weight_names={local: names[local] for local in weights if local in names},
    )


def _under(scope: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{scope}.{name}": entry for name, entry in entries.items()}
