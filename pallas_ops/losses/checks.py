"""Checks of one argument each. A value that can be read on the host is checked there."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ..core.operands import FLOATS, as_array

Values: TypeAlias = Array | np.ndarray  # On the host, if they can be read there.
Shape: TypeAlias = tuple[int, ...]
Rule: TypeAlias = tuple[str, Callable[[float], bool]]

POSITIVE: Rule = "a finite number above 0", lambda x: 0 < x < math.inf
NON_NEGATIVE: Rule = "a finite number, 0 or more", lambda x: 0 <= x < math.inf
FRACTION: Rule = "from 0 to 1", lambda x: 0 <= x <= 1


def on_host(array: Values) -> Values:
    """A NumPy array if the values can be read now, so that they can be checked."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return array
    return np.asarray(array)


def floats(op: str, name: str, value: ArrayLike, last_axis: str | None = None) -> Array:
    """`value` as a JAX array of floats, with an axis for `last_axis` if that is given."""
    array = jnp.asarray(as_array(op, name, value, FLOATS))
    if last_axis and not array.ndim:
        raise ValueError(f"{op}: {name} has shape (), but needs a last axis for the {last_axis}.")
    return array


def scalar(op: str, name: str, value: ArrayLike, dtype: DTypeLike) -> Array:
    """`value`, which may be traced, as one number of `dtype`."""
    if (array := as_array(op, name, value)).shape:
        raise ValueError(f"{op}: {name} must be a real scalar, but is {array.dtype}{array.shape}.")
    return jnp.asarray(array.astype(dtype))


def constant(op: str, name: str, value: ArrayLike, rule: Rule) -> float:
    """An option that is fixed at trace time."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{op}: {name} must be a constant, but is traced.")
    wanted, is_valid = rule
    if (array := as_array(op, name, value)).shape or not is_valid(float(array)):
        raise ValueError(f"{op}: {name} is {value!r}, but must be {wanted}.")
    return float(array)


def softcap(op: str, value: float | None, name: str = "softcap") -> float | None:
    return None if value is None else constant(op, name, value, POSITIVE)


def float_dtype(op: str, name: str, dtype: DTypeLike | None, default: np.dtype) -> np.dtype:
    try:
        if (found := default if dtype is None else jnp.dtype(dtype)) in FLOATS:
            return jax.dtypes.canonicalize_dtype(found)
    except TypeError:
        pass
    raise TypeError(f"{op}: {name} is {dtype!r}, but must be one of {', '.join(map(str, FLOATS))}.")


def precision(op: str, value: lax.PrecisionLike) -> lax.PrecisionLike:
    try:
        jax.eval_shape(lambda: jnp.dot(jnp.ones(1), jnp.ones(1), precision=value))
    except ValueError as error:
        raise ValueError(f"{op}: precision is {value!r}. {error}") from None
    return value


def chunk_size(op: str, value: int | None) -> int | None:
    if value is not None and not (isinstance(value, numbers.Integral) and value > 0):
        raise ValueError(f"{op}: chunk_size is {value!r}, but must be a positive int.")
    return value and int(value)


def broadcasts(op: str, name: str, shape: Shape, wanted: Shape) -> None:
    """Requires a scalar, or all the axes: with fewer, it is ambiguous which are meant."""
    pairs = zip(shape, wanted, strict=False)
    if len(shape) not in (0, len(wanted)) or any(size not in (1, full) for size, full in pairs):
        hint = " Give it an axis of size 1 wherever it repeats." if len(shape) < len(wanted) else ""
        raise ValueError(f"{op}: {name} has shape {shape}, but this call needs {wanted}.{hint}")


def by_row(op: str, name: str, value: ArrayLike, rows: Shape) -> Values:
    """A scalar, or an array with an entry a row, broadcast to the rows."""
    array = on_host(as_array(op, name, value))
    broadcasts(op, name, array.shape, rows)
    is_traced = isinstance(array, Array) or any(map(jax.export.is_symbolic_dim, rows))
    return (jnp if is_traced else np).broadcast_to(array, rows)


def mean_weights(op: str, name: str, weights: Values) -> None:
    if not isinstance(weights, Array) and (weights < 0).any():
        raise ValueError(
            f"{op}: {name} holds {weights[weights < 0][0]:g}, but a mean divides by the sum of its "
            "weights, so none may be negative. For signed weights, such as advantages, pass a "
            'denominator or reduction="sum".'
        )


def without_gradient(op: str, name: str, value: Array | None) -> Array | None:
    """`value`, which it is an error to differentiate."""
    return _identity(op, name, value) if isinstance(value, jax.core.Tracer) else value


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _identity(op: str, name: str, value: Array) -> Array:
    return value


@_identity.defjvp
def _refuse_gradient(op: str, name: str, *_: object) -> NoReturn:
    raise TypeError(
        f"{op}: {name} is being differentiated, but has no gradient. If that is meant, pass it "
        "through jax.lax.stop_gradient."
    )
