"""The jobs that run another program: the self-check, compute-sanitizer and pytest."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.driver.candidates import Settings
from benchmarks.driver.worker import Result
from pallas_ops import check

ROOT = Path(__file__).parents[2]
SUCCESS = "exit status 0"


def _lines(settings: Settings, command: Sequence[str], **variables: str) -> Iterator[str]:
    """What `command` prints, which goes to the log too, and last its exit status."""
    environment = os.environ | {
        "JAX_PLATFORMS": "cuda,cpu" if settings.on_gpu else "cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PYTHONUNBUFFERED": "1",
        **variables,
    }
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout:
            print(line, end="")
            yield line.strip()
    yield f"exit status {process.returncode}"


def self_check(
    settings: Settings, groups: Sequence[str] = (), wrapper: Sequence[str] = (), **variables: str
) -> Iterator[Result]:
    """`python -m pallas_ops.check`, for all `groups` if none is given."""
    implementation = settings.implementation if settings.on_gpu else "xla"
    options = ["--implementation", implementation, *(["--only", *groups] if groups else [])]
    command = [*wrapper, sys.executable, "-m", "pallas_ops.check", *options]
    *lines, status = _lines(settings, command, **variables)
    if any("Device not supported" in line for line in lines):
        yield {"status": "skipped", "note": "compute-sanitizer doesn't support this device"}
    # A sanitizer can succeed without running anything.
    elif status != SUCCESS or check.PASSED not in lines:
        findings = [line for line in lines if "FAILED" in line or " SUMMARY" in line]
        yield {"status": "failed", "note": "; ".join([status, *findings])}


def sanitize(settings: Settings, tool: str, groups: Sequence[str]) -> Iterator[Result]:
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/local/cuda/bin"
    if not (sanitizer := shutil.which("compute-sanitizer", path=path)):
        yield {"status": "skipped", "note": "compute-sanitizer is not installed"}
        return
    # XLA probes the driver with calls that are meant to fail.
    wrapper = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    yield from self_check(
        settings,
        groups,
        wrapper,
        XLA_PYTHON_CLIENT_ALLOCATOR="platform",  # Inside a pool, no access is out of bounds.
        XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip(),
    )


def kernel_tests(settings: Settings, selection: Sequence[str]) -> Iterator[Result]:
    workers = min(len(os.sched_getaffinity(0)), 12) if settings.on_gpu else 0
    options = [
        *("-v", "--tb=short", "-p", "no:cacheprovider", f"--numprocesses={workers}"),
        *("--ignore-glob=*_torch.py", "--ignore-glob=*_hub.py", "--continue-on-collection-errors"),
        *("-o", "faulthandler_timeout=100", "-o", "faulthandler_exit_on_timeout=true"),
    ]
    totals = ""
    for line in _lines(settings, [sys.executable, "-m", "pytest", *options, *selection]):
        if "FAILED" in line:  # Reported at once, in case the deadline comes before the totals.
            yield {"status": "failed", "note": line[:200]}
        elif line.startswith("="):
            totals = line.strip("= ")
    yield {"status": "ok" if line == SUCCESS else "failed", "note": totals or line}
