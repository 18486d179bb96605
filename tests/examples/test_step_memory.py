"""A training step of Llama-3.2-1B's shape fits an H100 with room to spare."""

import dataclasses

import pytest

from benchmarks import step_memory


@pytest.mark.slow
def test_one_layer_takes_far_less_than_its_attention_scores():
    config = dataclasses.replace(step_memory.LLAMA_1B, num_hidden_layers=1, vocab_size=256)
    scores = 32 * 8192**2 * 4 / 1e9
    assert 0.1 < step_memory.temporaries("checkpoint", 8192, config=config) < scores / 4


@pytest.mark.full
@pytest.mark.parametrize(
    ("variant", "tokens", "gigabytes"),
    [("checkpoint", 8192, 7), ("as it is", 8192, 22), ("checkpoint", 32768, 20)],
)
def test_temporaries(variant, tokens, gigabytes):
    assert 1 < step_memory.temporaries(variant, tokens) <= gigabytes
