"""The attention of the decoders that onnxruntime-genai builds."""

import functools
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from ...op import Array, Context, Fixed, PositiveInt, Static, Value
from ..attention.dispatch import attention
from ..attention.heads import join_heads, split_heads
from ..attention.rotary import RotaryEmbedding
from ..attention.scores import Scoring
from ..common import first, require_shape, scalar
from ..nn.normalisation import RMSNormalization
from .base import MicrosoftOp, required


class GroupQueryAttention(MicrosoftOp, max_outputs=3, product_inputs=(0, 1, 2)):
    """Causal attention with a cache, on `[batch, length, heads · size]`.

    Without `key` and `value`, `query` holds all three. Sample `i` has `seqlens_k[i] + 1` tokens
    after this step, and the new keys and values are written at the end of those; a first prompt is
    padded on the right. The cache, `[batch, heads, capacity, size]`, grows to
    `total_sequence_length` if it is shorter, so one that is long enough keeps its shape. A sample
    that overflows it gives NaN.

    A first prompt reads only the first of `position_ids`, and counts on from it in every sample.
    A query sees `local_window_size` keys, its own included. `head_sink`, or 0 with
    `smooth_softmax`, is the score of one more key, whose value is zero.
    """

    num_heads: PositiveInt
    kv_num_heads: PositiveInt
    causal: bool = True
    scale: float | None = None
    softcap: float = 0.0
    local_window_size: int = -1
    do_rotary: bool = False
    rotary_interleaved: bool = False
    smooth_softmax: Literal[-1, 0, 1] = -1
    qk_norm_epsilon: float = 1e-6
    q_norm_epsilon: float | None = None
    k_norm_epsilon: float | None = None
    num_outputs: int = 1

    unsupported_attributes: ClassVar = {
        "qk_output": 0,
        "sliding_window_cache": 0,
        "kv_cache_bit_width": 0,
        "k_quant_type": "NONE",
        "v_quant_type": "NONE",
    }
    unsupported_inputs: ClassVar = {12: "k_scale", 13: "v_scale", 16: "query_seqlens"}

    def validate(self) -> None:
        if self.local_window_size != -1 and (self.local_window_size < 1 or not self.causal):
            raise ValueError("local_window_size must be -1, or positive in causal attention.")

    def apply(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        past_key: Array | None = None,
        past_value: Array | None = None,
        seqlens_k: Array | None = None,
        total_sequence_length: Static | None = None,
        cos_cache: Fixed | None = None,
        sin_cache: Fixed | None = None,
        position_ids: Array | None = None,
        attention_bias: Array | None = None,
        head_sink: Array | None = None,
        q_norm_weight: Array | None = None,
        k_norm_weight: Array | None = None,
        *,
        context: Context,
    ) -> Value:
        last, total = required(seqlens_k=seqlens_k, total_sequence_length=total_sequence_length)
        query, key, value = self._heads(query, key, value)
        batch, _, length, _ = query.shape
        require_shape("key", key, (batch, self.kv_num_heads, length, query.shape[3]))
        total, lengths = scalar(total, "total_sequence_length"), last.reshape(batch) + 1
        is_prompt = total == length
        starts = jnp.zeros_like(lengths) if is_prompt else jnp.maximum(lengths - length, 0)

        query = self._normalised(query, q_norm_weight, self.q_norm_epsilon)
        key = self._normalised(key, k_norm_weight, self.k_norm_epsilon)
        if self.do_rotary:
            cos, sin = required(cos_cache=cos_cache, sin_cache=sin_cache)
            if position_ids is None:
                position_ids = starts[:, None] + jnp.arange(length)
            elif is_prompt:
                position_ids = position_ids[:1, :1] + jnp.arange(length)
            rotary = RotaryEmbedding(self.rotary_interleaved, None, 2 * cos.shape[-1])
            query, key = (rotary.apply(x, cos, sin, position_ids) for x in (query, key))

        cache = _written(past_key, key, starts, total), _written(past_value, value, starts, total)
        if not is_prompt:
            key, value = (x[:, :, :total] for x in cache)
        scoring = Scoring(
            scale=self.scale or None,
            softcap=self.softcap,
            is_causal=self.causal,
            left_window=None if self.local_window_size < 0 else self.local_window_size - 1,
            offset=0 if is_prompt else starts,
            key_lengths=None if self.causal else lengths,
            bias=attention_bias,
        )
        if head_sink is not None or self.smooth_softmax == 1:
            require_shape("head_sink", head_sink, (self.num_heads,))
            sink = jnp.zeros(1, np.float32) if head_sink is None else head_sink
            key, value, scoring = _with_sink(query, key, value, scoring, sink)
        y = join_heads(attention(query, key, value, scoring, None, context.implementation))
        y = jnp.where((lengths <= total)[:, None, None], y, jnp.nan)
        return first((y, *cache), self.num_outputs)

    def _heads(self, query: Array, key: Array | None, value: Array | None) -> list[Array]:
        heads, shared = self.num_heads, self.kv_num_heads
        if key is None and value is None:
            packed = split_heads(query, heads + 2 * shared, "num_heads + 2 * kv_num_heads")
            return jnp.split(packed, [heads, heads + shared], axis=1)
        others = (split_heads(x, shared, "kv_num_heads") for x in required(key=key, value=value))
        return [split_heads(query, heads, "num_heads"), *others]

    def _normalised(self, x: Array, weight: Array | None, epsilon: float | None) -> Array:
        norm = RMSNormalization(-1, self.qk_norm_epsilon if epsilon is None else epsilon)
        return x if weight is None else norm.apply(x, weight).astype(x.dtype)


def _written(past: Array | None, new: Array, starts: Array, total: Any) -> Array:
    """The cache, at least `total` long, with each sample's new rows from its start on."""
    past = new[:, :, :0] if past is None or past.size == 0 else past.astype(new.dtype)
    require_shape("the past", past, (*new.shape[:2], *past.shape[2:3], new.shape[3]))
    cache = jnp.pad(past, [(0, 0), (0, 0), (0, max_dim(total - past.shape[2], 0)), (0, 0)])
    return jax.vmap(functools.partial(lax.dynamic_update_slice_in_dim, axis=1))(cache, new, starts)


def _with_sink(
    query: Array, key: Array, value: Array, scoring: Scoring, sink: Array
) -> tuple[Array, Array, Scoring]:
    """Appends a key and a value of zeros, which every query sees with the score `sink`."""
    masks, bias = scoring.operands(query, key)
    keys, visible = key.shape[2], masks.visible()
    one_more = [(0, 0), (0, 0), (0, 0), (0, 1)]

    def extended(x: Array, fill: Any) -> Array:
        return jnp.pad(jnp.broadcast_to(x, (*x.shape[:3], keys)), one_more, constant_values=fill)

    scores = jnp.where(jnp.arange(keys + 1) == keys, sink[:, None, None], 0)
    scoring = Scoring(
        scoring.scale,
        scoring.softcap,
        mask=None if visible is None else extended(visible, True),
        bias=scores if bias is None else scores + extended(bias, 0),
    )
    key, value = (jnp.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (key, value))
    return key, value, scoring
