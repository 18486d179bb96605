"""The temporaries of a whole training step of Llama-3.2-1B's shape, compiled for an absent H100.

    python -m benchmarks.step_memory

The graph is that of examples/lm/llama.py in bfloat16, with float32 weights and AdamW. This needs
the `test` extra and no GPU. Attention takes its blockwise form, since cuDNN compiles only on a GPU.
"""

import argparse
import math
import warnings
from unittest import mock

import jax
import numpy as np
import optax

import graph
from examples.lm import llama
from graph.ops.attention import dispatch
from tests import support

from .rivals import plain_linear_cross_entropy

LLAMA_1B = llama.Config(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=64,
)
VARIANTS = "all scores", "as it is", "checkpoint"


def temporaries(
    variant: str, tokens: int, our_loss: bool = True, config: llama.Config = LLAMA_1B
) -> float:
    """In GB, by XLA's memory analysis. The weights and AdamW's state are donated."""
    if our_loss:
        g = llama.loss_graph(config, "bfloat16")
    else:
        g = graph.Graph()
        g.output(*llama.decoder(config, g.input("int32", ("batch", "length")), "bfloat16"))
    model = (graph.checkpoint(g) if variant == "checkpoint" else g).compile()
    optimiser = optax.adamw(1e-4)

    def loss(params: optax.Params, ids: jax.Array, labels: jax.Array) -> jax.Array:
        if our_loss:
            return model.apply(params, {}, ids, labels, np.float32(tokens), training=True)[0]
        (hidden, head), _ = model.apply(params, {}, ids, training=True)
        return plain_linear_cross_entropy(hidden[0], head.astype("bfloat16"), labels[0])

    def step(params: optax.Params, state: optax.OptState, *others: jax.Array) -> tuple:
        updates, state = optimiser.update(jax.grad(loss)(params, *others), state, params)
        return optax.apply_updates(params, updates), state

    params, _ = jax.eval_shape(model.init, jax.random.key(0))
    row = jax.ShapeDtypeStruct((1, tokens), "int32")
    arguments = params, jax.eval_shape(optimiser.init, params), row, row
    few = math.inf if variant == "all scores" else dispatch.FEW_SCORES
    with mock.patch.object(dispatch, "FEW_SCORES", few), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attention uses XLA")
        program = support.compile_for_gpu(step, *arguments, donate_argnums=(0, 1))
    return program.memory.temp_size_in_bytes / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 32768])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    print("| tokens | graph | with our loss, GB | with the full logits, GB |")
    print("| --- | --- | --- | --- |")
    for tokens in args.tokens:
        for variant in args.variants:
            ours, plain = (temporaries(variant, tokens, our_loss) for our_loss in (True, False))
            print(f"| {tokens:,} | {variant} | {ours:.1f} | {plain:.1f} |", flush=True)


if __name__ == "__main__":
    main()
