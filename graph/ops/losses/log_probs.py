"""The post-training losses of `pallas_ops`. Fields and optional inputs are its keywords."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

import pallas_ops

from ...op import Array, Context, DType
from .cross_entropy import FusedLoss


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
    ) -> Any:
        return pallas_ops.log_probs(logits, labels, **self.keywords(context, mask, temperature))


class _Head(_Tokens):
    _: dataclasses.KW_ONLY
    compute_dtype: DType | None = None
    logits_dtype: DType | None = None
    chunk_size: int | None = None


class LinearLogProbs(_Head):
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
    ) -> Any:
        keywords = self.head_keywords(context, hidden, bias, mask, temperature)
        return pallas_ops.linear_log_probs(hidden, weight, labels, **keywords)


class LinearTokenLoss(_Head):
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
