"""Functions that exporters spell out get back their values and gradients at singular points.

The nodes of `std` have a NaN gradient for a constant row, and those of `logsigmoid` overflow.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ... import ops
from ...ir import Edge, Graph, Node
from ...op import Array, Context, Op
from ...op.values import is_float, is_static
from ..rewriter import Replacement, Rewriter

_SUMS = (ops.ReduceSum, ops.ReduceMean, ops.ReduceSumSquare)
# What lies between a sum of powers and its root: Bessel's correction, or a second norm.
_FACTORS = (ops.Mul, ops.Div, ops.Cast, ops.Reshape, ops.Squeeze, ops.Unsqueeze)
_MOST_FACTORS = 4


class FlatAtZero(Op):
    """`op`, which is infinitely steep where its first input is 0, with a gradient of 0 there."""

    op: Op

    elementwise = folds = True

    def apply(self, x: Array, *others: Array, context: Context) -> Array:
        if is_static(x):
            return context.call(self.op, x, *others)
        at_zero = -jnp.inf if type(self.op) is ops.Log else 0
        y = context.call(self.op, jnp.where(x == 0, 1, x), *others)
        return jnp.where(x == 0, at_zero, y)


class EvenAtTies(Op):
    """The maximum or minimum `op`, whose gradient is shared at a tie, as `torch.maximum`'s is."""

    op: Op

    elementwise = folds = True

    def apply(self, a: Array, b: Array, *, context: Context) -> Array:
        y = context.call(self.op, a, b)
        if is_static(y) or not is_float(y.dtype):
            return y
        return jnp.where(a == b, a / 2 + b / 2, y)


def settle_singular_point(rewriter: Rewriter, node: Node) -> Replacement | None:
    """A rule for `rewrite`."""
    kind, graph = type(node.op), node.graph

    def becomes(op: Op, *edges: Edge | None) -> Replacement:
        return lambda: rewriter.add(op, node.name, *map(rewriter.value, edges))

    if kind is ops.Log:
        return _logarithm(rewriter, node)
    if kind is ops.Sqrt and _is_scaled_sum(graph, node.inputs[0]):
        return becomes(FlatAtZero(node.op), *node.inputs)
    if kind is ops.Pow and _is_root_in_norm(node):
        return becomes(FlatAtZero(node.op), *node.inputs)
    if kind not in (ops.Clip, ops.ElemMax, ops.ElemMin) or len(node.inputs) < 2:
        return None
    bounds = [_constant(graph, edge) for edge in node.inputs]
    log = _producer(graph, node.inputs[0], ops.Log)
    if log and kind is not ops.ElemMin and not _logarithm(rewriter, log):

        def clamped() -> Any:  # Binary cross-entropy clamps the logarithm of 0.
            guarded = rewriter.add(FlatAtZero(log.op), log.name, rewriter.value(log.inputs[0]))
            return rewriter.copy(node, [guarded, *map(rewriter.value, node.inputs[1:])])

        return clamped
    if graph.origin != "onnx":  # A recorded op keeps the gradient that it documents.
        return None
    if kind is ops.Clip:
        is_relu6 = len(bounds) == 3 and _is_scalar(bounds[1], 0) and _is_scalar(bounds[2], 6)
        return becomes(ops.Relu6(), node.inputs[0]) if is_relu6 else None
    # With a constant it is more often a clamp, which passes the whole gradient.
    is_pair = len(bounds) == 2 and all(bound is None for bound in bounds)
    return becomes(EvenAtTies(node.op), *node.inputs) if is_pair else None


def _logarithm(rewriter: Rewriter, log: Node) -> Replacement | None:
    graph, (edge,) = log.graph, log.inputs

    def of_input(op: Op, source: Node, one: Edge | None = None, sign: Any = None) -> Any:
        def record() -> Any:
            x = rewriter.value(source.inputs[0])
            if one is not None:  # Zeros keep the shape and dtype that the ones gave the sum.
                ones = rewriter.value(one)
                is_number = isinstance(ones.node.op, ops.Constant) and ones.node.op.weak
                zeros = 0.0 if is_number else rewriter.add(ops.Sub(), log.name, ones, ones)
                x = rewriter.add(sign, log.name, zeros, x)
            return rewriter.add(op, log.name, x)

        return record

    if sigmoid := _producer(graph, edge, ops.Sigmoid):
        return of_input(ops.Logsigmoid(), sigmoid)
    if softmax := _producer(graph, edge, ops.Softmax):
        return of_input(ops.LogSoftmax(*softmax.op.settings().values()), softmax)
    if not (total := _producer(graph, edge, ops.Add, ops.Sub)):
        return None
    is_sum = type(total.op) is ops.Add
    for one, other in [total.inputs, total.inputs[::-1]][: 1 + is_sum]:
        if (ones := _constant(graph, one)) is None or not (ones == 1).all():
            continue
        if is_sum and (exp := _producer(graph, other, ops.Exp)):
            return of_input(ops.Softplus(threshold=np.inf), exp, one, ops.Add())
        negated = _producer(graph, other, ops.Neg)
        subtracted = (negated.inputs[0] if negated else None) if is_sum else other
        if sigmoid := _producer(graph, subtracted, ops.Sigmoid):
            return of_input(ops.Logsigmoid(), sigmoid, one, ops.Sub())
    return None


def _is_root_in_norm(power: Node) -> bool:
    base, exponent = power.inputs[0], _constant(power.graph, power.inputs[1])
    if exponent is None or not ((exponent > 0) & (exponent < 1)).all():
        return False
    return bool(_producer(power.graph, base, ops.Abs)) or _is_scaled_sum(power.graph, base)


def _is_scaled_sum(graph: Graph, edge: Edge | None, depth: int = 0) -> bool:
    if _producer(graph, edge, *_SUMS):
        return True
    if depth == _MOST_FACTORS or not (node := _producer(graph, edge, *_FACTORS)):
        return False
    factors = node.inputs if type(node.op) is ops.Mul else node.inputs[:1]
    return any(_is_scaled_sum(graph, factor, depth + 1) for factor in factors)


def _producer(graph: Graph, edge: Edge | None, *kinds: type[Op]) -> Node | None:
    node = graph.nodes[edge.node] if edge else None
    return node if node and type(node.op) in kinds else None


def _constant(graph: Graph, edge: Edge | None) -> np.ndarray | None:
    """The numbers that `edge` holds, if it is a constant, cast or not."""
    if cast := _producer(graph, edge, ops.Cast, ops.CastLike):
        value = _constant(graph, cast.inputs[0])
        # A cast could round anything else.
        return value if value is not None and np.isin(value, (0, 1, 6)).all() else None
    node = _producer(graph, edge, ops.Constant)
    value = np.asarray(node.op.apply()) if node else None
    return None if value is None or value.dtype == object else value


def _is_scalar(value: np.ndarray | None, number: int) -> bool:
    return value is not None and is_float(value.dtype) and value.ndim == 0 and value == number
