"""Side-by-side timing. The candidates take turns, so that noise falls on all of them alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax


def compare(
    candidates: Mapping[str, Callable[..., Any]],
    arguments: Callable[[], tuple[Any, ...]] = tuple,
    *,
    rounds: int = 9,
) -> dict[str, float]:
    """The median seconds of `candidate(*arguments())` for each, after one call to warm it up.

    `arguments` is called off the clock before every call, so it can copy inputs that are donated.
    """
    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    order = random.Random(0)  # Varied, since each call leaves the caches and the heap to the next.
    for _ in range(1 + rounds):
        for name, candidate in order.sample(list(candidates.items()), len(candidates)):
            inputs = jax.block_until_ready(arguments())
            start = time.perf_counter()
            result = jax.block_until_ready(candidate(*inputs))
            seconds[name].append(time.perf_counter() - start)
            del inputs, result  # Freed off the clock too.
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def report(title: str, seconds: Mapping[str, float], baseline: str) -> None:
    """Prints each time, and how many times as fast as `baseline` it is."""
    print(title)
    width = max(map(len, seconds))
    for name, taken in seconds.items():
        print(f"  {name:<{width}}  {1e3 * taken:10.3f} ms  {seconds[baseline] / taken:6.2f}×")
