"""Ops that make a tensor from sizes or a pattern."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ...op import Array, DType, OnnxOp, ShapeOnly, Static, Value, array_module, canonical
from ...op.limits import current_budget, extent
from ...op.values import is_string, narrow
from ..common import integers, is_float, scalar, widened
from ..folding import FoldingOp, dtype_in, dtype_of, fold


class ConstantOfShape(FoldingOp):
    """A tensor of the given shape, filled with `value`. `dtype` is by default that of `value`."""

    value: np.ndarray | None = None
    dtype: DType | None = None

    differentiable = False

    def __post_init__(self) -> None:
        if self.dtype is None and isinstance(self.value, float | None):
            object.__setattr__(self, "dtype", np.float32)
        super().__post_init__()

    def validate(self) -> None:
        if self.value is not None and self.value.size != 1:
            raise ValueError(f"value must be one number, got shape {self.value.shape}.")

    def apply(self, shape: Static) -> Array:
        sizes = integers(shape, "shape")
        if any(size < 0 for size in sizes):
            raise ValueError(f"shape {sizes} has a negative size")
        value = np.array(0 if self.value is None else self.value, self.dtype).reshape(())
        if is_string(value):
            current_budget().spend_on_strings(elements=extent(sizes))
        return fold(lambda xp, value: xp.full(sizes, value), value, size=math.prod(sizes))


class Range(FoldingOp):
    """`start`, `start + delta` and so on, short of `limit`. Half types count in float32."""

    onnx_renames: ClassVar = {"stash_type": None}
    differentiable = False

    def apply(self, start: Static, limit: Static, delta: Static | None = None) -> Array:
        bounds = [start, limit, np.ones((), dtype_of(start)) if delta is None else delta]
        first, end, step = map(scalar, bounds, ("start", "limit", "delta"))
        if step == 0:
            raise ValueError("delta is 0")
        floats = [bound for bound in bounds if is_float(bound)]
        dtype = dtype_of(floats[0] if floats else start)
        if floats:
            count = max(math.ceil((end - first) / step), 0)
            bounds = [widened(np.array(value, dtype)) for value in (first, step)]
        else:
            count = jax.core.max_dim(-((first - end) // step), 0)
            bounds = [bounds[0].reshape(()), bounds[2].reshape(())]
            if isinstance(count, int) and array_module(size=count) is jnp:
                narrow(np.array(first + (count - 1) * step))  # Raises if the last value overflows.

        def steps(xp: Any, first: Value, step: Value) -> Value:
            values = first + xp.arange(count, dtype=dtype_of(first)) * step
            return values if values.dtype == object else values.astype(dtype_in(xp, dtype))

        return fold(steps, *bounds, size=count)


class EyeLike(OnnxOp):
    """A matrix with ones on diagonal `k`, in the shape of `x` and by default its dtype."""

    dtype: DType | None = None
    k: int = 0

    differentiable = False

    def apply(self, x: ShapeOnly) -> Array:
        if x.ndim != 2:
            raise ValueError("x must be a matrix")
        return (_diagonals(jnp, x) == self.k).astype(canonical(self.dtype or x.dtype))


def _diagonals(xp: Any, x: Value) -> Value:
    """The diagonal that each element of a matrix lies on."""
    return xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]


class Trilu(FoldingOp):
    """The upper or lower triangle of each matrix, from diagonal `k` on, and zeros elsewhere."""

    upper: bool = True

    def apply(self, x: Array, k: Array | None = None) -> Array:
        if np.ndim(x) < 2:
            raise ValueError("x must have at least two axes")

        def triangle(xp: Any, x: Value, k: Value) -> Value:
            beyond = _diagonals(xp, x) - (0 if k is None else xp.reshape(k, ()))
            return xp.where(beyond >= 0 if self.upper else beyond <= 0, x, xp.zeros_like(x))

        return fold(triangle, x, k)


class OneHot(OnnxOp):
    """`values[1]` at each index along a new `axis` of size `depth`, and `values[0]` elsewhere.

    `values` is by default `[0.0, 1.0]`. An index outside `[-depth, depth)` selects nothing.
    """

    axis: int = -1

    def apply(self, indices: Array, depth: Static, values: Array | None = None) -> Array:
        classes = scalar(depth.astype(np.int64) if is_float(depth) else depth, "depth")
        pair = np.arange(2, dtype=np.float32) if values is None else values.reshape(2)
        if classes < 1:
            raise ValueError(f"depth must be positive, got {classes}")
        if is_string(pair):
            current_budget().spend_on_strings(elements=extent((*indices.shape, classes)))

        def encode(xp: Any, indices: Value, values: Value) -> Value:
            indices = indices.astype(int)[..., None]
            hot = xp.where(indices < 0, indices + classes, indices) == xp.arange(classes)
            return xp.moveaxis(xp.where(hot, values[1:], values[:1]), -1, self.axis)

        return fold(encode, indices, pair)
