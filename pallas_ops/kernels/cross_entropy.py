"""The softmax's kernels: each row's statistics, its gradient written over it, or both.

They mirror the reference formulas of `losses.objectives.softmax`. A dropped row is not read, so its
statistics are arbitrary.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Unpack

import jax
from jax import Array

from ..core.partition import PyTree
from ..losses.objectives.cross_entropy import CrossEntropy
from ..losses.objectives.softmax import Cotangent, RowStats, Softmax
from ..losses.objectives.targets import DROPPED, Targets
from .lib import rows
from .lib.mosaic import Ref
from .lib.rows import Launch, LongRow, Row, ShortRow, Tile


def _statistics(softmax: Softmax, row: Row, x: Ref, targets: Targets, out: RowStats) -> RowStats:
    softmax, weights = softmax.tempered(targets.inverse_temperature), targets.class_weights

    def update(tile: Tile, earlier: RowStats | None) -> RowStats:
        own_weights = None if weights is None else tile.load(weights)
        return softmax.update(tile, tile.load(x, -math.inf), earlier, tile.columns, own_weights)

    label_logit = softmax.cap(row.pick(x, targets.labels), row)
    empty = softmax.empty(row.full, row.dtype, weights is not None)
    stats = row.fold(update, empty, softmax.merge)._replace(label_logit=label_logit)
    jax.tree.map(row.store, out, stats)
    return stats


def _gradient(softmax: Softmax, row: Row, x: Ref, targets: Targets, d: Cotangent) -> None:
    softmax, weights = softmax.tempered(targets.inverse_temperature), targets.class_weights
    is_long, label = isinstance(row, LongRow), targets.labels

    def gradient(tile: Tile) -> Array:
        # A short row asks for what `_statistics` computed, so that its registers are reused.
        capped = (softmax.tanh if is_long else softmax.cap)(tile.load(x, -math.inf), tile)
        own_weights = None if weights is None else tile.load(weights)
        is_label = isinstance(row, ShortRow) and row.is_column(label)
        return softmax.gradient(tile, capped, own_weights, d, is_label, from_tanh=is_long)

    row.map(x, gradient)
    if isinstance(row, LongRow):
        weight = None if weights is None else row.pick(weights, label)
        row.patch(x, label, softmax.gradient(row, d.label_logit, weight, d, True))


def _launcher(softmax: Softmax, targets: Targets, launch: Launch) -> Callable[..., PyTree]:
    # The most that spills nothing. Plain short rows would cost 1.5 more instructions at 32.
    is_plain = not (softmax.smoothing or softmax.softcap or softmax.entropy or softmax.argmax)
    elements = 64 if is_plain and targets.inverse_temperature is None else 32
    return functools.partial(
        rows.launch, elements_per_thread=elements, max_warpgroups=4 - softmax.argmax, **launch
    )


def forward(
    logits: Array, targets: Targets, *, softmax: Softmax, **launch: Unpack[Launch]
) -> RowStats:
    """Each row's statistics."""

    def cross_entropy(row: Row, x: Ref, refs: Targets, out: RowStats) -> None:
        own = refs.map_rows(row.load)
        row.when(own.labels != DROPPED, lambda row: _statistics(softmax, row, x, own, out))

    stats = softmax.stats_like(logits, targets)
    return _launcher(softmax, targets, launch)(cross_entropy, (logits, targets), stats)


def backward(
    logits: Array, targets: Targets, d: Cotangent, *, softmax: Softmax, **launch: Unpack[Launch]
) -> Array:
    """The gradient, in place."""

    def cross_entropy_backward(row: Row, x: Ref, refs: Targets, d: Cotangent, _: Ref) -> None:
        own, d = refs.map_rows(row.load), jax.tree.map(row.load, d)
        row.when(own.labels != DROPPED, lambda row: _gradient(softmax, row, x, own, d), zeroed=x)

    run = _launcher(softmax, targets, launch)
    return run(cross_entropy_backward, (logits, targets, d), logits, in_place=True)


def fused(
    logits: Sequence[Array], targets: Targets, *, objective: CrossEntropy, **launch: Unpack[Launch]
) -> tuple[RowStats, Array]:
    """Both in one launch."""
    softmax = objective.softmax

    def cross_entropy_and_grad(row: Row, x: Ref, refs: Targets, out: tuple[RowStats, Ref]) -> None:
        own = refs.map_rows(row.load)

        def both(row: Row) -> None:
            stats = _statistics(softmax, row, x, own, out[0])
            _gradient(softmax, row, x, own, softmax.cotangent(stats, objective.d_stats(stats, own)))

        row.when(own.labels != DROPPED, both)
        # The row fills its registers anyway, so `zeroed` would only add instructions.
        row.when(own.labels == DROPPED, lambda row: row.map(x, lambda tile: tile.full(0)))

    results = softmax.stats_like(logits[0], targets), logits[0]
    run = _launcher(softmax, targets, launch)
    return run(cross_entropy_and_grad, (logits[0], targets), results, hold=1, in_place=True)
