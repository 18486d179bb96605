"""A loss's checked arguments, and how they become `Targets` inside `jit`."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from ..core.partition import MeshAxes, PyTree, Tree, sharded_as, vary_over, varying_axes
from .checks import without_gradient
from .objectives.cross_entropy import CrossEntropy
from .objectives.targets import DROPPED, ELSEWHERE, Targets, fill_dropped, first_class, local_labels
from .row_ops import FromHeads, Loss, Source


class Batch(NamedTuple):
    """The traced arguments of any loss, other than its logits, once they are checked."""

    labels: Array  # As in `Targets`, maybe with an axis of K. A weight of 0 has dropped none yet.
    temperature: Array | None
    token_weights: Array | None  # Of the labels' rank.
    label_weights: Array | None
    class_weights: Array | None
    probabilities: Array | None  # Soft labels.
    denominator: Array | None
    extras: PyTree = ()
    shared: Sequence[Array] = ()


def divide(total: Array, denominator: Array) -> Array:
    """`total / denominator`, or 0, with a gradient of 0, where the denominator is 0."""
    empty = denominator == 0
    return jnp.where(empty, 0, total / jnp.where(empty, 1, denominator))


def to_targets(loss: Loss, source: Source, batch: Batch) -> tuple[Targets, Array]:
    """The targets for the rows of `source`, and the denominator of their mean."""
    given = jnp.asarray(1 if batch.token_weights is None else batch.token_weights, source.dtype)
    given = jnp.broadcast_to(given, source.array.shape[:-1])
    labels, given, temperature, label_weights, extras = _like_rows(
        source.array, (batch.labels, given, batch.temperature, batch.label_weights, batch.extras)
    )
    k_labels = None
    if labels.ndim > given.ndim:
        k_labels = labels
        labels = jnp.where((labels == DROPPED).all(axis=-1), jnp.int32(DROPPED), ELSEWHERE)
    if batch.token_weights is not None:
        peaks = _peaks(source, batch.probabilities, temperature)
        labels = jnp.where(_needed_rows(loss.axis_name, given, peaks), labels, DROPPED)
    temperature, label_weights = fill_dropped(labels, (temperature, label_weights), 1)
    is_bad = labels == ELSEWHERE
    weights = fill_dropped(labels, jnp.where(is_bad, jnp.nan, given), 0)
    targets = Targets(
        labels,
        weights if loss.objective.is_weighted else None,
        None if temperature is None else _inverse(temperature),
        label_weights,
        k_labels,
        extras,
        shared=batch.shared,
    )
    if batch.probabilities is not None:
        targets = targets._replace(class_weights=_soft_labels(loss, source, batch))
    elif batch.class_weights is not None:
        table = _own_classes(batch.class_weights, source.vocab, loss.axis_name)
        if _smoothing(loss):
            name = "with label_smoothing, class_weights"
            targets = targets._replace(class_weights=without_gradient(loss.backend.op, name, table))
        targets = targets._replace(label_weights=(found := _look_up(table, labels, loss.axis_name)))
        weights = fill_dropped(labels, given, 0) * found
    if batch.token_weights is None and targets.label_weights is label_weights:
        return targets, (labels != DROPPED).sum().astype(source.dtype)  # Needs no array of ones.
    # A bad row counts as 1, so that its NaN is not lost in a count of 0.
    return targets, jnp.where(is_bad, 1, weights).sum()


def _like_rows(source: Array, tree: Tree) -> Tree:
    """Under explicit axes, splits arrays with an entry a row as the rows of `source` are."""
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves((source, tree))]
    if (mesh := next((x.mesh for x in shardings if x.mesh.explicit_axes), None)) is None:
        return tree
    rows = PartitionSpec(*shardings[0].spec[: source.ndim - 1])
    return jax.reshard(tree, NamedSharding(mesh, rows))


def _inverse(temperature: Array) -> Array:
    """NaN for one that would have been refused, had it not been traced."""
    return 1 / jnp.where((temperature > 0) & (temperature < jnp.inf), temperature, jnp.nan)


def _smoothing(loss: Loss) -> float:
    return loss.objective.label_smoothing if isinstance(loss.objective, CrossEntropy) else 0.0


def _own_classes(class_weights: Array, vocab: int, axis_name: MeshAxes) -> Array:
    """The weights of this device's `vocab` classes."""
    if class_weights.size == vocab:
        return class_weights
    return lax.dynamic_slice_in_dim(class_weights, first_class(vocab, axis_name), vocab)


def _look_up(table: Array, labels: Array, axis_name: MeshAxes) -> Array:
    """Each label's class weight, from whichever device has its class."""
    columns = local_labels(labels, first_class(table.size, axis_name), table.size)
    rows, classes = jax.typeof(columns).sharding, jax.typeof(table).sharding
    mesh = classes.mesh if rows.mesh.empty else rows.mesh
    sharding = NamedSharding(mesh, rows.spec) if mesh.explicit_axes else None
    found = jnp.where(columns >= 0, table.at[columns].get(mode="clip", out_sharding=sharding), 0)
    return lax.psum(found, axis_name)


def _soft_labels(loss: Loss, source: Source, batch: Batch) -> Array:
    """The probabilities, smoothed and times the class weights."""
    assert batch.probabilities is not None
    logits, dtype = source.array, source.dtype
    weights = sharded_as(logits, batch.probabilities)
    if smoothing := _smoothing(loss):
        present = (logits != -jnp.inf).astype(dtype)
        classes = lax.psum(present.sum(axis=-1, keepdims=True), loss.axis_name)
        weights = (1 - smoothing) * weights.astype(dtype) + smoothing * divide(present, classes)
    if batch.class_weights is None:
        return weights
    table = _own_classes(batch.class_weights, source.vocab, loss.axis_name)
    return weights.astype(dtype) * sharded_as(logits, jnp.broadcast_to(table, logits.shape))


def _peaks(source: Source, probabilities: Array | None, temperature: Array | None) -> Array:
    """A number for each row, which is finite if the row can have a loss."""
    x, probabilities, temperature = lax.stop_gradient((source.array, probabilities, temperature))
    is_hidden = isinstance(source, FromHeads)
    peaks = (abs(x).max(axis=-1, initial=0) if is_hidden else x.max(axis=-1)).astype(source.dtype)
    if probabilities is not None:
        peaks += abs(sharded_as(x, probabilities)).max(axis=-1).astype(source.dtype)
    return peaks if temperature is None else peaks + _inverse(temperature)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _needed_rows(axis_name: MeshAxes, weights: Array, peaks: Array) -> Array:
    """The rows whose weight isn't 0, and if the weights are differentiated, the other finite ones.

    A weight's gradient is its row's loss, even at 0.
    """
    return vary_over(varying_axes(peaks) - set(axis_name), weights != 0)


def _with_finite_rows(
    axis_name: MeshAxes, primals: tuple[Array, Array], _: object
) -> tuple[Array, SymbolicZero]:
    weights, peaks = primals
    peaks = lax.pmax(jnp.where(jnp.isnan(peaks), jnp.inf, peaks), axis_name)
    is_needed = (weights != 0) | jnp.isfinite(peaks)
    return is_needed, SymbolicZero(jax.typeof(is_needed).to_tangent_aval())


_needed_rows.defjvp(_with_finite_rows, symbolic_zeros=True)  # type: ignore[arg-type]
