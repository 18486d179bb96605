"""Selection by a mask, through the masked kernels, and Python's indexing."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops

from ...op import Array, Context, MaybeStatic, Op, TensorType, concrete, is_static, to_device


class MaskedFill(Op):
    """`value` where `mask` is true, else `x`. The input `value` overrides the field."""

    value: int | float | None = None

    elementwise = True
    has_kernel = True

    def apply(self, x: Array, mask: Array, value: MaybeStatic = None, *, context: Context) -> Array:
        fill = self.value if value is None else value
        if fill is None:
            raise ValueError("needs a value, as its field or as its third input")
        if isinstance(fill, np.ndarray):
            fill = to_device(fill) if fill.ndim else fill.item()
        implementation = context.implementation or "reference"
        return pallas_ops.masked_fill(x, mask, fill, implementation=implementation)


class MaskedSelect(Op):
    """The elements of `x` where `mask` is true, as a vector in row-major order.

    With `size`, it is padded with `fill_value` or cut to that length. Without, the length comes
    from the mask, so the node runs between jitted segments unless the mask is a constant.
    """

    size: int | None = None
    fill_value: int | float = 0

    has_kernel = True

    def apply(self, x: Array, mask: MaybeStatic, *, context: Context) -> Array:
        size = self.size
        if size is None and (is_static(mask) or isinstance(mask, jax.core.Tracer)):
            mask = concrete(mask)
            shape = np.broadcast_shapes(x.shape, mask.shape)
            size = int(np.count_nonzero(np.broadcast_to(mask, shape)))
        return pallas_ops.masked_select(
            x, mask, size=size, fill_value=self.fill_value, implementation=context.implementation
        )

    def infer(self, x: TensorType, mask: TensorType) -> Any:
        if self.size is not None or mask.value is not None:
            return NotImplemented
        # Sizes that are not known are taken to fit.
        known = (
            [size if isinstance(size, int) else 1 for size in t.shape or ()] for t in (x, mask)
        )
        jnp.broadcast_shapes(*map(tuple, known))
        return TensorType((None,), x.dtype)


class MaskedScatter(Op):
    """`x` with its k-th true position set to the k-th element of `source`."""

    has_kernel = True

    def apply(self, x: Array, mask: MaybeStatic, source: Array, *, context: Context) -> Array:
        return pallas_ops.masked_scatter(x, mask, source, implementation=context.implementation)


class Index(Op):
    """`x[key]`, as in NumPy. Each `Index.ARRAY` in `key` stands for the next input.

    A constant index that is out of range is an error. One that comes from data is clamped, as
    elsewhere in JAX. A mask that comes from data is read between jitted segments.
    """

    key: tuple[Any, ...]

    ARRAY: ClassVar[str] = "array"
    folds = True

    def validate(self) -> None:
        for part in self.key:
            bounds = (part.start, part.stop, part.step) if isinstance(part, slice) else (part,)
            if part not in (..., self.ARRAY) and not all(
                isinstance(bound, int | np.integer | None) for bound in bounds
            ):
                raise ValueError(f"can't index with {part!r}; ops.Slice takes symbolic bounds.")

    def apply(self, x: Array, *arrays: MaybeStatic) -> Array:
        supply = (concrete(array) if array.dtype == bool else array for array in arrays)
        key = tuple(next(supply) if part == self.ARRAY else part for part in self.key)
        _check_bounds(x.shape, key)
        return x[key] if all(map(is_static, arrays)) else to_device(x)[key]

    def infer(self, x: TensorType, *arrays: TensorType) -> Any:
        mask = arrays[0] if self.key == (self.ARRAY,) else TensorType()
        if mask.dtype != bool or mask.value is not None or not mask.shape or not x.shape:
            return NotImplemented
        return TensorType((None, *x.shape[len(mask.shape) :]), x.dtype)


def _check_bounds(shape: tuple[Any, ...], key: tuple[Any, ...]) -> None:
    """Refuses the constant indices that JAX would clamp."""
    spans = [
        0 if part is None or part is ... else part.ndim if _is_mask(part) else 1 for part in key
    ]
    axis = 0
    for part, span in zip(key, spans, strict=True):
        if is_static(part) and not _is_mask(part) and isinstance(size := shape[axis], int):
            for index in np.ravel(part).tolist():
                if isinstance(index, int) and not -size <= index < size:
                    raise IndexError(f"index {index} is out of bounds for axis {axis}")
        axis += len(shape) - sum(spans) if part is ... else span


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool
