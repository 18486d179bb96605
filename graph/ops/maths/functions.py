"""Mathematical functions of one tensor."""

import jax.numpy as jnp
from jax import lax

from ...ir import Tensor
from ...op import Array, OnnxNode, OnnxOp, OnnxValue, OnnxWriter, Op
from ..common import magnitude, widened
from ..elementwise import Elementwise
from .arithmetic import Div


class Abs(Elementwise, OnnxOp, numpy_name="abs"):
    """The absolute value. Its gradient at 0 is 0."""

    def formula(self, x: Array) -> Array:
        return magnitude(x)


class Neg(Elementwise, OnnxOp, numpy_name="negative"):
    """`-x`."""


class Sign(Elementwise, OnnxOp, numpy_name="sign"):
    """The sign of each element: -1, 0 or 1."""


class Ceil(Elementwise, OnnxOp, numpy_name="ceil"):
    """Rounds each element up to an integer."""


class Floor(Elementwise, OnnxOp, numpy_name="floor"):
    """Rounds each element down to an integer."""


class Round(Elementwise, OnnxOp, numpy_name="round"):
    """Rounds to the nearest integer, and halves to the even one."""


class Sqrt(Elementwise, OnnxOp, numpy_name="sqrt"):
    """The square root."""


class Reciprocal(Elementwise, OnnxOp, numpy_name="reciprocal"):
    """`1 / x`."""


class Exp(Elementwise, OnnxOp, numpy_name="exp"):
    """`e ** x`."""


class Expm1(Elementwise, OnnxOp, numpy_name="expm1"):
    """`e ** x - 1`, exact near 0."""

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return w.Where(w.Abs(x) < 1, w.Tanh(x / 2.0) * (w.Exp(x) + 1), w.Exp(x) - 1)


class Log(Elementwise, OnnxOp, numpy_name="log"):
    """The natural logarithm."""


class Log1p(Elementwise, OnnxOp, numpy_name="log1p"):
    """`log(1 + x)`, exact near 0."""

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        total = 1.0 + x  # The quotient undoes this rounding (Goldberg 1991, theorem 4).
        is_exact = w.Equal(total, 1.0) | w.Equal(x, jnp.inf)
        return w.Where(is_exact, x, w.Log(total) * (x / (total - 1)))


class Sin(Elementwise, OnnxOp, numpy_name="sin"):
    """The sine."""


class Cos(Elementwise, OnnxOp, numpy_name="cos"):
    """The cosine."""


class Tan(Elementwise, OnnxOp, numpy_name="tan"):
    """The tangent."""


class Asin(Elementwise, OnnxOp, numpy_name="asin"):
    """The inverse sine."""


class Acos(Elementwise, OnnxOp, numpy_name="acos"):
    """The inverse cosine."""


class Atan(Elementwise, OnnxOp):
    """The inverse tangent."""

    numpy_name = "atan"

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

    def to_onnx(self, w: OnnxWriter, y: OnnxValue, x: OnnxValue) -> OnnxValue:
        return w.Where(w.Equal(y, 0) & w.Equal(x, 0), 0, w.Atan(y / x))


class Sinh(Elementwise, OnnxOp, numpy_name="sinh"):
    """The hyperbolic sine."""


class Cosh(Elementwise, OnnxOp, numpy_name="cosh"):
    """The hyperbolic cosine."""


class Asinh(Elementwise, OnnxOp, numpy_name="asinh"):
    """The inverse hyperbolic sine."""


class Acosh(Elementwise, OnnxOp, numpy_name="acosh"):
    """The inverse hyperbolic cosine."""


class Atanh(Elementwise, OnnxOp, numpy_name="atanh"):
    """The inverse hyperbolic tangent."""


class Erf(Elementwise, OnnxOp):
    """The error function."""

    def formula(self, x: Array) -> Array:
        return lax.erf(widened(x)).astype(x.dtype)
