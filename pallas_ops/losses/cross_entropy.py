"""Fused softmax cross-entropy, from logits or from a language-model head."""

import functools
from collections.abc import Hashable
from typing import Literal, overload

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ..core.dispatch import Implementation, always_jit
from ..core.operands import is_float
from . import checks
from .arguments import (
    read_arguments,
    read_head,
    read_labels,
    read_logits,
    read_model,
    with_tolerance,
)
from .autodiff import same_on_each_device
from .batch import Batch, to_targets
from .head.matmuls import Head
from .lazy.logits import LazyLogits
from .objectives.cross_entropy import CrossEntropy, CrossEntropyStats
from .objectives.softmax import Softmax, given
from .reduction import compute
from .row_ops import FromLogits, Loss, Reduction


# fmt: off
@overload
def cross_entropy(
    logits: ArrayLike | LazyLogits, labels: ArrayLike, *, mask: ArrayLike | None = ...,
    ignore_index: int | None = ..., temperature: ArrayLike = ...,
    loss_start: ArrayLike | None = ..., loss_end: ArrayLike | None = ...,
    token_weights: ArrayLike | None = ..., class_weights: ArrayLike | None = ...,
    label_smoothing: float = ..., z_loss: float = ..., logit_scale: float = ...,
    softcap: float | None = ..., reduction: Reduction = ..., denominator: ArrayLike | None = ...,
    return_stats: Literal[False] = ..., grad_tolerance: float | None = ...,
    vocab_axis_name: Hashable | None = ..., implementation: Implementation | None = ...,
) -> Array: ...
@overload
def cross_entropy(
    logits: ArrayLike | LazyLogits, labels: ArrayLike, *, mask: ArrayLike | None = ...,
    ignore_index: int | None = ..., temperature: ArrayLike = ...,
    loss_start: ArrayLike | None = ..., loss_end: ArrayLike | None = ...,
    token_weights: ArrayLike | None = ..., class_weights: ArrayLike | None = ...,
    label_smoothing: float = ..., z_loss: float = ..., logit_scale: float = ...,
    softcap: float | None = ..., reduction: Reduction = ..., denominator: ArrayLike | None = ...,
    return_stats: Literal[True], grad_tolerance: float | None = ...,
    vocab_axis_name: Hashable | None = ..., implementation: Implementation | None = ...,
) -> tuple[Array, CrossEntropyStats]: ...
# fmt: on
def cross_entropy(
    logits: ArrayLike | LazyLogits,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    loss_start: ArrayLike | None = None,
    loss_end: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    return_stats: bool = False,
    grad_tolerance: float | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, CrossEntropyStats]:
    """Softmax cross-entropy, with a backward pass that writes over the logits when it can.

    With `z` the logits after the scale, the cap and the temperature, `lse = logsumexp(z)` and
    label `y`:

        row  = u · [(1 − ε)·w[y]·(lse − z[y]) + (ε / V)·Σ_j w[j]·(lse − z[j]) + λ·lse²]
        mean = Σ row / Σ u·w[y]

    A dropped row has loss 0 and gradient 0, whatever it holds. A class whose logit is `-inf` is
    absent, and left out of the smoothing sum and of `V`. A kept label outside `[0, V)` is an
    error, or makes its row NaN if that can't be seen at trace time.

    Args:
        logits: `[..., V]`, of a float type. `LazyLogits` make this `linear_cross_entropy`.
        labels: `[...]`, of any integer type. They are not shifted. Or probabilities `t`, floats of
            the logits' shape: then `row = u · Σ_j w[j]·((1 − ε)·t[j] + ε / V)·(lse − z[j])`, plus
            the z-loss, and the mean divides by `Σ u`.
        mask: Rows are kept where this is nonzero. It is a scalar, or has the rows' axes `[...]`,
            of which any may have size 1.
        ignore_index: Rows with this label are dropped. None drops none.
        temperature: Divides the logits, after the cap. It has a shape like `mask`'s, may be
            traced, and has a gradient.
        loss_start: Positions before this one, on the last axis of `labels`, are dropped. It is an
            int or has one entry a sequence, may be traced, and may not be negative.
        loss_end: Likewise, positions from this one on are dropped.
        token_weights: `u`, with a shape like `mask`'s. It has a gradient. A row of weight 0 is
            dropped. A mean with no `denominator` refuses negative weights.
        class_weights: `w`, `[V]`. It has a gradient, except under `label_smoothing` of integer
            labels, where differentiating it is an error.
        label_smoothing: `ε`.
        z_loss: `λ`.
        logit_scale: Multiplies the logits, before the cap.
        softcap: `c`, for `c·tanh(logit / c)`.
        reduction: "mean", "sum" or "none".
        denominator: Replaces the mean's own, for gradient accumulation. 0 gives a mean of 0.
        return_stats: Also return each row's `lse`, `entropy` and `argmax`. The first two are
            differentiable.
        grad_tolerance: For a head, approximates the gradients, to shorten the backward matmuls.
            In each chunk of rows, the classes that hold this share of the norm of the logits'
            gradient become outer products. The loss and the labelled classes stay exact. It is a
            constant, at most 5e-3.
        vocab_axis_name: Inside `shard_map`, the mesh axis that splits the vocabulary.
        implementation: "mosaic_gpu", "interpret", "xla", "reference", or None to choose.

    Returns:
        The loss in float32 (float64 for float64 logits), or `(loss, stats)`.

    Examples:
        >>> round(float(cross_entropy(jnp.zeros((2, 4)), jnp.array([3, -100]))), 4)
        1.3863
    """
    op, wide = "cross_entropy", reduction == "none" or return_stats
    model = read_model(op, logits, softcap, logit_scale, wide)
    source, logit_scale, softcap, _ = model
    source = with_tolerance(op, source, grad_tolerance)
    codes = read_labels(op, labels, source, allow_soft=True)
    objective = _objective(op, codes, label_smoothing, z_loss, logit_scale, softcap, return_stats)
    loss, batch = read_arguments(
        op,
        objective,
        source,
        codes,
        mask=mask,
        ignore_index=ignore_index,
        temperature=temperature,
        loss_start=loss_start,
        loss_end=loss_end,
        token_weights=token_weights,
        class_weights=class_weights,
        reduction=reduction,
        denominator=denominator,
        vocab_axis_name=vocab_axis_name,
        implementation=implementation,
    )
    value, stats = compute(loss, source, model.tempered(batch))
    return (value, stats) if return_stats else value


# fmt: off
@overload
def linear_cross_entropy(
    hidden: ArrayLike, weight: ArrayLike, labels: ArrayLike, *, bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ..., ignore_index: int | None = ..., temperature: ArrayLike = ...,
    loss_start: ArrayLike | None = ..., loss_end: ArrayLike | None = ...,
    token_weights: ArrayLike | None = ..., class_weights: ArrayLike | None = ...,
    label_smoothing: float = ..., z_loss: float = ..., logit_scale: float = ...,
    softcap: float | None = ..., reduction: Reduction = ..., denominator: ArrayLike | None = ...,
    return_stats: Literal[False] = ..., compute_dtype: DTypeLike | None = ...,
    logits_dtype: DTypeLike | None = ..., precision: lax.PrecisionLike = ...,
    chunk_size: int | None = ..., grad_tolerance: float | None = ...,
    vocab_axis_name: Hashable | None = ..., implementation: Implementation | None = ...,
) -> Array: ...
@overload
def linear_cross_entropy(
    hidden: ArrayLike, weight: ArrayLike, labels: ArrayLike, *, bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ..., ignore_index: int | None = ..., temperature: ArrayLike = ...,
    loss_start: ArrayLike | None = ..., loss_end: ArrayLike | None = ...,
    token_weights: ArrayLike | None = ..., class_weights: ArrayLike | None = ...,
    label_smoothing: float = ..., z_loss: float = ..., logit_scale: float = ...,
    softcap: float | None = ..., reduction: Reduction = ..., denominator: ArrayLike | None = ...,
    return_stats: Literal[True], compute_dtype: DTypeLike | None = ...,
    logits_dtype: DTypeLike | None = ..., precision: lax.PrecisionLike = ...,
    chunk_size: int | None = ..., grad_tolerance: float | None = ...,
    vocab_axis_name: Hashable | None = ..., implementation: Implementation | None = ...,
) -> tuple[Array, CrossEntropyStats]: ...
# fmt: on
def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    loss_start: ArrayLike | None = None,
    loss_end: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    return_stats: bool = False,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
    grad_tolerance: float | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, CrossEntropyStats]:
    """`cross_entropy(hidden @ weight.T + bias, labels, ...)`, a chunk of rows at a time.

    Dropped rows cost no matmul. For "mean" and "sum" the gradients are computed along with the
    loss, in three matmuls; for "none", and in float16, the backward pass takes a fourth. The
    arguments that are not listed are those of `cross_entropy`.

    The head is what is passed here and nothing else: an adapter, scale or cap that the model's own
    head has is left out, with no error. `lazy_logits` finds those.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`: an embedding table as it is, or a Flax kernel as `kernel.T`.
        labels: `[...]`, of any integer type.
        bias: `[V]`.
        compute_dtype: What the matmuls' operands are cast to; by default `hidden`'s dtype.
        logits_dtype: What the logits are held in. By default that is `compute_dtype`, but at least
            float32 if there are results for each row: with "none" or `return_stats`.
        precision: That of the matmuls, as in `jnp.matmul`.
        chunk_size: Rows in a chunk; by default chosen from the shapes and the platform.

    Returns:
        The loss in float32 (float64 for float64 logits), or `(loss, stats)`.

    Examples:
        >>> hidden, weight = jnp.zeros((1, 8)), jnp.ones((3, 8))
        >>> round(float(linear_cross_entropy(hidden, weight, [2], bias=jnp.arange(3.0))), 4)
        0.4076
    """
    op, head = "linear_cross_entropy", Head(hidden, weight, bias)
    wide = reduction == "none" or return_stats
    source = read_head(op, head, compute_dtype, logits_dtype, precision, chunk_size, wide)
    source = with_tolerance(op, source, grad_tolerance)
    codes = read_labels(op, labels, source)
    objective = _objective(op, codes, label_smoothing, z_loss, logit_scale, softcap, return_stats)
    loss, batch = read_arguments(
        op,
        objective,
        source,
        codes,
        mask=mask,
        ignore_index=ignore_index,
        temperature=temperature,
        loss_start=loss_start,
        loss_end=loss_end,
        token_weights=token_weights,
        class_weights=class_weights,
        reduction=reduction,
        denominator=denominator,
        vocab_axis_name=vocab_axis_name,
        implementation=implementation,
    )
    value, stats = compute(loss, source, batch)
    return (value, stats) if return_stats else value


def cross_entropy_and_grad(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    scale: ArrayLike = 1.0,
    mask: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    loss_start: ArrayLike | None = None,
    loss_end: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Each row's cross-entropy and its gradient from one kernel, for hand-written training steps.

    The arguments that are not listed are those of `cross_entropy`.

    Args:
        logits: `[..., V]`. The gradient is written over them if they are donated or dead.
        labels: `[...]` integers, or `[..., V]` probabilities.
        scale: Multiplies the gradient, but not the losses. It may be traced.

    Returns:
        Each row's loss, and `scale · ∂row/∂logits` in the logits' dtype.

    Examples:
        >>> losses, gradient = cross_entropy_and_grad(jnp.zeros((1, 2)), jnp.array([0]))
        >>> gradient.tolist()
        [[-0.5, 0.5]]
    """
    source = read_logits(op := "cross_entropy_and_grad", logits)
    codes = read_labels(op, labels, source, allow_soft=True)
    objective = _objective(op, codes, label_smoothing, z_loss, logit_scale, softcap, stats=False)
    loss, batch = read_arguments(
        op,
        objective,
        source,
        codes,
        mask=mask,
        ignore_index=ignore_index,
        temperature=temperature,
        loss_start=loss_start,
        loss_end=loss_end,
        token_weights=token_weights,
        class_weights=class_weights,
        vocab_axis_name=vocab_axis_name,
        implementation=implementation,
    )
    return _with_gradient(loss, source, batch, checks.scalar(op, "scale", scale, source.dtype))


def _objective(
    op: str,
    labels: checks.Values,
    label_smoothing: float,
    z_loss: float,
    logit_scale: float,
    softcap: float | None,
    stats: bool,
) -> CrossEntropy:
    smoothing = checks.constant(op, "label_smoothing", label_smoothing, checks.FRACTION)
    softmax = Softmax(
        logit_scale=checks.constant(op, "logit_scale", logit_scale, checks.POSITIVE),
        softcap=checks.softcap(op, softcap),
        soft_labels=(is_soft := is_float(labels.dtype)),
        smoothing=is_soft or bool(smoothing),
        entropy=bool(stats),
        argmax=bool(stats),
    )
    z_loss = checks.constant(op, "z_loss", z_loss, checks.NON_NEGATIVE)
    return CrossEntropy(softmax, smoothing, z_loss)


@functools.partial(always_jit, static_argnums=0)
def _with_gradient(
    loss: Loss, source: FromLogits, batch: Batch, scale: Array
) -> tuple[Array, Array]:
    targets, _ = to_targets(loss, source, batch)
    stats, gradient = source.fused(loss, targets._replace(weights=scale * given(targets.weights)))
    losses, _ = loss.objective.values(stats, targets)
    return same_on_each_device(loss, targets.weigh(losses)), gradient
