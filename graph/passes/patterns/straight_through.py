"""Gives quantisers a straight-through gradient (Bengio et al., 2013).

Integer codes can't carry a gradient, so each gets a float surrogate that does. Where codes become
floats again, the surrogate takes the result's place.
"""

import functools

import jax.numpy as jnp

from ... import ops
from ...ir import Edge, Graph, Node, Tensor
from ...ir.widths import with_gradient_of
from ...op import Array, Context, MaybeStatic, Op, Role, Value, to_device
from ...op.application import as_tuple
from ...op.values import is_float
from ...ops.quantised.linear import without_rounding
from ..matcher import Is, Match, replaces
from ..rewriter import Replacement, Rewriter


class StraightThrough(Op):
    """Float surrogates for the results of `op`, with the gradients that it has without rounding.

    The inputs are the `count` results of `op`, and then its inputs, with surrogates for any codes.
    """

    op: Op
    count: int

    def apply(self, *values: MaybeStatic, context: Context) -> tuple[Array, ...]:
        with without_rounding():
            smooth = as_tuple(context.call(self.op, *values[self.count :]))
        pairs = zip(values[: self.count], smooth, strict=False)
        return tuple(with_gradient_of(_as_float(x), _as_float(y)) for x, y in pairs)


def _as_float(x: Value) -> Array:
    x = to_device(x)
    return x if is_float(x.dtype) and x.dtype.itemsize > 1 else x.astype(jnp.float32)


# Any op may read codes, and another rule's replacement would cut off their gradient.
@replaces(Is(()), priority=1)
def straight_through(match: Match) -> Replacement | None:
    codes = match.rewriter.analysis(_Codes)
    if match.root not in codes.nodes:
        return None
    return functools.partial(codes.record, match.rewriter, match.root)


class _Codes:
    """Follows integer codes from each quantiser to the nodes that make floats of them."""

    def __init__(self, graph: Graph) -> None:
        #: The nodes that make codes, or that a gradient passes through on its way to some.
        self.nodes: set[Node] = set()
        self._edges: set[Edge] = set()
        self._surrogates: dict[Edge, Tensor] = {}
        edges = self._edges
        for node in graph.nodes:
            if isinstance(node.op, ops.QuantizeLinear | ops.DynamicQuantizeLinear):
                self.nodes.add(node)
                edges.add(Edge(node.index))
            elif edges and any(node.inputs[i] in edges for i in _differentiable_inputs(node)):
                self.nodes.add(node)
                if not _gives_floats(node):
                    edges.update(Edge(node.index, i) for i in range(node.num_outputs))

    def record(self, rewriter: Rewriter, node: Node) -> tuple[Tensor, ...]:
        results = as_tuple(rewriter.copy(node))
        inputs = [rewriter.value(edge) for edge in node.inputs]
        for position in _differentiable_inputs(node):
            if (edge := node.inputs[position]) in self._surrogates:
                inputs[position] = self._surrogates[edge]
        op, count = StraightThrough(node.op, len(results)), len(results)
        surrogates = as_tuple(
            rewriter.target.add_node(op, [*results, *inputs], name=node.name, num_outputs=count)
        )
        for i, surrogate in enumerate(surrogates):
            if Edge(node.index, i) in self._edges:
                self._surrogates[Edge(node.index, i)] = surrogate
        return results if Edge(node.index) in self._edges else surrogates


def _is_quantised(op: Op) -> bool:
    schema = op.schema()
    takes_many = schema.variadic and schema.roles[-1] is Role.FIXED
    return takes_many or any(name.endswith("zero_point") for name in schema.names)


def _differentiable_inputs(node: Node) -> range:
    """The inputs by which a gradient may pass to codes. Others are indices, or only compared."""
    op = node.op
    if _is_quantised(op) or (op.differentiable and (op.elementwise or type(op) is ops.Concat)):
        return range(node.num_arguments)
    is_plain = op.differentiable and not (node.subgraphs or op.weights() or op.random or op.host)
    return range(is_plain and node.num_arguments > 0 and op.schema().role(0) is Role.DATA)


def _gives_floats(node: Node) -> bool:
    if isinstance(node.op, ops.Cast):
        return is_float(node.op.to) and node.op.to.itemsize > 1
    names = node.op.schema().names
    given = [name for name, edge in zip(names, node.inputs, strict=False) if edge]
    lacks_scale = "y_scale" in names and "y_scale" not in given
    return _is_quantised(node.op) and (node.op.differentiable or lacks_scale)
