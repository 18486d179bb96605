"""Tiny models of each family, from transformers' own folders and back, against transformers."""

import jax
import llama
import lm_files
import numpy as np
import pytest
import torch
import transformers

from tests.graph.helpers import assert_close

from .language_models import tiny_model

pytestmark = pytest.mark.usefixtures("unoptimised")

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

    pretrained, weights = lm_files.load(str(tmp_path))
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
