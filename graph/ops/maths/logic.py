"""Comparisons, tests, selection, and operations on truth values and on bits."""

from typing import Literal

import jax.numpy as jnp
import numpy as np

import pallas_ops

from ...op import Array, Context, OnnxOp
from ...op.values import is_symbolic
from ..common import widened
from ..elementwise import Binary, Elementwise


class _Comparison(Binary):
    differentiable = False


class Equal(_Comparison):
    """`a == b`, of numbers or of strings."""

    function = pallas_ops.equal

    def on_host(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if is_symbolic(a) or is_symbolic(b):
            # On symbolic sizes `==` is false where JAX can't tell, but `<=` raises an error.
            return np.less_equal(a, b) & np.greater_equal(a, b)
        return np.equal(a, b)


class Greater(_Comparison, function=pallas_ops.greater, numpy_name="greater"):
    """`a > b`."""


class GreaterOrEqual(_Comparison, function=pallas_ops.greater_equal, numpy_name="greater_equal"):
    """`a >= b`."""


class Less(_Comparison, function=pallas_ops.less, numpy_name="less"):
    """`a < b`."""


class LessOrEqual(_Comparison, function=pallas_ops.less_equal, numpy_name="less_equal"):
    """`a <= b`."""


class Where(Elementwise, OnnxOp):
    """`x` where `condition` is true, else `y`."""

    function, numpy_name = pallas_ops.where, "where"

    def apply(self, condition: Array, x: Array, y: Array, *, context: Context) -> Array:
        return self.compute(context, condition, x, y)


class _Logic(Elementwise, OnnxOp):
    has_kernel = differentiable = False


class IsNaN(_Logic, numpy_name="isnan"):
    """Whether `x` is NaN."""


class IsInf(OnnxOp):
    """Whether `x` is an infinity of a sign that is asked for."""

    detect_negative: bool = True
    detect_positive: bool = True

    elementwise = True
    differentiable = False

    def apply(self, x: Array) -> Array:
        x = widened(x)  # Some float8 types have no infinity to compare with.
        return (jnp.isneginf(x) & self.detect_negative) | (jnp.isposinf(x) & self.detect_positive)


class Not(_Logic, numpy_name="logical_not"):
    """The logical negation of booleans."""


class BitwiseNot(_Logic, numpy_name="invert"):
    """`~x`: flips every bit of integers."""


class And(_Logic, Binary, numpy_name="logical_and"):
    """The logical and of booleans that broadcast."""


class Or(_Logic, Binary, numpy_name="logical_or"):
    """The logical or of booleans that broadcast."""


class Xor(_Logic, Binary, numpy_name="logical_xor"):
    """The exclusive or of booleans that broadcast."""


class BitwiseAnd(_Logic, Binary, numpy_name="bitwise_and"):
    """`a & b`."""


class BitwiseOr(_Logic, Binary, numpy_name="bitwise_or"):
    """`a | b`."""


class BitwiseXor(_Logic, Binary, numpy_name="bitwise_xor"):
    """`a ^ b`."""


class BitShift(_Logic, Binary):
    """`a << b` or `a >> b`. A shift that is negative or past the width shifts every bit out."""

    direction: Literal["LEFT", "RIGHT"]

    @property
    def numpy_name(self) -> str:
        return f"{self.direction.lower()}_shift"
