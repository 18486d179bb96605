"""Fused softmax cross-entropy with integer or soft labels."""

import dataclasses
import functools
from typing import Any, Literal, Unpack, cast, overload

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..core.dispatch import always_jit
from ..core.operands import as_array, compute_type, is_float
from ..core.partition import sharded_as
from . import autodiff
from .arguments import (
    LossOptions,
    Reduction,
    check_reduction,
    divide,
    float_operand,
    read_loss,
    reduce_rows,
    scalar_operand,
)
from .batch import Batch, own_classes, read_batch, to_targets
from .objectives.interface import CrossEntropy, CrossEntropyStats, Targets
from .row_ops import Logits, Loss


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction = ...,
    denominator: ArrayLike | None = ...,
    return_stats: Literal[False] = ...,
    **options: Unpack[LossOptions],
) -> Array: ...
@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction = ...,
    denominator: ArrayLike | None = ...,
    return_stats: Literal[True],
    **options: Unpack[LossOptions],
) -> tuple[Array, CrossEntropyStats]: ...
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    return_stats: bool = False,
    **options: Unpack[LossOptions],
) -> Array | tuple[Array, CrossEntropyStats]:
    """Softmax cross-entropy, with a backward pass that writes over the logits when it can.

    With `z` the scaled and capped logits, `lse = logsumexp(z)` and label `y`:

        row  = u · [(1 − ε)·w[y]·(lse − z[y]) + (ε / V)·Σ_j w[j]·(lse − z[j]) + λ·lse²]
        mean = Σ row / Σ u·w[y]

    A dropped row has loss 0 and gradient 0, whatever it holds. A class whose logit is `-inf` is
    absent, and left out of the smoothing sum and of `V`. A kept label outside `[0, V)` is an
    error, or makes its row NaN if that can't be seen at trace time.

    Args:
        logits: `[..., V]`, of a float type.
        labels: `[...]`, of any integer type. They are not shifted. Or probabilities `t`, floats of
            the logits' shape: then `row = u · Σ_j w[j]·((1 − ε)·t[j] + ε / V)·(lse − z[j])`, plus
            the z-loss, and the mean divides by `Σ u`.
        reduction: "mean", "sum" or "none".
        denominator: Replaces the mean's own, for gradient accumulation. 0 gives a mean of 0.
        return_stats: Also return each row's `lse`, `entropy` and `argmax`. The first two are
            differentiable.
        ignore_index: Rows with this label are dropped. The default is -100.
        loss_start, loss_end: Only positions in `[loss_start, loss_end)` of the last axis of
            `labels` are kept. Each is an int or has one entry a sequence, and may be traced.
            Neither may be negative.
        token_weights: `u`, with the axes of `labels`, of which any may have size 1. A row of
            weight 0 is dropped. A mean with no `denominator` refuses negative weights.
        class_weights: `w`, for each class. Both kinds of weight are differentiable, except `w`
            under `label_smoothing` of integer labels, where that is an error.
        label_smoothing: `ε`.
        z_loss: `λ`.
        logit_scale: Multiplies the logits, before the cap.
        softcap: `c`, for `z = c·tanh(logit / c)` after the scale.
        vocab_axis_name: Inside `shard_map`, the mesh axis that splits the vocabulary.
        implementation: "mosaic_gpu", "interpret", "xla", "reference", or None to choose.

    Returns:
        The loss in float32 (float64 for float64 logits), or `(loss, stats)`.

    Example:
        >>> round(float(cross_entropy(jnp.zeros((2, 4)), jnp.array([3, -100]))), 4)
        1.3863
    """
    op = "cross_entropy"
    check_reduction(op, reduction, denominator)
    is_own_mean = reduction == "mean" and denominator is None
    loss, logits, batch = _read(op, logits, labels, options, return_stats, is_own_mean)
    denominator = scalar_operand(op, "denominator", denominator, compute_type(logits.dtype))
    value, stats = _cross_entropy(loss, reduction, logits, batch, denominator)
    return (value, stats) if return_stats else value


def cross_entropy_and_grad(
    logits: ArrayLike, labels: ArrayLike, *, scale: ArrayLike = 1.0, **options: Unpack[LossOptions]
) -> tuple[Array, Array]:
    """Each row's loss and `scale · ∂row/∂logits`, from one kernel, for hand-written training steps.

    The gradient is written over the logits if they are donated or dead. `scale` may be traced, and
    doesn't apply to the losses. The other arguments are those of `cross_entropy`.

    Example:
        >>> losses, gradient = cross_entropy_and_grad(jnp.zeros((1, 2)), jnp.array([0]))
        >>> gradient.tolist()
        [[-0.5, 0.5]]
    """
    op = "cross_entropy_and_grad"
    loss, logits, batch = _read(op, logits, labels, options, stats=False, is_own_mean=False)
    dtype = compute_type(logits.dtype)
    return _cross_entropy_and_grad(loss, logits, batch, scalar_operand(op, "scale", scale, dtype))


def _read(
    op: str,
    logits: ArrayLike,
    labels: ArrayLike,
    options: LossOptions,
    stats: bool,
    is_own_mean: bool,
) -> tuple[Loss, Array, Batch]:
    loss = read_loss(op, options, stats=stats)
    array = float_operand(op, "logits", logits, "classes")
    source, dtype = ("logits", array.shape), compute_type(array.dtype)
    labels, probabilities = as_array(op, "labels", labels), None
    if is_float(labels.dtype) and labels.shape == array.shape:
        if options.get("ignore_index") not in (None, -100):
            raise ValueError(
                f"{op}: ignore_index needs integer labels. To drop a row of probabilities, give it "
                "a token weight of 0."
            )
        labels, probabilities = jnp.zeros(array.shape[:-1], jnp.int32), jnp.asarray(labels)
    batch = read_batch(
        loss,
        options,
        labels,
        probabilities,
        source=source,
        vocab=array.shape[-1],
        dtype=dtype,
        is_own_mean=is_own_mean,
    )
    return loss, array, batch


def _targets(loss: Loss, batch: Batch, logits: Array) -> tuple[Loss, Targets, Array]:
    """`to_targets`, with the objective and the weights that soft labels need."""
    vocab, objective = logits.shape[-1], cast(CrossEntropy, loss.objective)
    dtype = compute_type(logits.dtype)
    if (weights := batch.probabilities) is None:
        return loss, *to_targets(loss, batch, logits, vocab, dtype)
    targets, count = to_targets(loss, batch._replace(class_weights=None), logits, vocab, dtype)
    weights = sharded_as(logits, weights)
    if smoothing := objective.label_smoothing:
        present = (logits != -jnp.inf).astype(dtype)
        classes = lax.psum(present.sum(axis=-1, keepdims=True), loss.axis_name)
        weights = (1 - smoothing) * weights.astype(dtype) + smoothing * divide(present, classes)
    if batch.class_weights is not None:
        table = own_classes(batch.class_weights, vocab, loss.axis_name)
        table = jnp.broadcast_to(table, logits.shape)
        weights = weights.astype(dtype) * sharded_as(logits, table)
    softmax = dataclasses.replace(objective.softmax, smoothing=True, soft_labels=True)
    loss = loss._replace(objective=CrossEntropy(softmax, 1.0, objective.z_loss))
    return loss, targets._replace(by_class=weights), count


@functools.partial(always_jit, static_argnums=(0, 1))
def _cross_entropy(
    loss: Loss, reduction: Reduction, logits: Array, batch: Batch, denominator: Array | None
) -> tuple[Array, Any]:
    loss, targets, count = _targets(loss, batch, logits)
    losses, stats = autodiff.evaluate(loss, Logits(), [logits], targets, summed=False)
    value = reduce_rows(losses, reduction, count if denominator is None else denominator)
    return value, targets.by_row.mask(stats)


@functools.partial(always_jit, static_argnums=0)
def _cross_entropy_and_grad(
    loss: Loss, logits: Array, batch: Batch, scale: Any
) -> tuple[Array, Array]:
    loss, targets, _ = _targets(loss, batch, logits)
    weights = targets.by_row._replace(token=scale * targets.by_row.token)
    stats, gradient = Logits().fused(loss, [logits], targets._replace(by_row=weights))
    losses, _ = loss.objective.values(stats, targets)
    return autodiff.same_on_each_device(loss, losses), gradient
