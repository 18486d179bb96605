"""Compiles, checks and times the candidates of a case: our functions and their rivals."""

import contextlib
import dataclasses
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

import pallas_ops
from benchmarks import timing
from benchmarks.cases import Case, Function, Tree
from benchmarks.driver import clock, programs
from benchmarks.driver.programs import Variant
from benchmarks.driver.report import COPY
from benchmarks.driver.worker import Result


class Settings(NamedTuple):
    on_gpu: bool
    small: bool = False
    implementation: pallas_ops.Implementation | None = None  # If named, it can't fall back to XLA.
    host_clock: bool = False


class Prepared(NamedTuple):
    result: Result
    call: timing.Call | None = None  # None if the candidate is wrong or can't run.
    device_clock: Callable[[timing.Call], float] = clock.jax_seconds


Candidate: TypeAlias = Callable[[Settings, Case], Prepared]

_cached_inputs: dict[str, tuple[Array, ...]] = {}


def _inputs(case: Case) -> tuple[Array, ...]:
    if case.title not in _cached_inputs:
        _cached_inputs.clear()  # First, since two cases' inputs may not fit together.
        _cached_inputs[case.title] = case.inputs()
    return _cached_inputs[case.title]


def _compile(
    settings: Settings, case: Case, function: Function, variant: Variant | None = None
) -> jax.stages.Compiled:
    inputs = _inputs(case)
    with contextlib.ExitStack() as stack:
        stack.enter_context(pallas_ops.default_implementation(settings.implementation))
        if settings.implementation == "mosaic_gpu" and not settings.on_gpu:
            from tests import support

            stack.enter_context(support.executing_ptx())
        return programs.compile_for(case, function, inputs, variant)


def _check(case: Case, function: Function, outputs: Tree) -> Result:
    error = programs.largest_error(case, function, _inputs(case), outputs)
    if error <= 1:
        return {"error": error}
    return {"status": "wrong", "note": f"off by {error:.3g} times the tolerance"}


def check_twice(settings: Settings, case: Case, function: Function) -> Iterator[Result]:
    program, inputs = _compile(settings, case, function), _inputs(case)
    first = program(*programs.arguments(case, inputs))
    yield _check(case, function, first)
    if not programs.same_bits(case, first, program(*programs.arguments(case, inputs))):
        yield {"status": "wrong", "note": "two runs give different bits"}


def prepare_jax(
    function: Function, settings: Settings, case: Case, variant: Variant | None = None
) -> Prepared:
    """Our own functions are checked first, so that a wrong one can't be the fastest."""
    program = _compile(settings, case, function, variant)
    arguments = partial(programs.arguments, case, _inputs(case))
    result = _check(case, function, program(*arguments())) if function in case.ours.values() else {}
    if result.get("status") == "wrong":
        return Prepared(result)
    result["temporary_bytes"] = program.memory_analysis().temp_size_in_bytes
    return Prepared(result, timing.Call(program, arguments))


def _prepare_copy(settings: Settings, case: Case) -> Prepared:
    """XLA would skip the copy of a donated input, so a GPU keeps it and a CPU negates it."""
    if settings.on_gpu:
        copy, case = jnp.copy, dataclasses.replace(case, donate=False)
    else:
        copy = jnp.logical_not if _inputs(case)[0].dtype == bool else jnp.negative
    return prepare_jax(lambda x, *_: copy(x), settings, case)


def _prepare_torch(name: str, settings: Settings, case: Case) -> Prepared:
    for package in ["torch", "liger_kernel"] if name == "Liger" else ["torch"]:
        if not importlib.util.find_spec(package):
            return Prepared({"status": "skipped", "note": f"{package} is not installed"})
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # No pool of processes.
    import torch

    if settings.on_gpu and not torch.cuda.is_available():
        return Prepared({"status": "skipped", "note": "PyTorch finds no GPU"})
    if name == "Liger":
        liger = importlib.import_module("liger_kernel.transformers.functional")
        function = partial(case.liger, liger)
    else:
        function = partial(case.torch, torch)
    if name == "torch.compile":
        torch.compiler.reset()  # After eight shapes of one function, it would stop compiling.
        backend = "eager" if settings.small and not settings.on_gpu else "inductor"
        function = torch.compile(function, backend=backend, dynamic=False, fullgraph=True)
    device = "cuda" if settings.on_gpu else "cpu"
    first, *others = (torch.from_dlpack(x).to(device, copy=True) for x in _inputs(case))

    def arguments() -> list[torch.Tensor]:
        tensors = first.clone() if name == "Liger" else first, *others  # Liger overwrites it.
        return [x.detach().requires_grad_(i < case.torch_gradients) for i, x in enumerate(tensors)]

    def step(*inputs: torch.Tensor) -> object:
        result, variables = function(*inputs), inputs[: case.torch_gradients]
        return torch.autograd.grad(result, variables) if variables else result

    step(*arguments())  # Compiles it.
    call = timing.Call(step, arguments, lambda _: getattr(torch, device).synchronize())
    return Prepared({}, call, clock.torch_seconds)


def in_jax(case: Case) -> dict[str, Candidate]:
    found = {name: partial(prepare_jax, f) for name, f in (case.ours | case.rivals).items()}
    return found | {COPY: _prepare_copy} if case.memory_bound else found


def in_torch(case: Case) -> dict[str, Candidate]:
    has = {"torch.compile": case.torch and case.compile_torch, "Liger": case.liger}
    has["PyTorch"] = case.torch
    return {name: partial(_prepare_torch, name) for name in has if has[name]}


def measure(
    settings: Settings, case: Case, candidates: Mapping[str, Candidate], rounds: int = 3
) -> Iterator[Result]:
    """Times the candidates in turns on the host's clock, then each on the device's."""
    prepared = {}
    for name, prepare in candidates.items():
        prepared[name] = prepare(settings, case)
        yield {"candidate": name} | prepared[name].result
    calls = {name: x.call for name, x in prepared.items() if x.call}
    for name, seconds in timing.take_turns(calls, rounds).items():
        yield {"candidate": name, "host_seconds": seconds}
    if settings.host_clock:
        return
    for name, call in calls.items():
        try:
            yield {"candidate": name, "device_seconds": prepared[name].device_clock(call)}
        except LookupError as error:  # Some sandboxes keep the profiler from the GPU.
            yield {"candidate": name, "clock_error": str(error)}


def describe_device() -> Result:
    device = jax.devices()[0]
    hardware = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    return {"platform": device.platform, "note": f"{hardware}, JAX {jax.__version__}"}
