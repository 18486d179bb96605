"""Distillation as an `Objective`: the passes of `divergence` on one device's `[rows, V]`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ...core.dispatch import Backend, Forms, kernel
from ...core.operands import compute_type
from ...core.partition import MeshAxes, vary_over, varying_axes
from ...xla import distillation as xla
from ...xla.cross_entropy import MIN_VOCAB
from .divergence import Divergence, Factors, Pair, Stats, Sums, each, tie
from .interface import Objective, Targets
from .softmax import DROPPED, AcrossDevices, Reducer, non_negative, widen
from .softmax_objective import fill_dropped, first_class, own_columns

# The plain formulas. What a dropped row holds reaches no result or derivative.


def _widen(logits: Pair, labels: Array) -> Pair:
    dtype = compute_type(logits.student.dtype)
    return fill_dropped(labels, each(lambda x: widen(x, dtype), logits), 0)


def _is_label(logits: Pair, labels: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, logits.student.shape, 1) == labels[:, None]


def _sums(logits: Pair, labels: Array, factors: Factors, *, divergence: Divergence) -> Sums:
    logits = _widen(logits, labels)
    sums = divergence.update(Reducer(), logits, factors)
    if divergence.softmax.student == divergence.softmax.teacher:
        equal = (logits.student == logits.teacher).all(axis=1)
        sums = sums._replace(sum_exp=tie(equal, sums.sum_exp))
    if factors.label is None:
        return sums
    scores = divergence.softmax.student.score(logits.student)
    return sums._replace(label_score=jnp.where(_is_label(logits, labels), scores, 0).sum(axis=1))


def _mixture(logits: Pair, labels: Array, *numbers: Any, divergence: Divergence) -> Pair:
    return divergence.mixture_terms(Reducer(), _widen(logits, labels), *numbers)


def _backward(logits: Pair, labels: Array, *numbers: Any, divergence: Divergence) -> Array:
    wide, is_label = _widen(logits, labels), _is_label(logits, labels)
    gradient = divergence.gradient(Reducer(), wide, is_label, *numbers)
    return fill_dropped(labels, gradient, 0).astype(logits.student.dtype)


def _forms(name: str, plain: Callable[..., Any], on_cpu: Callable[..., Any]) -> Forms:
    def by_platform(logits: Pair, *rest: Any, divergence: Divergence) -> Any:
        default, cpu = (functools.partial(form, divergence=divergence) for form in (plain, on_cpu))
        if logits.student.shape[1] < MIN_VOCAB:
            return default(logits, *rest)
        return lax.platform_dependent(logits, *rest, cpu=cpu, default=default)

    return Forms(reference=plain, xla=by_platform, kernel=kernel("distillation", name))


_SUMS = _forms("sums", _sums, xla.sums)
_MIXTURE = _forms("mixture", _mixture, xla.mixture)
_BACKWARD = _forms("backward", _backward, xla.backward)


@dataclasses.dataclass(frozen=True)
class Distillation(Objective):
    """Its logits are the student's and the teacher's, and its targets are `Factors` by row."""

    divergence: Divergence

    def values(self, stats: Stats, targets: Targets) -> tuple[Array, None]:
        factors, losses = targets.by_row, non_negative(stats.loss)
        if factors.label is not None:
            losses = jnp.where(factors.label < 0, stats.loss, losses)
        return jnp.where(targets.labels != DROPPED, factors.token * losses, 0), None

    def forward(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> Stats:
        divergence, factors, vocab = self.divergence, targets.by_row, logits[0].shape[1]
        columns = own_columns(targets.labels, first_class(vocab, axis_name), vocab)

        def run(forms: Forms, *stats: Stats) -> Any:
            found = forms(backend, Pair(*logits), columns, factors, *stats, divergence=divergence)
            return fill_dropped(columns, found, 1)

        sums = run(_SUMS)
        if axis_name:
            sums = divergence.merge(AcrossDevices(axis_name), sums, factors)
        log_sum = tie(jnp.equal(*sums.sum_exp), each(jnp.log, sums.sum_exp))
        stats = vary_over(varying_axes(logits), divergence.normalise(sums, log_sum, factors))
        if not divergence.has_mixture:
            return stats
        kl = lax.psum(run(_MIXTURE, stats._replace(label_log_sum=None, loss=None)), axis_name)
        return divergence.add_mixture(stats, vary_over(varying_axes(logits), kl))

    def backward(
        self,
        backend: Backend,
        logits: Sequence[Array],
        targets: Targets,
        stats: Stats,
        d_stats: Stats,
        first: Any,
    ) -> Array:
        columns = own_columns(targets.labels, first, logits[0].shape[1])
        numbers = targets.by_row._replace(token=d_stats.loss), stats._replace(loss=None)
        return _BACKWARD(backend, Pair(*logits), columns, *numbers, divergence=self.divergence)

    def fused(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> tuple[Stats, Array]:
        operands = Pair(*logits), targets.labels, targets.by_row
        if axis_name:  # The devices must exchange their sums between the passes.
            return self._in_passes(backend, axis_name, *operands)
        forms = Forms(
            reference=functools.partial(self._in_passes, backend._replace(name="reference"), ()),
            xla=functools.partial(self._in_passes, backend._replace(name="xla"), ()),
            kernel=functools.partial(kernel("distillation", "fused"), divergence=self.divergence),
        )
        stats, gradient = forms(backend, *operands)
        return fill_dropped(targets.labels, stats, 1), gradient

    def _in_passes(
        self, backend: Backend, axis_name: MeshAxes, logits: Pair, labels: Array, factors: Factors
    ) -> tuple[Stats, Array]:
        targets = Targets(labels, factors)
        stats = self.forward(backend, logits, targets, axis_name)
        first = first_class(logits.student.shape[1], axis_name)
        d_stats = stats._replace(loss=factors.token)
        return stats, self.backward(backend, logits, targets, stats, d_stats, first)
