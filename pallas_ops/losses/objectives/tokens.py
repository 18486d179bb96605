"""The objectives that are functions of a token's log-probability, entropy and logsumexp."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...core.dispatch import Backend
from ...core.operands import is_float
from ...core.partition import MeshAxes, vary_over, varying_axes
from . import softmax_objective as rows
from .interface import Objective, Targets
from .softmax import (
    DROPPED,
    ELSEWHERE,
    Cotangent,
    Reducer,
    RowStats,
    Softmax,
    non_negative,
    times,
    widen,
)


class Token(NamedTuple):
    """What the objective of `linear_token_loss` sees of one row, after the cap and temperature."""

    log_prob: Array  # Of the label; `[K]` for K labels.
    entropy: Array
    lse: Array


class TokenInputs(NamedTuple):
    """The targets by row. With K labels, `Targets.labels` says only which rows are dropped."""

    inverse_temperature: Array | None
    labels: Array | None  # `[..., K]`
    extras: Any = ()


class _AtLabels(Reducer):
    """For a row's K labels, which have cotangents of their own."""

    def broadcast(self, values: Array) -> Array:
        return values if values.ndim == 2 else values[:, None]


@dataclasses.dataclass(frozen=True)
class LogProbs(Objective):
    """Each row's log-probabilities, and its entropy if `softmax` asks for that."""

    softmax: Softmax
    one_label: bool

    @property
    def is_scalar(self) -> bool:
        return self.one_label and not self.softmax.entropy

    def token(self, stats: RowStats, targets: Targets) -> Token:
        """0 for a dropped row or label, and NaN, in the gradient too, for one out of range."""
        inverse = targets.by_row.inverse_temperature
        softmax = self.softmax.tempered(inverse)
        labels, score = targets.labels, stats.label_score
        by_label = stats.max, jnp.log(stats.sum_exp), inverse
        if not self.one_label:
            labels, by_label = targets.by_row.labels, jax.tree.map(lambda x: x[..., None], by_label)
        max_score, log_sum, inverse = by_label
        shifted = score - max_score
        if inverse is not None:  # An absent label's -inf must not reach the temperature's gradient.
            absent = score == -jnp.inf
            fixed = shifted * lax.stop_gradient(inverse)
            shifted = jnp.where(absent, fixed, jnp.where(absent, 0, shifted) * inverse)
        log_prob = 0 - non_negative(log_sum - times(softmax.gain, shifted))  # Not -0.
        log_prob *= jnp.where(labels == ELSEWHERE, jnp.nan, jnp.ones_like(log_prob))
        entropy = softmax.row_entropy(stats) if softmax.entropy else jnp.zeros_like(stats.max)
        token = Token(rows.fill_dropped(labels, log_prob, 0), entropy, softmax.logsumexp(stats))
        return rows.fill_dropped(targets.labels, token, 0)

    def values(self, stats: RowStats, targets: Targets) -> tuple[Any, Any]:
        token = self.token(stats, targets)
        return token[:2] if self.softmax.entropy else token.log_prob, None

    def pullback(
        self, inputs: Sequence[Any], targets: Targets, stats: Any, d_stats: Any, d_targets: Targets
    ) -> Targets:
        if (inverse := targets.by_row.inverse_temperature) is None:
            return d_targets
        total = self.softmax.tempered(inverse).d_inverse_temperature(stats, d_stats)
        total += d_targets.by_row.inverse_temperature
        return d_targets._replace(by_row=d_targets.by_row._replace(inverse_temperature=total))

    def _operands(
        self, logits: Sequence[Array], targets: Targets
    ) -> tuple[Array, Array, None, Any]:
        # The rows that fill up a chunk hold zeros.
        inverse = rows.fill_dropped(targets.labels, targets.by_row.inverse_temperature, 1)
        return logits[0], targets.labels, None, inverse

    def forward(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> RowStats:
        if backend.name == "reference":  # JAX then adds both parts of the gradient before rounding.
            logits = [widen(logits[0])]
        operands = self._operands(logits, targets)
        stats = rows.forward(backend, *operands, softmax=self.softmax, axis_name=axis_name)
        if self.one_label:
            return stats
        first = rows.first_class(logits[0].shape[1], axis_name)
        columns = _own_labels(targets, first, logits[0].shape[1])
        chosen = jnp.take_along_axis(logits[0], jnp.maximum(columns, 0), axis=1)
        chosen = jnp.where(columns >= 0, widen(chosen), 0)
        scores = lax.psum(self.softmax.score(chosen), axis_name)
        return stats._replace(label_score=vary_over(varying_axes(logits), scores))

    def backward(
        self,
        backend: Backend,
        logits: Sequence[Array],
        targets: Targets,
        stats: RowStats,
        d_stats: RowStats,
        first: Any,
    ) -> Array:
        operands, cotangent = self._operands(logits, targets), Cotangent.of(stats, d_stats)
        if not self.softmax.entropy:  # A temperature has this statistic, but no result reads it.
            cotangent = cotangent._replace(d_sum_exp_margin=None)
        if self.one_label:
            return rows.backward(backend, *operands, cotangent, softmax=self.softmax, first=first)
        zeros = jnp.zeros_like(stats.max)
        unlabelled = cotangent._replace(label_score=zeros, d_label_score=zeros)
        gradient = rows.backward(backend, *operands, unlabelled, softmax=self.softmax, first=first)
        # Adding to the rounded gradient would lose that of a confident label, so it is replaced.
        columns = _own_labels(targets, first, gradient.shape[1])
        totals = jax.vmap(_sum_of_repeats)(columns, cotangent.d_label_score)
        exact = self.softmax.tempered(operands[3]).gradient(
            _AtLabels(), stats.label_score, None, cotangent._replace(d_label_score=totals), True
        )
        at_labels = gradient.at[jnp.arange(columns.shape[0])[:, None], columns]
        return at_labels.set(exact.astype(gradient.dtype), mode="drop", wrap_negative_indices=False)

    def fused(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> tuple[RowStats, Array]:
        stats = self.forward(backend, logits, targets, axis_name)
        d_stats = jax.grad(self._total)(stats, targets)
        first = rows.first_class(logits[0].shape[1], axis_name)
        return stats, self.backward(backend, logits, targets, stats, d_stats, first)

    def _total(self, stats: RowStats, targets: Targets) -> Array:
        """The sum of the results, in a loop where devices can't wait for each other."""
        return self.token(stats, targets).log_prob.sum()


def _own_labels(targets: Targets, first: Any, vocab: int) -> Array:
    labels = rows.fill_dropped(targets.labels, targets.by_row.labels, DROPPED)
    return rows.own_columns(labels, first, vocab)


def _sum_of_repeats(labels: Array, values: Array) -> Array:
    """For each of a row's labels, the sum of the values of all that equal it."""
    order = jnp.argsort(labels)
    firsts = order[jnp.searchsorted(labels[order], labels, method="scan_unrolled")]
    return jnp.zeros_like(values).at[firsts].add(values)[firsts]


@dataclasses.dataclass(frozen=True)
class TokenLoss(LogProbs):
    """A caller's function of one row. What it closes over is in `Targets.shared`."""

    jaxpr: Any  # From the leaves of the token and its extras, to those of the loss and its aux.
    results: Any  # The structure of that pair.

    @property
    def is_scalar(self) -> bool:
        return True

    def values(self, stats: RowStats, targets: Targets) -> tuple[Any, Any]:
        labels, arguments = targets.labels, (self.token(stats, targets), targets.by_row.extras)
        if not any(is_float(x.dtype) for x in targets.shared):
            return self._evaluate(labels, rows.fill_dropped(labels, arguments, 0), targets.shared)
        # The gradient of a shared value adds up every row's slope, and a cotangent of 0 doesn't
        # cancel an infinite one. Only at a kept row is the objective known to be regular.
        arguments, is_any_kept = _copy_a_kept_row(labels, arguments)
        shared = [
            jnp.where(is_any_kept, x, lax.stop_gradient(x)) if is_float(x.dtype) else x
            for x in targets.shared
        ]
        return self._evaluate(labels, arguments, shared)

    def _total(self, stats: RowStats, targets: Targets) -> Array:
        arguments = self.token(stats, targets), targets.by_row.extras
        return self._evaluate(targets.labels, arguments, targets.shared)[0].sum()

    def _evaluate(
        self, labels: Array, arguments: tuple[Token, Any], shared: Sequence[Array]
    ) -> tuple[Array, Any]:
        def evaluate(*leaves: Array) -> Any:
            return self.results.unflatten(jax.core.eval_jaxpr(self.jaxpr, shared, *leaves))

        for _ in range(labels.ndim):
            evaluate = jax.vmap(evaluate)
        loss, aux = evaluate(*jax.tree.leaves(arguments))
        return rows.fill_dropped(labels, (loss.astype(arguments[0].log_prob.dtype), aux), 0)


def _copy_a_kept_row(labels: Array, tree: rows.Tree) -> tuple[rows.Tree, Array]:
    """`tree` with constants from the first kept row in its dropped rows, and whether there is one.

    Inside `shard_map`, that row may be another device's.
    """
    kept, devices = labels != DROPPED, tuple(sorted(varying_axes(labels)))
    positions = jnp.arange(labels.size, dtype=jnp.int32).reshape(labels.shape)
    is_first = positions == jnp.where(kept, positions, labels.size).min(initial=labels.size)
    device, nowhere = lax.axis_index(devices) if devices else 0, lax.axis_size(devices)
    first_device = lax.pmin(jnp.where(kept.any(), device, nowhere), devices)
    is_first &= device == first_device

    def fill(x: Array) -> Array:
        own_axes = range(labels.ndim, x.ndim)
        chosen = jnp.where(jnp.expand_dims(is_first, own_axes), x, jnp.zeros((), x.dtype))
        row = lax.stop_gradient(chosen).sum(tuple(range(labels.ndim)), keepdims=True)
        return jnp.where(jnp.expand_dims(kept, own_axes), x, lax.psum(row, devices).astype(x.dtype))

    return jax.tree.map(fill, tree), first_device < nowhere
