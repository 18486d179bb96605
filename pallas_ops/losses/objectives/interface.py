"""What the loops and the backward rule need to know of a loss, and cross-entropy's answer."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ...core.dispatch import Backend
from ...core.partition import MeshAxes
from . import softmax_objective as rows
from .softmax import DROPPED, Cotangent, RowStats, Softmax, non_negative, times, widen


class Targets(NamedTuple):
    """The traced arguments of a loss, other than its logits. All but the first are pytrees."""

    labels: Any  # int32: a column of the whole vocabulary, DROPPED, or ELSEWHERE if out of range.
    by_row: Any
    by_class: Any = None  # `[V]`, or with `Logits` also `[..., V]`.
    shared: Any = None  # Whole on every device.


class Objective(abc.ABC):
    """A loss, as a plain function of statistics of each row. It is static, and so hashable.

    `logits` are one device's `[rows, V]`, for each model. Only the first get a gradient.
    """

    @property
    def is_scalar(self) -> bool:
        """Whether a row has one result, whose cotangent can then scale its gradient afterwards."""
        return True

    def pullback(
        self, inputs: Sequence[Any], targets: Targets, stats: Any, d_stats: Any, d_targets: Targets
    ) -> Targets:
        """Adds to the targets' cotangents what comes through the statistics. On whole arrays."""
        return d_targets

    @abc.abstractmethod
    def values(self, stats: Any, targets: Targets) -> tuple[Any, Any]:
        """Each row's results, and its auxiliary ones. JAX differentiates both."""

    @abc.abstractmethod
    def forward(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> Any:
        """The statistics of whole rows, of which `axis_name` may split the classes."""

    @abc.abstractmethod
    def backward(
        self,
        backend: Backend,
        logits: Sequence[Array],
        targets: Targets,
        stats: Any,
        d_stats: Any,
        first: Any,
    ) -> Array:
        """The gradient of logits that are the classes from `first` on."""

    @abc.abstractmethod
    def fused(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> tuple[Any, Array]:
        """The statistics, and the gradient of the sum of the results."""


class CrossEntropyStats(NamedTuple):
    """Each row's statistics of its scaled and capped logits. The floats are differentiable.

    A dropped row has 0, 0 and -1. A row with a NaN has NaN, NaN and -1.
    """

    lse: Array
    entropy: Array
    argmax: Array


class RowWeights(NamedTuple):
    """The factors of a row's cross-entropy."""

    token: Any  # 0 for a dropped row, and NaN for a label out of range.
    label: Any = None  # The class weight of the label.

    def weigh(self, losses: Array) -> Array:
        """A weight of 0 cancels an infinite loss too."""
        return self.token * jnp.where((self.token == 0) & ~jnp.isfinite(losses), 0, losses)

    def mask(self, stats: CrossEntropyStats | None) -> CrossEntropyStats | None:
        """`stats`, with those of a dropped row wherever the weight is 0."""
        if stats is None:
            return None
        pairs = zip(stats, (0, 0, -1), strict=True)
        return CrossEntropyStats(*(jnp.where(self.token == 0, fill, x) for x, fill in pairs))


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Objective):
    """The `Objective` whose targets are `RowWeights` by row, and class weights for smoothing.

    Soft labels are full smoothing, with each row's probabilities as its class weights.
    """

    softmax: Softmax
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def values(self, stats: RowStats, targets: Targets) -> tuple[Array, CrossEntropyStats | None]:
        softmax, kept = self.softmax, targets.labels != DROPPED
        losses = jnp.where(kept, self._loss(stats, targets.by_row), 0)
        if not softmax.argmax:
            return losses, None
        argmax = jnp.where(jnp.isnan(stats.sum_exp), -1, stats.argmax)
        return losses, CrossEntropyStats(
            softmax.logsumexp(stats), softmax.row_entropy(stats), argmax
        )

    def _loss(self, row: RowStats, weights: RowWeights) -> Array:
        log_sum, gain, smoothing = jnp.log(row.sum_exp), self.softmax.gain, self.label_smoothing
        loss = times(weights.label, non_negative(log_sum + times(gain, row.max - row.label_score)))
        if smoothing:
            total = row.total_weight * log_sum + times(gain, row.sum_margin)
            # With negative weights it may be truly negative, so only a rounding error is removed.
            size = abs(row.total_weight) * (abs(log_sum) + 1)
            uniform = self._averaged(row, non_negative(total, 8 * jnp.finfo(size.dtype).eps * size))
            loss = smoothing * uniform + ((1 - smoothing) * loss if smoothing < 1 else 0)
        if self.z_loss:
            loss += self.z_loss * jnp.square(self.softmax.logsumexp(row))
        return weights.weigh(loss)

    def _averaged(self, row: RowStats, total: Array) -> Array:
        return total if self.softmax.soft_labels else total / row.count

    def pullback(
        self, inputs: Sequence[Any], targets: Targets, stats: Any, d_stats: Any, d_targets: Targets
    ) -> Targets:
        if not self.softmax.soft_labels:
            return d_targets
        scores = self.softmax.score(widen(inputs[0]))
        margins = stats.max[..., None] - scores
        gradient = d_stats.sum_weight[..., None] + d_stats.sum_margin[..., None] * margins
        gradient = rows.fill_dropped(targets.labels, jnp.where(scores == -jnp.inf, 0, gradient), 0)
        return d_targets._replace(by_class=gradient.astype(targets.by_class.dtype))

    def cotangent(self, row: RowStats, weights: RowWeights) -> Cotangent:
        """The derivative of the loss, by hand because a kernel can't lower what `jax.vjp` emits."""
        gain = self.softmax.gain
        hard = times(weights.label, times(1.0 - self.label_smoothing, weights.token))
        d_log_sum, d_sum_margin = hard, None
        if self.label_smoothing:
            soft = self._averaged(row, weights.token * self.label_smoothing)
            d_log_sum, d_sum_margin = hard + soft * row.total_weight, times(gain, soft)
        if self.z_loss:
            d_log_sum += weights.token * (2 * self.z_loss) * self.softmax.logsumexp(row)
        d_sum_exp = d_log_sum / row.sum_exp
        return Cotangent(row.max, row.label_score, d_sum_exp, hard * -gain, d_sum_margin)

    def forward(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> RowStats:
        operands = logits[0], targets.labels, targets.by_class, None
        return rows.forward(backend, *operands, softmax=self.softmax, axis_name=axis_name)

    def backward(
        self,
        backend: Backend,
        logits: Sequence[Array],
        targets: Targets,
        stats: RowStats,
        d_stats: RowStats,
        first: Any,
    ) -> Array:
        operands = logits[0], targets.labels, targets.by_class, None, Cotangent.of(stats, d_stats)
        return rows.backward(backend, *operands, softmax=self.softmax, first=first)

    def fused(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> tuple[RowStats, Array]:
        operands = logits[0], targets.labels, targets.by_class, targets.by_row
        return rows.fused(backend, *operands, objective=self, axis_name=axis_name)
