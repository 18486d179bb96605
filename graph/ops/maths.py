"""Mathematical functions of one tensor."""

import functools
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..op import Array, Context, OnnxNode, OnnxOp, Op
from ..tensor import Tensor
from .activations import ScalarFormula
from .arithmetic import Div
from .common import widened
from .folding import fold_elementwise

__all__ = [
    "Abs",
    "Acos",
    "Acosh",
    "Asin",
    "Asinh",
    "Atan",
    "AtanOfRatio",
    "Atanh",
    "Ceil",
    "Cos",
    "Cosh",
    "Erf",
    "Exp",
    "Expm1",
    "Floor",
    "Log",
    "Log1p",
    "Neg",
    "Reciprocal",
    "Round",
    "Sign",
    "Sin",
    "Sinh",
    "Sqrt",
    "Tan",
]


class Maths(ScalarFormula, OnnxOp):
    """The function that `numpy` and `jax.numpy` both call `function`."""

    folds = True
    function: ClassVar[str]

    def formula(self, x: Array) -> Array:
        return getattr(jnp, self.function)(x)

    def apply(self, x: Array, *, context: Context) -> Array:
        on_device = functools.partial(super().apply, context=context)
        return fold_elementwise(getattr(np, self.function), on_device, x)


class Abs(Maths):
    """The absolute value."""

    function = "abs"


class Neg(Maths):
    """`-x`."""

    function = "negative"


class Sign(Maths):
    """-1, 0 or 1."""

    function = "sign"


class Ceil(Maths):
    """Rounds up."""

    function = "ceil"


class Floor(Maths):
    """Rounds down."""

    function = "floor"


class Round(Maths):
    """Rounds to the nearest integer, and halves to the even one."""

    function = "round"


class Sqrt(Maths):
    """The square root."""

    function = "sqrt"


class Reciprocal(Maths):
    """`1 / x`."""

    function = "reciprocal"


class Exp(Maths):
    """`e ** x`."""

    function = "exp"


class Expm1(Maths):
    """`e ** x - 1`, exact near 0."""

    function = "expm1"


class Log(Maths):
    """The natural logarithm."""

    function = "log"


class Log1p(Maths):
    """`log(1 + x)`, exact near 0."""

    function = "log1p"


class Sin(Maths):
    """The sine."""

    function = "sin"


class Cos(Maths):
    """The cosine."""

    function = "cos"


class Tan(Maths):
    """The tangent."""

    function = "tan"


class Asin(Maths):
    """The inverse sine."""

    function = "asin"


class Acos(Maths):
    """The inverse cosine."""

    function = "acos"


class Atan(Maths):
    """The inverse tangent."""

    function = "atan"

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        (slope,) = node.inputs
        if type(slope.node.op) is not Div:
            return super().from_onnx(node)
        node.inputs = [Tensor(slope.graph, edge) for edge in slope.node.inputs]
        return AtanOfRatio()


class AtanOfRatio(Op):
    """`atan(y / x)`, which exporters write for `atan2`, and which a loaded `Div` and `Atan` become.

    As with `atan2`, the result is 0 at the origin and the gradient is finite where `x` is 0.
    """

    elementwise = True

    def apply(self, y: Array, x: Array) -> Array:
        dtype = jnp.result_type(y, x, float)
        y, x = widened(y), widened(x)
        at_origin, sign = (y == 0) & (x == 0), jnp.where(jnp.signbit(x), -1, 1)
        angle = jnp.atan2(sign * y, jnp.where(at_origin, 1, sign * x))
        return jnp.where(at_origin, 0, angle).astype(dtype)


class Sinh(Maths):
    """The hyperbolic sine."""

    function = "sinh"


class Cosh(Maths):
    """The hyperbolic cosine."""

    function = "cosh"


class Asinh(Maths):
    """The inverse hyperbolic sine."""

    function = "asinh"


class Acosh(Maths):
    """The inverse hyperbolic cosine."""

    function = "acosh"


class Atanh(Maths):
    """The inverse hyperbolic tangent."""

    function = "atanh"


class Erf(ScalarFormula, OnnxOp):
    """The error function."""

    def formula(self, x: Array) -> Array:
        return lax.erf(widened(x)).astype(x.dtype)
