"""Moves arrays between a tensor's layout of the rows and the mask's."""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from pallas_ops.core.rowwise import Layout

from ...op import Array

Shape = Sequence[int]


def leading_axes(shape: Shape, layout: Layout) -> int | None:
    """How many axes hold the rows, if those come first and hold nothing else."""
    rank = max(place.axis for place in layout) + 1
    return rank if math.prod(shape[:rank]) == math.prod(place.size for place in layout) else None


def _factors(shape: Shape, layout: Layout) -> tuple[list[int], list[int]]:
    """`shape` with an axis for each index of the rows and none of size 1, and those axes."""
    sizes, axes = list[int](), {}
    for axis, rest in enumerate(shape):
        for place in sorted((x for x in layout if x.axis == axis), key=lambda x: -x.stride):
            outer = rest // (place.stride * place.size)
            sizes += [outer] * (outer != 1)
            axes[place], rest = len(sizes), place.stride
            sizes.append(place.size)
        sizes += [rest] * (rest != 1)
    return sizes, [axes[place] for place in layout]


def rows_first(x: Array, layout: Layout, rows: Shape) -> Array:
    """An array with `leading_axes`, as one whose leading axes are `rows`."""
    rank = leading_axes(x.shape, layout)
    sizes, axes = _factors(x.shape[:rank], layout)
    trailing = x.shape[rank:]
    return jnp.moveaxis(x.reshape(*sizes, *trailing), axes, range(len(axes))).reshape(
        *rows, *trailing
    )


def from_rows_first(x: Array, layout: Layout, shape: Shape) -> Array:
    """The inverse of `rows_first`."""
    rank = leading_axes(shape, layout)
    _, axes = _factors(shape[:rank], layout)
    x = x.reshape(*(place.size for place in layout), *shape[rank:])
    return jnp.moveaxis(x, range(len(axes)), axes).reshape(shape)


def any_in_row(x: Array, layout: Layout, rows: Shape) -> Array:
    """Whether each row has a true element."""
    sizes, axes = _factors(x.shape, layout)
    moved = jnp.moveaxis(x.reshape(sizes), axes, range(len(axes)))
    return moved.any(range(len(axes), len(sizes))).reshape(rows)


def spread(mask: Array, layout: Layout, shape: Shape) -> Array:
    """A row's entry of `mask` for each element of an array, to which the result broadcasts."""
    used = {place.axis for place in layout}
    shape = [size if axis in used else 1 for axis, size in enumerate(shape)]
    sizes, axes = _factors(shape, layout)
    x = mask.reshape(*(place.size for place in layout), *[1] * (len(sizes) - len(axes)))
    return jnp.broadcast_to(jnp.moveaxis(x, range(len(axes)), axes), sizes).reshape(shape)
