"""How a recorded graph uses the tensors that its file stores."""

import collections
import enum
from collections.abc import Collection
from typing import NamedTuple

from ... import ops
from ...ir import Edge, Graph, Node, Tensor
from ...ir.analysis import outer_tensor, shape_deciding, value_producers
from ...op import Role
from ...op.values import is_float

# Exporters put these between a tensor and the node that reads it.
_RESHAPES = frozenset({"Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_REARRANGES = _RESHAPES | {"Expand", "Flatten", "Slice", "Split", "Tile", "Transpose"}
_KEEPS_VALUES = _REARRANGES | {"QuantizeLinear", "DequantizeLinear"}
_MAKES_ANGLES = _REARRANGES | {"Concat", "Div", "Einsum", "Gather", "MatMul", "Mul"}
_MATMULS = frozenset(
    {"Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
)


class Upstream(enum.Flag):
    """What a value is computed from."""

    NOTHING = 0
    FLOAT_INPUT = enum.auto()
    #: An integer input, or a count such as `Range`.
    INTEGERS = enum.auto()
    #: A matmul with a stored matrix, an embedding or a norm.
    LAYER = enum.auto()


class Read(NamedTuple):
    """A node that computes with a tensor, and the position of that input."""

    node: Node
    position: int

    @property
    def op_type(self) -> str | None:
        return self.node.op.onnx_name

    @property
    def is_matmul(self) -> bool:
        linear = self.node.op.linear_map()
        return self.op_type in _MATMULS or bool(linear and linear.weight == self.position)

    @property
    def is_layer_weight(self) -> bool:
        is_affine = self.position > 0 and _is_norm(self.node)
        return self.is_matmul or is_affine or self.op_type == "PRelu"

    @property
    def other(self) -> Node:
        """The producer of a binary op's other operand, or of any op's first."""
        return producer(self.node, 0 if self.position else 1, ())


class Uses:
    """Sets and maps of the `Parameter` and `Constant` nodes of a graph and its subgraphs."""

    def __init__(self, graph: Graph) -> None:
        self.reads: dict[Node, list[Read]] = collections.defaultdict(list)
        self.readers: dict[Node, list[Node]] = collections.defaultdict(list)
        self.upstream: dict[Node, Upstream] = {}
        self.statistics: set[Node] = set()
        #: Why a gradient has no meaning for each.
        self.fixed: dict[Node, str] = {}
        #: Those that make the arguments of `Sin` and `Cos`, with what those are computed from.
        self.frequencies: dict[Node, Upstream] = {}
        self._visit(graph)
        self._find_frequencies()

    def _visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.upstream[node] = self._upstream(node)
            schema = node.op.schema()
            for position, edge in enumerate(node.inputs[: node.num_arguments]):
                if edge is None or (role := schema.role(position)) is Role.SHAPE_ONLY:
                    continue
                self.readers[producer(node, position, ())].append(node)
                if position or not _passes_on(node, _KEEPS_VALUES):
                    self.reads[producer(node, position, _KEEPS_VALUES)].append(Read(node, position))
                if role is Role.STATISTIC:
                    self.statistics.add(producer(node, position))
                elif role is Role.FIXED:
                    name = schema.names[min(position, len(schema.names) - 1)]
                    self.fixed[producer(node, position)] = f"the {name} of {node.op.kind}"
                elif _combines_scales(node):
                    self.fixed[producer(node, position)] = "a quantisation scale"
            for body in node.subgraphs:
                self._visit(body)
        self.fixed |= {graph.nodes[index]: "decides a shape" for index in shape_deciding(graph)}

    def _upstream(self, node: Node) -> Upstream:
        if isinstance(node.op, ops.Input):
            if (outer := _outer(node.graph, Edge(node.index))) is not node:
                return self.upstream[outer]
            is_integer = node.op.dtype is not None and not is_float(node.op.dtype)
            return Upstream.INTEGERS if is_integer else Upstream.FLOAT_INPUT
        found = Upstream.INTEGERS if node.op.onnx_name == "Range" else Upstream.NOTHING
        for index in value_producers(node):
            found |= self.upstream[node.graph.nodes[index]]
        return found | Upstream.LAYER if _is_layer(node) else found

    def _find_frequencies(self) -> None:
        waves = [node for node in self.upstream if node.op.onnx_name in ("Sin", "Cos")]
        pending = [(wave, self.upstream[wave]) for wave in waves]
        seen: set[Node] = set()
        while pending:
            node, angle = pending.pop()
            for source in {_outer(node.graph, edge) for edge in node.inputs if edge} - seen:
                seen.add(source)
                if isinstance(source.op, ops.Parameter | ops.Constant):
                    self.frequencies[source] = angle
                elif source.op.onnx_name in _MAKES_ANGLES and not _is_layer(source):
                    pending.append((source, angle))


def producer(node: Node, position: int, through: Collection[str] = _RESHAPES) -> Node:
    """The node that an input comes from, in this graph or one around it."""
    while edge := node.inputs[position]:
        node, position = _outer(node.graph, edge), 0
        if not _passes_on(node, through):
            break
    return node


def _passes_on(node: Node, operators: Collection[str]) -> bool:
    is_rounding = isinstance(node.op, ops.Cast) and not is_float(node.op.to)
    name = "Identity" if isinstance(node.op, ops.StopGradient) else node.op.onnx_name
    return name in operators and not (is_rounding and operators is _KEEPS_VALUES)


def _outer(graph: Graph, edge: Edge) -> Node:
    return outer_tensor(Tensor(graph, edge)).node


def _is_norm(node: Node) -> bool:
    return "Norm" in node.op.kind


def _is_layer(node: Node) -> bool:
    if not (node.op.onnx_name in _MATMULS | {"Gather"} or node.op.linear_map()):
        return _is_norm(node)
    operands = (producer(node, i, _KEEPS_VALUES).op for i, edge in enumerate(node.inputs) if edge)
    return any(sum(size > 1 for size in _stored_shape(op)) > 1 for op in operands)


def _stored_shape(op: object) -> tuple[int, ...]:
    if isinstance(op, ops.Parameter):
        return op.weight.shape
    return op.value.shape if isinstance(op, ops.Constant) else ()


def _combines_scales(node: Node) -> bool:
    """Dynamic quantisation multiplies the input's scale by the weight's, with a plain `Mul`."""
    return node.op.onnx_name == "Mul" and any(
        edge.result == 1 and node.graph.nodes[edge.node].op.onnx_name == "DynamicQuantizeLinear"
        for edge in filter(None, node.inputs)
    )
