"""Each chain of single-input elementwise ops becomes one `Fused` node."""

from .. import ops
from ..ir import Graph, Node
from ..ir.analysis import shape_deciding
from ..ops.composite import is_fusable_elementwise
from .matcher import Chain, Is, Match, apply_rules, replaces
from .rewriter import Replacement


def fuse_elementwise_chains(graph: Graph) -> Graph:
    static = shape_deciding(graph)

    def is_fusable(node: Node) -> bool:
        # A kernel's result is not known at trace time, so shape arithmetic must stay as it is.
        # In a subgraph that is any op that folds, since its result may decide a shape outside.
        may_decide_shape = node.op.folds if node.graph is not graph else node.index in static
        return is_fusable_elementwise(node.op) and not may_decide_shape

    @replaces(Is((), Chain(Is((), where=is_fusable, absorb=True)), where=is_fusable))
    def fuse(match: Match) -> Replacement:
        rewriter, chain = match.rewriter, match.nodes
        groups = (n.op.members if isinstance(n.op, ops.Fused) else (n.op,) for n in chain)
        fused = ops.Fused(tuple(op for group in groups for op in group))
        return lambda: rewriter.add(fused, match.root.name, rewriter.value(chain[0].inputs[0]))

    return apply_rules(graph, [fuse])
