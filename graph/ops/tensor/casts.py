"""Conversions between element types."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...op import STRING, Array, DType, ShapeOnly, TensorType, Value, canonical, concrete
from ...op.limits import current_budget
from ...op.values import is_string, is_symbolic
from ..common import is_float, widened
from ..folding import FoldingOp, dtype_in, dtype_of, fold

RoundMode = Literal["up", "down", "nearest"]

_SMALLEST_SCALE, _LARGEST_SCALE = -127, 127  # The powers of two that float8_e8m0fnu holds.


def convert(x: Value, to: np.dtype, saturate: bool = True, round_mode: RoundMode = "up") -> Value:
    """`x` as dtype `to`, by ONNX's rules."""
    if is_symbolic(x) and canonical(to) == canonical(np.int64):
        return x
    if is_string(x):
        return x if to == STRING else convert(_parse(x, to), to, saturate, round_mode)
    if to == STRING:
        current_budget().spend_on_strings(elements=concrete(x).size, new=np.size(x))
        return _spell(concrete(x))

    def numbers(xp: Any, x: Value) -> Value:
        x = xp.asarray(x)
        if xp is jnp and to.name.startswith("float6_"):
            raise TypeError(f"XLA has no {to} arrays, so only constants can be converted to it")
        if to.name == "float8_e8m0fnu":
            return _power_of_two(xp, widened(x), saturate, round_mode).view(to)
        if to.name.startswith("float8") and saturate:
            largest = float(jnp.finfo(to).max)
            return xp.clip(widened(x), -largest, largest).astype(to)
        if jnp.issubdtype(to, jnp.integer) and jnp.iinfo(to).bits < 8:
            # XLA would clamp. As in NumPy, an integer wraps and a float out of range gives 0.
            whole = x.astype(np.int32)
            fits = (whole >= jnp.iinfo(to).min) & (whole <= jnp.iinfo(to).max)
            return (xp.where(fits, whole, 0) if is_float(x) else whole).astype(to)
        if xp is np and is_float(x) and to.kind in "iu":
            return _saturated(x.astype(np.float64), to)
        if xp is np and "V" in (x.dtype.kind, to.kind):
            x = x.astype(np.float64)  # NumPy has no direct casts among the narrow types.
        return x.astype(dtype_in(xp, to))

    return fold(numbers, x)


def _saturated(x: np.ndarray, to: np.dtype) -> np.ndarray:
    """Floats as integers by XLA's rule, where NumPy has none: NaN is 0, and the rest clamps."""
    limits, on_device = np.iinfo(to), np.iinfo(canonical(to))
    below, above = x < limits.min, x >= float(limits.max + 1)
    whole = np.where(below | above | np.isnan(x), 0, x).astype(to)
    return np.where(below, to.type(on_device.min), np.where(above, to.type(on_device.max), whole))


def _power_of_two(xp: Any, x: Value, saturate: bool, round_mode: RoundMode) -> Value:
    """The byte that stands for `x`, rounded to a power of two, in float8_e8m0fnu."""
    fraction, exponent = xp.frexp(xp.abs(x))
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    exponent = xp.where(x == 0, _SMALLEST_SCALE - 1, exponent - 1 + rounds_up)
    exponent = xp.where(xp.isinf(x), _LARGEST_SCALE + 1, exponent)
    nearest = xp.clip(exponent, _SMALLEST_SCALE, _LARGEST_SCALE)
    valid = ~xp.isnan(x) & ((exponent == nearest) | saturate)
    return xp.where(valid, nearest - _SMALLEST_SCALE, 0xFF).astype(np.uint8)


def _parse(texts: np.ndarray, to: np.dtype) -> np.ndarray:
    def whole(text: str) -> int:
        try:
            return int(text)  # Not by way of a float, which would round it.
        except ValueError:
            return int(float(text))

    exact = to.kind in "iu"
    numbers = [whole(text) if exact else float(text) for text in texts.flat]
    return np.array(numbers, to if exact else np.float64).reshape(texts.shape)


def _spell(x: np.ndarray) -> np.ndarray:
    if is_float(x):
        special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
        texts = [np.format_float_positional(number, trim="-") for number in widened(x).flat]
        texts = [special.get(text, text) for text in texts]
    else:
        texts = [str(int(number)) for number in x.flat]
    return np.array(texts, STRING).reshape(x.shape)


def _with_strings(x: TensorType, to: np.dtype | None) -> Any:
    """Strings can't be traced, so their shape rule is written out."""
    if x.dtype is None or to is None or STRING not in (x.dtype, to):
        return NotImplemented
    return TensorType(x.shape, to if to == STRING else canonical(to))


class Cast(FoldingOp):
    """`x` as dtype `to`, which may be a float8, 4-bit or 2-bit type, or `"string"`.

    With `saturate`, what is too large for a float8 type becomes its largest value. `round_mode` is
    for float8_e8m0fnu, which holds only powers of two.
    """

    to: DType
    saturate: bool = True
    round_mode: RoundMode = "up"

    elementwise = True

    def infer(self, x: TensorType) -> Any:
        return _with_strings(x, self.to)

    def apply(self, x: Array) -> Array:
        return convert(x, self.to, self.saturate, self.round_mode)


class CastLike(FoldingOp):
    """`Cast` to the dtype of `target`."""

    saturate: bool = True
    round_mode: RoundMode = "up"

    def infer(self, x: TensorType, target: TensorType) -> Any:
        return _with_strings(x, target.dtype)

    def apply(self, x: Array, target: ShapeOnly) -> Array:
        return convert(x, dtype_of(target), self.saturate, self.round_mode)


class BitCast(FoldingOp):
    """The bits of `x`, read as dtype `to` of the same width."""

    to: DType

    elementwise = True
    differentiable = False

    def apply(self, x: Array) -> Array:
        def reinterpret(xp: Any, x: Value) -> Value:
            x = xp.asarray(x)
            if dtype_in(xp, self.to) != self.to:
                raise TypeError(f"the bits of {self.to} need jax_enable_x64")
            if _bits(x.dtype) != _bits(self.to):
                raise TypeError(f"{x.dtype} and {self.to} differ in width")
            if xp is np or bool in (x.dtype, self.to) or "c" in (x.dtype.kind, self.to.kind):
                return x.view(self.to)
            return lax.bitcast_convert_type(x, self.to)

        return fold(reinterpret, x)


def _bits(dtype: np.dtype) -> int:
    if dtype.kind != "V":
        return 8 * dtype.itemsize
    return (jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype).bits
