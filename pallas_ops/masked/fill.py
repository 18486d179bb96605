"""Selection by a mask. These ops move bits: NaN payloads and `-0.0` come out as they went in."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..core.derivatives import differentiable_as
from ..core.dispatch import Implementation
from ..core.operands import ALL_TYPES, as_mask, check, compute_type, promote, typed_number
from ..pointwise.elementwise import apply


@functools.cache
def _selector(dtype: np.dtype) -> Callable[[Array, Array, Array], Array]:
    """The formula that takes `x` where the mask is nonzero, else `y`, as `dtype`."""
    wide = compute_type(dtype)

    def select_as(common: np.dtype, mask: Array, x: Array, y: Array) -> Array:
        return jnp.where(mask, x.astype(common), y.astype(common))

    if wide == dtype:
        return functools.partial(select_as, dtype)

    def select_bits(mask: Array, x: Array, y: Array) -> Array:
        # On CPU, XLA selects bfloat16 by way of float32, and so drops NaN payloads.
        x, y = (lax.bitcast_convert_type(z.astype(dtype), jnp.uint16) for z in (x, y))
        return lax.bitcast_convert_type(jnp.where(mask, x, y), dtype)

    return differentiable_as(lambda *xs: select_as(wide, *xs).astype(dtype), select_bits)


def where(
    condition: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`x` where `condition` is nonzero, else `y`. All three broadcast, and `x` and `y` promote."""
    mask = as_mask("where", "condition", condition)
    check("where", {"condition": mask, "x": x, "y": y})
    choices, dtype = promote("where", {"x": x, "y": y}, ALL_TYPES)
    return apply("where", _selector(dtype), mask, *choices, implementation=implementation)


def masked_fill(
    x: ArrayLike, mask: ArrayLike, value: ArrayLike, *, implementation: Implementation | None = None
) -> Array:
    """`value` where `mask` is nonzero, else `x`, in the dtype of `x`.

    All three broadcast. `value` may be traced, and gets a gradient.
    """
    mask = as_mask("masked_fill", "mask", mask)
    check("masked_fill", {"x": x, "mask": mask, "value": value})
    [x], dtype = promote("masked_fill", {"x": x}, ALL_TYPES)
    fill = typed_number("masked_fill", "value", value, dtype)
    return apply("masked_fill", _selector(dtype), mask, fill, x, implementation=implementation)
