"""Putting producers before their consumers."""

import heapq
from collections.abc import Sequence


def sort_topologically(producers: Sequence[Sequence[int]], names: Sequence[str]) -> list[int]:
    """Indices with producers first, and otherwise in order. A cycle is an error that names it."""
    consumers: list[list[int]] = [[] for _ in producers]
    for index, sources in enumerate(producers):
        for source in sources:
            consumers[source].append(index)
    waiting = [len(sources) for sources in producers]
    ready, order = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        order.append(heapq.heappop(ready))
        for consumer in consumers[order[-1]]:
            waiting[consumer] -= 1
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if len(order) == len(producers):
        return order
    # Every node that still waits has a producer that waits, so walking back must meet itself.
    path: dict[int, int] = {}
    index = next(index for index, count in enumerate(waiting) if count)
    while index not in path:
        path[index] = len(path)
        index = next(source for source in producers[index] if waiting[source])
    cycle = [index, *reversed(list(path)[path[index] :])]
    raise ValueError(f"The graph has a cycle: {' -> '.join(names[i] for i in cycle)}.")
