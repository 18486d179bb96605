"""Linear quantisation, and matmuls of quantised tensors."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from ...op import Array, DType, Fixed, OnnxOp, canonical
from ..common import is_integer, widened
from ..maths.division import exact_quotient
from ..tensor.casts import convert

_ROUNDS = contextvars.ContextVar("rounds", default=True)
rounds = _ROUNDS.get


@contextlib.contextmanager
def without_rounding() -> Iterator[None]:
    """Inside, codes are floats that saturate but aren't rounded, so they have gradients."""
    token = _ROUNDS.set(False)
    try:
        yield
    finally:
        _ROUNDS.reset(token)


def less_zero_point(codes: Array, zero_point: Array | None) -> Array:
    """`codes - zero_point` in floats."""
    return widened(codes) if zero_point is None else widened(codes) - widened(zero_point)


def to_codes(x: Array, zero_point: Array, saturate: bool = True) -> Array:
    """`x + zero_point` in the type of `zero_point`. For an integer type, `x` is rounded first."""
    x, shift = widened(x), widened(zero_point)
    if not rounds():
        return _saturated(x + shift, zero_point.dtype)
    if not is_integer(zero_point):  # Adding 0 would lose the sign of -0.0.
        return convert(jnp.where(shift == 0, x, x + shift), zero_point.dtype, saturate)
    limits = jnp.iinfo(zero_point.dtype)
    return jnp.clip(jnp.round(x) + shift, limits.min, limits.max).astype(zero_point.dtype)


def _saturated(x: Array, dtype: np.dtype) -> Array:
    """`x`, with no gradient where it would round to a code outside the range of `dtype`."""
    limits = (jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype)
    is_inside = (x >= float(limits.min) - 0.5) & (x <= float(limits.max) + 0.5)
    return jnp.where(is_inside, x, lax.stop_gradient(x))


class Granular(OnnxOp, abstract=True):
    """An op with a scale and a zero point for the tensor, or each slice or block along `axis`."""

    axis: int = 1
    block_size: int = 0
    output_dtype: DType | None = None

    def spread(self, parameter: Array, x: Array, name: str) -> Array:
        """A scale or a zero point in a form that broadcasts to `x`."""
        if parameter.size == 1:
            return parameter.reshape(())
        axis = normalize_axis_index(self.axis, x.ndim)
        length, after = x.shape[axis], x.shape[axis + 1 :]
        blocks = -(-length // max(self.block_size, 1))
        needed = (*x.shape[:axis], blocks, *after) if self.block_size else (length,)
        if parameter.shape != needed:
            raise ValueError(f"{name} has shape {parameter.shape}, but must be {needed} or ()")
        if not self.block_size:
            return parameter.reshape(length, *[1] * len(after))
        return lax.slice_in_dim(jnp.repeat(parameter, self.block_size, axis), 0, length, axis=axis)


class QuantizeLinear(Granular):
    """`x / scale + zero_point`, rounded and saturated.

    The result has the dtype of `zero_point`, or else `output_dtype`, or else uint8. The division is
    in the dtype `precision`, by default that of `scale`.
    """

    saturate: bool = True
    precision: DType | None = None

    differentiable = False

    def apply(self, x: Array, scale: Fixed, zero_point: Fixed | None = None) -> Array:
        if zero_point is None:
            zero_point = jnp.zeros((), self.output_dtype or np.uint8)
        if rounds() and zero_point.dtype != (self.output_dtype or zero_point.dtype):
            raise TypeError(f"zero_point is {zero_point.dtype}, not {self.output_dtype}")
        is_usable = scale.dtype in (np.float16, jnp.bfloat16, np.float64)
        precision = canonical(self.precision or (scale.dtype if is_usable else np.float32))
        scaled = exact_quotient(x.astype(precision), self.spread(scale, x, "scale"))
        return to_codes(scaled, self.spread(zero_point, x, "zero_point"), self.saturate)


class DequantizeLinear(Granular):
    """`(x - zero_point) * scale`, as `output_dtype`, by default the dtype of `scale`."""

    def apply(self, x: Array, scale: Fixed, zero_point: Fixed | None = None) -> Array:
        zero = None if zero_point is None else self.spread(zero_point, x, "zero_point")
        values = less_zero_point(x, zero) * widened(self.spread(scale, x, "scale"))
        return values.astype(canonical(self.output_dtype or scale.dtype))


class DynamicQuantizeLinear(OnnxOp):
    """`x` as uint8 over its own range, widened to hold 0, and the scale and zero point used."""

    differentiable = False

    def apply(self, x: Array) -> tuple[Array, Array, Array]:
        # The range is a measurement. Its gradient would fall on the two extreme elements alone.
        low, high = lax.stop_gradient((x.min(initial=0), x.max(initial=0)))
        scale = jnp.where(low == high, 1, exact_quotient(high - low, 255))
        zero_point = to_codes(exact_quotient(-low, scale), jnp.uint8(0))
        return to_codes(exact_quotient(x, scale), zero_point), scale, zero_point


def _by_row(parameter: Any) -> Any:
    """A parameter of the left operand, which has one for each row if it has several."""
    if parameter is None or parameter.ndim != 1:
        return parameter
    return parameter[0] if parameter.size == 1 else parameter[:, None]


def _signed(x: Array, zero_point: Array | None) -> tuple[Array, Array | int]:
    """Codes as int8, and the zero point with which they stand for the same numbers."""
    if x.dtype not in (np.int8, np.uint8):
        raise TypeError(f"multiplies int8 or uint8, got {x.dtype}")
    zero = 0 if zero_point is None else zero_point.astype(np.int32)
    return (x, zero) if x.dtype == np.int8 else ((x ^ 128).view(np.int8), zero - 128)


class MatMulInteger(OnnxOp):
    """`(a - a_zero_point) @ (b - b_zero_point)` in int32.

    A zero point is one number, or one for each row of `a` or column of `b`.
    """

    differentiable = False

    def apply(
        self,
        a: Array,
        b: Array,
        a_zero_point: Fixed | None = None,
        b_zero_point: Fixed | None = None,
    ) -> Array:
        if not rounds():
            return less_zero_point(a, _by_row(a_zero_point)) @ less_zero_point(b, b_zero_point)
        vectors = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
        a, a_zero = _signed(a[None] if a.ndim == 1 else a, _by_row(a_zero_point))
        b, b_zero = _signed(b[:, None] if b.ndim == 1 else b, b_zero_point)
        # Expanding the zero points leaves an int8 matmul, several times as fast as an int32 one.
        y = jnp.matmul(a, b, preferred_element_type=np.int32)
        y -= a_zero * b.sum(-2, np.int32, keepdims=True)
        y -= b_zero * (a.astype(np.int32) - a_zero).sum(-1, np.int32, keepdims=True)
        return y.squeeze(vectors)


class QLinearMatMul(OnnxOp):
    """A matmul from quantised operands to a quantised result."""

    differentiable = False

    def apply(
        self,
        a: Array,
        a_scale: Fixed,
        a_zero_point: Fixed,
        b: Array,
        b_scale: Fixed,
        b_zero_point: Fixed,
        y_scale: Fixed,
        y_zero_point: Fixed,
    ) -> Array:
        if is_integer(a) and is_integer(b):
            sums = MatMulInteger().apply(a, b, a_zero_point, b_zero_point)
        else:
            codes = less_zero_point(a, _by_row(a_zero_point)), less_zero_point(b, b_zero_point)
            sums = jnp.matmul(*codes, precision="highest")
        scales = widened(_by_row(a_scale)) * widened(b_scale)
        return to_codes(
            sums * exact_quotient(scales, y_scale.reshape(())), y_zero_point.reshape(())
        )
