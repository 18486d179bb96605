"""A tiny Llama, as onnxruntime-genai's model builder writes it in 4 bits."""

import runpy
import sys
from unittest import mock

import jax
import numpy as np
import onnxruntime_genai
import optax
import pytest
import tokenizers
import torch
import transformers

from graph import generate, load_onnx, lora
from tests.graph.test_generation import compilations

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WORDS = 96
PROMPTS = [[5, 17, 3, 60, 41], [8, 33, 70]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source, built, cache = map(tmp_path_factory.mktemp, ("source", "built", "cache"))
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        initializer_range=0.2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(source)
    words = tokenizers.models.WordLevel({str(i): i for i in range(WORDS)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(source)
    # By default onnxruntime would round the activations to 8 bits, which changes close calls.
    options = "--extra_options", "hf_token=false", "accuracy_level=1"
    command = ["builder", "-i", source, "-o", built, "-c", cache, "-p", "int4", "-e", "cpu"]
    with mock.patch.object(sys, "argv", [*map(str, command), *options]):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    return built


def onnxruntime_tokens(folder, prompt, count):
    model = onnxruntime_genai.Model(str(folder))
    settings, length = onnxruntime_genai.GeneratorParams(model), len(prompt) + count
    settings.set_search_options(do_sample=False, max_length=length)
    generator = onnxruntime_genai.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].tolist()


def test_it_generates_onnxruntimes_tokens_and_compiles_once_after_the_prompt(folder):
    graph = load_onnx(folder / "model.onnx")
    assert {"MatMulNBits", "GroupQueryAttention"} <= {node.op.kind for node in graph.nodes}
    model = graph.compile()
    params, state = model.init()
    generate(model, params, state, PROMPTS, 1, cache_length=20)
    with compilations() as names:
        tokens = generate(model, params, state, PROMPTS, 12, cache_length=20)
    assert len(names) == 1
    assert tokens == [onnxruntime_tokens(folder, prompt, 12) for prompt in PROMPTS]


def test_its_loss_falls_under_lora(folder):
    model = lora(load_onnx(folder / "model.onnx"), "proj", rank=4).compile()
    params, state = model.init(jax.random.key(0))
    assert params and all("lora" in name for name in params)
    ids = np.random.default_rng(0).integers(0, WORDS, (2, 12))
    feeds = dict.fromkeys(model.input_names, np.zeros((2, 2, 0, 16), np.float32))
    feeds |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    optimiser = optax.adam(0.02)

    def loss_of(params):
        (logits, *_), _ = model.apply(params, state, feeds)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

    @jax.jit
    def step(params, moments):
        loss, gradients = jax.value_and_grad(loss_of)(params)
        updates, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(params, updates), moments, loss

    moments, losses = optimiser.init(params), []
    for _ in range(30):
        params, moments, loss = step(params, moments)
        losses.append(float(loss))
    assert losses[-1] < 0.2 * losses[0]
