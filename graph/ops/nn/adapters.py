"""The op that `graph.lora` records."""

import jax.numpy as jnp

from ...op import Array, Op


class LowRankUpdate(Op):
    """`y + scale · (x @ a.T) @ b.T`, for `a` `[rank, in]` and `b` `[out, rank]`."""

    scale: float = 1.0

    product_inputs = (1,)

    def apply(self, y: Array, x: Array, a: Array, b: Array) -> Array:
        reduced = self.scale * jnp.inner(x, a.astype(x.dtype))
        return y + jnp.inner(reduced, b.astype(x.dtype)).astype(y.dtype)
