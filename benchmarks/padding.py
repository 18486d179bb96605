"""What `graph.skip_padding` saves in whole models.

    python -m benchmarks.padding step [--plot docs/padding.svg]   times SmolLM2-135M on the CPU
    python -m benchmarks.padding minilm    times all-MiniLM-L6-v2 beside onnxruntime
    python -m benchmarks.padding h100      counts Llama-3.2-1B, compiled for absent H100s

A step is the loss, its gradients and AdamW. This needs the `test` extra and no GPU.
"""

import argparse
import functools
import warnings
from collections.abc import Callable

import jax
import numpy as np
import optax
from huggingface_hub import hf_hub_download

import graph
from examples.lm import llama
from tests import support
from tests.support import cost_model

from . import rivals, timing
from .runtime import against_onnxruntime
from .step_memory import LLAMA_1B

SMOLLM2 = llama.Config(49152, 576, 1536, 30, 9, 3, 64)
LAYERS = r"layers\.\d+"
OPTIMISER = optax.adamw(1e-4)
Loss = Callable[[optax.Params, jax.Array, jax.Array], jax.Array]


def lengths(batch: int, length: int, padding: float) -> np.ndarray:
    """Ragged lengths that leave this share of the batch as padding."""
    spread = np.linspace(-1, 1, batch) * min(padding, 1 - padding) * 0.9
    return np.round((1 - padding + spread) * length).astype(int)[:, None]


def loss_of(config: llama.Config, dtype: str, skip: bool, checkpoint: bool) -> Loss:
    g = llama.loss_graph(config, dtype)
    g = graph.skip_padding(g, g.tensor("labels") != rivals.IGNORE) if skip else g
    model = (graph.checkpoint(g, LAYERS) if checkpoint else g).compile()

    def loss(params: optax.Params, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        count = (labels != rivals.IGNORE).sum(dtype="float32")
        return model.apply(params, {}, tokens, labels, count, training=True)[0]

    return loss


def step(loss: Loss, params: optax.Params, state: optax.OptState, *batch: jax.Array) -> tuple:
    value, gradients = jax.value_and_grad(loss)(params, *batch)
    updates, state = OPTIMISER.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, value


def time_steps(args: argparse.Namespace) -> None:
    config, shape = llama.Config() if args.small else SMOLLM2, (16, 256)
    ours = functools.partial(loss_of, config, "float32")
    losses = {
        "plain JAX": functools.partial(rivals.llama_loss, config, lambda layer: layer),
        "plain JAX, checkpointed": functools.partial(rivals.llama_loss, config, jax.checkpoint),
        "graph": ours(skip=False, checkpoint=False),
        "graph, checkpointed": ours(skip=False, checkpoint=True),
        "skip_padding": ours(skip=True, checkpoint=False),
        "skip_padding, checkpointed": ours(skip=True, checkpoint=True),
    }
    params, _ = llama.loss_graph(config).compile().init(jax.random.key(0))
    state = OPTIMISER.init(params)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=shape, dtype=np.int32)
    programs = {
        name: jax.jit(functools.partial(step, loss)).lower(params, state, tokens, tokens).compile()
        for name, loss in losses.items()
    }
    curves: dict[str, list[float]] = {name: [] for name in programs}
    for share in args.padding:
        labels = np.where(np.arange(shape[1]) < lengths(*shape, share), tokens[::-1], rivals.IGNORE)
        values: dict[str, float] = {}

        def run(name: str, labels: np.ndarray = labels, values: dict[str, float] = values) -> None:
            values[name] = float(
                jax.block_until_ready(programs[name](params, state, tokens, labels))[2]
            )

        # A compiled step that takes seconds needs no warming up.
        calls = {name: timing.Call(functools.partial(run, name), tuple) for name in programs}
        seconds = timing.take_turns(calls, args.rounds, warm_up=False)
        np.testing.assert_allclose(list(values.values()), values["plain JAX"], rtol=1e-4)
        print(timing.table(f"{share:.0%} padding", seconds, "graph"), flush=True)
        for name, taken in seconds.items():
            curves[name].append(taken)
    if args.plot:
        plot(args.padding, curves, args.plot)


def plot(shares: list[float], curves: dict[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (name, seconds) in enumerate(curves.items()):
        colour, line = ("grey", "C1", "C0")[index // 2], "--" if index % 2 else "-"
        axes.plot(100 * np.array(shares), seconds, line, color=colour, marker="o", label=name)
    axes.set(xlabel="padding, % of 16 × 256 tokens", ylabel="seconds a step", ylim=0)
    axes.set_title("Training SmolLM2-135M on two CPU cores")
    axes.legend(loc="lower left", ncols=2, fontsize="small")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def time_minilm(args: argparse.Namespace) -> None:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (16, 128))
    for share in args.padding:
        mask = (np.arange(128) < lengths(16, 128, share)).astype(ids.dtype)
        feeds = {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * ids}
        print(f"MiniLM, 16 × 128 tokens, {share:.0%} padding")
        against_onnxruntime(path, feeds, rounds=21, mask="attention_mask")


def compiled_for_h100s(
    skip: bool, shape: tuple[int, int], mesh_shape: tuple[int, int], config: llama.Config = LLAMA_1B
) -> support.Program:
    """A checkpointed step in bfloat16. On a mesh, both axes split the batch and the weights."""
    params, _ = jax.eval_shape(llama.loss_graph(config).compile().init, jax.random.key(0))
    rows = jax.ShapeDtypeStruct(shape, "int32")
    arguments = params, jax.eval_shape(OPTIMISER.init, params), rows, rows
    if mesh_shape != (1, 1):
        mesh = support.gpu_mesh(data=mesh_shape[0], model=mesh_shape[1])

        def split(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            spec = jax.P(("data", "model")) if x.ndim == 2 else jax.P()
            return x.update(sharding=jax.NamedSharding(mesh, spec))

        arguments = jax.tree.map(split, arguments)
    loss = loss_of(config, "bfloat16", skip, checkpoint=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attention uses XLA")
        return support.compile_for_gpu(
            functools.partial(step, loss), *arguments, donate_argnums=(0, 1)
        )


def count(args: argparse.Namespace) -> None:
    print("| H100s | tokens | graph | GB | matmul TFLOP outside attention, by padding |")
    for mesh, shape in ((1, 1), (1, 32768)), ((2, 4), (8, 4096)):
        for skip in False, True:
            program = compiled_for_h100s(skip, shape, mesh)
            rows = shape[0] * shape[1] // (mesh[0] * mesh[1])
            kept = [round(rows * (1 - share)) for share in args.padding]
            flops = [cost_model.costs(program, n, without="attention_").flops / 1e12 for n in kept]
            name, size = "skip_padding" if skip else "as it is", program.memory.temp_size_in_bytes
            figures = ", ".join(f"{x:.1f}" for x in flops)
            print(f"| {mesh} | {shape} | {name} | {size / 1e9:.1f} | {figures} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    commands = {"step": time_steps, "minilm": time_minilm, "h100": count}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("--padding", type=float, nargs="+", default=[0, 0.25, 0.5, 0.75])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--small", action="store_true", help="rehearse `step` on a tiny model")
    args = parser.parse_args(argv)
    commands[args.command](args)


if __name__ == "__main__":
    main()
