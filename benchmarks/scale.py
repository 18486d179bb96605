"""A training step of Llama-3-8B's shape on 2 by 4 absent H100s: its memory, and its compilation.

    python -m benchmarks.scale

The graph is that of examples/lm/llama.py in bfloat16, with float32 weights and AdamW, split for
FSDP over 2 devices and for tensor parallelism over 4. Its rival is the same model in plain JAX, as
one `lax.scan` with `jax.checkpoint`. This needs the `test` extra and no GPU. Neither has cuDNN's
attention, which compiles only on a GPU.
"""

import argparse
import dataclasses
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import graph
from examples.lm import llama, parallel
from tests import support

LLAMA_8B = llama.Config(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    tie_word_embeddings=False,
)
VARIANTS = "plain lax.scan", "scan_layers", "scan_layers, explicit axes"
Params = dict[str, Array]
Loss = Callable[[Params, Array, Array], Array]


class Cost(NamedTuple):
    """Of one device, in GB by XLA's memory analysis; and CPU seconds from tracing to a program."""

    temporaries: float
    total: float
    seconds: float


def plain_loss(config: llama.Config, mesh: Mesh) -> Loss:
    """Takes the stacked weights of the scanned graph."""
    by_rows, prefix = (
        NamedSharding(mesh, P("fsdp")),
        f"model.layers.0-{config.num_hidden_layers - 1}.",
    )

    def norm(x: Array, weight: Array) -> Array:
        wide = x.astype("float32")
        scale = lax.rsqrt((wide * wide).mean(-1, keepdims=True) + config.rms_norm_eps)
        return (wide * scale * weight).astype(x.dtype)

    def rotate(x: Array) -> Array:
        frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def layer(x: Array, weights: Params) -> tuple[Array, None]:
        def linear(x: Array, name: str) -> Array:
            return jnp.inner(x, weights[f"{name}_proj.weight"].astype(x.dtype))

        y = norm(x, weights["input_layernorm.weight"])
        q, k, v = (
            linear(y, f"self_attn.{name}").reshape(*x.shape[:2], -1, config.head_dim)
            for name in "qkv"
        )
        y = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += linear(lax.collapse(y, 2), "self_attn.o")
        y = norm(x, weights["post_attention_layernorm.weight"])
        x += linear(jax.nn.silu(linear(y, "mlp.gate")) * linear(y, "mlp.up"), "mlp.down")
        return lax.with_sharding_constraint(x, by_rows), None

    def loss(params: Params, tokens: Array, labels: Array) -> Array:
        layers = {x.removeprefix(prefix): params[x] for x in params if x.startswith(prefix)}
        x = params["model.embed_tokens.weight"][tokens].astype("bfloat16")
        x, _ = lax.scan(jax.checkpoint(layer, prevent_cse=False), x, layers)
        x = norm(x, params["model.norm.weight"])
        logits = jnp.inner(x, params["lm_head.weight"].astype(x.dtype)).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return loss


def measure(
    variant: str, config: llama.Config = LLAMA_8B, shape: tuple[int, int] = (8, 2048)
) -> Cost:
    """The weights and AdamW's state are donated."""
    axis_type = AxisType.Explicit if "explicit" in variant else AxisType.Auto
    mesh = support.gpu_mesh(axis_type, data=1, fsdp=2, tp=4)
    optimiser, started = optax.adamw(1e-4), time.process_time()
    g = graph.constrain(llama.loss_graph(config, "bfloat16"), llama.LAYERS, parallel.BY_ROWS)
    g = graph.checkpoint(g, llama.LAYERS)
    model = graph.scan_layers(g, llama.LAYERS).compile()
    building = time.process_time() - started

    def our_loss(params: Params, tokens: Array, labels: Array) -> Array:
        return model.apply(params, {}, tokens, labels, np.float32(tokens.size), training=True)[0]

    loss = plain_loss(config, mesh) if variant == "plain lax.scan" else our_loss

    def step(params: Params, state: optax.OptState, *batch: Array) -> tuple:
        updates, state = optimiser.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    def placed(x: jax.ShapeDtypeStruct, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    shardings = parallel.shardings(model, mesh)
    params, _ = jax.eval_shape(model.init, jax.random.key(0))
    state_shardings = parallel.optimiser_shardings(optimiser, params, shardings)
    state = jax.tree.map(placed, jax.eval_shape(optimiser.init, params), state_shardings)
    rows = jax.ShapeDtypeStruct(shape, "int32", sharding=NamedSharding(mesh, parallel.BY_ROWS))
    arguments = jax.tree.map(placed, params, shardings), state, rows, rows
    jax.clear_caches()
    started = time.process_time() - building * (loss is our_loss)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attention uses XLA")
        memory = support.compile_for_gpu(step, *arguments, donate_argnums=(0, 1)).memory
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    temporaries = memory.temp_size_in_bytes
    return Cost(temporaries / 1e9, (held + temporaries) / 1e9, time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 32])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    small = llama.Config(vocab_size=256, num_key_value_heads=4)
    measure("scan_layers", small, (8, 16))  # Starts the compilers.
    print("| layers | step | temporaries, GB | all that a device holds, GB | compiling, CPU s |")
    print("| --- | --- | --- | --- | --- |")
    for layers in args.layers:
        for variant in args.variants:
            cost = measure(variant, dataclasses.replace(LLAMA_8B, num_hidden_layers=layers))
            figures = " | ".join(f"{x:.1f}" for x in cost)
            print(f"| {layers} | {variant} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
