"""The flags of `train_lm.py`, and their defaults."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from .sampling import TEMPERATURE


def positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return value

    return number


def parse(argv: list[str] | None, description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", help="a Llama, Qwen2 or Qwen3: a folder, or a name on the Hugging Face hub")
    add("--data", type=Path, help="conversations, pairs or texts in JSON Lines or JSON; or text")
    add("--plain-text", action="store_true", help="learn --data as text, whatever it looks like")
    add("--pack", action="store_true", help="put several records of --data in each row")
    add("--output", type=Path, help="a folder to save in (default with --model: finetuned)")
    add("--overwrite", action="store_true", help="replace a model that is saved in --output")
    add("--implementation", choices=["mosaic_gpu", "interpret", "xla", "reference"])
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the activations")
    add("--mixed-precision", action="store_true", help="products in bfloat16, the rest in float32")
    add("--no-skip-padding", dest="skip_padding", action="store_false", help="compute padding too")
    add("--gradient-checkpointing", action="store_true", help="recompute each layer's activations")
    add(
        "--grad-tolerance",
        type=float,
        help="let the head's gradient skip unlikely classes, to this error (default: exact)",
    )
    add("--fsdp", type=positive(int), default=1, help="devices that share each weight and moment")
    add("--tp", type=positive(int), default=1, help="devices that share each matmul")
    add("--lora", type=positive(int), metavar="RANK", help="train only adapters of this rank")
    add("--lora-targets", metavar="REGEX", help="default: _proj, which is all")
    duration = parser.add_mutually_exclusive_group().add_argument
    duration("--epochs", type=positive(float), help="passes over --data (default: 1)")
    duration("--steps", type=positive(int), help="default without --data: 600, or 30 with --model")
    add(
        "--batch-size", type=positive(int), help="over all devices (default: 16, or 4 with --model)"
    )
    add("--learning-rate", type=positive(float), help="default: 6e-3; --model 1e-4; --lora 1e-3")
    add("--length", type=positive(int), help="tokens in a row (default: 96; with --data, 1024)")
    add("--sample-length", type=int, help="tokens to sample (default: 80, or 24 with --model)")
    add("--temperature", type=float, default=TEMPERATURE, help="of the sample; 0 is greedy")
    add("--save-every", type=positive(int), metavar="STEPS", help="the same command then resumes")
    add("--seed", type=int, default=0)
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens, for several hosts")
    add("--processes", type=positive(int), help="how many hosts take part")
    add("--process-id", type=int, help="this host's number, from 0")
    given = parser.parse_args(argv)
    if len({x is None for x in (given.coordinator, given.processes, given.process_id)}) > 1:
        parser.error("--coordinator, --processes and --process-id go together")
    saves = given.output or given.model
    for flag, is_given, needed, is_there in (
        ("--lora", given.lora, "--model", given.model),
        ("--lora-targets", given.lora_targets, "--lora", given.lora),
        ("--pack", given.pack, "--data", given.data),
        ("--plain-text", given.plain_text, "--data", given.data),
        ("--epochs", given.epochs, "--data", given.data),
        ("--save-every", given.save_every, "--output", saves),
        ("--overwrite", given.overwrite, "--output", saves),
    ):
        if is_given and not is_there:
            parser.error(f"{flag} needs {needed}")
    if not 0 <= given.temperature < math.inf:
        parser.error(f"--temperature must be 0 or more, got {given.temperature}")
    if given.model:
        parser.set_defaults(steps=30, learning_rate=1e-4, sample_length=24, output="finetuned")
    else:
        parser.set_defaults(steps=600, learning_rate=6e-3, sample_length=80)
    if given.lora:
        parser.set_defaults(learning_rate=1e-3, lora_targets="_proj")
    if given.data:
        parser.set_defaults(steps=None)  # It follows from the number of rows.
    parser.set_defaults(length=1024 if given.data else 96)
    return parser.parse_args(argv)
