"""The one record of what a loss knows about each row, besides its logits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...core.partition import MeshAxes, PyTree, Tree

# Labels below zero stand for these.
ELSEWHERE = -1  # A kept row whose label is out of range, or is another device's class.
DROPPED = -2


class Targets(NamedTuple):
    """A loss's traced arguments. All but the last two have an entry a row. None means all ones."""

    labels: Array  # int32: a class, DROPPED or ELSEWHERE.
    weights: Array | None = None  # Of the row's loss: 0 if dropped, NaN for a label out of range.
    inverse_temperature: Array | None = None
    label_weights: Array | None = None  # Of the label's cross-entropy.
    k_labels: Array | None = None  # `[..., K]`. `labels` then says only which rows are dropped.
    extras: PyTree = ()
    class_weights: Array | None = None  # For smoothing: `[V]`, or soft labels, `[..., V]`.
    shared: Sequence[Array] = ()  # Whole on every device.

    def map_rows(self, function: Callable[[Array], Array]) -> "Targets":
        """Applies `function` to each array that has an entry a row."""
        mapped = jax.tree.map(function, self._replace(class_weights=None, shared=()))
        return mapped._replace(class_weights=self.class_weights, shared=self.shared)

    def weigh(self, losses: Array) -> Array:
        """Each row's loss times its weight. A weight of 0 cancels an infinite loss too."""
        if self.weights is None:
            return losses
        losses = jnp.where((self.weights == 0) & ~jnp.isfinite(losses), 0, losses)
        return jnp.where(self.labels != DROPPED, self.weights * losses, 0)


def first_class(vocab: int, axis_name: MeshAxes) -> Array | int:
    """Where this device's `vocab` classes start."""
    return lax.axis_index(axis_name) * vocab if axis_name else 0


def local_labels(labels: Array, first: Array | int, vocab: int) -> Array:
    """Labels as columns of the `vocab` classes from `first` on, or ELSEWHERE, or DROPPED."""
    if isinstance(first, int) and first == 0:  # All the classes. A first block has it traced.
        return labels
    local = labels - first
    return jnp.where((local >= 0) & (local < vocab), local, jnp.minimum(labels, ELSEWHERE))


def fill_dropped(labels: Array, tree: Tree, value: float) -> Tree:
    """`tree`, with `value` in each array's dropped rows."""

    def fill(x: Array) -> Array:
        dropped = jnp.expand_dims(labels == DROPPED, range(labels.ndim, x.ndim))
        return jnp.where(dropped, jnp.asarray(value, x.dtype), x)

    return jax.tree.map(fill, tree)
