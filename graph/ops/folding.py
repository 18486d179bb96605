"""Helpers for ops that also run at trace time, on NumPy arrays and on symbolic dimensions."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..op import Array, OnnxOp, Value, array_module, canonical, concrete, to_device
from ..op.values import is_string, is_symbolic


class FoldingOp(OnnxOp, folds=True, abstract=True):
    """An ONNX operator that also runs at trace time, usually through `fold`."""


def dtype_of(value: Value) -> np.dtype:
    return np.dtype(np.int64) if is_symbolic(value) else value.dtype


def dimensions(sizes: Any) -> np.ndarray:
    """Sizes as a static array: int64, unless one of them is symbolic."""
    array = np.array(sizes, object)
    return array if any(map(jax.export.is_symbolic_dim, array.flat)) else array.astype(np.int64)


def dtype_in(xp: Any, dtype: Any) -> np.dtype:
    """`dtype` as the array module `xp` holds it."""
    return np.dtype(dtype) if xp is np else canonical(dtype)


def fold(function: Callable[..., Any], *values: Value, size: Any = 0) -> Any:
    """`function(xp, *values)`, where `xp` is `numpy` if all values are static, else `jax.numpy`.

    `size` is that of the result, where it can be far larger than the values or be symbolic.
    If `function` fails on symbolic dimensions, recording tries the op again without their values.
    """
    if array_module(*values, size=size) is np:
        return _tidy(function(np, *jax.tree.map(concrete, values)))
    return function(jnp, *map(to_device, values))


def _tidy(result: Any) -> Any:
    """Undoes NumPy's habit of unwrapping 0-d results, and drops `object` where it can."""
    if isinstance(result, tuple):
        return tuple(map(_tidy, result))
    if isinstance(result, str | bytes):
        return np.array(result, object)
    if type(result) is int or jax.export.is_symbolic_dim(result) or is_symbolic(result):
        return dimensions(result)
    return np.asarray(result)


def fold_elementwise(
    on_host: Callable[..., Any],
    on_device: Callable[..., Array],
    *operands: Value,
    mixed: bool = False,
) -> Value:
    """`on_host(*operands)` if they are static and of one dtype, else `on_device(*operands)`.

    Dtypes that differ on the device too are left to JAX, because NumPy promotes them differently,
    unless `mixed` says that `on_host` sees to that.
    """
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    dtypes = {canonical(dtype_of(x)) for x in arrays if x.dtype != bool and not is_string(x)}
    if len(dtypes) > 1 and not mixed:
        return on_device(*map(to_device, operands))
    size = math.prod(jnp.broadcast_shapes(*(x.shape for x in arrays)))
    return fold(lambda xp, *xs: (on_host if xp is np else on_device)(*xs), *operands, size=size)
