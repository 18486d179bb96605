"""Finds the layers that can have an adapter, and the adapters that a graph has."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, cast

from ... import ops
from ...ir import Edge, Graph, Node, Tensor
from ...ir.analysis import all_nodes, outer_tensor
from ...op import LinearMap, Op
from ...op.values import is_float
from ...ops.spatial.convolution import Conv, OnnxConvTranspose

#: These stand between a stored weight and the layer that reads it.
PASS_THROUGH = (ops.Cast, ops.CastLike, ops.DequantizeLinear, ops.Identity, ops.Transpose)
# Exact classes, since a subclass may also apply an activation or move the channels.
_CONV_LAYERS = (ops.Conv1d, ops.Conv2d, ops.Conv3d)
_TRANSPOSED_LAYERS = (
    ops.ConvTranspose,
    ops.ConvTranspose1d,
    ops.ConvTranspose2d,
    ops.ConvTranspose3d,
)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """The stored weight of a layer. Layers that read one in the same way share an adapter."""

    name: str
    module: str
    #: `(out, in)`, or for a convolution `(out, in / groups, *kernel)`.
    shape: tuple[int, ...]
    #: The transposition that gives the stored array that shape.
    axes: tuple[int, ...]
    #: Not a weight that an update can be added to: quantised, or a constant.
    is_fixed: bool
    groups: int = 1
    #: After `axes` it is still `(in, out / groups, *kernel)`, as a transposed convolution reads it.
    is_swapped: bool = False


class Layer(NamedTuple):
    """A matmul or a convolution of `x` by a stored weight."""

    #: The node that multiplies. In a quantised layer, later nodes scale its result.
    product: Node
    #: In a quantised layer, the input before it is quantised.
    x: Edge
    matrix: Matrix
    #: The same convolution as an op that is given its weight.
    conv: Conv | OnnxConvTranspose | None = None

    @property
    def names(self) -> list[str]:
        """What a pattern of targets is searched in."""
        node, matrix = self.product, self.matrix
        names = node.module, matrix.module, node.name, matrix.name
        return list(filter(None, dict.fromkeys(names)))


class Adapter(NamedTuple):
    """A layer, and the node that adds its update."""

    layer: Layer
    update: Node

    @property
    def names(self) -> list[str]:
        """Those of `a` and `b`."""
        return [stored(self.update, position)[0].name for position in (2, 3)]


def layers(graph: Graph) -> dict[Node, Layer]:
    """Each layer of a graph and its subgraphs, by the node that gives its result."""
    return {node: layer for node in all_nodes(graph) if (layer := _layer_ending_at(node))}


def adapters(graph: Graph) -> Iterator[Adapter]:
    for node in all_nodes(graph):
        is_update = isinstance(node.op, ops.LowRankUpdate | ops.LowRankConvUpdate)
        if is_update and (layer := _layer_ending_at(_input(node, 0).node)):
            yield Adapter(layer, node)


def stored(node: Node, position: int) -> tuple[Node, list[Node]]:
    """The node that an input comes from, and those that it passes through, last first."""
    between, source = [], _input(node, position).node
    while isinstance(source.op, PASS_THROUGH):
        between.append(source)
        source = _input(source, 0).node
    return source, between


def _input(node: Node, position: int) -> Tensor:
    edge = node.inputs[position]
    assert edge is not None
    return outer_tensor(Tensor(node.graph, edge))


def _layer_ending_at(node: Node) -> Layer | None:
    op = node.op
    if not node.inputs or (x := node.inputs[0]) is None:
        return None
    if linear := op.linear_map():
        return _linear(node, x, linear)
    if type(op) in (Conv, OnnxConvTranspose, *_CONV_LAYERS, *_TRANSPOSED_LAYERS):
        return _convolution(node, x)
    if type(op) is ops.DynamicQuantizeMatMul:
        return _linear(node, x, LinearMap(1), is_quantised=True)
    if type(op) is ops.MatMulIntegerToFloat:
        return _quantised(node)
    return _rescaled(node) if type(op) is ops.Mul else None


# Dynamic quantisation


def _rescaled(node: Node) -> Layer | None:
    """`Cast(integer product) · the input's scale · the weight's scale`, in any order."""
    nodes, factors = node.graph.nodes, list[Edge]()
    for edge in filter(None, node.inputs):
        inner = nodes[edge.node]
        factors += filter(None, inner.inputs) if type(inner.op) is ops.Mul else [edge]
    casts = (nodes[edge.node] for edge in factors if isinstance(nodes[edge.node].op, ops.Cast))
    for sums in casts if len(factors) == 3 else ():
        product = nodes[sums.producers[0]]
        is_integer = type(product.op) in (ops.MatMulInteger, ops.ConvInteger)
        if is_integer and Edge(product.producers[0], 1) in factors:
            return _quantised(product)
    return None


def _quantised(product: Node) -> Layer | None:
    quantiser = product.graph.nodes[product.producers[0]]
    if not isinstance(quantiser.op, ops.DynamicQuantizeLinear) or not (x := quantiser.inputs[0]):
        return None
    if isinstance(product.op, ops.ConvInteger):
        return _convolution(product, x, is_quantised=True)
    return _linear(product, x, LinearMap(1), is_quantised=True)


# Matmuls and convolutions


def _linear(node: Node, x: Edge, linear: LinearMap, is_quantised: bool = False) -> Layer | None:
    matrix = _matrix(node, linear.weight, is_quantised or bool(linear.packed))
    if matrix and linear.packed:
        return Layer(node, x, dataclasses.replace(matrix, shape=linear.packed[::-1]))
    if not matrix or len(matrix.shape) != 2:
        return None
    if not linear.transposed:
        matrix = dataclasses.replace(matrix, shape=matrix.shape[::-1], axes=matrix.axes[::-1])
    return Layer(node, x, matrix)


def _convolution(node: Node, x: Edge, is_quantised: bool = False) -> Layer | None:
    is_layer = bool(node.op.weights())
    matrix = _matrix(node, "weight" if is_layer else 1, is_quantised)
    if not matrix or len(matrix.shape) < 3:
        return None
    first, second, *kernel = matrix.shape
    is_swapped = type(node.op) in (OnnxConvTranspose, *_TRANSPOSED_LAYERS)
    attributes = _attributes(node.op) if is_layer else node.op.settings()
    conv = (OnnxConvTranspose if is_swapped else Conv)(**attributes | {"kernel_shape": kernel})
    shape = (second * conv.group, first // conv.group, *kernel) if is_swapped else matrix.shape
    matrix = dataclasses.replace(matrix, shape=shape, groups=conv.group, is_swapped=is_swapped)
    return Layer(node, x, matrix, conv)


def _attributes(layer: Op) -> dict[str, object]:
    """ONNX's attributes for a convolution layer. They leave out padding that is not zeros."""
    assert isinstance(layer, (*_CONV_LAYERS, ops.ConvTranspose))
    window = layer.window
    before, after = zip(*window.pads, strict=True)
    common = {"strides": window.strides, "dilations": window.dilations, "group": layer.groups}
    if isinstance(layer, ops.ConvTranspose):
        return common | {"pads": before * 2, "output_padding": [a - b for a, b in window.pads]}
    return common | {"pads": before + after if layer.padding_mode == "zeros" else ()}


def _matrix(node: Node, weight: int | str, is_quantised: bool) -> Matrix | None:
    """An input or an own weight of a node, as the node reads it; `None` if it is computed."""
    if isinstance(weight, str) and weight in node.weight_names:
        name, owner, between = node.weight_names[weight], node, list[Node]()
        declared = node.op.weights()[weight]
        shape, dtype = declared.shape, declared.dtype
    else:
        is_tied = isinstance(weight, str)
        position = node.num_arguments + node.tied.index(weight) if is_tied else weight
        owner, between = stored(node, int(position))
        if not isinstance(owner.op, ops.Parameter | ops.Constant):
            return None
        name, shape, dtype = owner.name, cast(tuple[int, ...], owner.shape), owner.dtype
    is_quantised |= any(type(x.op) is ops.DequantizeLinear for x in between)
    if not all(shape) or not (is_quantised or is_float(dtype)):
        return None
    axes = tuple(range(len(shape)))
    for step in reversed(between):
        if isinstance(step.op, ops.Transpose):
            axes = tuple(axes[i] for i in step.op.perm) if step.op.perm else axes[::-1]
    is_fixed = is_quantised or isinstance(owner.op, ops.Constant)
    return Matrix(name, owner.module, tuple(shape[i] for i in axes), axes, is_fixed)
