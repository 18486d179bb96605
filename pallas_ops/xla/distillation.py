"""Distillation's passes on a CPU, in strips of columns, for the reasons in `cross_entropy`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..core.operands import compute_type
from ..losses.objectives.divergence import Divergence, Factors, Pair, Stats, Sums, each, tie
from ..losses.objectives.softmax import DROPPED, Reducer
from .cross_entropy import STRIPS, Elementwise, add_columns, narrow, widen


def _widen(logits: Pair) -> Pair:
    return each(lambda x: widen(x, compute_type(logits.student.dtype)), logits)


def _in_strips(terms: Callable[[Pair], Any], logits: Pair) -> Any:
    """Each row's sums of a pytree of elementwise `terms`."""
    width, rest = divmod(logits.student.shape[1], STRIPS)

    def add(parts: list[Any]) -> Any:
        return jax.tree.map(lambda *xs: functools.reduce(jnp.add, xs), *parts)

    def strip(index: int) -> Any:
        end = (index + 1) * width if index < STRIPS else None
        return terms(_widen(each(lambda x: x[:, index * width : end], logits)))

    groups = [add([strip(i) for i in range(STRIPS)]), *([strip(STRIPS)] if rest else [])]
    return add([jax.tree.map(add_columns, group) for group in groups])


def sums(logits: Pair, labels: Array, factors: Factors, *, divergence: Divergence) -> Sums:
    maxes = divergence.max_scores(Reducer(), _widen(each(lambda x: x.max(axis=1)[:, None], logits)))

    def terms(strip: Pair) -> tuple[Sums, Array]:
        differs = (strip.student != strip.teacher).astype(strip.student.dtype)
        return divergence.measure(Elementwise(), strip, factors, maxes), differs

    found, differences = _in_strips(terms, logits)
    found = found._replace(max=maxes)
    if divergence.softmax.student == divergence.softmax.teacher:
        found = found._replace(sum_exp=tie(differences == 0, found.sum_exp))
    if factors.label is None:
        return found
    chosen = jnp.take_along_axis(logits.student, labels[:, None], axis=1, mode="clip")[:, 0]
    score = divergence.softmax.student.score(widen(chosen))
    return found._replace(label_score=jnp.where(labels >= 0, score, 0))


def mixture(
    logits: Pair, _: Array, factors: Factors, row: Stats, *, divergence: Divergence
) -> Pair:
    return _in_strips(lambda x: divergence.mixture_terms(Elementwise(), x, factors, row), logits)


def backward(logits: Pair, labels: Array, *numbers: Any, divergence: Divergence) -> Array:
    is_label = jnp.arange(logits.student.shape[1], dtype=jnp.int32)[None] == labels[:, None]
    gradient = divergence.gradient(Elementwise(), _widen(logits), is_label, *numbers)
    return narrow(jnp.where(labels[:, None] == DROPPED, 0, gradient), logits.student.dtype)
