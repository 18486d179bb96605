"""The benchmark scripts run, from any folder, and report what they should."""

import dataclasses
import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import pytest

from benchmarks import cases, driver, timing
from benchmarks.driver import candidates
from benchmarks.driver.worker import Job
from pallas_ops.core.dispatch import default_choice
from tests import support

pytestmark = pytest.mark.usefixtures("unoptimised")

BENCHMARKS = Path(timing.__file__).parent


def run(script, *options, folder):
    command = [sys.executable, BENCHMARKS / script, *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_candidates_take_turns_on_fresh_arguments():
    calls, numbers = [], iter(range(6))
    candidates = {name: lambda x, name=name: calls.append(f"{name}{x}") for name in "ab"}
    seconds = timing.compare(candidates, lambda: (next(numbers),), rounds=2)
    assert [call[1] for call in calls] == list("012345")
    assert all({calls[i][0], calls[i + 1][0]} == {"a", "b"} for i in (0, 2, 4))
    assert list(seconds) == ["a", "b"]


def test_a_wrong_candidate_is_not_timed_and_an_error_costs_one_job(capsys):
    def wrong(x):
        return x + (default_choice()[0] != "reference")

    case = cases.silu_gradient((2, 8), "float32")
    case = dataclasses.replace(case, ours={"wrong": wrong, "right": abs}, rivals={"rival": abs})
    settings, saved = candidates.Settings(on_gpu=False, host_clock=True), []
    measure = partial(candidates.measure, settings, case, candidates.in_jax(case))
    jobs = [Job("raises", "", lambda: 1 / 0), Job("several", "", measure, baseline="rival")]
    assert driver.run({"time": jobs}, "", lambda _, results: saved.extend(results))
    assert [(x["candidate"], x["status"], "host_seconds" in x) for x in saved] == [
        ("", "failed", False),
        ("wrong", "wrong", False),
        *((name, "ok", True) for name in ("right", "rival", "device copy")),
    ]
    assert re.search(r"rival +\S+ ms +1\.00×", capsys.readouterr().out)


def test_no_divisor_is_zero_and_no_row_repeats_at_a_gpus_size():
    [div] = [x for x in cases.elementwise((300, 14336), "bfloat16") if x.title.startswith("div")]
    _, divisor = jax.device_get(div.inputs())
    assert divisor.size > cases.PERIOD  # So it holds every value that a larger one does.
    assert divisor.min() >= 0.5
    assert len({row.tobytes() for row in divisor}) == 300


@pytest.mark.slow
def test_run_writes_times_and_a_plot(tmp_path):
    options = "--only=masked_select", "--shrink=128", "--sweep", "--output=."
    assert "nonzero and gather" in run("run.py", *options, folder=tmp_path)
    [result] = json.loads((tmp_path / "benchmark.json").read_text())["results"]
    assert result["seconds"].keys() >= {
        "ours",
        "ours, compaction_tile=4096",
        "plain XLA",
        "device copy",
    }
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_kernel_costs_agree_with_the_floor(tmp_path):
    support.gpu_devices()  # Skips without the compiler.
    table = run("kernel_costs.py", "--only", "silu_gate, backward", folder=tmp_path)
    assert re.findall(r"(ours|XLA) +1 +10\.00 ", table) == ["ours", "XLA"]
