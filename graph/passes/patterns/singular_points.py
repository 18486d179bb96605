"""Functions that exporters spell out get back their values and gradients at singular points.

The nodes of `std` have a NaN gradient for a constant row, and those of `logsigmoid` overflow.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ... import ops
from ...ir import Node, Tensor
from ...op import Array, Context, Op
from ...op.values import is_float, is_static
from ..matcher import Is, Match, Not, Path, replaces
from ..rewriter import Replacement, Results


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


def _constant(test: Callable[[np.ndarray], object], name: str | None = None) -> Is:
    """The pattern for a constant, cast or not, whose numbers pass `test`."""
    return Is((), name=name, where=lambda node: (x := _numbers(node)) is not None and test(x))


def _numbers(node: Node) -> np.ndarray | None:
    if type(node.op) in (ops.Cast, ops.CastLike):
        value = _numbers(node.graph.nodes[node.producers[0]])
        # A cast could round anything else.
        return value if value is not None and np.isin(value, (0, 1, 6)).all() else None
    value = np.asarray(node.op.apply()) if type(node.op) is ops.Constant else None
    return None if value is None or value.dtype == object else value


# Logarithms

_ONES = _constant(lambda x: (x == 1).all(), "ones")
_SIGMOID = Is(ops.Sigmoid, "x")
_SOFTMAX = Is(ops.Softmax, "x")
_ONE_PLUS_EXP = Is(ops.Add, _ONES, Is(ops.Exp, "x"), commutative=True)
_ONE_PLUS_NEGATED = Is(ops.Add, _ONES, Is(ops.Neg, _SIGMOID), commutative=True)
_ONE_MINUS_SIGMOID = Is(ops.Sub, _ONES, _SIGMOID) | _ONE_PLUS_NEGATED
_OTHER_LOG = Is(ops.Log, Not(_SIGMOID | _SOFTMAX | _ONE_PLUS_EXP | _ONE_MINUS_SIGMOID))


@replaces(Is(ops.Log, _SIGMOID))
def log_sigmoid(match: Match) -> Replacement:
    return match.becomes(ops.Logsigmoid(), "x")


@replaces(Is(ops.Log, _SOFTMAX))
def log_softmax(match: Match) -> Replacement:
    softmax, _ = match.nodes
    return match.becomes(ops.LogSoftmax(*softmax.op.settings().values()), "x")


@replaces(Is(ops.Log, _ONE_PLUS_EXP))
def softplus(match: Match) -> Replacement:
    return _of_signed_input(match, ops.Softplus(threshold=np.inf), ops.Add())


@replaces(Is(ops.Log, _ONE_MINUS_SIGMOID))
def log_one_minus_sigmoid(match: Match) -> Replacement:
    return _of_signed_input(match, ops.Logsigmoid(), ops.Sub())


def _of_signed_input(match: Match, op: Op, sign: Op) -> Replacement:
    """`op(0 ± x)`. The zeros keep the shape and dtype that the ones gave the sum."""

    def record() -> Tensor:
        add, name, ones = match.rewriter.add, match.root.name, match.value("ones")
        is_number = isinstance(ones.node.op, ops.Constant) and ones.node.op.weak
        zeros = 0.0 if is_number else add(ops.Sub(), name, ones, ones)
        return add(op, name, add(sign, name, zeros, match.value("x")))

    return record


@replaces(Is((ops.Clip, ops.ElemMax), _OTHER_LOG, where=lambda node: len(node.inputs) > 1))
def clamped_log(match: Match) -> Replacement:
    """Binary cross-entropy clamps the logarithm of 0."""
    rewriter, (log, clamp) = match.rewriter, match.nodes

    def record() -> Results:
        guarded = rewriter.add(FlatAtZero(log.op), log.name, rewriter.value(log.inputs[0]))
        return rewriter.copy(clamp, [guarded, *map(rewriter.value, clamp.inputs[1:])])

    return record


# Roots in norms

_SUM = Is((ops.ReduceSum, ops.ReduceMean, ops.ReduceSumSquare))
# What lies between a sum of powers and its root: Bessel's correction, or a second norm.
_FACTORS = (ops.Div, ops.Cast, ops.Reshape, ops.Squeeze, ops.Unsqueeze)
_SCALED_SUM = Path(_SUM, {ops.Mul: (0, 1), **dict.fromkeys(_FACTORS, (0,))}, max_steps=4)
_FRACTION = _constant(lambda x: ((x > 0) & (x < 1)).all())


@replaces(Is(ops.Sqrt, _SCALED_SUM), Is(ops.Pow, Is(ops.Abs) | _SCALED_SUM, _FRACTION))
def root_in_norm(match: Match) -> Replacement:
    rewriter, root = match.rewriter, match.root
    return lambda: rewriter.add(FlatAtZero(root.op), root.name, *map(rewriter.value, root.inputs))


# Ties. These rules are for loaded graphs: a recorded op keeps the gradient that it documents.


def _is_loaded(node: Node) -> bool:
    return node.graph.origin == "onnx"


def _scalar(number: int) -> Is:
    return _constant(lambda x: is_float(x.dtype) and x.ndim == 0 and x == number)


@replaces(Is(ops.Clip, "x", _scalar(0), _scalar(6), where=_is_loaded))
def relu6(match: Match) -> Replacement:
    return match.becomes(ops.Relu6(), "x")


# With a constant it is more often a clamp, which passes the whole gradient.
_A, _B = (Is((), name=name, where=lambda node: _numbers(node) is None) for name in "ab")


@replaces(Is((ops.ElemMax, ops.ElemMin), _A, _B, where=_is_loaded))
def even_at_ties(match: Match) -> Replacement | None:
    is_pair = len(match.root.inputs) == 2
    return match.becomes(EvenAtTies(match.root.op), "a", "b") if is_pair else None
