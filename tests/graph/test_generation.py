"""`generate`, on a decoder that appends to its past and on one that writes its cache in place."""

import contextlib

import jax
import numpy as np
import pytest

from graph import generate, load_onnx
from tests.support.onnx_models import parse, session

pytestmark = pytest.mark.usefixtures("unoptimised")

HEADER = """<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>
    g (int64[B, S] input_ids, int64[B, T] attention_mask, int64[B, S] position_ids,
       float[B, 1, P, 16] past_key, float[B, 1, P, {size}] past_value)
      => (logits, present_key, present_value) {{
    words = Gather(embedding, input_ids) places = Gather(positions, position_ids)
    x = Add(words, places) q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    {attention}
    h = Add(x, y) logits = MatMul(h, head)
}}"""
APPENDING = """
    flags = Cast<to = 6>(attention_mask)
    y, present_key, present_value = com.microsoft.MultiHeadAttention
        <num_heads = 1, unidirectional = 1>(q, k, v, "", flags, "", past_key, past_value)"""
IN_PLACE = """
    one = Constant<value_ints = [1]>() counts = ReduceSum<keepdims = 0>(attention_mask, one)
    ends = Sub(counts, one) last = Cast<to = 6>(ends)
    width = Shape<start = 1>(attention_mask) total = Cast<to = 6>(width)
    y, present_key, present_value = com.microsoft.GroupQueryAttention
        <num_heads = 1, kv_num_heads = 1>(q, k, v, past_key, past_value, last, total)"""
PROMPTS = [[3, 9, 4, 1], [7], [2, 2, 8]]


def decoder(attention):
    rng = np.random.default_rng(0)
    shapes = {"embedding": (20, 16), "positions": (12, 16), "head": (16, 20)}
    shapes |= dict.fromkeys(("wq", "wk", "wv"), (16, 16))
    weights = {name: rng.normal(0, 0.5, shape).astype("f") for name, shape in shapes.items()}
    return parse(HEADER.format(attention=attention, size="head_size"), **weights)


def without_a_cache(runtime, prompt, count):
    """onnxruntime's likeliest tokens, from the whole text each time."""
    text, empty = list(prompt), np.zeros((1, 1, 0, 16), "f")
    for _ in range(count):
        ids = np.array([text])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        feeds |= {
            "position_ids": np.arange(len(text))[None],
            "past_key": empty,
            "past_value": empty,
        }
        text.append(int(runtime.run(None, feeds)[0][0, -1].argmax()))
    return text[len(prompt) :]


@contextlib.contextmanager
def compilations():
    """The names of the functions that are compiled in the block."""
    names = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="module", params=[APPENDING, IN_PLACE], ids=["appending", "in place"])
def loaded(request):
    source = decoder(request.param)
    model = load_onnx(source).compile()
    return (model, *model.init()), session(source)


def test_prompts_of_any_length_give_onnxruntimes_tokens_from_one_program(loaded):
    arguments, runtime = loaded
    expected = [without_a_cache(runtime, prompt, 7) for prompt in PROMPTS]
    assert generate(*arguments, PROMPTS, 2, cache_length=11) == [row[:2] for row in expected]
    with compilations() as names:
        assert generate(*arguments, PROMPTS, 7) == expected
        assert names == []
        jax.jit(lambda: 0)()
        assert names

    stop = expected[0][2]
    cut = [row[: row.index(stop) + 1] if stop in row else row for row in expected]
    assert generate(*arguments, PROMPTS, 7, stop=stop) == cut


@pytest.mark.slow
def test_sampling_follows_its_key_and_top_k(loaded):
    def sample(seed, **options):
        return generate(*loaded[0], PROMPTS, 7, temperature=9, key=jax.random.key(seed), **options)

    assert sample(0) == sample(0) != sample(1)
    assert sample(0, top_k=1) == generate(*loaded[0], PROMPTS, 7)


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([3, 9], {}, "list of non-empty lists"),
        ([[3], []], {}, "list of non-empty lists"),
        (PROMPTS, {"cache_length": 10}, "cache_length is 10, but 11 tokens"),
        (PROMPTS, {"temperature": 1}, "needs key="),
        ([[3, 9, 4, 99], [7], [2]], {}, "logits of new token 0 are NaN"),
    ],
)
def test_bad_arguments_are_named(loaded, prompts, options, cause):
    with pytest.raises(ValueError, match=cause):
        generate(*loaded[0], prompts, 7, **options)


def test_a_model_that_is_no_decoder_is_refused():
    model = load_onnx(
        parse("g (int64[B, S] input_ids, float[1] z) => (y) { y = Abs(z) }")
    ).compile()
    with pytest.raises(ValueError, match="no input 'position_ids'; has the unknown input 'z'"):
        generate(model, {}, {}, PROMPTS, 1)
    with pytest.raises(TypeError, match=r"expected the result of g\.compile"):
        generate(model.graph, {}, {}, PROMPTS, 1)
