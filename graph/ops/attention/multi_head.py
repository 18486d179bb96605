"""The softmax attention ops."""

from typing import Any, ClassVar, Literal

import jax.numpy as jnp

from ...ir import Graph
from ...op import Array, Context, DType, OnnxOp, Value, canonical, to_device
from ..common import first, is_integer, widened
from .dispatch import attention
from .heads import check_heads, join_heads, split_heads
from .scores import Scoring, dense_attention, scaled_dots, softmax, weighted_values


class MultiHeadAttention(OnnxOp, counts_outputs=True):
    """Scaled dot-product attention: ONNX's `Attention`.

    `query`, `key` and `value` are `[batch, heads, length, size]`, or, with `q_num_heads` and
    `kv_num_heads` set, `[batch, length, heads * size]`. Several query heads may share a key head.
    `attn_mask` is true or a nonzero integer where a key takes part, or floats to add to the scores.
    With `onnx_mask`, as in a loaded file, integers are added too, and a last axis of size 1 masks
    the other keys and doesn't broadcast. Causal and window masks place the queries after
    `past_key`, or at the end of each sample's `nonpad_kv_seqlen` keys.
    With `segment_ids` `[batch, length]`, a query sees only the keys that have its id; the keys'
    are `kv_segment_ids`, by default the same. A query with no key gives zeros.

    The results are the output, the keys and values with their past, and the scores at the stage
    that `qk_matmul_output_mode` names: 0 scaled, 1 capped, 2 masked, 3 after the softmax.
    `num_outputs` is by default 3 if there is a past, and otherwise 1.

    The scores are never all in memory, unless they are few or one of the results. `cudnn=None`
    uses cuDNN's flash attention where it can run, `True` requires it, and `False` avoids it.
    """

    q_num_heads: int | None = None
    kv_num_heads: int | None = None
    is_causal: bool = False
    scale: float | None = None
    softcap: float = 0.0
    left_window_size: int = -1
    right_window_size: int = -1
    softmax_precision: DType | None = None
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0
    num_outputs: int | None = None
    cudnn: bool | None = None
    onnx_mask: bool = False

    onnx_name = "Attention"
    onnx_defaults: ClassVar = {"onnx_mask": True}
    product_inputs = (0, 1, 2, 4, 5)

    def validate(self) -> None:
        if min(self.left_window_size, self.right_window_size) < -1:
            raise ValueError("a window size must be -1, for no limit, or 0 or more.")

    def apply(
        self,
        query: Array,
        key: Array,
        value: Array,
        attn_mask: Array | None = None,
        past_key: Array | None = None,
        past_value: Array | None = None,
        nonpad_kv_seqlen: Array | None = None,
        segment_ids: Array | None = None,
        kv_segment_ids: Array | None = None,
        *,
        context: Context | None = None,
    ) -> Value:
        joined = query.ndim == 3
        if joined:
            query = split_heads(query, self.q_num_heads, "q_num_heads")
            key_heads = self.kv_num_heads or self.q_num_heads
            key, value = (split_heads(x, key_heads, "kv_num_heads") for x in (key, value))
        check_heads(query, key, value)

        offset: Any = 0
        if past_key is not None and past_value is not None and nonpad_kv_seqlen is None:
            offset = past_key.shape[2]
            key = jnp.concatenate([past_key, key], axis=2)
            value = jnp.concatenate([past_value, value], axis=2)
        elif past_key is not None or past_value is not None:
            raise ValueError("past_key and past_value go together, and without nonpad_kv_seqlen")
        elif nonpad_kv_seqlen is not None:
            offset = nonpad_kv_seqlen - query.shape[2]
        mask = None if attn_mask is None else self._mask(attn_mask, key.shape[2])
        is_boolean = mask is None or mask.dtype == bool
        scoring = Scoring(
            scale=self.scale,
            softcap=self.softcap,
            is_causal=self.is_causal,
            left_window=None if self.left_window_size < 0 else self.left_window_size,
            right_window=None if self.right_window_size < 0 else self.right_window_size,
            offset=offset,
            key_lengths=nonpad_kv_seqlen,
            mask=mask if is_boolean else None,
            bias=None if is_boolean else mask,
            segment_ids=segment_ids,
            kv_segment_ids=kv_segment_ids,
            softmax_dtype=self.softmax_precision,
        )

        count, scores = self.num_outputs or (1 if past_key is None else 3), None
        if count <= 3:
            implementation = context.implementation if context else None
            y = attention(query, key, value, scoring, self.cudnn, implementation)
        elif self.cudnn:
            raise ValueError("cudnn=True takes no fourth output: cuDNN keeps no scores")
        else:
            masked_key, masked_value = scoring.zero_masked_keys(query, key, value)
            y = dense_attention(query, masked_key, masked_value, scoring)
            is_masked = self.qk_matmul_output_mode >= 2
            stages = scoring.stages(query, masked_key if is_masked else key)
            scores = stages[self.qk_matmul_output_mode].astype(query.dtype)
        return first((join_heads(y) if joined else y, key, value, scores), count)

    def _mask(self, mask: Array, keys: int) -> Array:
        if self.onnx_mask:
            return _padded(mask, keys)
        mask = mask != 0 if is_integer(mask) else mask
        return mask if mask.shape[-1:] == (1,) else _padded(mask, keys)


def _padded(mask: Array, keys: int) -> Array:
    """`mask`, padded to all the keys. The keys past its end are masked."""
    if mask.ndim and mask.shape[-1] != keys and mask.shape[-1] < keys:
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        mask = mask if mask.dtype == bool else widened(mask)
        mask = jnp.pad(mask, widths, constant_values=False if mask.dtype == bool else -jnp.inf)
    return mask


class FlexAttention(OnnxOp):
    """Attention on `[batch, heads, length, size]`, with subgraphs that change it.

    `score_mod` maps the scores before the softmax, and `prob_mod` the probabilities after it.
    """

    scale: float | None = None
    score_mod: Graph | None = None
    prob_mod: Graph | None = None
    softmax_precision: DType | None = None

    onnx_domain = "ai.onnx.preview"

    def apply(self, query: Array, key: Array, value: Array, *, context: Context) -> Array:
        def modified(subgraph: Graph | None, x: Array) -> Array:
            results = [x] if subgraph is None else context.run(subgraph, x)
            if [jnp.shape(result) for result in results] != [x.shape]:
                raise ValueError(f"score_mod and prob_mod must return one tensor of {x.shape}")
            return to_device(results[0])

        check_heads(query, key, value)
        scores = scaled_dots(query, key, self.scale)
        scores = scores.astype(canonical(self.softmax_precision or scores.dtype))
        probabilities = modified(self.prob_mod, softmax(modified(self.score_mod, scores)))
        return weighted_values(probabilities, value.astype(scores.dtype)).astype(query.dtype)
