"""Checks every op against its reference, then times it beside its rivals on the default device.

    python benchmarks/run.py [--only TEXT]

The rivals are optax, plain XLA, PyTorch if it is installed, and a copy of the first input, which
is the ceiling for memory-bound work. On a GPU the kernels' tile sizes are swept too. The
times go to benchmark.json and the ratios to benchmark.png. On a GPU, prefer `benchmarks.gpu`.
"""

import importlib.util
import json
import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, RawDescriptionHelpFormatter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TypedDict

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs some of the GPU.
sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import pallas_ops
from benchmarks import cases, driver, timing
from benchmarks.cases import Case
from benchmarks.driver import candidates, programs
from benchmarks.driver.candidates import Candidate, Prepared, Settings
from benchmarks.driver.worker import Job, Result

OUTPUTS = Path(__file__).parents[1] / "outputs"
ON_GPU = jax.default_backend() == "gpu"


class Comparison(TypedDict):
    title: str
    baseline: str
    seconds: dict[str, float]
    temporary_bytes: dict[str, int]


def optional(prepare: Candidate, settings: Settings, case: Case) -> Prepared:
    try:
        return prepare(settings, case)
    except Exception as error:  # `torch.compile` needs a C++ compiler, or Triton.
        return Prepared({"status": "skipped", "note": str(error).strip().partition("\n")[0]})


def measure(case: Case, sweep: bool) -> Iterator[Result]:
    chosen = candidates.in_jax(case)
    for variant in programs.one_at_a_time(case.sweep) if sweep else ():
        for name in case.ours:
            chosen[f"{name}, {programs.label(variant)}"] = partial(chosen[name], variant=variant)
    if importlib.util.find_spec("torch"):
        chosen |= {name: x for name, x in candidates.in_torch(case).items() if name != "Liger"}
    if "torch.compile" in chosen:
        chosen["torch.compile"] = partial(optional, chosen["torch.compile"])
    rounds = 21 if ON_GPU else case.cpu_rounds
    return candidates.measure(Settings(ON_GPU, host_clock=True), case, chosen, rounds)


def measure_scaling(rows: int, vocab: int, dtype: str) -> Iterator[Result]:
    """The ratio beside the smaller size is how many times as long the larger takes."""
    logits, labels = cases.labelled(rows, vocab, dtype)
    step = jax.jit(jax.value_and_grad(pallas_ops.cross_entropy), donate_argnums=0)
    held = {f"{n * rows} rows": (jnp.tile(logits, (n, 1)), jnp.tile(labels, n)) for n in (1, 10)}

    def advance(name: str) -> jax.Array:
        """Each gradient is the next call's logits, which saves copying gigabytes for each call."""
        logits, labels = held[name]
        held[name] = step(logits, labels)[1], labels
        return held[name][0]

    for name, seconds in timing.compare({name: partial(advance, name) for name in held}).items():
        yield {"candidate": name, "host_seconds": seconds}


def plot(results: list[Comparison], device: str, path: Path) -> None:
    """A row for each case, with a mark for each candidate's speed relative to the baseline."""
    results = [result for result in results if result["temporary_bytes"]]  # Not the scaling.
    figure = Figure(figsize=(12, 2 + 0.25 * len(results)), layout="constrained")
    axes, points = figure.subplots(), {}
    for row, result in enumerate(results):
        seconds = result["seconds"]
        for name in seconds.keys() - {result["baseline"]}:
            if "=" not in name:  # The sweeps are in the JSON alone.
                speed = seconds[result["baseline"]] / seconds[name]
                points.setdefault(name, []).append((speed, row))
    for name, marks in sorted(points.items()):
        is_ours = name == "ours" or "cross_entropy" in name
        axes.scatter(*np.transpose(marks), label=name, marker="o" if is_ours else "x")
    labels = [f"{result['title']} (÷ {result['baseline']})" for result in results]
    axes.set_yticks(range(len(results)), labels, fontsize=7)
    axes.set(xscale="log", xlabel="speed relative to the baseline", title=device)
    axes.set_ylim(len(results), -1)
    axes.axvline(1, color="grey", linewidth=1)
    axes.grid(alpha=0.2)
    if points:
        figure.legend(loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=150)


def jobs(shrink: int, sweep: bool) -> Iterator[Job]:
    """A job is a whole case, so that its candidates take turns."""
    for case in cases.catalogue(ON_GPU, shrink):
        yield Job(case.title, "", partial(measure, case, sweep), baseline=next(iter(case.rivals)))
    for rows, vocab, dtype in cases.logits_shapes(shrink):
        title = f"cross_entropy, ten times the rows of {dtype} [{rows}, {vocab}]"
        run = partial(measure_scaling, rows, vocab, dtype)
        yield Job(title, "", run, baseline=f"{10 * rows} rows")


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="only the cases whose title contains this text")
    parser.add_argument("--shrink", type=int, default=1, help="divide the number of rows by this")
    parser.add_argument("--sweep", action=BooleanOptionalAction, default=ON_GPU)
    parser.add_argument("--output", type=Path, default=OUTPUTS, help="a folder")
    options = parser.parse_args()
    if options.shrink < 1:
        parser.error(f"--shrink is {options.shrink}, but must be at least 1")
    options.output.mkdir(parents=True, exist_ok=True)
    print(device := candidates.describe_device()["note"])
    comparisons: list[Comparison] = []

    def save(job: Job, results: list[Result]) -> None:
        seconds, sizes = (
            {result["candidate"]: result[field] for result in results if field in result}
            for field in ("host_seconds", "temporary_bytes")
        )
        if seconds:
            names = {"title": job.case, "baseline": job.baseline}
            comparisons.append(Comparison(**names, seconds=seconds, temporary_bytes=sizes))
        document = json.dumps({"device": device, "results": comparisons}, indent=2)
        (options.output / "benchmark.json").write_text(document + "\n")

    failed = driver.run({"time": jobs(options.shrink, options.sweep)}, options.only, save)
    plot(comparisons, device, options.output / "benchmark.png")
    print(f"Wrote benchmark.json and benchmark.png in {options.output}")
    if failed:
        sys.exit('Some cases failed: see the lines marked "failed" or "wrong".')


if __name__ == "__main__":
    main()
