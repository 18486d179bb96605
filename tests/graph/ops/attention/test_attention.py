"""Attention and rotary embeddings, as a language model calls them."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from graph import Graph, export_onnx, load_onnx, mixed_precision, ops
from graph.ops.attention import dispatch
from tests.graph.helpers import graph_of, normal
from tests.graph.ops.calls import recorded, run
from tests.support.onnx_models import assert_same, parse, run_onnxruntime
from tests.support.tiers import slow

from .attention_cases import small_blocks

QUERY, KEY, VALUE = normal(2, 4, 5, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6)
CAUSAL = ops.MultiHeadAttention(is_causal=True)


def attention(query, key, value, bias):
    query, key, value = (np.asarray(x, np.float64) for x in (query, key, value))
    key, value = (x.repeat(query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = query @ key.mT / query.shape[-1] ** 0.5 + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.float32(weights / weights.sum(-1, keepdims=True) @ value)


FUTURE = np.triu(np.full((5, 5), -np.inf), 1)
EXPECTED = attention(QUERY, KEY, VALUE, FUTURE)


def test_grouped_causal_attention():
    assert_same(run(CAUSAL, QUERY, KEY, VALUE), EXPECTED)


def test_half_types_keep_their_dtype_and_do_not_overflow():
    query, key, value = (x.astype(np.float16) for x in (QUERY * 300, KEY * 300, VALUE))
    y = run(CAUSAL, query, key, value)
    assert y.dtype == np.float16
    assert np.isfinite(y).all()


def test_decoding_with_a_past_continues_the_sequence():
    def last_token(query, key, value):
        new = (x[:, :, 4:] for x in (query, key, value))
        return CAUSAL(*new, past_key=key[:, :, :4], past_value=value[:, :, :4])

    assert_same(run(last_token, QUERY, KEY, VALUE), (EXPECTED[:, :, 4:], KEY, VALUE))


@pytest.mark.parametrize("mask", [np.tri(5, k=-1) > 0, np.triu(np.full((5, 5), -np.inf))])
def test_a_query_with_no_key_gives_zeros_and_finite_gradients(mask):
    function = recorded(lambda *xs: ops.MultiHeadAttention()(*xs, mask), QUERY, KEY, VALUE)

    @jax.jit
    def value_and_gradients(*inputs):
        y, pull_back = jax.vjp(function, *inputs)
        return y, pull_back(jnp.ones_like(y))

    y, gradients = value_and_gradients(QUERY, KEY, VALUE)
    assert not y[:, :, 0].any()
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_unknown_batch_and_length_keep_their_names():
    g = Graph()
    query, key = (g.input("bfloat16", ("batch", "time", width)) for width in (32, 16))
    cache = g.input("float32", ("time", 4))
    query = ops.RotaryEmbedding(num_heads=4)(query, cache, cache)
    y = ops.MultiHeadAttention(4, 2, is_causal=True)(query, key, key)
    z, state = ops.LinearAttention(4, 2, "linear")(query, key, key)
    assert (y.shape, y.dtype) == (z.shape, z.dtype) == (("batch", "time", 32), jnp.bfloat16)
    assert state.shape == ("batch", 2, 8, 8)


def test_flex_attention_with_a_recorded_subgraph():
    def build(query, key, value, bias):
        body = query.graph.subgraph()
        body.output(body.input("float32", (2, 4, 5, 5)) + bias)
        return ops.FlexAttention(score_mod=body)(query, key, value)

    assert_same(run(build, QUERY, KEY, VALUE, np.float32(FUTURE)), EXPECTED)


def test_rotation_is_multiplication_by_a_phase():
    angles = normal(5, 4)
    y = run(ops.RotaryEmbedding(interleaved=True), QUERY, np.cos(angles), np.sin(angles))
    assert_same(y, (QUERY.view(np.complex64) * np.exp(1j * angles)).view(np.float32))


@pytest.mark.slow
def test_chunks_change_neither_linear_attention_nor_its_gradients():
    inputs = normal(1, 7, 4), normal(1, 7, 2), normal(1, 7, 3), -abs(normal(1, 7, 1))

    def results(chunk_size):
        op = ops.LinearAttention(2, 1, "gated", chunk_size=chunk_size, num_outputs=3)
        function = recorded(lambda q, k, v, decay: op(q, k, v, decay=decay), *inputs)
        outputs, pull_back = jax.vjp(function, *inputs)
        return outputs, pull_back(outputs)

    chunked, plain = jax.jit(lambda: (results(3), results(64)))()
    assert_same(chunked, plain, 1e-4, 1e-5)


MISTAKES = [
    (lambda q, k, v: CAUSAL(k, q, q), "whole number of query heads"),
    (lambda q, k, v: CAUSAL(q[0], k[0], v[0]), "q_num_heads=None"),
    (lambda q, k, v: CAUSAL(q, k, v, past_key=k), "go together"),
    (lambda q, k, v: CAUSAL(q, k, v, np.ones((3, 5), bool)), "broadcast"),
    (ops.MultiHeadAttention(num_outputs=5), "from 1 to 4"),
    (ops.MultiHeadAttention(cudnn=True, softcap=30), "cudnn=True takes no softcap"),
    (ops.MultiHeadAttention(cudnn=True, num_outputs=4), "cudnn=True takes no fourth output"),
    (lambda q, k, v: CAUSAL(q, k, v, segment_ids=np.int32([1, 2])), r"integers of shape \(2, 5\)"),
    (lambda q, k, v: CAUSAL(q, k, v, segment_ids=q[:, 0, :, 0]), "integers .* got float32"),
    (lambda q, k, v: CAUSAL(q, k, v, kv_segment_ids=np.int32([[0] * 5])), "needs segment_ids"),
    (lambda q, k, v: CAUSAL(q[:, :, :1], k, v, segment_ids=np.int32([[0]])), "need kv_segment"),
    (lambda q, k, v: ops.LinearAttention(1, 1)(k[0], k[0], v[0]), "needs decay"),
    (lambda q, k, v: ops.RotaryEmbedding()(q, k[0], k[0]), "half as wide"),
]


@pytest.mark.parametrize(("build", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_bad_input_is_refused_while_recording(build, message):
    with pytest.raises(ValueError, match=message):
        recorded(build, QUERY, KEY, VALUE)


PADDING = np.int32([[1, 1, 1, 0, 0], [1, 0, 1, 1, 0]])[:, None, None]


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, bool])
def test_a_tokenizers_mask_keeps_or_hides(dtype):
    y = run(ops.MultiHeadAttention(), QUERY, KEY, VALUE, PADDING.astype(dtype))
    assert_same(y, attention(QUERY, KEY, VALUE, np.where(PADDING, 0, -np.inf)))


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32])
def test_a_last_axis_of_size_one_broadcasts(dtype):
    y = run(ops.MultiHeadAttention(), QUERY, KEY, VALUE, np.ones((1, 1, 5, 1), dtype))
    assert_same(y, attention(QUERY, KEY, VALUE, 0))


def test_a_loaded_mask_keeps_its_meaning():
    source = parse(
        """g (float[2,4,5,8] q, float[2,2,5,8] k, float[2,2,5,6] v, int32[2,1,1,5] m, bool[5,1] c)
        => (y, z) { y = Attention(q, k, v, m) z = Attention(q, k, v, c) }""",
        opset=23,
    )
    inputs = QUERY, KEY, VALUE, PADDING, np.ones((5, 1), bool)
    want = tuple(attention(QUERY, KEY, VALUE, x) for x in (PADDING, FUTURE[0]))
    assert_same(load_onnx(source).compile().apply({}, {}, *inputs)[0], want)


IS_REAL = np.arange(5) < np.int32([3, 4])[:, None, None, None]
LENGTHS = {"nonpad_kv_seqlen": np.int32([3, 4])}
POSITIONS = np.int32([[1, 2], [2, 3]])[
    :, None, :, None
]  # Of two queries that end at those lengths.
HIDING = {
    "lengths": ({}, LENGTHS, IS_REAL),
    "lengths, with the scores": ({"num_outputs": 4, "qk_matmul_output_mode": 3}, LENGTHS, IS_REAL),
    "mask": ({}, {"attn_mask": IS_REAL}, IS_REAL),
    "bias": ({}, {"attn_mask": np.float32(np.where(IS_REAL, 0, -np.inf))}, IS_REAL),
    "causal": ({"is_causal": True}, {}, np.tri(2, 5, dtype=bool)),
    "window": ({"left_window_size": 0}, LENGTHS, IS_REAL & (np.arange(5) >= POSITIONS)),
}


@pytest.mark.parametrize("blocks", [contextlib.nullcontext, slow(small_blocks)])
@pytest.mark.parametrize("name", HIDING)
def test_nan_in_keys_that_no_query_sees_reaches_nothing(name, blocks):
    settings, inputs, visible = HIDING[name]
    query, is_seen = QUERY[:, :, :2], visible.any(-2)[..., None]

    def build(*operands):
        results = ops.MultiHeadAttention(**settings)(*operands, **inputs)
        return results[0] if "num_outputs" in settings else results

    with blocks(), mock.patch.object(dispatch, "FEW_SCORES", 4 if blocks is small_blocks else 64):
        function = recorded(build, query, KEY, VALUE)

        @jax.jit
        def with_gradients(*operands):
            y, pull_back = jax.vjp(function, *operands)
            return y, *pull_back(y)

        got = with_gradients(
            query, *(np.where(is_seen, x, np.float32("nan")) for x in (KEY, VALUE))
        )
        assert_same(got, with_gradients(query, KEY, VALUE))
    assert_same(got[0], attention(query, KEY, VALUE, np.where(visible, 0, -np.inf)))


@pytest.mark.parametrize("mask", [PADDING, np.ones((5, 1), bool)], ids=["integers", "size one"])
def test_an_export_has_the_same_masks_and_ignores_the_same_nan(mask, tmp_path):
    g = graph_of(ops.MultiHeadAttention(), QUERY, KEY, VALUE, mask)
    export_onnx(g, {}, {}, tmp_path / "model.onnx")
    is_seen = np.broadcast_to(mask != 0, (2, 1, 5, 5)).any(2)[..., None]
    inputs = QUERY, *(np.where(is_seen, x, np.float32("nan")) for x in (KEY, VALUE)), mask
    [y] = run_onnxruntime(onnx.load(tmp_path / "model.onnx"), *inputs)
    assert_same(y, attention(QUERY, KEY, VALUE, np.where(mask, 0, -np.inf)))


@pytest.mark.parametrize("fill", [-np.inf, -3.0], ids=["lean", "as it stands"])
@pytest.mark.parametrize("tokens", [256, slow(257)])
def test_spelled_out_scores_do_not_overflow_in_float16(tokens, fill):
    query, key, value = (np.float32(np.float16(normal(1, 1, tokens, 4, seed=i))) for i in range(3))
    query[..., 0] = key[..., 0] = 640
    keep = np.tri(tokens, dtype=bool)

    def build(query, keys, value):
        return ops.Softmax(-1)(ops.Where()(keep, query @ keys / 2, fill)) @ value

    g = mixed_precision(graph_of(build, query, key.mT, value), "float16")
    y, _ = g.compile().apply({}, {}, query, key.mT, value)
    np.testing.assert_allclose(
        y, attention(query, key, value, np.where(keep, 0, -np.inf)), atol=0.05
    )
