"""Ops that find elements: the extreme, the nonzero, the distinct and the selected ones.

The result of `NonZero`, `Unique` and `Compress` has a size that depends on data, so they run
between jitted segments. Given a `size` they are jittable: the result is cut to that size, or
padded to it with `fill_value`.
"""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from ...op import Array, MaybeStatic, OnnxOp, Static
from ...op.values import TensorType, Value, canonical, concrete
from ..common import is_float, position_of, scalar
from ..folding import FoldingOp, fold


class ArgExtreme(FoldingOp, abstract=True):
    """The index of an extreme along `axis`: the first on a tie, or the last."""

    axis: int = 0
    keepdims: bool = True
    select_last_index: bool = False

    differentiable = False
    extreme: ClassVar[Literal["max", "min"]]

    def apply(self, x: Array) -> Array:
        def search(xp: Any, x: Value) -> Value:
            x = xp.flip(x, self.axis) if self.select_last_index else x
            if xp is np:
                found = getattr(np, f"arg{self.extreme}")(x, self.axis)
            else:
                found = position_of(self.extreme, x, self.axis)
            found = xp.expand_dims(found, self.axis) if self.keepdims else found
            return x.shape[self.axis] - 1 - found if self.select_last_index else found

        return fold(search, x)


class ArgMax(ArgExtreme, extreme="max"):
    """The index of the maximum along `axis`: the first, or with `select_last_index` the last."""


class ArgMin(ArgExtreme, extreme="min"):
    """The index of the minimum along `axis`: the first, or with `select_last_index` the last."""


class TopK(OnnxOp):
    """The `k` largest or smallest elements along `axis`, and their indices.

    They are always in order, and on a tie the lower index comes first.
    """

    axis: int = -1
    largest: bool = True
    sorted: bool = True

    onnx_inputs: ClassVar = {"k": np.int64}

    def infer(self, x: TensorType, k: TensorType) -> Any:
        if k.value is not None:
            return NotImplemented
        values = _resized(x, self.axis)
        return values, TensorType(values.shape, canonical(np.int64))

    def apply(self, x: Array, k: Static) -> tuple[Array, Array]:
        rows = jnp.moveaxis(x, self.axis, -1)
        keys = lax.stop_gradient(rows)
        if not self.largest:
            keys = -keys if is_float(x) else ~keys
        # XLA would put 0.0 before -0.0, although they tie.
        _, indices = lax.top_k(jnp.where(keys == 0, 0, keys), scalar(k, "k"))
        indices = jnp.moveaxis(indices, -1, self.axis).astype(int)
        return jnp.take_along_axis(x, indices, self.axis), indices


class DataSized(OnnxOp, abstract=True):
    """An op whose result has a size that depends on data, unless `size` is set."""

    _: KW_ONLY
    size: int | None = None
    fill_value: int | float = 0

    host = True

    def validate(self) -> None:
        if self.size is not None and self.size < 0:
            raise ValueError(f"size can't be negative, got {self.size}.")


def _with_length(shape: tuple[Any, ...], axis: int, length: int | None) -> tuple[Any, ...]:
    axis = normalize_axis_index(axis, len(shape))
    return (*shape[:axis], length, *shape[axis + 1 :])


def _resized(x: TensorType, axis: int | None) -> TensorType:
    """The type of a selection of the slices of `x` along `axis`, or of its elements."""
    if axis is None or x.shape is None:
        return TensorType((None,) if axis is None else None, x.dtype)
    return TensorType(_with_length(x.shape, axis, None), x.dtype)


class NonZero(DataSized):
    """The indices of the elements that are not zero, as `[rank, count]`.

    With `size` it is jittable: the result is cut to that count, or padded with `fill_value`.
    """

    folds = True
    differentiable = False

    def infer(self, x: TensorType) -> Any:
        if self.size is not None or x.value is not None:
            return NotImplemented
        rank = None if x.shape is None else max(len(x.shape), 1)
        return TensorType((rank, None), canonical(np.int64))

    def apply(self, x: Array) -> Value:
        if self.size is None:
            return np.array(np.nonzero(np.atleast_1d(concrete(x))), np.int64)
        x = jnp.atleast_1d(x)
        return jnp.stack(jnp.nonzero(x, size=self.size, fill_value=self.fill_value))


class Compress(DataSized):
    """The slices of `x` along `axis` where `condition` is true; by default, its elements.

    `condition` may be shorter than the axis.
    """

    axis: int | None = None

    @property
    def runs_on_host(self) -> bool:
        return False  # Only `condition` has to be known, so `x` keeps its gradient.

    def infer(self, x: TensorType, condition: TensorType) -> Any:
        if self.size is not None or condition.value is not None:
            return NotImplemented
        return _resized(x, self.axis)

    def apply(self, x: Array, condition: MaybeStatic) -> Value:
        if condition.ndim != 1:
            raise ValueError("condition must have one axis")
        x, axis = (x.ravel(), 0) if self.axis is None else (x, self.axis)
        length = x.shape[normalize_axis_index(axis, x.ndim)]
        if self.size is not None:
            kept: Value = jnp.flatnonzero(condition, size=self.size, fill_value=length)
            filling = jnp.full(_with_length(x.shape, axis, 1), self.fill_value, x.dtype)
            return jnp.concatenate([x, filling], axis).take(kept, axis, mode="clip")
        kept = np.flatnonzero(concrete(condition))
        if kept.size and kept[-1] >= length:
            raise ValueError(f"condition selects index {kept[-1]} of a length of {length}")
        return x.take(kept, axis)


class Unique(DataSized):
    """The distinct elements of `x`, or its distinct slices along `axis`.

    They are `sorted`, or else in the order in which they first appear. The other results are the
    index in `x` where each first appears, the index among them of each element of `x`, and their
    counts. Padding has a count of 0.
    """

    axis: int | None = None
    sorted: bool = True

    differentiable = False

    def infer(self, x: TensorType) -> Any:
        if self.size is not None:
            return NotImplemented
        length = None
        if x.shape is not None and None not in x.shape:
            length = math.prod(x.shape) if self.axis is None else x.shape[self.axis]
        index = canonical(np.int64)
        return _resized(x, self.axis), *(TensorType((n,), index) for n in (None, length, None))

    def apply(self, x: Array) -> tuple[Value, ...]:
        xp: Any = np if self.size is None else jnp
        options: dict[str, Any] = {"axis": self.axis}
        if self.size is not None:
            # Finds every value before cutting to `size`, because `sorted=False` reorders them.
            total = x.size if self.axis is None else x.shape[self.axis]
            options.update(size=max(total, self.size), fill_value=self.fill_value)
        values, firsts, inverse, counts = xp.unique(
            x, return_index=True, return_inverse=True, return_counts=True, **options
        )
        order = xp.arange(len(counts)) if self.sorted else xp.lexsort((firsts, counts == 0))
        kept = order[: self.size]
        inverse = xp.argsort(order)[inverse.ravel()]
        firsts = xp.where(counts == 0, 0, firsts)
        return values.take(kept, self.axis or 0), firsts[kept], inverse, counts[kept]
