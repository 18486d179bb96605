"""Selection by a mask, through the masked kernels, and Python's indexing."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops

from ..op import Array, Context, MaybeStatic, Op, TensorType, concrete, is_static, to_device

__all__ = ["Index", "MaskedFill", "MaskedScatter", "MaskedSelect"]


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
    from the mask, so the node runs between jitted stretches unless the mask is a constant.
    """

    size: int | None = None
    fill_value: int | float = 0

    has_kernel = True

    def apply(self, x: Array, mask: MaybeStatic, *, context: Context) -> Array:
        size = self.size
        if size is None and (is_static(mask) or isinstance(mask, jax.core.Tracer)):
            mask = concrete(mask)
            size = int(
                np.count_nonzero(np.broadcast_to(mask, np.broadcast_shapes(x.shape, mask.shape)))
            )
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
    elsewhere in JAX. A mask that comes from data is read between jitted stretches.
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
        if isinstance(x, np.ndarray):
            return x[key]
        # JAX clamps every index, so the constant ones are first tried on an array without data.
        sizes = [size if isinstance(size, int) else None for size in x.shape]
        if None not in sizes:
            traced = (np.zeros((), int) if isinstance(part, jax.Array) else part for part in key)
            np.empty(x.shape, np.dtype([]))[tuple(traced)]
        return x[key]
