"""Turns each chunk's gradient of the logits into those of the head's operands, exactly."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...core.partition import PyTree, vary_over, varying_axes
from ..objectives.targets import Targets
from .matmuls import DTypes, Gradients, Head, Matmuls


def zeros(head: Head[Array], dtypes: DTypes) -> Gradients:
    """Sums to start from."""
    pairs = zip(head, dtypes, strict=True)
    sums = Head(*(None if x is None or t is None else jnp.zeros(x.shape, t) for x, t in pairs))
    return vary_over(varying_axes(head), sums)


@dataclasses.dataclass(frozen=True)
class Dense:
    """The backward matmuls of a loop over chunks of rows."""

    matmuls: Matmuls
    dtypes: DTypes  # Of the rows' gradients, and of the sums over chunks.
    class_block: int | None  # The most classes in one matmul that adds to a sum.

    def add(
        self, head: Head[Array], d_logits: Array, targets: Targets, sums: PyTree
    ) -> tuple[PyTree, PyTree]:
        """What has an entry for each of the chunk's rows, and the new `sums`, at first None."""
        matmuls, dtypes = self.matmuls, self.dtypes
        if sums is None and self.class_block is None:
            gradients = matmuls.gradients(head, d_logits, dtypes)
            return gradients.of_rows(), gradients.of_classes()
        # A CPU is faster in blocks of classes, even if they add to zeros.
        sums = zeros(head, dtypes.of_classes()) if sums is None else sums
        d_rows = matmuls.gradients(head, d_logits, dtypes.of_rows())
        return d_rows, self._accumulate(head, d_logits, sums)

    def finish(
        self, head: Head[Array], targets: Targets, by_row: PyTree, sums: PyTree
    ) -> tuple[Gradients, Array | None]:
        """The gradients, and for each row the share of exact classes, if that may be below 1."""
        return sums.with_rows(by_row), None

    def _accumulate(self, head: Head[Array], d_logits: Array, sums: Gradients) -> Gradients:
        matmuls, dtypes = self.matmuls, self.dtypes.of_classes()

        def add(head: Head[Array], d_logits: Array, sums: Gradients) -> Gradients:
            return jax.tree.map(jnp.add, sums, matmuls.gradients(head, d_logits, dtypes))

        if self.class_block is None or sums.weight is None or d_logits.shape[1] <= self.class_block:
            return add(head, d_logits, sums)
        blocks = -(-(vocab := d_logits.shape[1]) // self.class_block)
        size = -(-vocab // blocks)

        # The last block overlaps. XLA would compute a shorter one again from the logits, and keep
        # them.
        def add_block(i: Array, sums: Gradients) -> Gradients:
            start = jnp.minimum(i * size, vocab - size)
            is_new = start + jnp.arange(size, dtype=jnp.int32)[None] >= i * size
            part = jnp.where(is_new, lax.dynamic_slice_in_dim(d_logits, start, size, 1), 0)
            own = matmuls.classes(head, start, size), part, matmuls.classes(sums, start, size)
            return matmuls.put_classes(sums, add(*own), start)

        return lax.fori_loop(jnp.int32(0), jnp.int32(blocks), add_block, sums)
