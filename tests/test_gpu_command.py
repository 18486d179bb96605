"""`python -m benchmarks.gpu`, rehearsed without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks import cases
from benchmarks.driver import clock, programs
from benchmarks.driver.candidates import Settings
from benchmarks.gpu import stages
from tests.support.tiers import full, slow

pytestmark = pytest.mark.usefixtures("unoptimised")

ROOT = Path(__file__).parents[1]

WITH_ONE_CASE = """
import dataclasses, sys
from benchmarks import cases
from benchmarks.gpu import __main__, stages

case = cases.loss(4, 64, "bfloat16")
ours, sweep = dict([case.ours.popitem()]), {"row_warpgroups": [2]}
case = dataclasses.replace(case, ours=ours, sweep=sweep)
stages.checked = stages.timed = stages.tuned = lambda _: [case]
sys.exit(__main__.main())
"""

# Runs the command with a table of faulty cases, and a sound one after each.
WITH_FAULTS = """
import dataclasses, itertools, os, sys, time
import jax, jax.numpy as jnp
from benchmarks import cases
from benchmarks.gpu import __main__, stages
from pallas_ops.core.dispatch import default_choice

def no_softmax(logits, labels):
    loss, gradient = cases._loss_and_grad(logits, labels)
    return loss, gradient if default_choice()[0] == "reference" else jnp.minimum(gradient, 0)

def poisons(*_):
    os.environ["POISONED"] = "1"
    raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

def sound(logits, _):
    assert "POISONED" not in os.environ
    return -logits

def unsteady(logits, _, calls=itertools.count()):
    count = jax.pure_callback(lambda: jnp.float32(next(calls)), jnp.float32(0))
    return 1 + 1e-6 * count

ours = {
    "no softmax": no_softmax,
    "raises": poisons,
    "after an error": sound,
    "crashes": lambda *_: os.abort(),
    "after a crash": sound,
    "unsteady": unsteady,
}
case = dataclasses.replace(cases.loss(2, 128256, "bfloat16"), ours=ours, sweep={})
stages.checked = lambda _: [case]
stages.tuned = lambda _: [dataclasses.replace(case, ours={"no softmax": no_softmax})]
sys.exit(__main__.main())
"""

WITH_A_HANG = """
import sys, time
from benchmarks.driver.worker import Job
from benchmarks.gpu import __main__, stages

def hangs():
    yield {"host_seconds": 1.0}
    time.sleep(600)

stages.STAGES["time"] = lambda _: [
    Job("hangs", "", hangs, timeout=0.5),
    Job("sound", "", lambda: iter([])),
    Job("cut off", "", hangs),
    Job("too late", "", hangs),
]
__main__.STAGE_SECONDS = 8
sys.exit(__main__.main())
"""


def run(folder, *options, script=None, **variables):
    """The finished process, and the results that it wrote."""
    start = ["-c", script] if script else ["-m", "benchmarks.gpu"]
    command = [sys.executable, *start, folder, "--implementation=xla", *options]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    path = folder / "results.jsonl"
    return done, [*map(json.loads, path.read_text().splitlines())] if path.exists() else []


@pytest.mark.parametrize("script", [slow(WITH_ONE_CASE), full(None)], ids=["one case", "all"])
def test_it_runs_to_its_end(tmp_path, script):
    sanitizer = tmp_path / "compute-sanitizer"  # A stand-in, which runs what follows its options.
    sanitizer.write_text('#!/bin/sh\nshift 6\nexec "$@"\n')
    sanitizer.chmod(0o755)
    done, results = run(tmp_path, "--small", script=script, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {x["stage"] for x in results if x["status"] == "ok"} == set(stages.STAGES)
    assert {x["candidate"] for x in results if x["status"] != "ok"} <= {"Liger"}
    timed = [x for x in results if x["stage"] in ("time", "tune")]
    assert all(0 < x["device_seconds"] < 10 for x in timed)
    summary = (tmp_path / "summary.txt").read_text()
    assert done.stdout.endswith(summary)
    for name in "device copy", "optax", "plain XLA", "torch.compile", "best of":
        assert name in summary
    assert script or "chunked JAX" in summary


@pytest.mark.slow
def test_a_faulty_case_costs_only_itself(tmp_path):
    done, [*results, tuned] = run(tmp_path, "check", "tune", "--small", script=WITH_FAULTS)
    assert done.returncode == 1, done.stderr
    assert tuned["status"] == "wrong" and "host_seconds" not in tuned
    assert {x["candidate"]: x["status"] for x in results} == {
        "no softmax": "wrong",
        "raises": "failed",
        "after an error": "ok",
        "crashes": "failed",
        "after a crash": "ok",
        "unsteady": "wrong",
    }
    assert results[-1]["note"] == "two runs give different bits"
    assert "Traceback" in (tmp_path / "log.txt").read_text()


@pytest.mark.slow
def test_a_hang_is_ended_and_the_deadline_is_kept(tmp_path):
    _, results = run(tmp_path, "time", "--small", script=WITH_A_HANG)
    assert [x["status"] for x in results] == ["failed", "ok", "not run", "not run"]
    assert results[0]["host_seconds"] == 1


@pytest.mark.slow
def test_real_sizes_are_refused_without_a_gpu(tmp_path):
    done, results = run(tmp_path)
    assert (done.returncode, results) == (1, [])
    assert "JAX finds no GPU" in done.stderr


def test_the_clock_runs_from_the_last_flush_to_the_mark():
    flush, mark, work = "jit_flush_cache", "jit_mark_end", "jit_work"
    first = [(0, 1, flush), (1, 3, flush), (4, 6, work), (7, 9, ""), (10, 11, mark)]
    second = [(12, 13, mark), (14, 18, "jit_copy"), (20, 21, flush), (26, 27, mark)]
    assert clock.spans_between_marks(second + first) == [7, 5]


def test_large_results_are_compared_in_blocks_to_their_last_element(monkeypatch):
    monkeypatch.setattr(programs, "BLOCK_ELEMENTS", 3 * 8)
    case = cases.silu_gradient((7, 8), "float32")
    inputs, function = case.inputs(), case.ours["ours"]
    [right] = jax.jit(function)(*inputs)
    wrong = right.at[-1, -1].add(0.01)
    assert programs.largest_error(case, function, inputs, right) <= 1
    assert programs.largest_error(case, function, inputs, wrong) > 1
    assert programs.same_bits(case, right, jnp.copy(right))
    assert not programs.same_bits(case, right, wrong)


@pytest.mark.slow
def test_every_case_traces_and_its_rivals_give_the_same_shapes():
    sizes = stages.Sizes(small=True)
    for case in {x.title: x for x in stages.checked(sizes) + stages.timed(sizes)}.values():
        inputs, functions = case.inputs(), (case.ours | case.rivals).values()
        results = (jax.tree.leaves(jax.eval_shape(function, *inputs)) for function in functions)
        assert len({tuple(x.shape for x in leaves) for leaves in results}) == 1, case.title


def test_the_real_tables_have_no_two_jobs_of_one_name():
    for stage in stages.STAGES.values():
        names = [job.name for job in stage(Settings(True, False, "mosaic_gpu"))]
        assert 0 < len(names) == len(set(names))
