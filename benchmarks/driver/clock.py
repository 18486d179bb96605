"""Times a call on the device's own clock, from a cold cache.

For JAX and PyTorch alike, the time runs from the end of a cache flush to a mark that is queued
after the call. The flush is long enough for the host to queue both behind it, so Python's time is
left out, and gaps between the call's kernels are counted.
"""

import functools
import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.timing import Call

ROUNDS = 11
# Many times any L2 cache. It is read, since a write would leave dirty lines for the call to evict.
FLUSH_ELEMENTS = 2**28
FLUSHES = 8  # Some 3 ms on an H100.


@jax.jit
def flush_cache(buffer: Array) -> Array:
    return buffer.sum()


@jax.jit
def mark_end(total: Array) -> Array:
    return total + 1


@functools.cache
def _flush_buffer(on_gpu: bool) -> Array:
    return jnp.ones(FLUSH_ELEMENTS if on_gpu else 128, jnp.float32)


def jax_seconds(call: Call) -> float:
    """The median time, read from a trace of JAX's profiler."""
    on_gpu = jax.default_backend() == "gpu"
    in_order = (lambda x: x) if on_gpu else jax.block_until_ready  # A GPU has one stream.

    def one_round() -> None:
        inputs = jax.block_until_ready(call.arguments())
        totals = in_order([flush_cache(_flush_buffer(on_gpu)) for _ in range(FLUSHES)])
        results = in_order(call.function(*inputs))
        jax.block_until_ready([mark_end(totals[-1]), results])

    one_round()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(ROUNDS):
                one_round()
        [path] = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    prefix = "/device:GPU" if on_gpu else "/host:CPU"
    events = [
        (event.start_ns, event.end_ns, str(list(event.stats)))
        for plane in profile.planes
        if plane.name.startswith(prefix)
        for line in plane.lines
        for event in line.events
    ]
    if len(spans := spans_between_marks(events)) < ROUNDS // 2:
        raise LookupError(f"the trace has {len(events)} events, and {len(spans)} whole rounds")
    return statistics.median(spans) / 1e9


def spans_between_marks(events: Iterable[tuple[float, float, str]]) -> list[float]:
    """From each last flush to the next mark. An event is its start, its end and its annotations."""
    spans, flushed = [], None
    for start, end, annotations in sorted(events):
        if "flush_cache" in annotations:
            flushed = end
        elif "mark_end" in annotations and flushed is not None:
            spans.append(start - flushed)
            flushed = None
    return spans


def torch_seconds(call: Call) -> float:
    """The median time, between two CUDA events."""
    import torch

    buffer, spans = torch.ones(FLUSH_ELEMENTS, device="cuda"), []
    for _ in range(ROUNDS):
        inputs = call.arguments()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(FLUSHES):
            buffer.sum()
        start.record()
        call.function(*inputs)
        end.record()
        torch.cuda.synchronize()
        spans.append(start.elapsed_time(end))
    return statistics.median(spans) / 1e3
