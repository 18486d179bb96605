"""The distillation losses of `pallas_ops`. Fields and optional inputs are their keywords."""

import dataclasses
from typing import Literal

import pallas_ops

from ...op import Array, Context, DType, Fixed
from .cross_entropy import FusedLoss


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


class LinearDistillationLoss(_Distillation):
    """`DistillationLoss` of two heads, without ever holding all the logits of either."""

    _: dataclasses.KW_ONLY
    compute_dtype: DType | None = None
    logits_dtype: DType | None = None
    chunk_size: int | None = None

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
