"""What a step costs with `skip_padding`, counted from code that is compiled for H100s."""

import dataclasses

import pytest

from benchmarks import padding
from tests.support.cost_model import costs
from tests.support.tiers import full, slow


@pytest.mark.parametrize("mesh", [slow((1, 1)), full((2, 4))], ids=str)
def test_half_padding_halves_the_matmuls(mesh):
    config = dataclasses.replace(padding.LLAMA_1B, num_hidden_layers=1, vocab_size=256)
    program = padding.compiled_for_h100s(True, (8, 4096), mesh, config)
    rows = 8 * 4096 // (mesh[0] * mesh[1])
    whole, half = (costs(program, n, without="attention_").flops for n in (rows, rows // 2))
    forward = 2 * rows * 2048 * (2 * 2048 + 2 * 512 + 3 * 8192)
    assert 3 * forward <= whole <= 4 * forward  # Nothing is recomputed twice.
    assert half <= 0.55 * whole


@pytest.mark.full
def test_a_layer_keeps_only_its_input_and_its_gradients():
    def temporaries(layers):
        config = dataclasses.replace(padding.LLAMA_1B, num_hidden_layers=layers, vocab_size=256)
        return padding.compiled_for_h100s(
            True, (1, 32768), (1, 1), config
        ).memory.temp_size_in_bytes

    assert temporaries(4) - temporaries(2) <= 2 * (134e6 + 243e6)
