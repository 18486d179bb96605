"""The objectives that are functions of a token's log-probability, entropy and logsumexp."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...core.dispatch import Backend
from ...core.operands import is_float
from ...core.partition import MeshAxes, PyTree, Tree, vary_over, varying_axes
from ...core.reducer import Reducer
from .softmax import RowStats, widen
from .softmax_objective import SoftmaxObjective
from .targets import DROPPED, ELSEWHERE, Targets, fill_dropped, first_class, local_labels


class Token(NamedTuple):
    """What the objective of `linear_token_loss` sees of one row, after the cap and temperature."""

    log_prob: Array  # Of the label; `[K]` for K labels.
    entropy: Array
    lse: Array


class _AtLabels(Reducer):
    """For a row's K labels, which have cotangents of their own."""

    def broadcast(self, values: Array) -> Array:
        return values if values.ndim == 2 else values[:, None]


@dataclasses.dataclass(frozen=True)
class LogProbs(SoftmaxObjective):
    """Each row's log-probabilities, and its entropy if `softmax` asks for that."""

    is_weighted = False

    def is_scalar(self, targets: Targets) -> bool:
        return targets.k_labels is None and not self.softmax.entropy

    def token(self, stats: RowStats, targets: Targets) -> Token:
        """0 for a dropped row or label, and NaN, in the gradient too, for one out of range."""
        softmax, labels, by_label = self.tempered(targets), targets.labels, stats
        inverse = targets.inverse_temperature
        if targets.k_labels is not None:
            by_label, inverse = jax.tree.map(lambda x: x[..., None], (stats, inverse))
            labels, by_label = targets.k_labels, by_label._replace(label_logit=stats.label_logit)
        log_prob = 0 - softmax.tempered(inverse).label_loss(by_label)  # Negation would give -0.
        log_prob *= jnp.where(labels == ELSEWHERE, jnp.nan, jnp.ones_like(log_prob))
        entropy = softmax.row_entropy(stats) if softmax.entropy else jnp.zeros_like(stats.max)
        token = Token(fill_dropped(labels, log_prob, 0), entropy, softmax.logsumexp(stats))
        return fill_dropped(targets.labels, token, 0)

    def values(self, stats: RowStats, targets: Targets) -> tuple[PyTree, PyTree]:
        token = self.token(stats, targets)
        return token[:2] if self.softmax.entropy else token.log_prob, None

    def forward(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> RowStats:
        if backend.name == "reference":  # JAX then adds both parts of the gradient before rounding.
            logits = [widen(logits[0])]
        stats, vocab = super().forward(backend, logits, targets, axis_name), logits[0].shape[1]
        if targets.k_labels is None:
            return stats
        labels = fill_dropped(targets.labels, targets.k_labels, DROPPED)
        columns = local_labels(labels, first_class(vocab, axis_name), vocab)
        chosen = jnp.take_along_axis(logits[0], jnp.maximum(columns, 0), axis=1)
        capped = lax.psum(self.softmax.cap(jnp.where(columns >= 0, widen(chosen), 0)), axis_name)
        return stats._replace(label_logit=vary_over(varying_axes(logits), capped))

    def backward(
        self,
        backend: Backend,
        logits: Sequence[Array],
        targets: Targets,
        stats: RowStats,
        d_stats: RowStats,
        first: Array | int,
    ) -> Array:
        if targets.k_labels is None:
            return super().backward(backend, logits, targets, stats, d_stats, first)
        row, d_row = (x._replace(label_logit=jnp.zeros_like(stats.max)) for x in (stats, d_stats))
        gradient = super().backward(backend, logits, targets, row, d_row, first)
        # Adding to the rounded gradient would lose that of a confident label, so it is replaced.
        labels = fill_dropped(targets.labels, targets.k_labels, DROPPED)
        columns = local_labels(labels, first, gradient.shape[1])
        d = self.softmax.cotangent(stats, d_stats)
        d = d._replace(d_label_logit=jax.vmap(_sum_of_repeats)(columns, d.d_label_logit))
        exact = self.tempered(targets).gradient(_AtLabels(), d.label_logit, None, d, True)
        at_labels = gradient.at[jnp.arange(columns.shape[0])[:, None], columns]
        return at_labels.set(exact.astype(gradient.dtype), mode="drop", wrap_negative_indices=False)


def _sum_of_repeats(labels: Array, values: Array) -> Array:
    """For each of a row's labels, the sum of the values of all that equal it."""
    order = jnp.argsort(labels)
    firsts = order[jnp.searchsorted(labels[order], labels, method="scan_unrolled")]
    return jnp.zeros_like(values).at[firsts].add(values)[firsts]


@dataclasses.dataclass(frozen=True)
class TokenLoss(LogProbs):
    """A caller's function of one row. What it closes over is in `Targets.shared`."""

    function: Callable[..., tuple[Array, PyTree]]  # From `shared, token, extras` to `(loss, aux)`.

    def is_scalar(self, targets: Targets) -> bool:
        return True

    def values(self, stats: RowStats, targets: Targets) -> tuple[Array, PyTree]:
        labels, arguments = targets.labels, (self.token(stats, targets), targets.extras)
        if not any(is_float(x.dtype) for x in targets.shared):
            return self._each_row(labels, targets.shared, *fill_dropped(labels, arguments, 0))
        # The gradient of a shared value adds up every row's slope, and a cotangent of 0 doesn't
        # cancel an infinite one. Only at a kept row is the objective known to be regular.
        arguments, is_any_kept = _copy_a_kept_row(labels, arguments)
        shared = [
            jnp.where(is_any_kept, x, lax.stop_gradient(x)) if is_float(x.dtype) else x
            for x in targets.shared
        ]
        return self._each_row(labels, shared, *arguments)

    def d_stats(self, stats: RowStats, targets: Targets) -> RowStats:
        """Without the collectives of `values`: each device has its own number of chunks."""

        def total(stats: RowStats) -> Array:
            token = self.token(stats, targets)
            return self._each_row(targets.labels, targets.shared, token, targets.extras)[0].sum()

        return jax.grad(total)(stats)

    def _each_row(
        self, labels: Array, shared: Sequence[Array], token: Token, extras: PyTree
    ) -> tuple[Array, PyTree]:
        function = self.function
        for _ in range(labels.ndim):
            function = jax.vmap(function, (None, 0, 0))
        loss, aux = function(shared, token, extras)
        return fill_dropped(labels, (loss.astype(token.log_prob.dtype), aux), 0)


def _copy_a_kept_row(labels: Array, tree: Tree) -> tuple[Tree, Array]:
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
