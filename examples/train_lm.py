"""Trains a language model, built from the Op IR, on all the devices there are.

With no arguments, it trains a small model on Python's own manual:

    python examples/train_lm.py

To fine-tune a Llama, Qwen2 or Qwen3 on lines of {"messages": [...]}, and save it:

    python examples/train_lm.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl

That is one pass over the file, unless --epochs asks for more.
It skips padding. Add --lora 16, --gradient-checkpointing and --pack to make it smaller and faster.

For several hosts, run the same command on each, with its own --process-id:

    python examples/train_lm.py --coordinator HOST0:1234 --processes 2 --process-id 0
"""

import argparse
import contextlib
import functools
import itertools
import math
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import lm.data
import lm.files
import lm.flags
import lm.folder
import lm.records
import lm.resume
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from lm import llama
from lm.data import Sequence
from lm.files import Adapter, Pretrained
from lm.resume import Snapshots, Tree
from lm.sampling import Sampler
from tqdm import tqdm

from graph import Graph, Model, checkpoint, lora, merge_lora, mixed_precision, skip_padding

Params = dict[str, jax.Array]
REPLICATED, BY_ROWS = PartitionSpec(), PartitionSpec("data")


def training_graph(config: llama.Config, args: argparse.Namespace) -> Graph:
    g = llama.loss_graph(config, args.dtype, args.pack)
    if args.data and args.skip_padding and not args.pack:
        # The pass also keeps what these rows attend to, which is their prompts.
        g = skip_padding(g, g.tensor("labels") != lm.data.IGNORE)
    if args.lora:
        g = lora(g, args.lora_targets, rank=args.lora)
    if args.mixed_precision:
        g = mixed_precision(g, "bfloat16")
    return checkpoint(g, r"layers\.\d+") if args.gradient_checkpointing else g


def make_step(model: Model, optimiser: optax.GradientTransformation, mesh: Mesh) -> Callable:
    """One training step, in which each device takes its own rows of the batch."""

    @jax.shard_map(mesh=mesh, in_specs=(REPLICATED, REPLICATED, BY_ROWS), out_specs=REPLICATED)
    def mean_loss(params: Params, frozen: Params, batch: lm.data.Rows) -> jax.Array:
        # Devices hold different numbers of answer tokens, so all divide by the total.
        count = jax.lax.psum((batch.labels != lm.data.IGNORE).sum(dtype="float32"), "data")
        tokens, labels, *segments = batch
        share, _ = model.apply(params, frozen, tokens, labels, count, *segments, training=True)
        return jax.lax.psum(share, "data")

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        params: Params,
        optimiser_state: optax.OptState,
        batch: lm.data.Rows,
        frozen: Params | None = None,
    ) -> tuple:
        loss, gradients = jax.value_and_grad(mean_loss)(params, frozen or {}, batch)
        updates, optimiser_state = optimiser.update(gradients, optimiser_state, params)
        return optax.apply_updates(params, updates), optimiser_state, loss

    return step


def make_optimiser(learning_rate: float, steps: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(
        learning_rate / 10, learning_rate, steps // 10, steps, learning_rate / 10
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))


def train(
    model: Model,
    params: Params,
    batches: Iterator[lm.data.Rows],
    steps: int,
    learning_rate: float,
    frozen: Params | None = None,
    snapshots: Snapshots | None = None,
) -> tuple[Params, list[float]]:
    """The trained weights, on this host's first device, and each step's loss."""
    mesh = Mesh(jax.devices(), ("data",))

    def spread(tree: Tree, spec: PartitionSpec) -> Tree:
        """Every host holds all of `tree`, and gives its own devices their part."""
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, np.array(x).__getitem__), tree
        )

    optimiser = make_optimiser(learning_rate, steps)
    step = make_step(model, optimiser, mesh)
    params, frozen = spread((params, frozen), REPLICATED)
    state = jax.jit(optimiser.init, out_shardings=NamedSharding(mesh, REPLICATED))(params)
    losses, is_first_host, done = [], jax.process_index() == 0, 0
    if snapshots:
        (params, state), done = snapshots.restore((params, state)), snapshots.step
    remaining = itertools.islice(enumerate(batches, 1), done, steps)
    progress = tqdm(remaining, initial=done, total=steps, unit="step", disable=not is_first_host)
    for number, batch in progress:
        params, state, loss = step(params, state, spread(batch, BY_ROWS), frozen)
        losses.append(float(loss))
        if not math.isfinite(losses[-1]):
            sys.exit(f"The loss is {losses[-1]} at step {number}; try a lower --learning-rate.")
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        if is_first_host and (number in (1, steps) or number % max(steps // 10, 1) == 0):
            progress.write(f"step {number:4}  loss {losses[-1]:.4f}")
        if snapshots:
            snapshots.save_if_due(number, (params, state))
    return {name: weight.addressable_data(0) for name, weight in params.items()}, losses


def open_snapshots(args: argparse.Namespace, stored: Params) -> Snapshots:
    """They carry on only a run that takes the same steps from the same `stored` weights."""
    names = "lora", "lora_targets", "pack", "length", "batch_size", "learning_rate", "steps"
    names += "seed", "dtype", "mixed_precision"
    settings = {f"--{name.replace('_', '-')}": str(getattr(args, name)) for name in names}
    settings["--data"] = str(args.data and zlib.crc32(args.data.read_bytes()))
    settings["--data"] += " as text" * args.plain_text
    # Not its name: a run may save over its own --model, and would then merge its adapters twice.
    settings["--model"] = str(sum(zlib.crc32(np.asarray(x).tobytes()) for x in stored.values()))
    return Snapshots(args.output / "snapshots", args.save_every, settings)


def count_steps(args: argparse.Namespace, rows: int) -> int:
    """One pass by default, but a run that resumes keeps the length that it started with."""
    started = lm.resume.find(args.output / "snapshots") if args.save_every else []
    if started and not args.epochs:
        return int(started[-1].settings["--steps"])
    return math.ceil((args.epochs or 1) * rows / args.batch_size)


def describe(args: argparse.Namespace, records: int, sequences: list[Sequence], rows: int) -> str:
    tokens = sum(len(x.tokens) for x in sequences)
    learnt = sum(len(x.labels) - x.labels.count(lm.data.IGNORE) for x in sequences)
    seen = args.steps * args.batch_size
    share = f"only {seen:,} of the {rows:,} rows" if seen < rows else f"{seen / rows:.2f} passes"
    return (
        f"{args.data}: {records:,} records, {rows:,} rows, {tokens:,} tokens, {learnt:,} in the "
        f"loss\n{args.steps:,} steps of {args.batch_size} rows: {share}"
    )


def base_model(args: argparse.Namespace) -> str | None:
    """Where PEFT will find the model that the adapter belongs to."""
    if not (folder := Path(args.model)).is_dir():
        return args.model
    if args.output.exists() and folder.samefile(args.output):
        print("warning: the adapter is for the model that this run replaces.", file=sys.stderr)
        return None
    return str(folder.resolve())


def save(
    args: argparse.Namespace, pretrained: Pretrained, weights: Params, adapter: Adapter | None
) -> None:
    folder = args.output
    try:
        try:
            pretrained.save(folder, weights, adapter, args.overwrite)
        except FileExistsError:
            print(f"warning: a model was put in {folder} during this run.", file=sys.stderr)
            pretrained.save(folder := lm.folder.unused(folder.resolve()), weights, adapter, False)
    except OSError as error:
        sys.exit(f"error: could not save in {folder}: {error}")
    print(f"Saved {folder / 'model.safetensors'}")
    if adapter:
        print(f"Saved the adapter alone in {folder / 'adapter'}")


def main(argv: list[str] | None = None) -> list[float]:
    args = lm.flags.parse(argv, __doc__)
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator, args.processes, args.process_id, cluster_detection_method="deactivate"
        )
    devices, is_first_host = jax.device_count(), jax.process_index() == 0
    args.batch_size = args.batch_size or devices * math.ceil((4 if args.model else 16) / devices)
    if args.batch_size % devices:
        sys.exit(f"error: --batch-size {args.batch_size} can't be split over {devices} devices.")
    try:  # Whatever can be wrong with the files shows before any training.
        records = lm.records.read(args.data, args.plain_text) if args.data else None
        pretrained, stored = (
            lm.files.load(args.model) if args.model else (lm.files.untrained(llama.Config()), {})
        )
        config, tokenizer, ends = pretrained.config, pretrained.tokenizer, pretrained.ends
        if records:
            sequences = lm.data.encode_records(args.data, records, tokenizer, ends, args.length)
            data = lm.data.to_rows(sequences, args.length if args.pack else None)
            args.steps = args.steps or count_steps(args, len(data.tokens))
            if "text" in next(iter(records.values())):
                prompt = sequences[0].tokens[:8]
            else:
                prompt, ends = sequences[0].prompt, [*ends, sequences[0].labels[-1]]
        else:
            data = lm.data.encode_text(
                lm.data.python_manual(), tokenizer.backend_tokenizer, args.length
            )
            prompt = tokenizer.encode("The value of ")
        g = training_graph(config, args)
        model = g.compile(args.implementation)
        key = jax.random.key(args.seed)
        params, frozen = jax.device_get(model.load(stored, key) if args.model else model.init(key))
        if args.output and is_first_host:
            size = sum(weight.nbytes for weight in (params | frozen).values())
            lm.folder.check(args.output, args.overwrite, size)
        base = base_model(args) if args.lora else None
        snapshots = open_snapshots(args, stored) if args.save_every else None
        del stored  # Or the first device would hold the weights twice.
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    if records:
        print(describe(args, len(records), sequences, len(data.tokens)))
    size = sum(weight.size for weight in params.values())
    print(f"Training {size:,} parameters on {devices} × {jax.devices()[0].device_kind}")
    if snapshots and snapshots.step:
        print(f"Resuming after step {snapshots.step}")
    batches = lm.data.shuffled_batches(data, args.batch_size, args.seed)
    with contextlib.closing(snapshots) if snapshots else contextlib.nullcontext():
        params, losses = train(
            model, params, batches, args.steps, args.learning_rate, frozen, snapshots
        )

    adapter = Adapter(params, base) if args.lora else None
    if args.lora:
        params, _ = merge_lora(g, params, frozen)
    if is_first_host and args.output:
        save(args, pretrained, params, adapter)
    if is_first_host and args.sample_length > 0:
        sampler = Sampler(config, len(prompt) + args.sample_length, args.dtype, args.implementation)
        print(f"\n{tokenizer.decode(sampler(params, prompt, ends, args.temperature))}")
    return losses


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # A sample can hold any character.
    main()
