"""Attention and rotary embeddings, whose masks and shapes go beyond those of ONNX's operators."""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from ... import ops
from .operators import as_operator
from .writer import Value, Writer, exports

_SWAP_HEADS = [0, 2, 1, 3]


@exports(ops.RotaryEmbedding)
def _rotary_embedding(
    op: ops.RotaryEmbedding, w: Writer, x: Value, cos: Any, sin: Any, positions: Any = None
) -> Value:
    if positions is None:  # ONNX doesn't broadcast over the batch.
        shape = w.Concat(w.Shape(x, end=1), [1, 1], axis=0)
        cos, sin = w.Expand(cos, shape), w.Expand(sin, shape)
    else:
        positions = w.Expand(positions, w.Concat(w.Shape(x, end=1), [1], axis=0))
    return as_operator(op, w, x, w.like(cos, x), w.like(sin, x), positions)


@exports(ops.MultiHeadAttention)
def _attention(
    op: ops.MultiHeadAttention,
    w: Writer,
    query: Value,
    key: Value,
    value: Value,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    lengths: Any = None,
    segments: Any = None,
    key_segments: Any = None,
) -> Any:
    """Every mask becomes one that is added to the scores, unless there is only a causal one."""
    if w.num_outputs > 3:
        raise ValueError("the scores can't be exported as an output")
    if joined := len(query.shape) == 3:
        key_heads = op.kv_num_heads or op.q_num_heads
        query, key, value = (
            w.Transpose(w.Reshape(x, [0, 0, heads, -1]), perm=_SWAP_HEADS)
            for x, heads in ((query, op.q_num_heads), (key, key_heads), (value, key_heads))
        )
    offset: Any = 0
    if past_key is not None:
        offset = w.size(past_key, 2)
        key, value = w.Concat(past_key, key, axis=2), w.Concat(past_value, value, axis=2)
    has_window = max(op.left_window_size, op.right_window_size) >= 0
    bias, attended = None, (key, value)
    if has_window or any(x is not None for x in (mask, past_key, lengths, segments)):
        visible = _visible(op, w, query, key, offset, lengths, segments, key_segments)
        bias = _bias(op, w, visible, mask, key)
        # What no query sees may hold NaN.
        is_attended = w.Transpose(w.ReduceMax(bias, [1, 2]) > -math.inf, perm=[0, 1, 3, 2])
        attended = w.Where(is_attended, key, 0), w.Where(is_attended, value, 0)
        # Runtimes differ on a query that sees no key, so it sees all and its result is replaced.
        has_keys = w.ReduceMax(bias, [-1]) > -math.inf
        bias = w.Where(has_keys, bias, 0)
    options = {"scale": op.scale, "softcap": op.softcap, "softmax_precision": op.softmax_precision}
    y = w.Attention(query, *attended, bias, is_causal=op.is_causal and bias is None, **options)
    y = y if bias is None else w.Where(has_keys, y, 0)
    return w.Reshape(w.Transpose(y, perm=_SWAP_HEADS), [0, 0, -1]) if joined else y, key, value


def _visible(
    op: ops.MultiHeadAttention,
    w: Writer,
    query: Value,
    key: Value,
    offset: Any,
    lengths: Any,
    segments: Any,
    key_segments: Any,
) -> Value:
    """Booleans that end in `[queries, keys]`."""
    keys, rules = w.Range(0, w.size(key, 2), 1), []
    if lengths is not None:
        lengths = w.Reshape(lengths, [-1, 1, 1, 1])
        offset = lengths - w.size(query, 2)
        rules.append(keys < lengths)
    ahead = keys - (w.Unsqueeze(w.Range(0, w.size(query, 2), 1), [1]) + offset)
    reach = 0 if op.is_causal else op.right_window_size
    rules.append(ahead <= (reach if reach >= 0 else np.iinfo(np.int64).max))
    if op.left_window_size >= 0:
        rules.append(ahead >= -op.left_window_size)
    if segments is not None:
        others = segments if key_segments is None else key_segments
        rules.append(w.Equal(w.Unsqueeze(segments, [1, 3]), w.Unsqueeze(others, [1, 2])))
    return functools.reduce(operator.and_, rules)


def _bias(op: ops.MultiHeadAttention, w: Writer, visible: Value, mask: Any, key: Value) -> Value:
    added, hidden = w.like(0, key), w.like(-math.inf, key)
    if mask is not None:
        is_integer = mask.dtype is not None and jnp.issubdtype(mask.dtype, jnp.integer)
        mask = w.Expand(mask, [1, 1, 1, 1])
        if is_integer and not op.onnx_mask:
            mask = w.Where(w.Equal(mask, 0), hidden, added)
        elif mask.dtype == bool:
            mask = w.Where(mask, added, hidden)
        else:  # onnxruntime takes the lowest finite number for minus infinity.
            mask, lowest = w.like(mask, key), float(jnp.finfo(key.dtype or np.float32).min)
            mask = w.Where(w.Equal(mask, lowest), lowest / 2, mask)
        missing = w.Shape(key, start=2, end=3) - w.Shape(mask, start=3)
        if not op.onnx_mask:  # A size of 1 broadcasts.
            missing = w.Where(w.Equal(w.Shape(mask, start=3), 1), missing * 0, missing)
        added = w.Pad(mask, w.Concat([0], missing, axis=0), hidden, [3])
    bias = w.Where(visible, added, hidden)
    return w.Expand(bias, w.Concat(w.Shape(key, end=1), [1, 1, 1], axis=0))
