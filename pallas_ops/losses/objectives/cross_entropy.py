"""Cross-entropy, with label smoothing and a z-loss, as a function of a softmax's statistics."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...core.partition import PyTree
from ...core.reducer import times
from .softmax import RowStats, given, non_negative, widen
from .softmax_objective import SoftmaxObjective
from .targets import Targets, fill_dropped


class CrossEntropyStats(NamedTuple):
    """Each row's statistics of its logits, after the scale, the cap and the temperature.

    The floats are differentiable. A dropped row has 0, 0 and -1. A row with a NaN has NaN, NaN
    and -1.
    """

    lse: Array
    entropy: Array
    argmax: Array


@dataclasses.dataclass(frozen=True)
class CrossEntropy(SoftmaxObjective):
    """Soft labels are full smoothing, with each row's probabilities as its class weights."""

    label_smoothing: float = 0.0
    z_loss: float = 0.0

    dropped_aux = CrossEntropyStats._make((0, 0, -1))
    kernels = "cross_entropy"

    @property
    def _smoothing(self) -> float:
        return 1.0 if self.softmax.soft_labels else self.label_smoothing

    def _averaged(self, stats: RowStats, total: Array) -> Array:
        return total if self.softmax.soft_labels else total / given(stats.present)

    def values(self, stats: RowStats, targets: Targets) -> tuple[Array, CrossEntropyStats | None]:
        softmax, smoothing = self.tempered(targets), self._smoothing
        loss = times(targets.label_weights, softmax.label_loss(stats))
        if smoothing:
            log_sum = jnp.log(stats.sum_exp)
            total = stats.total_weight * log_sum - softmax.scaled(given(stats.sum_shifted))
            # With negative weights it may be truly negative, so only a rounding error is removed.
            size = abs(stats.total_weight) * (abs(log_sum) + 1)
            total = non_negative(total, 8 * jnp.finfo(size.dtype).eps * size)
            uniform = self._averaged(stats, total)
            loss = smoothing * uniform + ((1 - smoothing) * loss if smoothing < 1 else 0)
        if self.z_loss:
            loss += self.z_loss * jnp.square(softmax.logsumexp(stats))
        if stats.argmax is None:
            return loss, None
        argmax = jnp.where(jnp.isnan(stats.sum_exp), -1, stats.argmax)
        return loss, CrossEntropyStats(softmax.logsumexp(stats), softmax.row_entropy(stats), argmax)

    def d_stats(self, stats: RowStats, targets: Targets) -> RowStats:
        """By hand, because a kernel can't lower what `jax.grad` emits."""
        softmax, weights = self.tempered(targets), given(targets.weights)
        hard = times(targets.label_weights, times(1.0 - self._smoothing, weights))
        d_log_sum, d_sum_shifted = hard, None
        if self._smoothing:
            soft = self._averaged(stats, weights * self._smoothing)
            d_log_sum = hard + soft * stats.total_weight
            d_sum_shifted = times(targets.inverse_temperature, soft * -softmax.scale)
        if self.z_loss:
            d_log_sum += weights * (2 * self.z_loss) * softmax.logsumexp(stats)
        d_label = times(targets.inverse_temperature, hard * -softmax.scale)
        # No gradient reads the cotangent of the max.
        return RowStats(stats.max, d_log_sum / stats.sum_exp, d_label, sum_shifted=d_sum_shifted)

    def d_targets(
        self, logits: PyTree, targets: Targets, stats: RowStats, d_stats: RowStats, direct: Targets
    ) -> Targets:
        d_targets = super().d_targets(logits, targets, stats, d_stats, direct)
        if not self.softmax.soft_labels:
            return d_targets
        capped = self.softmax.cap(widen(logits))
        gradient = given(d_stats.sum_shifted)[..., None] * (capped - stats.max[..., None])
        gradient += given(d_stats.sum_weight)[..., None]
        gradient = fill_dropped(targets.labels, jnp.where(capped == -jnp.inf, 0, gradient), 0)
        return d_targets._replace(class_weights=gradient.astype(given(targets.class_weights).dtype))
