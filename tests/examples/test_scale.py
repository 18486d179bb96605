"""A training step of Llama-3-8B's shape fits on 2 by 4 H100s, as plain `lax.scan` does."""

import jax
import numpy as np
import pytest

import graph
from benchmarks import scale
from examples.lm import llama, parallel
from tests.support.closeness import assert_close
from tests.support.layers import random_checkpoint

pytestmark = pytest.mark.full


def test_the_rival_computes_the_same_loss():
    config = llama.Config(32, 16, 32, 2, 4, 2, 4, tie_word_embeddings=False)
    model = graph.scan_layers(llama.loss_graph(config, "bfloat16"), llama.LAYERS).compile()
    params, _ = model.load(random_checkpoint(model))
    tokens, labels = np.random.default_rng(0).integers(0, 32, (2, 4, 6), np.int32)
    plain = jax.jit(scale.plain_loss(config, parallel.make_mesh(2, 2)))
    ours, _ = model.apply(params, {}, tokens, labels, np.float32(tokens.size))
    assert_close(plain(params, tokens, labels), ours, 5e-3)


def test_memory_at_full_size():
    plain = scale.measure("plain lax.scan")
    for variant in "scan_layers", "scan_layers, explicit axes":
        ours = scale.measure(variant)
        assert ours.temporaries <= 1.15 * plain.temporaries
        assert 12 < ours.total < 40  # The weights and the moments alone take 12.
