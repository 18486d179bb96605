"""What the example saves is a checkpoint that transformers reads, with the same logits."""

import llama
import lm_data
import numpy as np
import torch
from transformers import LlamaForCausalLM

from tests.graph.helpers import assert_close, normal


def test_transformers_gives_the_same_logits_from_a_saved_folder(tmp_path):
    config = llama.Config(hidden_size=16, head_dim=8, rope_theta=50.0, tie_word_embeddings=False)
    model = llama.next_token_graph(config).compile()
    weights = enumerate(model.weights.items())
    params = {name: normal(*weight.shape, seed=seed) / 2 for seed, (name, weight) in weights}
    llama.save(tmp_path, config, lm_data.byte_tokenizer(), params)
    assert llama.load(str(tmp_path))[0] == config
    tokens = np.array([[3, 1, 4, 1, 5, 9], [2, 7, 1, 8, 2, 8]])
    expected = LlamaForCausalLM.from_pretrained(tmp_path)(torch.tensor(tokens)).logits[:, 4]
    assert_close(model.apply(params, {}, tokens, 4)[0], expected.detach().numpy(), 1e-4)
