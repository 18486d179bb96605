"""Mathematical functions of one tensor."""

from typing import ClassVar

from jax import lax

from ..op import Array, OnnxOp
from .common import widened
from .folding import fold

__all__ = [
    "Abs",
    "Acos",
    "Acosh",
    "Asin",
    "Asinh",
    "Atan",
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


class Unary(OnnxOp):
    """The function that `numpy` and `jax.numpy` both call `function`."""

    elementwise = folds = True
    function: ClassVar[str]

    def apply(self, x: Array) -> Array:
        return fold(lambda xp, x: getattr(xp, self.function)(x), x)


class Abs(Unary):
    """The absolute value."""

    function = "abs"


class Neg(Unary):
    """`-x`."""

    function = "negative"


class Sign(Unary):
    """-1, 0 or 1."""

    function = "sign"


class Ceil(Unary):
    """Rounds up."""

    function = "ceil"


class Floor(Unary):
    """Rounds down."""

    function = "floor"


class Round(Unary):
    """Rounds to the nearest integer, and halves to the even one."""

    function = "round"


class Sqrt(Unary):
    """The square root."""

    function = "sqrt"


class Reciprocal(Unary):
    """`1 / x`."""

    function = "reciprocal"


class Exp(Unary):
    """`e ** x`."""

    function = "exp"


class Expm1(Unary):
    """`e ** x - 1`, exact near 0."""

    function = "expm1"


class Log(Unary):
    """The natural logarithm."""

    function = "log"


class Log1p(Unary):
    """`log(1 + x)`, exact near 0."""

    function = "log1p"


class Sin(Unary):
    """The sine."""

    function = "sin"


class Cos(Unary):
    """The cosine."""

    function = "cos"


class Tan(Unary):
    """The tangent."""

    function = "tan"


class Asin(Unary):
    """The inverse sine."""

    function = "asin"


class Acos(Unary):
    """The inverse cosine."""

    function = "acos"


class Atan(Unary):
    """The inverse tangent."""

    function = "atan"


class Sinh(Unary):
    """The hyperbolic sine."""

    function = "sinh"


class Cosh(Unary):
    """The hyperbolic cosine."""

    function = "cosh"


class Asinh(Unary):
    """The inverse hyperbolic sine."""

    function = "asinh"


class Acosh(Unary):
    """The inverse hyperbolic cosine."""

    function = "acosh"


class Atanh(Unary):
    """The inverse hyperbolic tangent."""

    function = "atanh"


class Erf(OnnxOp):
    """The error function."""

    elementwise = True

    def apply(self, x: Array) -> Array:
        return lax.erf(widened(x)).astype(x.dtype)
