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
        opaque = lax.optimization_barrier(kept)  # XLA takes seconds to fold a constant's `nonzero`.
        [self.order] = jnp.nonzero(opaque, size=self.rows + padding, fill_value=self.rows)
        self.count = kept.sum(dtype=jnp.int32)
        if backend.name == "interpret" and jax.sharding.get_abstract_mesh().manual_axes:
            self.count = jnp.int32(self.rows)  # The interpreter's devices must launch together.

    def indices(self, start: Array | int, size: int) -> Array:
        return lax.dynamic_slice_in_dim(self.order, start, size)

    def fold(
        self, chunks: Array | int, size: int, step: Callable[[Array, Tree], Tree], carry: Tree
    ) -> Tree:
        """Folds `step(indices, carry)` over the first `chunks` chunks."""
        return lax.fori_loop(
            jnp.int32(0), chunks, lambda i, x: step(self.indices(i * size, size), x), carry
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
