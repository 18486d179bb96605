"""The distillation kernels: each pass of `losses.divergence`, or all of them in one launch.

Their operands are a `Pair` of logits, labels and `Factors`. A dropped row is not read, so its
results are arbitrary, but its gradient is 0.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..core.tuning import Tuning
from ..losses.objectives.divergence import Divergence, Factors, Pair, Stats, Sums, each
from ..losses.objectives.softmax import DROPPED
from .lib import rows
from .lib.mosaic import Ref


def _load(tile: rows.Tile, logits: Pair) -> Pair:
    return each(lambda ref: tile.load(ref, -math.inf), logits)


def _sums(divergence: Divergence, row: Any, logits: Pair, label: Array, factors: Factors) -> Sums:
    lowest, zero, label_score = row.full(float(jnp.finfo(row.dtype).min)), row.full(0), None
    if factors.label is not None:
        label_score = divergence.softmax.student.score(row.pick(logits.student, label), row)
    initial = Sums(
        Pair(lowest, lowest),
        Pair(zero, zero),
        sum_difference=None if divergence.has_mixture else zero,
        label_sum_exp=None if factors.label is None else zero,
    )
    whole = row.fold(
        lambda tile, earlier: divergence.update(tile, _load(tile, logits), factors, earlier),
        initial,
        lambda row, part: divergence.merge(row, part, factors),
    )
    return whole._replace(label_score=label_score)


def _mixture(
    divergence: Divergence, row: Any, logits: Pair, factors: Factors, stats: Stats
) -> Pair:
    def add(tile: Any, earlier: Pair | None) -> Pair:
        part = divergence.mixture_terms(tile, _load(tile, logits), factors, stats)
        return part if earlier is None else each(jnp.add, earlier, part)

    zero = row.full(0)
    return row.fold(add, Pair(zero, zero), lambda row, x: each(row.reduce, Pair("sum", "sum"), x))


def _gradient(
    divergence: Divergence, row: Any, logits: Pair, label: Array, factors: Factors, stats: Stats
) -> None:
    def gradient(tile: Any) -> Array:
        is_label = None
        if factors.label is not None:
            is_short = isinstance(row, rows.ShortRow)
            is_label = row.is_column(label) if is_short else tile.columns == tile.broadcast(label)
        return divergence.gradient(tile, _load(tile, logits), is_label, factors, stats)

    row.map(logits.student, gradient)


def _launch(
    body: Callable[..., Any],
    operands: Any,
    results: Any,
    *,
    tuning: Tuning,
    in_place: bool = False,
    **options: Any,
) -> Any:
    """Runs `body(row, logits, label, *numbers)` on each kept row, and stores what it returns.

    With `in_place`, it also writes over the student's logits, which are then a second result.
    """

    def kernel(row: rows.Row, logits: Pair, labels: Ref, *rest: Any) -> None:
        label, numbers = row.load(labels), jax.tree.map(row.load, rest[:-1])

        def kept(row: rows.Row) -> None:
            jax.tree.map(row.store, rest[-1][0], body(row, logits, label, *numbers))

        row.when(label != DROPPED, kept, zeroed=logits.student if in_place else None)

    kernel.__name__ = body.__name__
    # A tile is of two rows, so half the loads of each take the same registers.
    loads = -(-tuning.row_loads_per_thread // 2)
    options |= {"tuning": dataclasses.replace(tuning, row_loads_per_thread=loads)}
    outputs = results, operands[0].student if in_place else None
    found = rows.launch(
        kernel, operands, outputs, in_place=in_place, elements_per_thread=16, **options
    )
    return found if in_place else found[0]


def sums(*operands: Any, divergence: Divergence, **options: Any) -> Sums:
    """The first pass."""

    def distillation(*arguments: Any) -> Sums:
        return _sums(divergence, *arguments)

    logits, _, factors = operands
    return _launch(distillation, operands, divergence.sums_like(logits.student, factors), **options)


def mixture(*operands: Any, divergence: Divergence, **options: Any) -> Pair:
    """The second pass, given `Stats` too."""

    def distillation_mixture(row: rows.Row, logits: Pair, _: Array, *numbers: Any) -> Pair:
        return _mixture(divergence, row, logits, *numbers)

    return _launch(distillation_mixture, operands, operands[-1].log_sum, **options)


def backward(*operands: Any, divergence: Divergence, **options: Any) -> Array:
    """The gradient, in place, given `Stats` too."""

    def distillation_backward(*arguments: Any) -> None:
        _gradient(divergence, *arguments)

    return _launch(distillation_backward, operands, None, in_place=True, **options)[1]


def fused(*operands: Any, divergence: Divergence, **options: Any) -> tuple[Stats, Array]:
    """Every pass, between which what fits of both rows stays on chip."""

    def distillation_and_grad(row: rows.Row, logits: Pair, label: Array, factors: Factors) -> Stats:
        sums = _sums(divergence, row, logits, label, factors)
        stats = divergence.normalise(sums, each(jnp.log, sums.sum_exp), factors)
        if divergence.has_mixture:
            stats = divergence.add_mixture(stats, _mixture(divergence, row, logits, factors, stats))
        _gradient(divergence, row, logits, label, factors, stats)
        return stats

    logits, _, factors = operands
    stats = divergence.stats_like(logits.student, factors)
    return _launch(distillation_and_grad, operands, stats, hold=2, in_place=True, **options)
