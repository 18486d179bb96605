"""The losses of `pallas_ops`. An op's fields and optional inputs are its function's keywords."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

import pallas_ops

from ...op import Array, Context, DType, Fixed, Op


class FusedLoss(Op, has_kernel=True, abstract=True):
    def counted_rows(self, rows: tuple[int, ...], inputs: Mapping[str, Array]) -> Array:
        """True for each row that the loss may depend on, given its inputs by name."""
        counted, labels = jnp.ones(rows, bool), inputs.get("labels")
        ignored = self.settings()["ignore_index"]
        if labels is not None and labels.dtype.kind in "iu" and ignored is not None:
            is_label = labels.astype(int) != ignored
            counted &= is_label.any(range(len(rows), labels.ndim))
        for name in sorted({"mask", "token_weights"} & inputs.keys()):
            counted &= inputs[name] != 0
        for name, is_inside in ("loss_start", operator.ge), ("loss_end", operator.lt):
            if name in inputs:
                counted &= is_inside(jnp.arange(rows[-1]), inputs[name][..., None])
        return counted

    def keywords(self, context: Context, *optional: Array | None) -> dict[str, Any]:
        """The optional inputs come in the order of `apply`."""
        names = self.schema().names[self.schema().required :]
        inputs = {name: x for name, x in zip(names, optional, strict=False) if x is not None}
        return self.settings() | inputs | {"implementation": context.implementation}


class _Head(FusedLoss):
    _: dataclasses.KW_ONLY
    compute_dtype: DType | None = None
    logits_dtype: DType | None = None
    chunk_size: int | None = None
    grad_tolerance: float | None = None

    def head_keywords(
        self, context: Context, hidden: Array, *optional: Array | None
    ) -> dict[str, Any]:
        """`keywords`, with the type that `mixed_precision` gives to matmuls of float32."""
        keywords = self.keywords(context, *optional)
        is_float32 = (keywords["compute_dtype"] or hidden.dtype) == "float32"
        if is_float32 and context.compute_dtype is not None:
            keywords["compute_dtype"] = context.compute_dtype
        return keywords


class _CrossEntropy(FusedLoss):
    reduction: Literal["mean", "sum", "none"] = "mean"
    _: dataclasses.KW_ONLY
    ignore_index: int | None = -100
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    grad_tolerance: float | None = None


class CrossEntropy(_CrossEntropy):
    """The loss of `logits` `[..., V]` for integer `labels` `[...]`, or soft ones `[..., V]`.

    `grad_tolerance` applies once it is fused with its head. Otherwise the gradient is exact.
    """

    def apply(
        self,
        logits: Array,
        labels: Array,
        token_weights: Fixed | None = None,
        class_weights: Fixed | None = None,
        loss_start: Array | None = None,
        loss_end: Array | None = None,
        denominator: Fixed | None = None,
        mask: Array | None = None,
        temperature: Array | None = None,
        *,
        context: Context,
    ) -> Array:
        optional = token_weights, class_weights, loss_start, loss_end, denominator
        keywords = self.keywords(context, *optional, mask, temperature)
        del keywords["grad_tolerance"]
        return pallas_ops.cross_entropy(logits, labels, **keywords)


class LinearCrossEntropy(_Head, _CrossEntropy):
    """`CrossEntropy` of `hidden @ weight.T + bias`, without ever holding all the logits."""

    def apply(
        self,
        hidden: Array,
        weight: Array,
        labels: Array,
        bias: Array | None = None,
        token_weights: Fixed | None = None,
        class_weights: Fixed | None = None,
        loss_start: Array | None = None,
        loss_end: Array | None = None,
        denominator: Fixed | None = None,
        mask: Array | None = None,
        temperature: Array | None = None,
        *,
        context: Context,
    ) -> Array:
        optional = bias, token_weights, class_weights, loss_start, loss_end, denominator
        keywords = self.head_keywords(context, hidden, *optional, mask, temperature)
        return pallas_ops.linear_cross_entropy(hidden, weight, labels, **keywords)


class _Tokens(FusedLoss):
    _: dataclasses.KW_ONLY
    ignore_index: int | None = -100
    softcap: float | None = None


class LogProbs(_Tokens):
    """Each row's log-probability of its `labels`, `[...]` or `[..., K]`, and optional entropy."""

    _: dataclasses.KW_ONLY
    return_entropy: bool = False

    def apply(
        self,
        logits: Array,
        labels: Array,
        mask: Array | None = None,
        temperature: Array | None = None,
        *,
        context: Context,
    ) -> Array | tuple[Array, Array]:
        return pallas_ops.log_probs(logits, labels, **self.keywords(context, mask, temperature))


class LinearLogProbs(_Head, _Tokens):
    """`LogProbs` of `hidden @ weight.T + bias`, without ever holding all the logits."""

    _: dataclasses.KW_ONLY
    return_entropy: bool = False

    def apply(
        self,
        hidden: Array,
        weight: Array,
        labels: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        temperature: Array | None = None,
        *,
        context: Context,
    ) -> Array | tuple[Array, Array]:
        keywords = self.head_keywords(context, hidden, bias, mask, temperature)
        return pallas_ops.linear_log_probs(hidden, weight, labels, **keywords)


class LinearTokenLoss(_Head, _Tokens):
    """The sum of `objective(token, *extras)` over the kept rows of a head.

    Pass `None` for the inputs before `extras` that aren't needed. With `has_aux`, the arrays of the
    objective's aux are further results.
    """

    objective: Callable[..., Any]
    _: dataclasses.KW_ONLY
    has_aux: bool = False

    def apply(
        self,
        hidden: Array,
        weight: Array,
        labels: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        temperature: Array | None = None,
        *extras: Array,
        context: Context,
    ) -> Any:
        keywords = self.head_keywords(context, hidden, bias, mask, temperature)
        objective = keywords.pop("objective")
        result = pallas_ops.linear_token_loss(
            objective, hidden, weight, labels, *extras, **keywords
        )
        return tuple(jax.tree.leaves(result)) if self.has_aux else result


class _Distillation(FusedLoss):
    reduction: Literal["mean", "sum", "none"] = "mean"
    _: dataclasses.KW_ONLY
    beta: float = 0.0
    ignore_index: int | None = -100
    softcap: float | None = None
    teacher_softcap: float | None = None


class DistillationLoss(_Distillation):
    """The divergence of `logits` `[..., V]` from `teacher_logits`, which get no gradient."""

    def apply(
        self,
        logits: Array,
        teacher_logits: Array,
        mask: Array | None = None,
        temperature: Fixed | None = None,
        labels: Array | None = None,
        label_weight: Fixed | None = None,
        denominator: Fixed | None = None,
        *,
        context: Context,
    ) -> Array:
        keywords = self.keywords(context, mask, temperature, labels, label_weight, denominator)
        return pallas_ops.distillation_loss(logits, teacher_logits, **keywords)


class LinearDistillationLoss(_Head, _Distillation):
    """`DistillationLoss` of two heads, without ever holding all the logits of either."""

    def apply(
        self,
        hidden: Array,
        weight: Array,
        teacher_hidden: Array,
        teacher_weight: Array,
        bias: Array | None = None,
        teacher_bias: Array | None = None,
        mask: Array | None = None,
        temperature: Fixed | None = None,
        labels: Array | None = None,
        label_weight: Fixed | None = None,
        denominator: Fixed | None = None,
        *,
        context: Context,
    ) -> Array:
        heads = hidden, weight, teacher_hidden, teacher_weight
        optional = bias, teacher_bias, mask, temperature, labels, label_weight, denominator
        keywords = self.head_keywords(context, hidden, *optional)
        return pallas_ops.linear_distillation_loss(*heads, **keywords)
