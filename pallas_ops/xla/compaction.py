"""Compaction of one row in plain XLA.

XLA's cumulative sum is slow, so it runs over words of 32 packed mask bits, not over the elements.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ..core.operands import is_symbolic

_WORD = 32


def _ranks(mask: Array, index_type: DTypeLike) -> Array:
    """For each element, how many true ones come before it."""
    if is_symbolic(mask):  # JAX can't reason about the padding.
        return jnp.cumsum(mask, dtype=index_type) - mask.astype(index_type)
    bits = jnp.uint32(1) << jnp.arange(_WORD, dtype=jnp.uint32)[None]
    grid = jnp.pad(mask, (0, -mask.size % _WORD)).reshape(-1, _WORD)
    words = jnp.sum(grid.astype(jnp.uint32) * bits, axis=1, dtype=jnp.uint32)
    counts = lax.population_count(words).astype(index_type)
    within = lax.population_count(words[:, None] & (bits - 1)).astype(index_type)
    return ((lax.cumsum(counts) - counts)[:, None] + within).reshape(-1)[: mask.size]


def select(x: Array, mask: Array, fill: Array, *, size: int, index_type: DTypeLike) -> Array:
    targets = jnp.where(mask, _ranks(mask, index_type), size)
    return jnp.broadcast_to(fill, size).at[targets].set(x, mode="drop", wrap_negative_indices=False)


def scatter(x: Array, mask: Array, source: Array, *, index_type: DTypeLike) -> Array:
    ranks = _ranks(mask, index_type)
    taken = source.at[ranks].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(mask & (ranks < source.size), taken, x)
