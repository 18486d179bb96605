"""The divergence of a student from its teacher, from their logits or from their heads."""

from collections.abc import Hashable

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ..core.dispatch import Implementation
from . import checks
from .arguments import Model, read_arguments, read_head, read_labels, read_model, with_tolerance
from .batch import Batch
from .head.matmuls import Head
from .lazy.logits import LazyLogits
from .objectives.distillation import Distillation
from .objectives.divergence import Divergence, Pair
from .objectives.softmax import Softmax
from .reduction import compute
from .row_ops import FromHeads, FromLogits, Loss, Reduction, Source


def distillation_loss(
    logits: ArrayLike | LazyLogits,
    teacher_logits: ArrayLike | LazyLogits,
    *,
    beta: float = 0.0,
    labels: ArrayLike | None = None,
    label_weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    grad_tolerance: float | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """The divergence of a student's distribution from its teacher's, which gets no gradient.

    With teacher p and student q, both at the temperature, and m = β·p + (1 − β)·q:

        β = 0       KL(p‖q)
        0 < β < 1   β·KL(p‖m) + (1 − β)·KL(q‖m)
        β = 1       KL(q‖p)

    There is no factor of the temperature squared. A class whose logit is `-inf` is absent. If only
    the second distribution of a KL lacks a class, that KL is infinite. A dropped row has loss 0 and
    gradient 0, whatever it holds. The arguments that are not listed are those of `cross_entropy`.

    Args:
        logits: The student's, `[..., V]`, of a float type.
        teacher_logits: `[..., V]`, of any float type. If both are `LazyLogits`, this is
            `linear_distillation_loss`.
        beta: `β`, a constant.
        labels: `[...]`, of any integer type. Adds the student's cross-entropy at temperature 1.
        label_weight: Multiplies that cross-entropy, and is given like `temperature`. None means 1.
            A row of weight 0 is still distilled.
        ignore_index: Rows with this label are dropped from both terms.
        temperature: Divides both models' logits, after their caps. It is a scalar or has an entry
            a row, and may be traced, but differentiating it is an error.
        teacher_softcap: `softcap`, for the teacher.
        reduction: "mean", over the kept rows; "sum"; or "none".

    Returns:
        The loss in float32, or in float64 for a float64 student.

    Examples:
        >>> round(float(distillation_loss(jnp.zeros((1, 2)), jnp.array([[0, -jnp.inf]]))), 4)
        0.6931

    References:
        Agarwal et al., "On-Policy Distillation of Language Models", 2024.
    """
    student = read_model(op := "distillation_loss", logits, softcap)
    teacher = read_model(op, teacher_logits, teacher_softcap, prefix="teacher_")
    source = with_tolerance(op, _both(op, student, teacher), grad_tolerance)
    codes = None if labels is None else read_labels(op, labels, source)
    objective = _objective(op, beta, student, teacher, has_labels=labels is not None)
    loss, batch = read_arguments(
        op,
        objective,
        source,
        codes,
        mask=mask,
        ignore_index=ignore_index,
        temperature=temperature,
        label_weight=label_weight,
        reduction=reduction,
        denominator=denominator,
        vocab_axis_name=vocab_axis_name,
        implementation=implementation,
    )
    return _distill(loss, source, batch, has_labels=labels is not None)


def linear_distillation_loss(
    hidden: ArrayLike,
    weight: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_weight: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    beta: float = 0.0,
    labels: ArrayLike | None = None,
    label_weight: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
    grad_tolerance: float | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`distillation_loss` of two heads' logits, a chunk of rows at a time.

    Dropped rows cost no matmul. For "mean" and "sum" the gradients are computed along with the
    loss, in four matmuls; for "none", and in float16, the backward pass takes two more. The
    arguments that are not listed are those of `distillation_loss` and `linear_cross_entropy`.

    Args:
        hidden: The student's, `[..., H]`.
        weight: `[V, H]`: an embedding table as it is, or a Flax kernel as `kernel.T`.
        teacher_hidden: `[..., G]`, where `G` needn't be `H`.
        teacher_weight: `[V, G]`.
        bias: `[V]`.
        teacher_bias: `[V]`.
        compute_dtype: What the matmuls' operands are cast to; by default the dtype of each model's
            hidden states.
        logits_dtype: What the logits are held in; by default at least float32. In bfloat16 their
            rounding can outweigh the models' difference.

    Returns:
        The loss in float32, or in float64 for a float64 student.

    Examples:
        >>> student, teacher = (jnp.ones((1, 4)), jnp.zeros((2, 4))), (jnp.ones((1, 2)), jnp.eye(2))
        >>> float(linear_distillation_loss(*student, *teacher, beta=0.5))
        0.0
    """
    op, settings = "linear_distillation_loss", (compute_dtype, logits_dtype, precision, chunk_size)
    student = read_head(op, Head(hidden, weight, bias), *settings)
    head = Head(teacher_hidden, teacher_weight, teacher_bias)
    teacher = read_head(op, head, *settings, prefix="teacher_")
    if teacher.array.shape[:-1] != student.array.shape[:-1]:
        raise ValueError(
            f"{op}: teacher_hidden has shape {teacher.array.shape}, but hidden has "
            f"{student.array.shape}, and they must agree in all but the last axis."
        )
    if teacher.vocab != student.vocab:
        raise ValueError(
            f"{op}: teacher_weight has {teacher.vocab} classes, but weight has {student.vocab}. If "
            "one is only padded further, slice it."
        )
    models = (
        Model(student, softcap=checks.softcap(op, softcap)),
        Model(teacher, softcap=checks.softcap(op, teacher_softcap, "teacher_softcap")),
    )
    source = with_tolerance(op, _both(op, *models), grad_tolerance)
    codes = None if labels is None else read_labels(op, labels, source)
    objective = _objective(op, beta, *models, has_labels=labels is not None)
    loss, batch = read_arguments(
        op,
        objective,
        source,
        codes,
        mask=mask,
        ignore_index=ignore_index,
        temperature=temperature,
        label_weight=label_weight,
        reduction=reduction,
        denominator=denominator,
        vocab_axis_name=vocab_axis_name,
        implementation=implementation,
    )
    return _distill(loss, source, batch, has_labels=labels is not None)


def _both(op: str, student: Model, teacher: Model) -> Source:
    ours, theirs = student.source, teacher.source
    shapes = [(*x.array.shape[:-1], x.vocab) for x in (ours, theirs)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"{op}: teacher_logits has shape {shapes[1]}, but logits has {shapes[0]}, "
            "and they must agree."
        )
    if student.outer_scale is not None or teacher.outer_scale is not None:
        raise ValueError(
            f"{op}: the logits are scaled after their soft cap by a JAX array, but here that takes "
            "a constant. Use a Python number, or pass it as the temperature."
        )
    if isinstance(ours, FromLogits) and isinstance(theirs, FromLogits):
        return FromLogits(ours.models + theirs.models)
    if isinstance(ours, FromHeads) and isinstance(theirs, FromHeads):
        chunk_size = ours.chunk_size or theirs.chunk_size
        return FromHeads(ours.models + theirs.models, ours.matmuls + theirs.matmuls, chunk_size)
    raise TypeError(
        f"{op}: only one of logits and teacher_logits is LazyLogits. Make both lazy, or call its "
        "to_array()."
    )


def _objective(
    op: str, beta: float, student: Model, teacher: Model, *, has_labels: bool
) -> Distillation:
    def softmax(model: Model, untempered: bool) -> Softmax:
        return Softmax(
            logit_scale=model.logit_scale,
            softcap=model.softcap,
            temperature_gradient=False,
            untempered=untempered,
        )

    beta = checks.constant(op, "beta", beta, checks.FRACTION)
    return Distillation(
        Divergence(beta, Pair(softmax(student, has_labels), softmax(teacher, False)))
    )


def _distill(loss: Loss, source: Source, batch: Batch, *, has_labels: bool) -> Array:
    op = loss.backend.op
    if batch.label_weights is not None and not has_labels:
        raise ValueError(f"{op}: label_weight needs labels, but there are none.")
    batch = batch._replace(
        temperature=checks.without_gradient(op, "temperature", batch.temperature),
        label_weights=checks.without_gradient(op, "label_weight", batch.label_weights),
    )
    return compute(loss, source, batch)[0]
