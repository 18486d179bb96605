"""Trains a language model, built from the Op IR, on all the devices there are.

With no arguments, it trains a small model on Python's own manual:

    python examples/train_lm.py

To fine-tune a Llama, Qwen2 or Qwen3 on lines of {"messages": [...]}, and save it:

    python examples/train_lm.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl

That is one pass over the file, unless --epochs asks for more.
It skips padding. Add --lora 16, --gradient-checkpointing and --pack to make it smaller and faster.

For a model that one device can't hold, --fsdp 4 splits each weight and its moments over 4 devices,
and --tp 2 splits each matmul over 2.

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
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import lm.data
import lm.files
import lm.flags
import lm.folder
import lm.parallel
import lm.records
import lm.resume
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from lm import llama
from lm.data import Sequence
from lm.files import Adapter, Pretrained
from lm.parallel import BY_ROWS
from lm.resume import Snapshots, Tree
from lm.sampling import Sampler
from tqdm import tqdm

from graph import (
    Graph,
    Model,
    checkpoint,
    constrain,
    lora,
    merge_lora,
    mixed_precision,
    scan_layers,
    skip_padding,
)

Params = dict[str, jax.Array]
REPLICATED = PartitionSpec()


def training_graph(config: llama.Config, args: argparse.Namespace) -> Graph:
    g = llama.loss_graph(config, args.dtype, args.pack, args.grad_tolerance)
    # Under tensor parallelism, skipping would gather the weights that --tp has split.
    if args.data and args.skip_padding and not args.pack and args.tp == 1:
        # The pass also keeps what these rows attend to, which is their prompts.
        g = skip_padding(g, g.tensor("labels") != lm.data.IGNORE)
    if args.fsdp * args.tp > 1:
        g = constrain(g, llama.LAYERS, BY_ROWS)
    if args.lora:
        g = lora(g, args.lora_targets, rank=args.lora)
    if args.mixed_precision:
        g = mixed_precision(g, "bfloat16")
    if args.gradient_checkpointing:
        g = checkpoint(g, llama.LAYERS)
    with contextlib.suppress(ValueError):  # It has one layer, or no two that are alike.
        g = scan_layers(g, llama.LAYERS)
    return g


def make_step(model: Model, optimiser: optax.GradientTransformation, mesh: Mesh) -> Callable:
    """One training step, in which each device takes its own rows of the batch."""

    def loss_of(params: Params, frozen: Params, batch: lm.data.Rows, count: jax.Array) -> jax.Array:
        tokens, labels, *segments = batch
        return model.apply(params, frozen, tokens, labels, count, *segments, training=True)[0]

    # With whole weights each device works alone, and needs nothing of XLA's partitioner.
    specs = REPLICATED, REPLICATED, PartitionSpec(mesh.axis_names), REPLICATED

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=REPLICATED)
    def summed_shares(*arguments: Params | lm.data.Rows | jax.Array) -> jax.Array:
        return jax.lax.psum(loss_of(*arguments), mesh.axis_names)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        params: Params,
        optimiser_state: optax.OptState,
        batch: lm.data.Rows,
        frozen: Params | None = None,
    ) -> tuple:
        # Devices hold different numbers of answer tokens, so all divide by the total.
        count = (batch.labels != lm.data.IGNORE).sum(dtype="float32")
        mean_loss = loss_of if lm.parallel.splits_weights(mesh) else summed_shares
        loss, gradients = jax.value_and_grad(mean_loss)(params, frozen or {}, batch, count)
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
    mesh: Mesh | None = None,
) -> tuple[Params, list[float]]:
    """The trained weights, split over `mesh` as `lm.parallel` says, and each step's loss."""
    mesh = mesh or lm.parallel.make_mesh()
    shardings = lm.parallel.shardings(model, mesh)
    params, frozen = (
        jax.device_put(x, {name: shardings[name] for name in x}) for x in (params, frozen or {})
    )

    def spread(rows: np.ndarray) -> jax.Array:
        """Every host holds the whole batch, and gives its own devices their rows."""
        sharding = NamedSharding(mesh, BY_ROWS)
        return jax.make_array_from_callback(rows.shape, sharding, rows.__getitem__)

    def on_each_dict(function: Callable[[Params], Params], tree: Tree) -> Tree:
        """The dicts are the weights and their moments."""
        parts, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, dict))
        return structure.unflatten(function(x) if isinstance(x, dict) else x for x in parts)

    optimiser = make_optimiser(learning_rate, steps)
    step = make_step(model, optimiser, mesh)
    placement = lm.parallel.optimiser_shardings(optimiser, params, shardings)
    state = jax.jit(optimiser.init, out_shardings=placement)(params)
    losses, is_first_host, done = [], jax.process_index() == 0, 0
    # A snapshot has a name for each layer, and resumes on any mesh.
    if snapshots and snapshots.step:
        layout = on_each_dict(model.unstack, (params, state))
        for name in model.stacks.keys() & params.keys():
            params[name].delete()
        del state
        params, state = on_each_dict(model.stack, snapshots.restore(layout))
        done = snapshots.step
    remaining = itertools.islice(enumerate(batches, 1), done, steps)
    progress = tqdm(remaining, initial=done, total=steps, unit="step", disable=not is_first_host)
    for number, batch in progress:
        params, state, loss = step(params, state, jax.tree.map(spread, batch), frozen)
        losses.append(float(loss))
        if not math.isfinite(losses[-1]):
            sys.exit(f"The loss is {losses[-1]} at step {number}; try a lower --learning-rate.")
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        if is_first_host and (number in (1, steps) or number % max(steps // 10, 1) == 0):
            progress.write(f"step {number:4}  loss {losses[-1]:.4f}")
        if snapshots and snapshots.is_due(number):
            snapshots.save_if_due(number, on_each_dict(model.unstack, (params, state)))
    return params, losses


def open_snapshots(args: argparse.Namespace, stored: Mapping[str, np.ndarray]) -> Snapshots:
    """They carry on only a run that takes the same steps from the same `stored` weights."""
    names = "lora", "lora_targets", "pack", "length", "batch_size", "learning_rate", "steps"
    names += "seed", "dtype", "mixed_precision", "grad_tolerance"
    settings = {f"--{name.replace('_', '-')}": str(getattr(args, name)) for name in names}
    settings["--data"] = str(args.data and zlib.crc32(args.data.read_bytes()))
    settings["--data"] += " as text" * args.plain_text
    # Not its name: a run may save over its own --model, and would then merge its adapters twice.
    settings["--model"] = str(sum(zlib.crc32(x.tobytes()) for x in stored.values()))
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
    args: argparse.Namespace,
    pretrained: Pretrained,
    weights: lm.files.Weights,
    adapter: Adapter | None,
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
    try:  # Whatever can be wrong with the flags or the files shows before any training.
        mesh, groups = lm.parallel.make_mesh(args.fsdp, args.tp), devices // args.tp
        args.batch_size = args.batch_size or groups * math.ceil((4 if args.model else 16) / groups)
        if args.batch_size % groups:
            raise ValueError(
                f"--batch-size {args.batch_size} can't be split over {groups} devices."
            )
        records = lm.records.read(args.data, args.plain_text) if args.data else None
        pretrained, stored = (
            lm.files.open_model(args.model)
            if args.model
            else (lm.files.untrained(llama.Config()), {})
        )
        config, tokenizer, ends = pretrained.config, pretrained.tokenizer, pretrained.ends
        lm.parallel.check(config, mesh)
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
        start = functools.partial(model.load, stored) if args.model else model.init
        key = jax.random.key(args.seed)
        params, frozen = start(key, shardings=lm.parallel.shardings(model, mesh))
        if args.output and is_first_host:
            size = sum(weight.nbytes for weight in (params | frozen).values())
            lm.folder.check(args.output, args.overwrite, size)
        base = base_model(args) if args.lora else None
        snapshots = open_snapshots(args, stored) if args.save_every else None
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
            model, params, batches, args.steps, args.learning_rate, frozen, snapshots, mesh
        )

    params = model.unstack(params)
    adapter = Adapter(lm.parallel.to_first_host(params), base) if args.lora else None
    if args.lora:
        frozen = model.unstack(frozen)
        params, _ = merge_lora(g, params, frozen)
    del frozen
    if args.output:
        weights = lm.parallel.to_first_host(params)
        if is_first_host:
            save(args, pretrained, weights, adapter)
    if not lm.parallel.splits_weights(mesh):
        params = {name: weight.addressable_data(0) for name, weight in params.items()}
    if args.sample_length > 0 and (is_first_host or lm.parallel.splits_weights(mesh)):
        sampler = Sampler(config, len(prompt) + args.sample_length, args.dtype, args.implementation)
        text = tokenizer.decode(sampler(params, prompt, ends, args.temperature))
        if is_first_host:
            print(f"\n{text}")
    return losses


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # A sample can hold any character.
    main()
