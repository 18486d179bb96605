"""Tiny models of each family, from transformers' own folders and back, against transformers."""

import dataclasses

import jax
import lm.files
import numpy as np
import peft
import pytest
import torch
import train_lm
import transformers
from lm import llama
from safetensors.numpy import save_file

from tests.graph.helpers import assert_close

from .language_models import (
    RECORDS,
    TINY,
    logits,
    save_tiny_model,
    tiny_model,
    tiny_weights,
    write_records,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised")]

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,  # Of four pairs, one is kept and one in the ramp.
}
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
FAMILIES = {
    "llama 3": ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "pad_token_id": 1}),
    "qwen2": ("qwen2", WINDOW | {"num_hidden_layers": 2, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 12}),
}
SHAPE = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": [256, 3],
}


@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_gradients(name, tmp_path):
    family, settings = FAMILIES[name]
    config = transformers.AutoConfig.for_model(family, **SHAPE | settings)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    theirs.save_pretrained(tmp_path, max_shard_size="30KB")
    tiny_model().tokenizer.save_pretrained(tmp_path)
    ids = np.random.default_rng(0).integers(0, 9, (2, 20))
    expected = theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss
    expected.backward()

    pretrained, weights = lm.files.load(str(tmp_path))
    model = llama.loss_graph(pretrained.config).compile()
    inputs = ids[:, :-1], ids[:, 1:], np.float32(38)
    step = jax.jit(jax.value_and_grad(lambda params: model.apply(params, {}, *inputs)[0]))
    loss, gradients = step(model.load(weights)[0])
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    assert_close(gradients, {name: x.grad.numpy() for name, x in theirs.named_parameters()}, 2e-5)

    # Over its own shards, which transformers must not prefer.
    pretrained.save(tmp_path, {name: 2 * np.asarray(x) for name, x in weights.items()})
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for weight in theirs.parameters():
        weight.data *= 2
    assert type(saved) is type(theirs)
    assert torch.equal(saved(torch.tensor(ids)).logits, theirs(torch.tensor(ids)).logits)


@pytest.mark.parametrize("head", ["equal", "different", "alone"])
def test_a_stored_head_counts_as_it_does_in_transformers(head, tmp_path):
    save_tiny_model(tmp_path)
    weights = dict(tiny_weights(TINY))
    weights[lm.files.HEAD] = weights[lm.files.EMBEDDING] * (-1 if head == "different" else 1)
    if head == "alone":
        del weights[lm.files.EMBEDDING]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    pretrained, loaded = lm.files.load(str(tmp_path))
    assert (lm.files.HEAD in loaded) == (head == "different")
    ids = np.int32([[5, 9, 2]])
    ours = logits(pretrained.config, loaded, ids)[:, -1]
    pretrained.save(tmp_path / "out", loaded)
    for folder in tmp_path, tmp_path / "out":
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(ids))
        assert_close(ours, theirs.logits[:, -1].detach().numpy(), 1e-5)


@pytest.mark.parametrize("targets", ["_proj", r"layers\.1\..*[qn]_proj"])
def test_peft_loads_the_adapter_and_gives_the_merged_logits(targets, tmp_path):
    config = dataclasses.replace(TINY, num_hidden_layers=2)
    lm.files.untrained(config).save(base := tmp_path / "base", tiny_weights(config))
    data, out = write_records(tmp_path / "data.jsonl", RECORDS[:2]), tmp_path / "out"
    flags = ["--lora=3", f"--lora-targets={targets}", "--steps=6", "--learning-rate=0.1"]
    train_lm.main(
        [f"--model={base}", f"--data={data}", f"--output={out}", "--sample-length=0", *flags]
    )
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter")
    before, merged = map(transformers.AutoModelForCausalLM.from_pretrained, (base, out))
    ids = torch.tensor([[5, 9, 2, 7]])
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)
    assert (merged(ids).logits - before(ids).logits).abs().max() > 0.1
