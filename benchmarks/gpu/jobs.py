"""What a worker does for each kind of job. Each function yields the fields of its result."""

import contextlib
import functools
import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import pallas_ops
from benchmarks import programs, timing
from benchmarks.cases import Case, Function
from benchmarks.gpu import clock
from benchmarks.gpu.worker import Result
from benchmarks.programs import Variant
from pallas_ops import check

ROOT = Path(__file__).parents[2]
SUCCESS = "exit status 0"


class Settings(NamedTuple):
    on_gpu: bool
    small: bool
    implementation: pallas_ops.Implementation  # Named, so that XLA can't stand in unnoticed.
    host_clock: bool = False


def describe_device() -> Iterator[Result]:
    device = jax.devices()[0]
    yield {"platform": device.platform, "note": f"{device.device_kind}, JAX {jax.__version__}"}


@functools.lru_cache(maxsize=1)
def _holder(_: str) -> list[tuple[jax.Array, ...]]:
    return []


def _inputs(case: Case) -> tuple[jax.Array, ...]:
    """Kept from job to job. The last case's are freed before the next one's are made."""
    if not (held := _holder(case.title)):
        held.append(case.inputs())
    return held[0]


@contextlib.contextmanager
def _kernels(settings: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(pallas_ops.default_implementation(settings.implementation))
        if settings.implementation == "mosaic_gpu" and not settings.on_gpu:
            from tests import support

            stack.enter_context(support.executing_ptx())
        yield


def _verdict(case: Case, function: Function, results: Any) -> Result:
    error = programs.largest_error(case, function, _inputs(case), results)
    if error <= 1:
        return {"error": error}
    return {"status": "wrong", "note": f"off by {error:.3g} times the tolerance"}


def check_twice(settings: Settings, case: Case, function: Function) -> Iterator[Result]:
    inputs = _inputs(case)
    with _kernels(settings):
        program = programs.compile_for(case, function, inputs)
    first = program(*programs.arguments(case, inputs))
    yield _verdict(case, function, first)
    if not programs.same_bits(case, first, program(*programs.arguments(case, inputs))):
        yield {"status": "wrong", "note": "two runs give different bits"}


def time_jax(
    settings: Settings, case: Case, function: Function, variant: Variant | None = None
) -> Iterator[Result]:
    """Our own functions are checked too, so that a wrong one can't be the fastest."""
    inputs = _inputs(case)
    arguments = functools.partial(programs.arguments, case, inputs)
    with _kernels(settings):
        program = programs.compile_for(case, function, inputs, variant)
    if function in case.ours.values():
        yield (verdict := _verdict(case, function, program(*arguments())))
        if verdict.get("status") == "wrong":
            return
    yield {"temporary_bytes": program.memory_analysis().temp_size_in_bytes}
    yield {"host_seconds": timing.compare({"": program}, arguments, rounds=3)[""]}
    if settings.host_clock:
        return
    try:
        yield {"device_seconds": clock.jax_seconds(program, arguments)}
    except LookupError as error:  # Some sandboxes keep the profiler from the GPU.
        yield {"clock_error": str(error)}


def time_torch(settings: Settings, case: Case, candidate: str) -> Iterator[Result]:
    """`candidate` is "PyTorch", "torch.compile" or "Liger"."""
    for package in ["torch", *["liger_kernel"] * (candidate == "Liger")]:
        if not importlib.util.find_spec(package):
            yield {"status": "skipped", "note": f"{package} is not installed"}
            return
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # No pool of processes.
    import torch

    if candidate == "Liger":
        liger = importlib.import_module("liger_kernel.transformers.functional")
        function: Callable[..., Any] = functools.partial(case.liger, liger)
    else:
        function = functools.partial(case.torch, torch)
    if candidate == "torch.compile":
        torch.compiler.reset()  # After eight shapes of one function, it would stop compiling.
        backend = "inductor" if settings.on_gpu else "eager"
        function = torch.compile(function, backend=backend, dynamic=False, fullgraph=True)
    device = "cuda" if settings.on_gpu else "cpu"
    tensors = [torch.from_dlpack(x).to(device, copy=True) for x in _inputs(case)]

    def arguments() -> tuple[Any, ...]:
        fresh = [tensors[0].clone(), *(x.detach() for x in tensors[1:])]  # Liger overwrites it.
        return tuple(x.requires_grad_(i < case.torch_gradients) for i, x in enumerate(fresh))

    def step(*inputs: Any) -> Any:
        result, variables = function(*inputs), inputs[: case.torch_gradients]
        return torch.autograd.grad(result, variables) if variables else result

    if settings.on_gpu:
        step(*arguments())
        yield {"device_seconds": clock.torch_seconds(step, arguments)}
    else:
        yield {"host_seconds": timing.compare({"": step}, arguments, rounds=3)[""]}


def _lines(settings: Settings, command: Sequence[Any], **variables: str) -> Iterator[str]:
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
        if "FAILED" in line:  # Said at once, in case the deadline comes before the totals.
            yield {"status": "failed", "note": line[:200]}
        elif line.startswith("="):
            totals = line.strip("= ")
    yield {"status": "ok" if line == SUCCESS else "failed", "note": totals or line}
