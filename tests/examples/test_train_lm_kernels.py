"""`examples/train_lm.py` with the kernels in it: compiled for H100s, and trained through PTX."""

import itertools
from functools import partial

import jax
import lm.data
import numpy as np
import optax
import pytest
import train_lm
from jax.sharding import NamedSharding, PartitionSpec
from lm import llama
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import pallas_ops
from graph import Graph
from tests import support
from tests.support.closeness import assert_close
from tests.support.tiers import full, slow

from .language_models import tiny_weights

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}


@pytest.mark.parametrize(("devices", "layers"), [slow(8, 1), full(1, 30), full(8, 30)])
def test_the_step_of_smollm2_compiles_with_the_kernels(devices, layers):
    """The real model has 30 layers. No implementation is named, as a user would name none."""
    config = llama.Config(**SMOLLM2_135M, num_hidden_layers=layers)
    model, mesh = llama.loss_graph(config, "bfloat16").compile(), support.gpu_mesh(data=devices)
    optimiser = train_lm.make_optimiser(1e-4, 30)
    params, _ = jax.eval_shape(model.init, jax.random.key(0))
    tokens = jax.ShapeDtypeStruct((8 * devices, 1024), np.int32)

    def placed(tree, *axes):
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    program = support.compile_for_gpu(
        train_lm.make_step(model, optimiser, mesh),
        placed(params),
        placed(jax.eval_shape(optimiser.init, params)),
        placed(lm.data.Batch(tokens, tokens), "data"),
        donate_argnums=(0, 1),
    )
    names = {kernel.name for kernel in program.kernels}
    assert names >= {"silu_gate", "silu_gate_backward", "cross_entropy_and_grad"}
    assert not any(kernel.spill_bytes for kernel in program.kernels)
    assert "all-gather" not in program.hlo
    assert ("all-reduce" in program.hlo) == (devices > 1)
    assert program.memory.temp_size_in_bytes < layers * 1e9


def tiny_problem(rows, length):
    """A batch of real text in 2309 tokens, whose rows of logits are long and start unaligned."""
    text, vocab = lm.data.python_manual(), 2309
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator(
        [text], trainers.BpeTrainer(vocab_size=vocab, show_progress=False)
    )
    batch = next(lm.data.shuffled_batches(lm.data.encode_text(text, tokenizer, length), rows, 0))
    assert batch.labels.max() > 2048
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "num_hidden_layers": 1}
    config = llama.Config(vocab_size=vocab, **sizes)
    params = {
        name: x / 10 + name.endswith("norm.weight") for name, x in tiny_weights(config).items()
    }
    return config, params, batch


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_a_tiny_model_trains_through_executed_ptx_as_the_reference_does():
    (config, params, batch), steps = tiny_problem(4, 16), 4

    def train(implementation):
        model = llama.loss_graph(config).compile(implementation)
        return train_lm.train(model, params, itertools.repeat(batch), steps, 2e-2)[1]

    with support.executing_ptx() as runs:
        losses = train("mosaic_gpu")
    assert sum("cross_entropy" in run.kernel.name for run in runs) >= steps
    assert_close(np.array(losses), np.array(train("reference")), 1e-4)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("implementation", ["mosaic_gpu"], indirect=True)
def test_it_trains_on_shifted_logits_too(implementation):
    """At batch 1, the 64 rows that are kept are a slice that XLA would fuse into the kernel."""
    config, start, (tokens, _) = tiny_problem(1, 65)
    g, optimiser = Graph(), optax.adam(2e-2)
    hidden, head = llama.decoder(config, g.input("int32", tokens.shape))
    g.output(hidden @ head.T)

    def train(implementation, cross_entropy):
        model = g.compile(implementation)

        def loss(params):
            return cross_entropy(model.apply(params, {}, tokens)[0][:, :-1], tokens[:, 1:]).mean()

        @jax.jit
        def step(params, state):
            value, gradients = jax.value_and_grad(loss)(params)
            updates, state = optimiser.update(gradients, state)
            return optax.apply_updates(params, updates), state, value

        params, state, losses = start, optimiser.init(start), []
        for _ in range(4):
            params, state, value = step(params, state)
            losses.append(value)
        return np.array(losses)

    losses = train(implementation, partial(pallas_ops.cross_entropy, implementation=implementation))
    assert_close(losses, train("reference", optax.softmax_cross_entropy_with_integer_labels), 1e-4)
    assert losses[-1] < losses[0] - 0.5
