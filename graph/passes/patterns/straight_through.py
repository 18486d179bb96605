"""Gives quantisers a straight-through gradient (Bengio et al., 2013).

Integer codes can't carry a gradient, so each gets a float twin that does. Where codes become
floats again, the twin takes the result's place.
"""

import functools
from typing import Any

from ... import ops
from ...ir import Edge, Node, Tensor
from ...op import Op, Role
from ...op.application import as_tuple
from ...op.values import is_float
from ...ops.quantised.straight_through import StraightThrough
from ..rewriter import Replacement, Rewriter


class Twins:
    """A rule for the graph that `rewriter` reads."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        self._twins: dict[Edge, Tensor] = {}
        self._nodes: set[Node] = set()
        codes: set[Edge] = set()
        for node in rewriter.source.nodes:
            if isinstance(node.op, ops.QuantizeLinear | ops.DynamicQuantizeLinear):
                self._nodes.add(node)
                codes.add(Edge(node.index))
            elif codes and any(node.inputs[i] in codes for i in _carriers(node)):
                self._nodes.add(node)
                if not _gives_floats(node):
                    codes.update(Edge(node.index, i) for i in range(node.num_outputs))
        self._codes = codes

    def replacement(self, node: Node) -> Replacement | None:
        return functools.partial(self._record, node) if node in self._nodes else None

    def _record(self, node: Node) -> Any:
        results = as_tuple(self.rewriter.copy(node))
        inputs = list(map(self.rewriter.value, node.inputs))
        for position in _carriers(node):
            if (edge := node.inputs[position]) in self._twins:
                inputs[position] = self._twins[edge]
        op, count = StraightThrough(node.op, len(results)), len(results)
        twins = self.rewriter.target.add_node(
            op, [*results, *inputs], name=node.name, num_outputs=count
        )
        for i, twin in enumerate(as_tuple(twins)):
            if Edge(node.index, i) in self._codes:
                self._twins[Edge(node.index, i)] = twin
        return twins if Edge(node.index) not in self._codes else results


def _is_quantised(op: Op) -> bool:
    schema = op.schema()
    takes_many = schema.variadic and schema.roles[-1] is Role.FIXED
    return takes_many or any(name.endswith("zero_point") for name in schema.names)


def _carriers(node: Node) -> range:
    """The inputs by which a gradient may pass from codes. Others are indices, or only compared."""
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
