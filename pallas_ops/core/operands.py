"""Checks and promotion for the operands of every op."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

FLOATS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))
INTEGERS = tuple(jnp.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64))
NUMBERS = (*FLOATS, *INTEGERS)
ALL_TYPES = (*NUMBERS, jnp.dtype(bool))


def _dtype_of(x: Any) -> np.dtype:
    return x.dtype if hasattr(x, "dtype") else np.dtype(type(x))


def is_python_number(x: object) -> bool:
    return type(x) in (int, float)  # Not `isinstance`: `np.float64` is a `float` that isn't weak.


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_symbolic(arrays: Any) -> bool:
    """Whether `jax.export` has left a size open in any of a pytree's arrays."""
    return any(jax.export.is_symbolic_dim(n) for x in jax.tree.leaves(arrays) for n in np.shape(x))


def common_type(*operands: Any) -> np.dtype:
    """JAX's standard promotion, which is part of an op's meaning whatever the caller's setting."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*operands)


def float_type(dtype: DTypeLike) -> np.dtype:
    """The type of a true quotient of two `dtype` values."""
    if is_float(dtype):
        return jnp.dtype(dtype)
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype).itemsize == 8 else jnp.float32)


def compute_type(dtype: DTypeLike) -> np.dtype:
    """float32 for the half types, and any other type unchanged."""
    dtype = jnp.dtype(dtype)
    return jnp.dtype(jnp.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def check_dtype(op: str, subject: str, dtype: DTypeLike, allowed: Collection[np.dtype]) -> None:
    if dtype not in allowed:
        choices = ", ".join(map(str, allowed))
        raise TypeError(f"{op}: {subject} has dtype {dtype}, but must have one of {choices}.")


def check_array(op: str, name: str, x: object) -> None:
    if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"{op}: {name} must be an array or a number, but is {x!r:.60}.")


def as_array(op: str, name: str, value: Any, allowed: Collection[np.dtype] = ALL_TYPES) -> Any:
    """A JAX array as it is, and a list or a number as a NumPy array, which narrows nothing."""
    if not isinstance(value, jax.Array):
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
        array = jnp.asarray(value) if is_traced else np.asarray(value)
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            raise TypeError(f"{op}: {name} must be an array of numbers, but is {value!r:.60}.")
        value = array
    check_dtype(op, name, value.dtype, allowed)
    return value


def check(op: str, operands: Mapping[str, Any]) -> None:
    """Raises unless the operands are arrays or numbers of a supported type that broadcast."""
    for name, x in operands.items():
        check_array(op, name, x)
        check_dtype(op, name, _dtype_of(x), ALL_TYPES)
    try:
        jnp.broadcast_shapes(*map(np.shape, operands.values()))
    except ValueError:
        shapes = ", ".join(f"{name} has shape {np.shape(x)}" for name, x in operands.items())
        raise ValueError(f"{op}: {shapes}, and these do not broadcast.") from None


def constant(op: str, name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """A Python number as `dtype`. A float type rounds it; an integer type must have room."""
    try:
        with np.errstate(over="ignore"):
            return np.asarray(float(value) if is_float(dtype) else value, dtype)
    except (OverflowError, ValueError):
        raise ValueError(f"{op}: {name} is {value}, which does not fit in {dtype}.") from None


def typed_number(op: str, name: str, x: Any, dtype: np.dtype) -> Any:
    """A Python number as a `constant`, and an array as it is."""
    return constant(op, name, x, dtype) if is_python_number(x) else x


def promote(
    op: str,
    operands: Mapping[str, ArrayLike],
    allowed: Collection[np.dtype] = NUMBERS,
    *,
    to_float: bool = False,
) -> tuple[list[Any], np.dtype]:
    """The checked operands and their common type, or with `to_float` its `float_type`.

    Only weakly typed operands are cast. The rest are converted as a kernel reads them.
    """
    check(op, operands)
    dtype = common_type(*operands.values())
    check_dtype(op, " with ".join(operands), dtype, allowed)
    dtype = float_type(dtype) if to_float else dtype

    arrays = [typed_number(op, name, x, dtype) for name, x in operands.items()]
    return [x.astype(dtype) if getattr(x, "weak_type", False) else x for x in arrays], dtype


def as_mask(op: str, name: str, mask: Any) -> Any:
    """`mask` in a type that kernels read, and nonzero in the same places."""
    check_array(op, name, mask)
    dtype = _dtype_of(mask)
    if not jnp.issubdtype(dtype, jnp.number) and dtype != jnp.bool:
        raise TypeError(f"{op}: {name} has dtype {dtype}, but must be bool or numeric.")
    # A value on the host is tested there, before JAX can narrow 2**32 or 1e-60 to zero.
    return mask if isinstance(mask, jax.Array) and dtype in ALL_TYPES else mask != 0
