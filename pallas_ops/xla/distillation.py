"""Distillation's passes on a CPU, in strips of columns, for the reasons in `cross_entropy`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ..core.operands import compute_type
from ..core.partition import Tree
from ..losses.objectives.divergence import Divergence, Pair, Stats, Sums, each
from ..losses.objectives.softmax import RowStats, Softmax
from ..losses.objectives.targets import DROPPED, Targets
from .cross_entropy import Elementwise, add_columns, is_label, narrow, strips, take, widen


def _widen(logits: Pair[Array]) -> Pair[Array]:
    return each(lambda x: widen(x, compute_type(logits.student.dtype)), logits)


def _in_strips(terms: Callable[[Pair[Array]], Tree], logits: Pair[Array]) -> Tree:
    """Each row's sums of a pytree of elementwise `terms`."""

    def add(parts: list[Tree]) -> Tree:
        return jax.tree.map(lambda *xs: functools.reduce(jnp.add, xs), *parts)

    def strip(columns: slice) -> Tree:
        return terms(_widen(each(lambda x: x[:, columns], logits)))

    groups = [add([*map(strip, group)]) for group in strips(logits.student.shape[1])]
    return add([jax.tree.map(add_columns, group) for group in groups])


def sums(logits: Pair[Array], targets: Targets, *, divergence: Divergence) -> Sums:
    divergence, tile = divergence.tempered(targets.inverse_temperature), Elementwise()
    maxes = each(Softmax.cap, divergence.softmax, _widen(each(lambda x: x.max(axis=1), logits)))
    maxes = each(lambda x: jnp.maximum(x, jnp.finfo(x.dtype).min), maxes)

    def terms(strip: Pair[Array]) -> tuple[Pair[dict[str, Array]], Array | None, Array]:
        rows = each(lambda s, *x: s.measure(tile, *x).sums(), divergence.softmax, strip, maxes)
        differs = (strip.student != strip.teacher).astype(strip.student.dtype)
        return rows, divergence.sum_difference(tile, strip, maxes), differs

    rows, difference, differing = _in_strips(terms, logits)
    found = Sums(each(lambda row_max, row: RowStats(row_max, **row), maxes, rows), difference)
    found = divergence.tied(found, differing == 0)
    if not divergence.has_labels:
        return found
    capped = divergence.softmax.student.cap(widen(take(logits.student, targets.labels)))
    return found.with_label(jnp.where(targets.labels >= 0, capped, 0))


def mixture(
    logits: Pair[Array], targets: Targets, row: Stats, *, divergence: Divergence
) -> Pair[Array]:
    divergence = divergence.tempered(targets.inverse_temperature)
    return _in_strips(lambda x: divergence.mixture_terms(Elementwise(), x, row), logits)


def backward(logits: Pair[Array], targets: Targets, row: Stats, *, divergence: Divergence) -> Array:
    divergence, labels = divergence.tempered(targets.inverse_temperature), targets.labels
    at_label = is_label(logits.student, labels)
    gradient = divergence.gradient(Elementwise(), _widen(logits), at_label, targets, row)
    return narrow(jnp.where(labels[:, None] == DROPPED, 0, gradient), logits.student.dtype)
