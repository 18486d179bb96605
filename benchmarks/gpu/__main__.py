"""Tests, checks, times and tunes the kernels on a GPU. It installs nothing, and needs no network.

    python -m benchmarks.gpu FOLDER [STAGE ...]

    test      the self-check, then the kernel tests
    check     every element at real sizes against the reference, twice, for equal bits
    time      on the device's clock with a cold cache, beside a copy and the rivals in JAX
    tune      tile sizes, warpgroups, holding rows and chunk size
    torch     the same timings of PyTorch, torch.compile and Liger
    sanitize  the self-check under compute-sanitizer

FOLDER gets results.jsonl, a line for each job as it ends; summary.txt; and log.txt. A second run
adds to them. The exit status is 1 if any job failed.
"""

import math
import sys
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from contextlib import closing
from pathlib import Path

from benchmarks import driver
from benchmarks.driver import report
from benchmarks.driver.candidates import Settings, describe_device
from benchmarks.driver.worker import Job, Worker
from benchmarks.gpu import stages

STAGE_SECONDS = 450


def parse_arguments() -> Namespace:
    parser = ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("stages", nargs="*", metavar="STAGE", help="by default all, in the order above")
    add("--minutes", type=float, default=math.inf, help="stop after this long; a stage gets 7.5")
    add("--only", default="", metavar="TEXT", help="only the jobs whose name contains this text")
    add("--small", action="store_true", help="rehearse at tiny sizes, which needs no GPU")
    add("--host-clock", action="store_true", help="time JAX without its profiler")
    add("--implementation", choices=["mosaic_gpu", "xla"], default="mosaic_gpu")
    options = parser.parse_intermixed_args()
    if str(options.folder) in stages.STAGES:
        parser.error(f"FOLDER comes first, but {options.folder} is a stage")
    if unknown := [name for name in options.stages if name not in stages.STAGES]:
        parser.error(f"no stage is called {unknown[0]}; choose from {', '.join(stages.STAGES)}")
    if not options.minutes > 0:
        parser.error(f"--minutes is {options.minutes}, but must be positive")
    return options


def main() -> int:
    options = parse_arguments()
    deadline = time.monotonic() + 60 * options.minutes
    options.folder.mkdir(parents=True, exist_ok=True)
    log = options.folder / "log.txt"

    probe = Job("device", "", lambda: [describe_device()])
    with closing(Worker([probe], log)) as worker:  # This process must not start CUDA.
        [device] = driver.merge(probe, worker.run(0, deadline))
    if device["status"] != "ok":
        sys.exit(f"JAX didn't start: {device['note']}. See {log}.")
    on_gpu = device["platform"] == "gpu"
    if not on_gpu and not options.small:
        sys.exit(f"JAX finds no GPU; {log} may say why. --small rehearses without one.")
    settings = Settings(on_gpu, options.small, options.implementation, options.host_clock)
    machine = f"{device['note']}, {options.implementation}{', rehearsal' * options.small}"
    print(machine, flush=True)
    failed = driver.run(
        {name: stages.STAGES[name](settings) for name in options.stages or stages.STAGES},
        options.only,
        lambda _, results: report.save(options.folder, machine, results),
        log=log,
        deadline=deadline,
        stage_seconds=STAGE_SECONDS,
    )
    print(f"\n{report.summary(options.folder)}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
