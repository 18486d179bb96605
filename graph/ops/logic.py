"""Comparisons, tests, selection, and operations on truth values and on bits."""

from typing import ClassVar, Literal

import jax.numpy as jnp
import numpy as np

import pallas_ops

from ..op import Array, Context, OnnxOp
from .arithmetic import Twinned
from .common import widened
from .folding import fold_elementwise, is_symbolic

__all__ = [
    "And",
    "BitShift",
    "BitwiseAnd",
    "BitwiseNot",
    "BitwiseOr",
    "BitwiseXor",
    "Equal",
    "Greater",
    "GreaterOrEqual",
    "IsInf",
    "IsNaN",
    "Less",
    "LessOrEqual",
    "Not",
    "Or",
    "Where",
    "Xor",
]


class Comparison(Twinned):
    """The function that `numpy` and `pallas_ops` both call `function`."""

    differentiable = False
    function: ClassVar[str]

    def apply(self, a: Array, b: Array, *, context: Context) -> Array:
        return self.run(self.compare, getattr(pallas_ops, self.function), context, a, b)

    def compare(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return getattr(np, self.function)(a, b)


class Equal(Comparison):
    """`a == b`, of numbers or of strings."""

    function = "equal"

    def compare(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if is_symbolic(a) or is_symbolic(b):
            # On dimensions `==` is false where it can't tell, whereas an order refuses to guess.
            return np.less_equal(a, b) & np.greater_equal(a, b)
        return super().compare(a, b)


class Greater(Comparison):
    """`a > b`."""

    function = "greater"


class GreaterOrEqual(Comparison):
    """`a >= b`."""

    function = "greater_equal"


class Less(Comparison):
    """`a < b`."""

    function = "less"


class LessOrEqual(Comparison):
    """`a <= b`."""

    function = "less_equal"


class Where(Twinned):
    """`x` where `condition` is true, else `y`."""

    def apply(self, condition: Array, x: Array, y: Array, *, context: Context) -> Array:
        return self.run(np.where, pallas_ops.where, context, condition, x, y)


class Logical(OnnxOp):
    """The function that `numpy` and `jax.numpy` both call `function`."""

    elementwise = folds = True
    differentiable = False
    function: ClassVar[str]

    def run(self, *operands: Array) -> Array:
        return fold_elementwise(getattr(np, self.function), getattr(jnp, self.function), *operands)


class Unary(Logical):
    def apply(self, x: Array) -> Array:
        return self.run(x)


class Binary(Logical):
    def apply(self, a: Array, b: Array) -> Array:
        return self.run(a, b)


class IsNaN(Unary):
    """Whether `x` is NaN."""

    function = "isnan"


class IsInf(OnnxOp):
    """Whether `x` is an infinity of a sign that is asked for."""

    detect_negative: bool = True
    detect_positive: bool = True

    elementwise = True
    differentiable = False

    def apply(self, x: Array) -> Array:
        x = widened(x)  # Some float8 types have no infinity to compare with.
        return (jnp.isneginf(x) & self.detect_negative) | (jnp.isposinf(x) & self.detect_positive)


class Not(Unary):
    """Logical negation."""

    function = "logical_not"


class BitwiseNot(Unary):
    """Flips every bit."""

    function = "invert"


class And(Binary):
    """Logical and."""

    function = "logical_and"


class Or(Binary):
    """Logical or."""

    function = "logical_or"


class Xor(Binary):
    """Logical exclusive or."""

    function = "logical_xor"


class BitwiseAnd(Binary):
    """`a & b`."""

    function = "bitwise_and"


class BitwiseOr(Binary):
    """`a | b`."""

    function = "bitwise_or"


class BitwiseXor(Binary):
    """`a ^ b`."""

    function = "bitwise_xor"


class BitShift(Binary):
    """`a << b` or `a >> b`. A shift that is negative or past the width shifts every bit out."""

    direction: Literal["LEFT", "RIGHT"]

    @property
    def function(self) -> str:  # type: ignore[override]
        return f"{self.direction.lower()}_shift"
