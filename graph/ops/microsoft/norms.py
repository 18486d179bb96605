"""Norms, fused with the sums before them."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from ...op import Array, PositiveInt, Value, canonical
from ..common import first, require_shape, widened
from ..nn.normalisation import GroupNormalization, LayerNormalization, RMSNormalization, inverse_rms
from .base import MicrosoftOp, biased, in_layout, required


class SimplifiedLayerNormalization(MicrosoftOp, RMSNormalization, onnx_domain="", max_outputs=2):
    """`RMSNormalization`, as onnxruntime writes it. The second output is `1 / rms`."""

    num_outputs: int = 1

    def apply(self, x: Array, scale: Array) -> Value:
        inverse = inverse_rms(x, self.axis, self.epsilon).astype(canonical(self.stash_type))
        return first((super().apply(x, scale), inverse), self.num_outputs)


class _SkipNorm(MicrosoftOp, max_outputs=4):
    epsilon: float = 1e-12
    num_outputs: int = 1

    @staticmethod
    def total(x: Array, skip: Array, bias: Array | None) -> Array:
        return biased(widened(x) + jnp.broadcast_to(widened(skip), x.shape), bias)


class SkipLayerNormalization(_SkipNorm):
    """The layer norm of `x + skip + bias`, then its mean, its `1 / std` and that sum."""

    def apply(
        self,
        x: Array,
        skip: Array,
        gamma: Array,
        beta: Array | None = None,
        bias: Array | None = None,
    ) -> Value:
        total = self.total(x, skip, bias)
        norm = LayerNormalization(-1, self.epsilon, num_outputs=3)
        y, *statistics = norm.apply(total, gamma, beta)
        return first((y.astype(x.dtype), *statistics, total.astype(x.dtype)), self.num_outputs)


class SkipSimplifiedLayerNormalization(_SkipNorm):
    """The RMS norm of `x + skip + bias`, then zeros, its `1 / rms` and that sum."""

    def apply(self, x: Array, skip: Array, gamma: Array, bias: Array | None = None) -> Value:
        total = self.total(x, skip, bias)
        norm = SimplifiedLayerNormalization(-1, self.epsilon, num_outputs=2)
        y, inverse = norm.apply(total, gamma)
        results = y.astype(x.dtype), jnp.zeros_like(inverse), inverse, total.astype(x.dtype)
        return first(results, self.num_outputs)


class EmbedLayerNormalization(MicrosoftOp, max_outputs=3):
    """BERT's embedding: the layer norm of the sum of a word's, a position's and a segment's rows.

    The other outputs are the number of ones in each row of `mask`, and the sum.
    """

    epsilon: float = 1e-12
    #: Only tells shape inference whether the second output exists.
    mask_index_type: Literal[0, 1] = 1
    num_outputs: int = 1

    def apply(
        self,
        input_ids: Array,
        segment_ids: Array | None = None,
        word_embedding: Array | None = None,
        position_embedding: Array | None = None,
        segment_embedding: Array | None = None,
        gamma: Array | None = None,
        beta: Array | None = None,
        mask: Array | None = None,
        position_ids: Array | None = None,
    ) -> Value:
        words, positions, gamma, beta = required(
            word_embedding=word_embedding,
            position_embedding=position_embedding,
            gamma=gamma,
            beta=beta,
        )
        if input_ids.ndim != 2:
            raise ValueError("input_ids must be [batch, length]")
        require_shape("segment_ids", segment_ids, input_ids.shape)
        require_shape("mask", mask, input_ids.shape)
        batch, length = input_ids.shape
        if position_ids is None:
            if isinstance(length, int) and length > len(positions):
                raise ValueError(f"{length} tokens are more than the {len(positions)} positions")
            position_ids = jnp.arange(length)
        total = widened(_rows(words, input_ids)) + _rows(positions, position_ids)
        if segment_ids is not None or segment_embedding is not None:
            total += _rows(*required(segment_embedding=segment_embedding, segment_ids=segment_ids))
        y = LayerNormalization(-1, self.epsilon).apply(total, gamma, beta)
        lengths = jnp.zeros(batch, np.int32) if mask is None else (mask == 1).sum(1, np.int32)
        return first((y.astype(words.dtype), lengths, total.astype(words.dtype)), self.num_outputs)


def _rows(table: Array, indices: Array) -> Array:
    """An index outside the table gives NaN, never another row."""
    return table.at[indices].get(mode="fill", wrap_negative_indices=False)


class _GroupNorm(MicrosoftOp):
    groups: PositiveInt
    activation: bool
    epsilon: float = 1e-5
    channels_last: bool = True

    def normalised(self, x: Array, gamma: Array, beta: Array) -> Array:
        norm = GroupNormalization(self.groups, self.epsilon)
        y = in_layout(lambda x: norm.apply(x, gamma, beta), x, self.channels_last)
        return jax.nn.silu(y) if self.activation else y


class MicrosoftGroupNorm(_GroupNorm):
    """`GroupNormalization`, by default with channels last, and then with `activation` a SiLU."""

    onnx_name = "GroupNorm"

    def apply(self, x: Array, gamma: Array, beta: Array) -> Array:
        return self.normalised(x, gamma, beta)


class SkipGroupNorm(_GroupNorm, max_outputs=2):
    """`MicrosoftGroupNorm` of `x + skip + bias`, and that sum. `skip` may be `[N, C]`."""

    num_outputs: int = 1

    def apply(
        self, x: Array, gamma: Array, beta: Array, skip: Array, bias: Array | None = None
    ) -> Value:
        spatial = range(1, x.ndim - 1) if self.channels_last else range(2, x.ndim)

        def per_channel(values: Array) -> Array:
            return jnp.broadcast_to(jnp.expand_dims(values, spatial), x.shape)

        total = x + (per_channel(skip) if skip.ndim == 2 else jnp.broadcast_to(skip, x.shape))
        total = total if bias is None else total + per_channel(bias[None])
        return first((self.normalised(total, gamma, beta), total), self.num_outputs)
