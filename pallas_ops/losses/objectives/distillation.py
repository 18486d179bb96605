"""Distillation as an `Objective`: the passes of `divergence` on one device's `[rows, V]`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from ...core.dispatch import Backend, Forms, kernel
from ...core.operands import compute_type
from ...core.partition import MeshAxes, PyTree, vary_over, varying_axes
from ...core.reducer import AcrossDevices, Reducer
from ...xla import distillation as xla
from ...xla.cross_entropy import by_platform
from .divergence import Divergence, Pair, Stats, Sums, each, tie
from .interface import Objective
from .softmax import given, non_negative, widen
from .targets import Targets, fill_dropped, first_class, local_labels

# The reference formulas. What a dropped row holds reaches no result or derivative.


def _widen(logits: Pair[Array], targets: Targets) -> Pair[Array]:
    dtype = compute_type(logits.student.dtype)
    return fill_dropped(targets.labels, each(lambda x: widen(x, dtype), logits), 0)


def _is_label(logits: Pair[Array], targets: Targets) -> Array:
    return lax.broadcasted_iota(jnp.int32, logits.student.shape, 1) == targets.labels[:, None]


def _sums(logits: Pair[Array], targets: Targets, *, divergence: Divergence) -> Sums:
    logits = _widen(logits, targets)
    sums = divergence.tempered(targets.inverse_temperature).update(Reducer(), logits)
    sums = divergence.tied(sums, (logits.student == logits.teacher).all(axis=1))
    if not divergence.has_labels:
        return sums
    capped = divergence.softmax.student.cap(logits.student)
    return sums.with_label(jnp.where(_is_label(logits, targets), capped, 0).sum(axis=1))


def _mixture(
    logits: Pair[Array], targets: Targets, row: Stats, *, divergence: Divergence
) -> Pair[Array]:
    divergence = divergence.tempered(targets.inverse_temperature)
    return divergence.mixture_terms(Reducer(), _widen(logits, targets), row)


def _backward(
    logits: Pair[Array], targets: Targets, row: Stats, *, divergence: Divergence
) -> Array:
    divergence = divergence.tempered(targets.inverse_temperature)
    wide, is_label = _widen(logits, targets), _is_label(logits, targets)
    gradient = divergence.gradient(Reducer(), wide, is_label, targets, row)
    return fill_dropped(targets.labels, gradient, 0).astype(logits.student.dtype)


def _forms(name: str, reference: Callable[..., PyTree], on_cpu: Callable[..., PyTree]) -> Forms:
    tuned = functools.partial(by_platform, reference, on_cpu)
    return Forms(reference=reference, xla=tuned, kernel=kernel("distillation", name))


_SUMS = _forms("sums", _sums, xla.sums)
_MIXTURE = _forms("mixture", _mixture, xla.mixture)
_BACKWARD = _forms("backward", _backward, xla.backward)


@dataclasses.dataclass(frozen=True)
class Distillation(Objective[Stats]):
    """Its logits are the student's and the teacher's."""

    divergence: Divergence

    kernels = "distillation"

    def values(self, stats: Stats, targets: Targets) -> tuple[Array, None]:
        loss = given(stats.loss)
        if targets.label_weights is None:
            return non_negative(loss), None
        return jnp.where(targets.label_weights < 0, loss, non_negative(loss)), None

    def d_stats(self, stats: Stats, targets: Targets) -> Stats:
        return stats._replace(loss=targets.weights)  # `backward` reads no other.

    def forward(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> Stats:
        divergence = self.divergence.tempered(targets.inverse_temperature)
        first = first_class(vocab := logits[0].shape[1], axis_name)
        local = targets._replace(labels=local_labels(targets.labels, first, vocab))
        if backend.name == "reference":  # Or each pass's cotangent is rounded before they cancel.
            logits = _widen(Pair(*logits), local)

        def run(forms: Forms, *stats: Stats) -> PyTree:
            found = forms(backend, Pair(*logits), local, *stats, divergence=self.divergence)
            return fill_dropped(targets.labels, found, 1)

        sums = run(_SUMS)
        if axis_name:
            sums = divergence.merge(AcrossDevices(axis_name), sums)
        sum_exp = each(lambda x: x.sum_exp, sums.rows)
        log_sum = tie(jnp.equal(*sum_exp), each(jnp.log, sum_exp))
        stats = vary_over(varying_axes(logits), divergence.normalise(sums, log_sum, targets))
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
        first: Array | int,
    ) -> Array:
        labels = local_labels(targets.labels, first, logits[0].shape[1])
        local, row = (
            targets._replace(labels=labels, weights=d_stats.loss),
            stats._replace(loss=None),
        )
        return _BACKWARD(backend, Pair(*logits), local, row, divergence=self.divergence)
