"""The fused losses of `pallas_ops`. Fields and optional inputs are those functions' keywords."""

import dataclasses
from typing import Literal

import pallas_ops

from ..op import Array, Context, DType, Fixed, Op

__all__ = ["CrossEntropy", "LinearCrossEntropy"]


class _CrossEntropy(Op):
    reduction: Literal["mean", "sum", "none"] = "mean"
    _: dataclasses.KW_ONLY
    ignore_index: int | None = -100
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None

    has_kernel = True


class CrossEntropy(_CrossEntropy):
    """The loss of `logits` `[..., V]` for integer `labels` `[...]`."""

    def apply(
        self,
        logits: Array,
        labels: Array,
        token_weights: Fixed | None = None,
        class_weights: Fixed | None = None,
        loss_start: Array | None = None,
        loss_end: Array | None = None,
        denominator: Fixed | None = None,
        *,
        context: Context,
    ) -> Array:
        return pallas_ops.cross_entropy(
            logits,
            labels,
            token_weights=token_weights,
            class_weights=class_weights,
            loss_start=loss_start,
            loss_end=loss_end,
            denominator=denominator,
            implementation=context.implementation,
            **self.settings(),
        )


class LinearCrossEntropy(_CrossEntropy):
    """`CrossEntropy` of `hidden @ weight.T + bias`, without ever holding all the logits."""

    _: dataclasses.KW_ONLY
    compute_dtype: DType | None = None
    logits_dtype: DType | None = None
    chunk_size: int | None = None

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
        *,
        context: Context,
    ) -> Array:
        return pallas_ops.linear_cross_entropy(
            hidden,
            weight,
            labels,
            bias=bias,
            token_weights=token_weights,
            class_weights=class_weights,
            loss_start=loss_start,
            loss_end=loss_end,
            denominator=denominator,
            implementation=context.implementation,
            **self.settings(),
        )
