"""Side-by-side timing. The candidates take turns, so that noise falls on all of them alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax


class Call(NamedTuple):
    function: Callable[..., object]
    arguments: Callable[[], Sequence[object]]  # Not timed, so it can copy inputs that are donated.
    wait: Callable[[object], object] = jax.block_until_ready


def take_turns(calls: Mapping[str, Call], rounds: int, warm_up: bool = True) -> dict[str, float]:
    """The median seconds of each on the host's clock, after one call to warm it up."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)  # Varied, since each call leaves the caches and the heap to the next.
    for _ in range(warm_up + rounds):
        for name, (function, arguments, wait) in order.sample(list(calls.items()), len(calls)):
            wait(inputs := arguments())
            start = time.perf_counter()
            wait(result := function(*inputs))
            seconds[name].append(time.perf_counter() - start)
            del inputs, result  # Freeing them isn't timed.
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def compare(
    functions: Mapping[str, Callable[..., object]],
    arguments: Callable[[], Sequence[object]] = tuple,
    *,
    rounds: int = 9,
) -> dict[str, float]:
    return take_turns({name: Call(f, arguments) for name, f in functions.items()}, rounds)


def table(title: str, seconds: Mapping[str, float], baseline: str, **notes: str) -> str:
    """Each time, how many times as fast as `baseline` it is, and any note under its name."""
    width, lines = max(map(len, seconds)), [f"{title} (speed relative to {baseline})"]
    for name, taken in seconds.items():
        figures = f"{1e3 * taken:10.3f} ms  {seconds[baseline] / taken:6.2f}×"
        lines.append(f"  {name:<{width}}  {figures}{notes.get(name, '')}")
    return "\n".join(lines)
