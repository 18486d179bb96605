"""Each chain of single-input elementwise ops becomes one `Fused` node."""

from .. import ops
from ..ir import Graph, Node
from ..ir.analysis import shape_deciding
from ..ops.composite import is_fusable_elementwise
from .rewriter import Replacement, Rewriter, rewrite


def fuse_elementwise_chains(graph: Graph) -> Graph:
    static = shape_deciding(graph)

    def is_fusable(node: Node) -> bool:
        # A kernel's result is not known at trace time, so shape arithmetic must stay as it is.
        # In a subgraph that is any op that folds, since its result may decide a shape outside.
        may_decide_shape = node.op.folds if node.graph is not graph else node.index in static
        return is_fusable_elementwise(node.op) and not may_decide_shape

    def fuse(rewriter: Rewriter, last: Node) -> Replacement | None:
        chain: list[Node] = []
        node: Node | None = last
        while node and is_fusable(node):
            chain.append(node)
            node = rewriter.absorbable(node.inputs[0])
        if len(chain) < 2:
            return None
        rewriter.drop(*chain[1:])
        groups = (n.op.members if isinstance(n.op, ops.Fused) else (n.op,) for n in chain[::-1])
        fused = ops.Fused(tuple(op for group in groups for op in group))
        return lambda: rewriter.add(fused, last.name, rewriter.value(chain[-1].inputs[0]))

    return rewrite(graph, fuse)
