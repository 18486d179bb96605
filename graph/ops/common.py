"""Checks and conversions that ops of many families share."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from ..op import Array, Value
from .folding import dtype_of


def first(results: tuple[Value, ...], count: int) -> Value:
    """The first `count` results, or the first alone."""
    if not 1 <= count <= len(results):
        raise ValueError(f"num_outputs must be from 1 to {len(results)}, got {count}")
    return results[:count] if count > 1 else results[0]


def is_float(x: Value) -> bool:
    return jnp.issubdtype(dtype_of(x), jnp.floating)


def is_integer(x: Value) -> bool:
    return jnp.issubdtype(dtype_of(x), jnp.integer)


def require_positive(**counts: float) -> None:
    for name, count in counts.items():
        if count <= 0:
            raise ValueError(f"{name} must be positive, got {count}.")


def require_float(x: Value) -> None:
    if not is_float(x):
        raise TypeError(f"needs a floating-point input, got {x.dtype}")


def require_shape(name: str, x: Value | None, shape: tuple[Any, ...]) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} has shape {x.shape}, but needs {shape}")


def widened(x: Value) -> Value:
    """`x` as float32, unless it is float64."""
    return x if x.dtype == np.float64 else x.astype(np.float32)


def magnitude(x: Value) -> Value:
    """`abs(x)`, with PyTorch's gradient of 0 at 0, where JAX's is 1."""
    if isinstance(x, np.ndarray):
        return np.abs(x)
    return jnp.where(x == 0, 0, jnp.abs(x)) if is_float(x) else jnp.abs(x)


def keeping_nan(extreme: Value, x: Value, axes: Any) -> Value:
    """The maximum or minimum of `x` over `axes`, with the NaNs that XLA drops from long rows."""
    if not is_float(x) or isinstance(x, np.ndarray):
        return extreme
    return jnp.where(jnp.isnan(x).any(axes).reshape(extreme.shape), jnp.nan, extreme)


def position_of(extreme: Literal["max", "min"], x: Array, axis: int) -> Array:
    """`jnp.argmax` or `jnp.argmin`, which don't compile for 64-bit values while x64 is off."""
    if x.dtype.itemsize < 8:
        return getattr(jnp, f"arg{extreme}")(x, axis)
    best = keeping_nan(getattr(x, extreme)(axis, keepdims=True), x, axis)
    is_extreme = (x == best) | jnp.isnan(x)
    return lax.argmax(is_extreme, normalize_axis_index(axis, x.ndim), np.int32).astype(int)


def scalar(value: np.ndarray, name: str) -> Any:
    """The one element of a static input."""
    if value.size != 1:
        raise ValueError(f"{name} must be one number, got shape {value.shape}")
    return value.item()


def integers(value: np.ndarray, name: str) -> list[Any]:
    """The elements of a static input that lists sizes or axes."""
    if value.ndim > 1 or not (is_integer(value) or value.size == 0):
        raise ValueError(f"{name} must be a list of integers, got {value.tolist()}")
    return value.reshape(-1).tolist()


def given_axes(field: int | tuple[int, ...] | None, value: np.ndarray | None) -> list[int] | None:
    """Axes, which older opsets hold in an attribute and newer ones in an input."""
    if field is not None and value is not None:
        raise ValueError("axes is given both to the constructor and as an input")
    axes = value if field is None else np.array(field)
    return None if axes is None else integers(axes, "axes")
