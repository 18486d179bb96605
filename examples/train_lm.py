"""Trains a Llama-style language model, built from the Op IR, on all the devices there are.

With no arguments, it trains a small model on Python's own manual:

    python examples/train_lm.py

To fine-tune a real one on lines of {"prompt": ..., "answer": ...}, and save it:

    python examples/train_lm.py --model HuggingFaceTB/SmolLM2-135M --data pairs.jsonl

For several hosts, run the same command on each, with its own --process-id:

    python examples/train_lm.py --coordinator HOST0:1234 --processes 2 --process-id 0
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import llama
import lm_data
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import trange

from graph import Model

Params = dict[str, jax.Array]
REPLICATED, BY_ROWS = PartitionSpec(), PartitionSpec("data")


def make_step(model: Model, optimiser: optax.GradientTransformation, mesh: Mesh) -> Callable:
    """One training step, in which each device takes its own rows of the batch."""

    @jax.shard_map(mesh=mesh, in_specs=(REPLICATED, BY_ROWS), out_specs=REPLICATED)
    def mean_loss(params: Params, batch: lm_data.Batch) -> jax.Array:
        # Devices hold different numbers of answer tokens, so all divide by the total.
        count = jax.lax.psum((batch.labels != lm_data.IGNORE).sum(dtype="float32"), "data")
        share, _ = model.apply(params, {}, batch.tokens, batch.labels, count, training=True)
        return jax.lax.psum(share, "data")

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Params, optimiser_state: optax.OptState, batch: lm_data.Batch) -> tuple:
        loss, gradients = jax.value_and_grad(mean_loss)(params, batch)
        updates, optimiser_state = optimiser.update(gradients, optimiser_state, params)
        return optax.apply_updates(params, updates), optimiser_state, loss

    return step


def make_optimiser(learning_rate: float, steps: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(
        learning_rate / 10, learning_rate, steps // 10, steps, learning_rate / 10
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))


def train(
    model: Model, params: Params, batches: Iterator[lm_data.Batch], steps: int, learning_rate: float
) -> tuple[Params, list[float]]:
    """The trained weights, on this host's first device, and each step's loss."""
    mesh = Mesh(jax.devices(), ("data",))

    def spread(tree, spec: PartitionSpec):
        """Every host holds all of `tree`, and gives its own devices their part."""
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, np.array(x).__getitem__), tree
        )

    optimiser = make_optimiser(learning_rate, steps)
    step, params = make_step(model, optimiser, mesh), spread(params, REPLICATED)
    state = jax.jit(optimiser.init, out_shardings=NamedSharding(mesh, REPLICATED))(params)
    losses, is_first_host = [], jax.process_index() == 0
    for number in (progress := trange(1, steps + 1, unit="step", disable=not is_first_host)):
        params, state, loss = step(params, state, spread(next(batches), BY_ROWS))
        losses.append(float(loss))
        if not math.isfinite(losses[-1]):
            sys.exit(f"The loss is {losses[-1]} at step {number}; try a lower --learning-rate.")
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        if is_first_host and (number in (1, steps) or number % max(steps // 10, 1) == 0):
            progress.write(f"step {number:4}  loss {losses[-1]:.4f}")
    return {name: weight.addressable_data(0) for name, weight in params.items()}, losses


def sample(model: Model, params: Params, prompt: list[int], count: int, end: int) -> list[int]:
    """`prompt` and up to `count` more tokens. The buffer has one size, so this compiles once."""
    rng, tokens = np.random.default_rng(0), list(prompt)
    for _ in range(count):
        buffer = np.pad(tokens, (0, len(prompt) + count - len(tokens)))[None]
        logits, _ = model.apply(params, {}, buffer, len(tokens) - 1)
        scores = np.asarray(logits, np.float32)[0] / 0.6  # The temperature.
        tokens.append(int(np.argmax(scores + rng.gumbel(size=scores.shape))))
        if tokens[-1] == end:
            break
    return tokens


def positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return value

    return number


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", help="a Llama-style checkpoint: a folder, or a name on the Hugging Face hub")
    add("--data", type=Path, help="a JSONL file of prompt and answer pairs")
    add("--output", type=Path, help="a folder to save in (default with --model: finetuned)")
    add("--implementation", choices=["mosaic_gpu", "interpret", "xla", "reference"])
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the activations")
    add("--steps", type=positive(int), help="default: 600, or 30 with --model")
    add(
        "--batch-size", type=positive(int), help="over all devices (default: 16, or 4 with --model)"
    )
    add("--learning-rate", type=positive(float), help="default: 6e-3, or 1e-4 with --model")
    add("--length", type=positive(int), help="tokens in a row (default: 96; for pairs, up to 1024)")
    add("--sample-length", type=int, help="tokens to sample (default: 80, or 24 with --model)")
    add("--seed", type=int, default=0)
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens, for several hosts")
    add("--processes", type=positive(int), help="how many hosts take part")
    add("--process-id", type=int, help="this host's number, from 0")
    given = parser.parse_args(argv)
    if len({x is None for x in (given.coordinator, given.processes, given.process_id)}) > 1:
        parser.error("--coordinator, --processes and --process-id go together")
    if given.model:
        parser.set_defaults(steps=30, learning_rate=1e-4, sample_length=24, output="finetuned")
    else:
        parser.set_defaults(steps=600, learning_rate=6e-3, sample_length=80)
    parser.set_defaults(length=1024 if given.data else 96)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> list[float]:
    args = parse_arguments(argv)
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator, args.processes, args.process_id, cluster_detection_method="deactivate"
        )
    devices = jax.device_count()
    batch_size = args.batch_size or devices * math.ceil((4 if args.model else 16) / devices)
    if batch_size % devices:
        sys.exit(f"error: --batch-size {batch_size} can't be split over {devices} devices.")
    try:  # Whatever can be wrong with the files shows before any training.
        pairs = lm_data.read_pairs(args.data) if args.data else None
        config, tokenizer, checkpoint = (
            llama.load(args.model) if args.model else (llama.Config(), lm_data.byte_tokenizer(), {})
        )
        if pairs:
            data = lm_data.encode_pairs(pairs, tokenizer, config.eos_token_id, args.length)
        else:
            data = lm_data.encode_text(lm_data.python_manual(), tokenizer, args.length)
        model = llama.loss_graph(config, args.dtype).compile(args.implementation)
        params, _ = model.load(checkpoint) if args.model else model.init(jax.random.key(args.seed))
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    size = sum(weight.size for weight in params.values())
    print(f"Training {size:,} parameters on {devices} × {jax.devices()[0].device_kind}")
    batches = lm_data.shuffled_batches(data, batch_size, args.seed)
    params, losses = train(model, params, batches, args.steps, args.learning_rate)

    if jax.process_index() == 0 and args.output:
        llama.save(args.output, config, tokenizer, params)
        print(f"Saved {args.output / 'model.safetensors'}")
    if jax.process_index() == 0 and args.sample_length > 0:
        prompt = tokenizer.encode(pairs[0].prompt if pairs else "The value of ").ids
        sampler = llama.next_token_graph(config, args.dtype).compile(args.implementation)
        end = config.eos_token_id
        tokens = sample(sampler, params, prompt or [end], args.sample_length, end)
        print(f"\n{tokenizer.decode(tokens)}")
    return losses


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # A sample can hold any character.
    main()
