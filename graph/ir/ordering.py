"""Putting producers before their consumers."""

import graphlib
import heapq
from collections.abc import Sequence


def sort_topologically(producers: Sequence[Sequence[int]], names: Sequence[str]) -> list[int]:
    """Indices with producers first, and otherwise in order. A cycle is an error that names it."""
    if all(source < index for index, sources in enumerate(producers) for source in sources):
        return list(range(len(producers)))
    sorter = graphlib.TopologicalSorter(dict(enumerate(producers)))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(names[index] for index in error.args[1])
        raise ValueError(f"The graph has a cycle: {cycle}.") from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order
