"""The steps between logits and a loss that `cross_entropy` and `linear_cross_entropy` share."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from . import dispatch
from .kernels import cross_entropy as kernels
from .loss_options import Reduction, Settings, Targets
from .partition import mesh_axes, vary_over, varying_axes
from .softmax_rows import DROPPED, AcrossDevices, Pullback, Seed, Summary
from .xla import cross_entropy as xla


class CrossEntropyStats(NamedTuple):
    """Figures for logging, one a row, of the scaled and capped logits. They carry no gradient.

    A dropped row has 0, 0 and -1. A row with a NaN has NaN, NaN and -1.
    """

    lse: Array
    entropy: Array
    argmax: Array


def sweep_matrix(
    settings: Settings,
    logits: Array,
    labels: Array,
    class_weights: Array | None,
    steer: Pullback | Seed | None,
) -> tuple[Summary | None, Array | None]:
    """`softmax_rows.sweep` on one device's `[rows, V]`, by the chosen implementation.

    The summary of a dropped row is arbitrary until `blank_dropped` has seen it.
    """
    operands = logits, labels, class_weights, steer
    axes = varying_axes(operands)

    def typed(sweep: Any) -> Any:
        return lambda *xs, **options: vary_over(axes, sweep(settings.formula, *xs, **options))

    return dispatch.select(
        settings.implementation, *operands, kernel=typed(kernels.sweep), xla=typed(xla.sweep)
    )


def blank_dropped(summary: Summary, labels: Array) -> Summary:
    """Gives dropped rows a summary on which the loss and its derivatives are finite."""
    return jax.tree.map(lambda field: jnp.where(labels == DROPPED, 1, field), summary)


def merge_shards(settings: Settings, part: Summary, vocab: int) -> Summary:
    """The summary of the whole vocabulary, from that of this device's `vocab` classes."""
    if (axis_name := settings.vocab_axis_name) is None:
        return part
    if part.argmax is not None:
        part = part._replace(argmax=part.argmax + lax.axis_index(axis_name) * vocab)
    return settings.formula.merge(AcrossDevices(axis_name), part)


def pullback_of(summary: Summary, cotangent: Summary) -> Pullback:
    return Pullback(summary.peak, summary.target, cotangent.total, cotangent.target, cotangent.gap)


def row_losses(settings: Settings, summary: Summary, targets: Targets) -> Array:
    losses = targets.row_weights * settings.formula.loss(summary, targets.label_weights)
    return jnp.where(targets.labels == DROPPED, 0, losses)


def row_stats(settings: Settings, summary: Summary, labels: Array) -> CrossEntropyStats | None:
    if not (formula := settings.formula).stats:
        return None
    summary, kept = lax.stop_gradient(summary), labels != DROPPED
    return CrossEntropyStats(
        lse=jnp.where(kept, formula.logsumexp(summary), 0),
        entropy=jnp.where(kept, formula.entropy(summary), 0),
        argmax=jnp.where(kept & ~jnp.isnan(summary.total), summary.argmax, -1),
    )


def divide(total: Array, denominator: Array) -> Array:
    """`total / denominator`, or 0, with a gradient of 0, where the denominator is 0."""
    empty = denominator == 0
    return jnp.where(empty, 0, total / jnp.where(empty, 1, denominator))


def reduce_rows(losses: Array, reduction: Reduction, denominator: Array) -> Array:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else divide(losses.sum(), denominator)


class Placement(NamedTuple):
    """How explicit mesh axes split the rows and the vocabulary."""

    mesh: Any
    rows: PartitionSpec
    vocab: Hashable | None

    @classmethod
    def find(cls, by_row: Array, by_class: Array, class_axis: int) -> "Placement | None":
        """None if no explicit axis splits either operand."""
        shardings = [jax.typeof(x).sharding for x in (by_row, by_class)]
        if not any(entry for sharding in shardings for entry in sharding.spec):
            return None
        mesh = next(sharding.mesh for sharding in shardings if not sharding.mesh.empty)
        rows = shardings[0].spec[: by_row.ndim - 1]
        taken = {name for entry in rows for name in mesh_axes(entry)}
        vocab = tuple(x for x in mesh_axes(shardings[1].spec[class_axis]) if x not in taken)
        return cls(mesh, PartitionSpec(*rows), vocab or None)

    def target_specs(self, targets: Targets) -> Targets:
        specs = jax.tree.map(lambda _: self.rows, targets)
        table = None if targets.class_weights is None else PartitionSpec(self.vocab)
        return specs._replace(class_weights=table)

    def inside(self, settings: Settings) -> Settings:
        """The settings of the call that each device makes."""
        names = mesh_axes(settings.vocab_axis_name) + mesh_axes(self.vocab)
        return settings._replace(vocab_axis_name=names or None)
