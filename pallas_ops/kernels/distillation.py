"""The distillation kernels: each pass of `Divergence`, or all of them in one launch.

A dropped row is not read, so its results are arbitrary, but its gradient is 0.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array

from ..core.partition import PyTree
from ..losses.objectives.distillation import Distillation
from ..losses.objectives.divergence import Divergence, Pair, Stats, Sums, each
from ..losses.objectives.targets import DROPPED, Targets
from .lib import rows
from .lib.mosaic import Ref
from .lib.rows import Launch, Row, ShortRow, Tile


def _load(tile: Tile, logits: Pair[Ref]) -> Pair[Array]:
    return each(lambda ref: tile.load(ref, -math.inf), logits)


def _sums(divergence: Divergence, row: Row, logits: Pair[Ref], targets: Targets) -> Sums:
    def update(tile: Tile, earlier: Sums | None) -> Sums:
        return divergence.update(tile, _load(tile, logits), earlier)

    label_logit = None
    if divergence.has_labels:
        label_logit = divergence.softmax.student.cap(row.pick(logits.student, targets.labels), row)
    empty = divergence.empty(row.full, row.dtype)
    return row.fold(update, empty, divergence.merge).with_label(label_logit)


def _mixture(
    divergence: Divergence, row: Row, logits: Pair[Ref], _: Targets, stats: Stats
) -> Pair[Array]:
    def add(tile: Tile, earlier: Pair[Array] | None) -> Pair[Array]:
        part = divergence.mixture_terms(tile, _load(tile, logits), stats)
        return part if earlier is None else each(jnp.add, earlier, part)

    zero = row.full(0)
    return row.fold(add, Pair(zero, zero), lambda row, x: each(row.reduce, ("sum", "sum"), x))


def _gradient(
    divergence: Divergence, row: Row, logits: Pair[Ref], targets: Targets, stats: Stats
) -> None:
    def gradient(tile: Tile) -> Array:
        is_label = None
        if divergence.has_labels and isinstance(row, ShortRow):
            is_label = row.is_column(targets.labels)
        elif divergence.has_labels:
            is_label = tile.columns == tile.broadcast(targets.labels)
        return divergence.gradient(tile, _load(tile, logits), is_label, targets, stats)

    row.map(logits.student, gradient)


def _all_passes(divergence: Divergence, row: Row, logits: Pair[Ref], targets: Targets) -> Stats:
    sums = _sums(divergence, row, logits, targets)
    stats = divergence.normalise(sums, each(lambda x: jnp.log(x.sum_exp), sums.rows), targets)
    if divergence.has_mixture:
        stats = divergence.add_mixture(stats, _mixture(divergence, row, logits, targets, stats))
    _gradient(divergence, row, logits, targets, stats)
    return stats


def _launch(
    name: str,
    body: Callable[..., PyTree],
    divergence: Divergence,
    operands: tuple[Pair[Array], Targets, *tuple[Stats, ...]],
    results: PyTree,
    launch: Launch,
    *,
    hold: int = 0,
    in_place: bool = False,
) -> PyTree:
    """Runs `body(divergence, row, *operands)` on each kept row, and stores what it returns.

    With `in_place`, it also writes over the student's logits, which are then a second result.
    """

    def kernel(row: Row, logits: Pair[Ref], *refs: PyTree) -> None:
        targets, *stats = jax.tree.map(row.load, refs[:-1])
        tempered = divergence.tempered(targets.inverse_temperature)

        def kept(row: Row) -> None:
            jax.tree.map(row.store, refs[-1][0], body(tempered, row, logits, targets, *stats))

        row.when(targets.labels != DROPPED, kept, zeroed=logits.student if in_place else None)

    kernel.__name__ = name
    # A tile is of two rows, so half the loads of each take the same registers.
    loads = -(-launch["tuning"].row_loads_per_thread // 2)
    launch["tuning"] = dataclasses.replace(launch["tuning"], row_loads_per_thread=loads)
    outputs = results, operands[0].student if in_place else None
    found = rows.launch(
        kernel, operands, outputs, hold=hold, in_place=in_place, elements_per_thread=16, **launch
    )
    return found if in_place else found[0]


def _sums_like(divergence: Divergence, logits: Array) -> Sums:
    like = divergence.empty(functools.partial(jnp.full, logits.shape[:1]), logits.dtype)
    return like.with_label(like.rows.student.sum_exp_untempered)


def sums(
    logits: Pair[Array], targets: Targets, *, divergence: Divergence, **launch: Unpack[Launch]
) -> Sums:
    """The first pass."""
    like = _sums_like(divergence, logits.student)
    return _launch("distillation", _sums, divergence, (logits, targets), like, launch)


def mixture(
    logits: Pair[Array],
    targets: Targets,
    stats: Stats,
    *,
    divergence: Divergence,
    **launch: Unpack[Launch],
) -> Pair[Array]:
    """The second pass."""
    operands = logits, targets, stats
    return _launch("distillation_mixture", _mixture, divergence, operands, stats.log_sum, launch)


def backward(
    logits: Pair[Array],
    targets: Targets,
    stats: Stats,
    *,
    divergence: Divergence,
    **launch: Unpack[Launch],
) -> Array:
    """The gradient, in place."""
    name, operands = "distillation_backward", (logits, targets, stats)
    return _launch(name, _gradient, divergence, operands, None, launch, in_place=True)[1]


def fused(
    logits: Sequence[Array], targets: Targets, *, objective: Distillation, **launch: Unpack[Launch]
) -> tuple[Stats, Array]:
    """Every pass, between which what fits of both rows stays on chip."""
    divergence, operands = objective.divergence, (Pair(*logits), targets)
    student = _sums_like(divergence, logits[0]).rows.student
    pair, baseline = Pair(student.max, student.max), student.max if divergence.beta else None
    like = Stats(pair, pair, student.label_logit, baseline, student.max)
    name = "distillation_and_grad"
    return _launch(name, _all_passes, divergence, operands, like, launch, hold=2, in_place=True)
