"""Attention as onnxruntime's transformer optimiser writes it, and its rotary embedding."""

import itertools
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from ...op import Array, Context, Fixed, PositiveInt, Value
from ..attention.dispatch import attention
from ..attention.heads import join_heads, split_heads
from ..attention.rotary import RotaryEmbedding
from ..attention.scores import Scoring
from ..common import first, require_shape
from .base import MicrosoftOp, biased, required


class MaskedAttention(MicrosoftOp, abstract=True):
    """Attention in which a padding mask adds `mask_filter_value` to the scores."""

    num_heads: PositiveInt
    unidirectional: bool = False
    scale: float | None = None
    mask_filter_value: float = -10000.0
    num_outputs: int = 1

    def heads(self, x: Array) -> Array:
        return split_heads(x, self.num_heads, "num_heads")

    def attend(
        self,
        context: Context,
        query: Array,
        key: Array,
        value: Array,
        past: Any,
        mask: Array | None,
        bias: Array | None,
    ) -> tuple[Array, Array, Array]:
        """The output, and the keys and values after those of the pair `past`."""
        offset = 0
        if past is not None and past[0].size != 0:
            offset = past[0].shape[2]
            key = jnp.concatenate([past[0].astype(key.dtype), key], axis=2)
            value = jnp.concatenate([past[1].astype(value.dtype), value], axis=2)
        if mask is not None:
            kept = _kept_keys(mask, query.shape[0], key.shape[2])
            penalty = jnp.where(kept, np.float32(0), np.float32(self.mask_filter_value))
            bias = penalty if bias is None else bias + penalty
        # One query is a step of decoding, which sees every key even if they didn't come as `past`.
        is_causal = self.unidirectional and query.shape[2] != 1
        scoring = Scoring(self.scale or None, is_causal=is_causal, offset=offset, bias=bias)
        y = attention(query, key, value, scoring, None, context.implementation)
        return join_heads(y), key, value


def _kept_keys(mask: Array, batch: Any, keys: Any) -> Array:
    """A padding mask as booleans that broadcast to the scores."""
    if mask.ndim in (2, 3):
        return jnp.expand_dims(mask > 0, range(1, 5 - mask.ndim))
    if mask.shape not in ((batch,), (2 * batch,)):
        raise ValueError(f"a padding mask of shape {mask.shape} is not supported")
    positions, bounds = jnp.arange(keys), mask.reshape(-1, batch, 1, 1, 1)
    kept = positions < bounds[0]
    return kept if len(bounds) == 1 else kept & (positions >= bounds[1])


class ProjectedAttention(MaskedAttention, max_outputs=2, abstract=True):
    """Self-attention whose queries, keys and values come from one matmul."""

    qkv_hidden_sizes: tuple[int, int, int] | None = None

    unsupported_attributes: ClassVar = {
        "do_rotary": 0,
        "rotary_embedding_dim": 0,
        "past_present_share_buffer": 0,
    }

    def attend_to_self(
        self,
        context: Context,
        projected: Array,
        past: Array | None,
        mask: Array | None,
        bias: Array | None,
    ) -> Value:
        sizes = self.qkv_hidden_sizes or (projected.shape[-1] // 3,) * 3
        if sum(sizes) != projected.shape[-1]:
            raise ValueError(f"can't split {projected.shape[-1]} features into {sizes}")
        parts = jnp.split(projected, list(itertools.accumulate(sizes[:2])), axis=-1)
        query, key, value = map(self.heads, parts)
        y, key, value = self.attend(context, query, key, value, past, mask, bias)
        return y if self.num_outputs == 1 else (y, jnp.stack([key, value]))


class MicrosoftAttention(ProjectedAttention, product_inputs=(0, 1)):
    """Self-attention on `x @ weight + bias`, which holds the queries, the keys and the values.

    `past`, and the second output, are keys and values as `[2, batch, heads, length, size]`.
    The mask is `[batch]` lengths, `[2 · batch]` ends and then starts, or ones and zeros of shape
    `[batch, keys]` or `[batch, queries, keys]`. `unidirectional` is causal.
    """

    onnx_name = "Attention"
    unsupported_inputs: ClassVar = {6: "past_sequence_length"}

    def apply(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        mask_index: Array | None = None,
        past: Array | None = None,
        attention_bias: Array | None = None,
        *,
        context: Context,
    ) -> Value:
        projected = biased(x @ weight, bias)
        return self.attend_to_self(context, projected, past, mask_index, attention_bias)


class MicrosoftMultiHeadAttention(MaskedAttention, max_outputs=3, product_inputs=(0, 1, 2)):
    """Attention on `[batch, length, heads · size]`, after `bias` is added to all three inputs.

    `query` may hold all three as `[batch, length, heads, 3, size]`, and `key` two. Keys and values
    that are `[batch, heads, length, size]` come from a cache, and have their bias already.
    """

    onnx_name = "MultiHeadAttention"
    unsupported_inputs: ClassVar = {8: "past_sequence_length", 9: "cache_indirection"}

    def apply(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        bias: Array | None = None,
        key_padding_mask: Array | None = None,
        attention_bias: Array | None = None,
        past_key: Array | None = None,
        past_value: Array | None = None,
        *,
        context: Context,
    ) -> Value:
        if query.ndim == 5:
            parts = _unpacked(query, 3)
        elif key is not None and key.ndim == 5:
            parts = [query, *_unpacked(key, 2)]
        else:
            parts = required(query=query, key=key, value=value)
        if bias is not None:
            biases = jnp.split(bias, [parts[0].shape[-1], 2 * parts[0].shape[-1]])
            parts = [biased(x, b) if x.ndim == 3 else x for x, b in zip(parts, biases, strict=True)]
        query, key, value = (x if x.ndim == 4 else self.heads(x) for x in parts)
        has_past = past_key is not None or past_value is not None
        past = required(past_key=past_key, past_value=past_value) if has_past else None
        results = self.attend(context, query, key, value, past, key_padding_mask, attention_bias)
        return first(results, self.num_outputs)


def _unpacked(x: Array, count: int) -> list[Array]:
    batch, length, heads, _, size = x.shape
    require_shape("a packed input", x, (batch, length, heads, count, size))
    return [part.reshape(batch, length, heads * size) for part in jnp.unstack(x, axis=3)]


class MicrosoftRotaryEmbedding(MicrosoftOp):
    """`RotaryEmbedding`, with its inputs in another order. One position is that of the first token.

    Without `num_heads`, a head is twice as wide as the caches.
    """

    interleaved: bool = False
    num_heads: int = 0
    rotary_embedding_dim: int = 0

    onnx_name = "RotaryEmbedding"
    unsupported_attributes: ClassVar = {"scale": 1.0, "is_packed_batching": 0}

    def apply(self, x: Array, position_ids: Array, cos_cache: Fixed, sin_cache: Fixed) -> Array:
        if position_ids.ndim < 2:
            position_ids = position_ids.reshape(1, 1) + jnp.arange(x.shape[-2])
        require_shape("position_ids", position_ids, (*position_ids.shape[:1], x.shape[-2]))
        heads = self.num_heads or x.shape[-1] // (2 * cos_cache.shape[-1])
        rotary = RotaryEmbedding(self.interleaved, heads, self.rotary_embedding_dim)
        return rotary.apply(x, cos_cache, sin_cache, position_ids)
