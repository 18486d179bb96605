"""What a model's initializers are called, and which are parameters, statistics or constants."""

import enum
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ..analysis import edges_with_role, shape_deciding
from ..ir import Graph, Node
from ..op import Role
from ..sources import Parameter
from ..tensor import Edge
from ..values import is_float

# Exporters put these between an initializer and the node that reads it.
_PASS_THROUGH = frozenset({"Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


class Place(enum.Enum):
    PARAMS = enum.auto()
    STATE = enum.auto()
    CONSTANT = enum.auto()


def named_initializers(model: ir.Model) -> dict[str, ir.Value]:
    """The initializers of the graph and its subgraphs. A repeated name gets `#2`, `#3`, ..."""
    named: dict[str, ir.Value] = {}
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            unique, count = name, 1
            while unique in named:
                count += 1
                unique = f"{name}#{count}"
            named[unique] = value
    return named


def place_by_type(array: np.ndarray) -> Place:
    """Where an initializer goes unless its readers say otherwise."""
    # Floats of fewer than 16 bits are quantised weights, which a gradient step would not move.
    if not is_float(array.dtype) or array.dtype.itemsize == 1 or array.ndim == 0:
        return Place.CONSTANT
    # An infinity marks a mask, which weight decay would turn into NaN.
    return Place.STATE if np.isinf(array).any() else Place.PARAMS


def places_by_use(graph: Graph) -> dict[str, Place]:
    """The parameters of `graph` that their readers show to be statistics or constants."""
    statistics: list[Node] = []
    constants = [graph.nodes[index] for index in shape_deciding(graph)]
    for node in _all_nodes(graph):
        statistics += (_origin(node.graph, e) for e in edges_with_role(node, Role.STATISTIC))
        constants += (_origin(node.graph, e) for e in edges_with_role(node, Role.FIXED))
        if _combines_scales(node):
            constants += (_origin(node.graph, edge) for edge in filter(None, node.inputs))
    return {
        node.name: place
        for place, nodes in ((Place.STATE, statistics), (Place.CONSTANT, constants))
        for node in nodes
        if isinstance(node.op, Parameter)
    }


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.subgraphs:
            yield from _all_nodes(body)


def _combines_scales(node: Node) -> bool:
    """Dynamic quantisation multiplies the input's scale by the weight's, with a plain `Mul`."""
    return node.op.onnx_name == "Mul" and any(
        edge.result == 1 and node.graph.nodes[edge.node].op.onnx_name == "DynamicQuantizeLinear"
        for edge in filter(None, node.inputs)
    )


def _origin(graph: Graph, edge: Edge) -> Node:
    """The node that a value comes from, in this graph or one around it."""
    while True:
        node = graph.nodes[edge.node]
        outer = [outer for outer, index in graph.captures.items() if index == edge.node]
        if outer and graph.parent:
            graph, edge = graph.parent, outer[0]
        elif node.op.onnx_name in _PASS_THROUGH and node.inputs[0]:
            edge = node.inputs[0]
        else:
            return node
