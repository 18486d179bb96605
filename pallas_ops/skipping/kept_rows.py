"""The loop over chunks of the kept rows. Its shapes are static, and its trip count is not."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..core.dispatch import Backend
from ..core.partition import Tree


class KeptRows:
    """The indices of the kept rows, in order. Past them come indices that are out of range."""

    def __init__(self, backend: Backend, kept: Array, padding: int) -> None:
        self.rows = kept.shape[0]
        kept = lax.optimization_barrier(kept)  # XLA takes seconds to fold a constant's `cumsum`.
        self.count = kept.sum(dtype=jnp.int32)
        # `jnp.nonzero` takes two `cumsum`s, and twice as long to compile.
        places = jnp.where(kept, jnp.cumsum(kept, dtype=jnp.int32) - 1, self.rows + padding)
        spare = jnp.full(self.rows + padding, self.rows, jnp.int32)
        self.order = spare.at[places].set(jnp.arange(self.rows, dtype=jnp.int32), mode="drop")
        if backend.name == "interpret" and jax.sharding.get_abstract_mesh().manual_axes:
            self.count = jnp.int32(self.rows)  # The interpreter's devices must launch together.

    def indices(self, start: Array | int, size: int) -> Array:
        return lax.dynamic_slice_in_dim(self.order, start, size)

    def fold(
        self,
        chunks: Array | int,
        size: int,
        step: Callable[[Array, Tree], Tree],
        carry: Tree,
        start: Array | int = 0,
    ) -> Tree:
        """Folds `step(indices, carry)` over `chunks` chunks, from the kept row `start` on."""
        return lax.fori_loop(
            jnp.int32(0), chunks, lambda i, x: step(self.indices(start + i * size, size), x), carry
        )

    @staticmethod
    def take(indices: Array, x: Array, fill: int = 0) -> Array:
        return x.at[indices].get(mode="fill", fill_value=fill, indices_are_sorted=True)

    def put(self, indices: Array, parts: Tree, wholes: Tree | None = None) -> Tree:
        """Writes rows back to their places in `wholes`, which by default are zeros."""

        def put(part: Array, whole: Array) -> Array:
            return whole.at[indices].set(part, mode="drop", indices_are_sorted=True)

        if wholes is None:
            wholes = jax.tree.map(lambda x: jnp.zeros((self.rows, *x.shape[1:]), x.dtype), parts)
        return jax.tree.map(put, parts, wholes)
