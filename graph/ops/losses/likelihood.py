"""ONNX's two losses, on scores `[N, classes, ...]` and labels `[N, ...]`."""

from typing import Literal

import jax.numpy as jnp

import pallas_ops

from ...op import Array, Context, Fixed, OnnxOp, Value
from ..common import first, is_integer, require_shape, widened
from ..nn.softmax import log_softmax


class ClassLoss(OnnxOp, abstract=True):
    """A loss for each label that isn't `ignore_index`, times the weight of its class.

    The mean divides by the sum of those weights, and is 0 if nothing is kept. A kept label that is
    not a class gives NaN.
    """

    reduction: Literal["mean", "sum", "none"] = "mean"
    ignore_index: int | None = None

    def check(self, scores: Array, labels: Array, weights: Array | None) -> None:
        if scores.ndim < 2 or labels.shape != scores.shape[:1] + scores.shape[2:]:
            raise ValueError("labels must have the shape of the scores without their axis 1")
        if not is_integer(labels):
            raise TypeError(f"labels must be integers, got {labels.dtype}")
        require_shape("weights", weights, scores.shape[1:2])

    def factors(self, labels: Array, weights: Array | None) -> tuple[Array, Array]:
        """Whether each label is kept, and its weight, which is 0 if it isn't."""
        kept = jnp.ones(labels.shape, bool)
        limits = jnp.iinfo(labels.dtype)
        if self.ignore_index is not None and limits.min <= self.ignore_index <= limits.max:
            kept = labels != self.ignore_index
        weight = 1 if weights is None else widened(weights)[labels.astype(int)]
        return kept, jnp.where(kept, weight, 0)

    def denominator(self, labels: Array, weights: Array | None) -> Array | None:
        """For `pallas_ops`, whose own mean refuses the negative weights that ONNX allows."""
        if weights is None or self.reduction != "mean":
            return None
        return self.factors(labels, weights)[1].sum()


class NegativeLogLikelihoodLoss(ClassLoss):
    """Minus the log-probability of each label."""

    def apply(self, log_probs: Array, labels: Array, weights: Fixed | None = None) -> Array:
        self.check(log_probs, labels, weights)
        kept, factors = self.factors(labels, weights)
        # A negative label is moved past the end, where it reads NaN and not another class.
        classes = jnp.where(labels < 0, log_probs.shape[1], labels.astype(int))
        picked = widened(jnp.take_along_axis(log_probs, classes[:, None], axis=1)[:, 0])
        factors = factors.astype(picked.dtype)
        losses = factors * jnp.where(kept, -picked, 0)
        if self.reduction != "none":
            total = factors.sum() if self.reduction == "mean" else 1
            losses = losses.sum() / jnp.where(total == 0, 1, total)
        return losses.astype(log_probs.dtype)


class SoftmaxCrossEntropyLoss(ClassLoss, counts_outputs=True):
    """The cross-entropy of logits. With `num_outputs=2`, their log-probabilities follow."""

    num_outputs: int = 1

    has_kernel = True

    def apply(
        self, scores: Array, labels: Array, weights: Fixed | None = None, *, context: Context
    ) -> Value:
        self.check(scores, labels, weights)
        if self.num_outputs > 1:  # The loss is read off the log-probabilities, with no kernel.
            log_probs = log_softmax(widened(scores), 1)
            pick = NegativeLogLikelihoodLoss(self.reduction, self.ignore_index)
            results = pick.apply(log_probs, labels, weights), log_probs
            return first(tuple(x.astype(scores.dtype) for x in results), self.num_outputs)
        return pallas_ops.cross_entropy(
            jnp.moveaxis(scores, 1, -1),
            labels,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            class_weights=weights,
            denominator=self.denominator(labels, weights),
            implementation=context.implementation,
        ).astype(scores.dtype)
