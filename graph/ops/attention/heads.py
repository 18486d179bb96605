"""The layout that attention ops share: `[batch, heads, length, size]`."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def split_heads(x: Array, heads: int | None, name: str) -> Array:
    """`[batch, length, heads * size]` as `[batch, heads, length, size]`."""
    if x.ndim != 3 or heads is None or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"{name}={heads} can't split shape {x.shape} into heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    return lax.collapse(x.swapaxes(1, 2), 2)


def check_heads(query: Array, key: Array, value: Array) -> None:
    if (
        not query.ndim == key.ndim == value.ndim == 4
        or key.shape[:3] != value.shape[:3]
        or query.shape[::3] != key.shape[::3]
        or query.shape[1] % key.shape[1]
    ):
        raise ValueError(
            f"query {query.shape}, key {key.shape} and value {value.shape} must be "
            "[batch, heads, length, size], with a whole number of query heads to each key head"
        )


def grouped_matmul(rows: Array, shared: Array, equation: str, dtype: DTypeLike) -> Array:
    """Multiplies each head of `rows` by the head of `shared` that its group uses.

    A group's heads become more rows of one matmul, so `shared` is never repeated.
    """
    batch, heads, length, size = rows.shape
    groups = shared.shape[1]
    # Splitting and merging in separate steps lets JAX follow heads that are sharded.
    rows = lax.collapse(rows.reshape(batch, groups, heads // groups, length, size), 2, 4)
    result = jnp.einsum(equation, rows, shared, preferred_element_type=dtype)
    return lax.collapse(
        result.reshape(batch, groups, heads // groups, length, result.shape[3]), 1, 3
    )
