"""The cross-entropy kernels: each row's statistics, its gradient written over it, or both.

They mirror the plain formulas of `losses.statistics`. A dropped row is not read, so its statistics
are arbitrary.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..losses.objectives.interface import CrossEntropy
from ..losses.objectives.softmax import DROPPED, NO_COLUMN, Cotangent, RowStats, Softmax
from .lib import rows
from .lib.mosaic import Ref


def _statistics(softmax: Softmax, row: Any, x: Ref, label: Array, weights: Ref, out: Any) -> Any:
    def update(tile: Any, earlier: RowStats | None) -> RowStats:
        own_weights = None if weights is None else tile.load(weights)
        return softmax.update(tile, tile.load(x, -math.inf), tile.columns, own_weights, earlier)

    label_score = softmax.score(row.pick(x, label), row)
    empty = RowStats(float(jnp.finfo(row.dtype).min), 0, None, 0, 0, 0, 0, 0, -math.inf, NO_COLUMN)
    initial = RowStats(*(
        None if ref is None or value is None else row.full(value, ref.dtype)
        for ref, value in zip(out, empty, strict=True)
    ))  # fmt: skip
    stats = row.fold(update, initial, softmax.merge)._replace(label_score=label_score)
    jax.tree.map(row.store, out, stats)
    return stats


def _gradient(softmax: Softmax, row: Any, x: Ref, label: Array, weights: Ref, d: Cotangent) -> None:
    is_short = isinstance(row, rows.ShortRow)

    def gradient(tile: Any) -> Array:
        # A short row asks for what `_statistics` computed, so that its registers are reused.
        scores = (softmax.score if is_short else softmax.capped)(tile.load(x, -math.inf), tile)
        own_weights = None if weights is None else tile.load(weights)
        is_label = is_short and row.is_column(label)
        return softmax.gradient(tile, scores, own_weights, d, is_label, from_capped=not is_short)

    row.map(x, gradient)
    if not is_short:
        weight = None if weights is None else row.pick(weights, label)
        row.patch(x, label, softmax.gradient(row, d.label_score, weight, d, True))


def _launch(softmax: Softmax, *arguments: Any, **options: Any) -> Any:
    # The most that spills nothing. Plain short rows would cost 1.5 more instructions at 32.
    is_plain = not (softmax.smoothing or softmax.softcap or softmax.entropy or softmax.argmax)
    is_plain &= softmax.inverse_temperature is None
    options |= {"elements_per_thread": 64 if is_plain else 32, "max_warpgroups": 4 - softmax.argmax}
    return rows.launch(*arguments, **options)


def forward(*operands: Any, softmax: Softmax, **options: Any) -> RowStats:
    """Each row's statistics, given the logits, labels, class weights and inverse temperatures."""
    logits, labels, class_weights, inverse_temperature = operands

    def cross_entropy(
        row: rows.Row, x: Ref, labels: Ref, weights: Ref, inverse: Ref, out: Any
    ) -> None:
        label, own = row.load(labels), softmax.tempered(jax.tree.map(row.load, inverse))
        row.when(label != DROPPED, lambda row: _statistics(own, row, x, label, weights, out))

    softmax = softmax.tempered(inverse_temperature)
    stats = softmax.stats_like(labels.shape, logits.dtype, class_weights is not None)
    return _launch(softmax, cross_entropy, operands, stats, **options)


def backward(*operands: Any, softmax: Softmax, **options: Any) -> Array:
    """The gradient, in place, given the operands of `forward` and a `Cotangent`."""

    def cross_entropy_backward(
        row: rows.Row, x: Ref, labels: Ref, weights: Ref, inverse: Ref, d: Any, _: Ref
    ) -> None:
        label, inverse, d = jax.tree.map(row.load, (labels, inverse, d))
        own = softmax.tempered(inverse)
        row.when(label != DROPPED, lambda row: _gradient(own, row, x, label, weights, d), zeroed=x)

    softmax = softmax.tempered(operands[3])
    return _launch(softmax, cross_entropy_backward, operands, operands[0], in_place=True, **options)


def fused(*operands: Any, objective: CrossEntropy, **options: Any) -> tuple[RowStats, Array]:
    """Both in one launch, given the logits, labels, class weights and the objective's weights."""
    (logits, labels, class_weights, _), softmax = operands, objective.softmax

    def cross_entropy_and_grad(
        row: rows.Row, x: Ref, labels: Ref, weights: Ref, by_row: Any, out: Any
    ) -> None:
        label, by_row = row.load(labels), jax.tree.map(row.load, by_row)

        def both(row: rows.Row) -> None:
            stats = _statistics(softmax, row, x, label, weights, out[0])
            _gradient(softmax, row, x, label, weights, objective.cotangent(stats, by_row))

        row.when(label != DROPPED, both)
        # The row fills its registers anyway, so `zeroed` would only add instructions.
        row.when(label == DROPPED, lambda row: row.map(x, lambda tile: tile.full(0)))

    stats = softmax.stats_like(labels.shape, logits.dtype, class_weights is not None)
    return _launch(
        softmax, cross_entropy_and_grad, operands, (stats, logits), hold=1, in_place=True, **options
    )
