"""The loss of a language-model head, without its logits."""

import functools
from typing import Any, Literal, Unpack, overload

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ..core.dispatch import always_jit
from ..core.operands import compute_type
from . import autodiff
from .arguments import (
    LossOptions,
    Reduction,
    check_reduction,
    divide,
    read_loss,
    reduce_rows,
    scalar_operand,
)
from .batch import Batch, read_batch, to_targets
from .head.loops import Head
from .head_options import read_chunk_size, read_head
from .objectives.interface import CrossEntropyStats
from .row_ops import Heads, Loss


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    reduction: Reduction = ...,
    denominator: ArrayLike | None = ...,
    return_stats: Literal[False] = ...,
    compute_dtype: DTypeLike | None = ...,
    logits_dtype: DTypeLike | None = ...,
    precision: lax.PrecisionLike = ...,
    chunk_size: int | None = ...,
    **options: Unpack[LossOptions],
) -> Array: ...
@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    reduction: Reduction = ...,
    denominator: ArrayLike | None = ...,
    return_stats: Literal[True],
    compute_dtype: DTypeLike | None = ...,
    logits_dtype: DTypeLike | None = ...,
    precision: lax.PrecisionLike = ...,
    chunk_size: int | None = ...,
    **options: Unpack[LossOptions],
) -> tuple[Array, CrossEntropyStats]: ...
def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    return_stats: bool = False,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
    **options: Unpack[LossOptions],
) -> Array | tuple[Array, CrossEntropyStats]:
    """`cross_entropy(hidden @ weight.T + bias, labels, ...)`, a chunk of rows at a time.

    Dropped rows cost no matrix product. For "mean" and "sum" the gradients are computed along with
    the loss, in three products; for "none", and in float16, the backward pass takes a fourth.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`: an embedding table as it is, or a Flax kernel as `kernel.T`.
        labels: `[...]`, of any integer type.
        bias: `[V]`.
        compute_dtype: What the products' operands are cast to; by default `hidden`'s dtype.
        logits_dtype: What the logits are held in. By default that is `compute_dtype`, but at least
            float32 if there are results for each row: with "none" or `return_stats`.
        precision: That of the products, as in `jnp.matmul`.
        chunk_size: Rows in a chunk; by default chosen from the shapes and the platform.

    The other arguments and the result are those of `cross_entropy`.

    Example:
        >>> hidden, weight = jnp.zeros((1, 8)), jnp.ones((3, 8))
        >>> round(float(linear_cross_entropy(hidden, weight, [2], bias=jnp.arange(3.0))), 4)
        0.4076
    """
    op = "linear_cross_entropy"
    check_reduction(op, reduction, denominator)
    loss = read_loss(op, options, stats=return_stats)
    settings, by_row = (compute_dtype, logits_dtype, precision), reduction == "none" or return_stats
    head, products = read_head(op, hidden, weight, bias, *settings, wide_logits=by_row)
    source = Heads((products,), read_chunk_size(op, chunk_size))
    rows, vocab = ("hidden", head.hidden.shape), head.weight.shape[products.class_axis]
    dtype = compute_type(products.logits_dtype)
    is_own_mean = reduction == "mean" and denominator is None
    batch = read_batch(
        loss, options, labels, source=rows, vocab=vocab, dtype=dtype, is_own_mean=is_own_mean
    )
    denominator = scalar_operand(op, "denominator", denominator, dtype)
    value, stats = _linear_cross_entropy(loss, source, reduction, head, batch, denominator)
    return (value, stats) if return_stats else value


@functools.partial(always_jit, static_argnums=(0, 1, 2))
def _linear_cross_entropy(
    loss: Loss,
    source: Heads,
    reduction: Reduction,
    head: Head,
    batch: Batch,
    denominator: Array | None,
) -> tuple[Array, Any]:
    [products] = source.products
    vocab, dtype = head.weight.shape[products.class_axis], compute_type(products.logits_dtype)
    targets, count = to_targets(loss, batch, head, vocab, dtype)
    weights, divisor = targets.by_row, count if denominator is None else denominator

    def evaluate(token_weights: Array, summed: bool) -> tuple[Array, Any]:
        weighted = targets._replace(by_row=weights._replace(token=token_weights))
        losses, stats = autodiff.evaluate(loss, source, [head], weighted, summed=summed)
        return losses, weights.mask(stats)

    if reduction == "none" or source.has_float16(head):
        # Small weights wait for the cotangent, which in float16 holds the loss scale.
        losses, stats = evaluate(jnp.where(jnp.isnan(weights.token), weights.token, 1), False)
        return reduce_rows(weights.weigh(losses), reduction, divisor), stats
    # Dividing first leaves the usual cotangent a constant 1, which costs no pass and no rounding.
    return evaluate(weights.token if reduction == "sum" else divide(weights.token, divisor), True)
