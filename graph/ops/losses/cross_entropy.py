"""The cross-entropies of `pallas_ops`."""

import dataclasses
from typing import Any, Literal

import pallas_ops

from ...op import Array, Context, DType, Fixed, Op


class FusedLoss(Op, has_kernel=True, abstract=True):
    """A loss of `pallas_ops`, whose keywords are the op's fields and optional inputs."""

    def keywords(self, context: Context, *optional: Array | None) -> dict[str, Any]:
        """The optional inputs come in the order of `apply`."""
        names = self.schema().names[self.schema().required :]
        inputs = {name: x for name, x in zip(names, optional, strict=False) if x is not None}
        return self.settings() | inputs | {"implementation": context.implementation}

    def head_keywords(self, context: Context, hidden: Array, *optional: Array | None) -> Any:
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


class CrossEntropy(_CrossEntropy):
    """The loss of `logits` `[..., V]` for integer `labels` `[...]`, or soft ones `[..., V]`."""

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
        return pallas_ops.cross_entropy(logits, labels, **keywords)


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
        mask: Array | None = None,
        temperature: Array | None = None,
        *,
        context: Context,
    ) -> Array:
        optional = bias, token_weights, class_weights, loss_start, loss_end, denominator
        keywords = self.head_keywords(context, hidden, *optional, mask, temperature)
        return pallas_ops.linear_cross_entropy(hidden, weight, labels, **keywords)
