"""The divergence of a student from its teacher, from their logits or from their heads."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ..core.dispatch import Implementation, always_jit, resolve
from ..core.operands import compute_type
from . import autodiff
from .arguments import (
    Reduction,
    check_names,
    check_reduction,
    constant,
    divide,
    float_operand,
    inverse_temperature,
    like_rows,
    not_ignored,
    read_axis_name,
    read_by_row,
    read_columns,
    read_labels,
    read_mask,
    read_softcap,
    read_temperature,
    reduce_rows,
    scalar_operand,
    whole_vocabulary,
    without_gradient,
)
from .head_options import read_chunk_size, read_head
from .objectives.distillation import Distillation
from .objectives.divergence import Divergence, Factors, Pair
from .objectives.interface import Targets
from .objectives.softmax import DROPPED, ELSEWHERE, Softmax
from .row_ops import Heads, Logits, Loss


class DistillationOptions(TypedDict, total=False):
    """The keyword options of both distillation losses. `distillation_loss` explains them."""

    beta: float
    temperature: ArrayLike
    mask: ArrayLike | None
    reduction: Reduction
    denominator: ArrayLike | None
    labels: ArrayLike | None
    label_weight: ArrayLike | None
    ignore_index: int | None
    softcap: float | None
    teacher_softcap: float | None
    vocab_axis_name: Hashable | None
    implementation: Implementation | None


def distillation_loss(
    logits: ArrayLike, teacher_logits: ArrayLike, **options: Unpack[DistillationOptions]
) -> Array:
    """The divergence of a student's distribution from its teacher's, which gets no gradient.

    With teacher p and student q, both at the temperature, and m = β·p + (1 − β)·q:

        β = 0       KL(p‖q)
        0 < β < 1   β·KL(p‖m) + (1 − β)·KL(q‖m)
        β = 1       KL(q‖p)

    as in Agarwal et al., "On-Policy Distillation of Language Models" (2024). There is no factor of
    the temperature squared. A class whose logit is `-inf` is absent. If only the second
    distribution of a KL lacks a class, that KL is infinite. A dropped row has loss 0 and gradient
    0, whatever it holds.

    Args:
        logits: The student's, `[..., V]`, of a float type.
        teacher_logits: `[..., V]`, of any float type.
        beta: `β`, a constant. The default is 0.
        temperature: Divides both models' logits, after their caps. It is a scalar or has an entry
            a row, and may be traced, but differentiating it is an error. The default is 1.
        mask: Rows where this is false are dropped.
        reduction: "mean", over the kept rows, which is the default; "sum"; or "none".
        denominator: Replaces the mean's own, for gradient accumulation. 0 gives a mean of 0.
        labels: `[...]`, of any integer type. Adds the student's cross-entropy at temperature 1.
        label_weight: Multiplies that cross-entropy, and is given like `temperature`. The default
            is 1. A row of weight 0 is still distilled.
        ignore_index: Rows with this label are dropped from both terms. The default is -100.
        softcap, teacher_softcap: `c`, for `c·tanh(logit / c)`.
        vocab_axis_name: Inside `shard_map`, the mesh axis that splits the vocabulary.
        implementation: "mosaic_gpu", "interpret", "xla", "reference", or None to choose.

    Returns:
        The loss in float32, or in float64 for a float64 student.

    Example:
        >>> round(float(distillation_loss(jnp.zeros((1, 2)), jnp.array([[0, -jnp.inf]]))), 4)
        0.6931
    """
    op = "distillation_loss"
    student = float_operand(op, "logits", logits, "classes")
    teacher = float_operand(op, "teacher_logits", teacher_logits, "classes")
    if teacher.shape != student.shape:
        raise ValueError(
            f"{op}: teacher_logits has shape {teacher.shape}, but logits has {student.shape}, "
            "and they must agree."
        )
    loss, reduction = _read_loss(op, options)
    batch = _read_batch(loss, options, ("logits", student.shape), student.shape[-1], student.dtype)
    return _distill(loss, Logits(), reduction, student, teacher, batch)


def linear_distillation_loss(
    hidden: ArrayLike,
    weight: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_weight: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
    **options: Unpack[DistillationOptions],
) -> Array:
    """`distillation_loss` of two heads' logits, a chunk of rows at a time.

    Dropped rows cost no matrix product. For "mean" and "sum" the gradients are computed along with
    the loss, in four products; for "none", and in float16, the backward pass takes two more.

    Args:
        hidden: The student's, `[..., H]`.
        weight: `[V, H]`: an embedding table as it is, or a Flax kernel as `kernel.T`.
        teacher_hidden: `[..., G]`, where `G` needn't be `H`.
        teacher_weight: `[V, G]`.
        bias, teacher_bias: `[V]`.
        compute_dtype: What the products' operands are cast to; by default the dtype of each
            model's hidden states.
        logits_dtype: What the logits are held in; by default float32, or float64 for float64
            products. In bfloat16 their rounding can outweigh the models' difference.
        precision: That of the products, as in `jnp.matmul`.
        chunk_size: Rows in a chunk; by default chosen from the shapes and the platform.

    The other arguments and the result are those of `distillation_loss`.

    Example:
        >>> student, teacher = (jnp.ones((1, 4)), jnp.zeros((2, 4))), (jnp.ones((1, 2)), jnp.eye(2))
        >>> float(linear_distillation_loss(*student, *teacher, beta=0.5))
        0.0
    """
    op, settings = "linear_distillation_loss", (compute_dtype, logits_dtype, precision)
    student, products = read_head(op, hidden, weight, bias, *settings, wide_logits=True)
    teacher, teacher_products = read_head(
        op,
        teacher_hidden,
        teacher_weight,
        teacher_bias,
        *settings,
        wide_logits=True,
        prefix="teacher_",
    )
    if teacher.hidden.shape[:-1] != student.hidden.shape[:-1]:
        raise ValueError(
            f"{op}: teacher_hidden has shape {teacher.hidden.shape}, but hidden has "
            f"{student.hidden.shape}, and they must agree in all but the last axis."
        )
    vocab = student.weight.shape[products.class_axis]
    if (classes := teacher.weight.shape[teacher_products.class_axis]) != vocab:
        raise ValueError(
            f"{op}: teacher_weight has {classes} classes, but weight has {vocab}. If one is only "
            "padded further, slice it."
        )
    source = Heads((products, teacher_products), read_chunk_size(op, chunk_size))
    loss, reduction = _read_loss(op, options)
    rows = "hidden", student.hidden.shape
    batch = _read_batch(loss, options, rows, vocab, products.logits_dtype)
    return _distill(loss, source, reduction, student, teacher, batch)


class _Batch(NamedTuple):
    """The traced options, once they are checked. All but the last have an entry a row."""

    labels: Array  # As in `Targets`, and 0 for a kept row if there are none.
    temperature: Array
    label_weight: Array | None
    denominator: Array | None


def _read_loss(op: str, options: DistillationOptions) -> tuple[Loss, Reduction]:
    check_names(op, options, DistillationOptions)
    caps = (read_softcap(op, options.get(name), name) for name in ("softcap", "teacher_softcap"))
    check_reduction(op, reduction := options.get("reduction", "mean"), options.get("denominator"))
    beta = constant(op, "beta", options.get("beta", 0), "from 0 to 1", lambda x: 0 <= x <= 1)
    loss = Loss(
        Distillation(Divergence(beta, Pair(*(Softmax(softcap=cap) for cap in caps)))),
        resolve(op, options.get("implementation")),
        read_axis_name(op, options.get("vocab_axis_name")),
    )
    return loss, reduction


def _read_batch(
    loss: Loss, options: DistillationOptions, source: tuple[str, Any], vocab: int, dtype: Any
) -> _Batch:
    """`source` is the name and shape of the student's operand, and `dtype` that of its logits."""
    op, rows, dtype = loss.backend.op, source[1][:-1], compute_type(dtype)
    labels, weight = options.get("labels"), options.get("label_weight")
    kept = read_mask(op, options.get("mask"), rows)
    if labels is None:
        if weight is not None:
            raise ValueError(f"{op}: label_weight needs labels, but there are none.")
        labels = read_by_row(op, "labels", 0, rows)
    else:
        labels = read_labels(op, labels, *source)
        kept = kept & not_ignored(op, labels, options.get("ignore_index", -100))
        weight = read_by_row(op, "label_weight", 1 if weight is None else weight, rows)
    temperature = read_temperature(op, options.get("temperature", 1), rows, dtype, kept)
    return _Batch(
        read_columns(op, labels, kept, whole_vocabulary(op, vocab, loss.axis_name)),
        jnp.ones(rows, dtype) if temperature is None else temperature,
        None if weight is None else jnp.asarray(weight, dtype),
        scalar_operand(op, "denominator", options.get("denominator"), dtype),
    )


@functools.partial(always_jit, static_argnums=(0, 1, 2))
def _distill(
    loss: Loss,
    source: Logits | Heads,
    reduction: Reduction,
    student: Any,
    teacher: Any,
    batch: _Batch,
) -> Array:
    def by_row(name: str, value: Array | None) -> Any:
        if value is None:
            return None
        return jnp.where(kept, like_rows(rows, without_gradient(loss.backend.op, name, value)), 1)

    rows, dtype = jax.tree.leaves(student)[0], batch.temperature.dtype
    labels = like_rows(rows, batch.labels)
    kept = labels != DROPPED
    temperature = by_row("temperature", batch.temperature)
    factors = Factors(
        token=jnp.where(labels == ELSEWHERE, jnp.nan, kept.astype(dtype)),
        inverse_temperature=inverse_temperature(temperature),
        label=by_row("label_weight", batch.label_weight),
    )
    divisor = kept.sum(dtype=dtype) if batch.denominator is None else batch.denominator

    def evaluate(factors: Factors, summed: bool) -> Array:
        inputs = student, lax.stop_gradient(teacher)
        return autodiff.evaluate(loss, source, inputs, Targets(labels, factors), summed=summed)[0]

    # A small factor waits for the cotangent, which in float16 holds the loss scale.
    if reduction == "none" or isinstance(source, Logits) or source.has_float16(student):
        return reduce_rows(evaluate(factors, False), reduction, divisor)
    if reduction == "sum":
        return evaluate(factors, True)
    # Dividing first leaves the usual cotangent a constant 1, which costs no pass and no rounding.
    return evaluate(factors._replace(token=divide(factors.token, divisor)), True)
