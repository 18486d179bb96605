"""Gradient checkpointing: the pass, which steps form a block, and running one."""

import copy
import itertools
import math
import re
from collections import ChainMap
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np

import pallas_ops

from ..ir import Graph, Node
from ..ir.evaluation import Evaluation, Schedule
from ..op.limits import current_budget, spending
from ..op.values import Value
from .naming import compile_pattern, listing
from .padding import SAVED
from .rewriter import with_policy

# The limits on a block's size that are tried, as shares of the whole: each is √2 below the last.
_BUDGETS = 2.0 ** -np.arange(0, 10, 0.5)
# Stands for a size that `jax.export` keeps symbolic.
_TYPICAL_SIZE = 256
# Planning is quadratic in the places to cut at. The best plan for n steps has about √n cuts.
_MAX_CANDIDATES = 1024
_POLICY = jax.checkpoint_policies.save_only_these_names(SAVED)

#: For each step, the bytes and the last reader of each of its results.
Steps = Sequence[Sequence[tuple[int, int]]]


def checkpoint(graph: Graph, blocks: str | re.Pattern[str] | None = None) -> Graph:
    """A graph whose backward pass computes each block again, in place of keeping its values.

    No value or gradient changes: dropout draws the same mask again, and running statistics
    update once.

    Args:
        graph: Recorded or loaded.
        blocks: A regular expression, such as `r"layers\\.\\d+"`. Each outermost name scope or
            module path in which `re.search` finds it is a block, and other nodes are left alone.
            By default the whole graph is cut where few bytes are live, anew for each input shape.
    """
    pattern = None if blocks is None else compile_pattern("checkpoint: blocks", blocks)
    result = with_policy(graph, recompute=True, blocks=pattern)
    steps = Schedule(graph).steps if graph.outputs else graph.nodes
    if pattern and not named_blocks(steps, pattern):
        inner = (s for node in steps for s in scopes(node) if s != node.name)
        found = listing(sorted(dict.fromkeys(inner), key=lambda s: len(re.findall("[./]", s))))
        raise ValueError(f"checkpoint: {pattern.pattern!r} matches no scope. The scopes:{found}")
    return result


def run_checkpointed(evaluation: Evaluation, start: int) -> int:
    """`Evaluation.run`. After `checkpoint`, only what crosses between blocks is kept."""
    schedule = evaluation.schedule
    implementation = evaluation.context.implementation or pallas_ops.get_default_implementation()
    # Pallas's interpreter has side effects, which `jax.checkpoint` refuses.
    if not schedule.graph.policy.recompute or implementation == "interpret":
        return evaluation.run(start)
    if pattern := schedule.graph.policy.blocks:
        blocks = [b for b in named_blocks(schedule.steps, pattern) if b.stop > start]
    else:
        cuts = [start + cut for cut in cheapest_cuts(_measure(evaluation, start))]
        # What follows the last cut is differentiated first, so dropping it would save nothing.
        blocks = list(map(range, [start, *cuts], cuts))
    position = start
    for block in blocks:
        if (position := evaluation.run(position, block.start)) < block.start:
            return position
        if (position := _run_block(evaluation, position, block.stop)) < block.stop:
            return position
    return evaluation.run(position)


def _run_block(evaluation: Evaluation, start: int, stop: int) -> int:
    """Only traced arrays go through `jax.checkpoint`. Static values must stay static."""
    leaves, structure = jax.tree.flatten(None)

    def block() -> list[jax.Array]:
        nonlocal leaves, structure
        inner = evaluation.fork()
        end = inner.run(start, stop)
        values, updates = (cast(ChainMap, x).maps[0] for x in (inner.values, inner.updates))
        results = end, evaluation.schedule.still_needed(values, end), updates
        leaves, structure = jax.tree.flatten(results)
        return list(filter(_is_traced, leaves))

    arrays = iter(jax.checkpoint(block, policy=_POLICY)())
    merged = [next(arrays) if _is_traced(x) else x for x in leaves]
    end, values, updates = jax.tree.unflatten(structure, merged)
    evaluation.values.update(values)
    evaluation.updates.update(updates)
    return end


def _is_traced(value: Value) -> bool:
    return isinstance(value, jax.core.Tracer)


def scopes(node: Node) -> list[str]:
    """The scopes around a node, outermost first: its module's, and then its name's."""
    return [
        path[: separator.start()]
        for path in (node.module, node.name)
        for separator in re.finditer(r"(?<=.)([./]|$)", path)
    ]


def named_blocks(steps: Sequence[Node], pattern: re.Pattern[str]) -> list[range]:
    """Runs of steps that share the outermost scope in which `pattern` is found."""
    blocks: list[range] = []
    current = None
    for position, node in enumerate(steps):
        found = (s for s in scopes(node) if any(pattern.search(s + end) for end in ("", ".", "/")))
        if (scope := next(found, None)) is not None:
            # A block takes in the steps between its own that belong to no other.
            first = blocks.pop().start if scope == current else position
            blocks.append(range(first, position + 1))
            current = scope
    return blocks


def _measure(evaluation: Evaluation, start: int) -> Steps:
    """The steps that can be traced, from `start` on."""
    schedule, results = evaluation.schedule, []

    def trace() -> None:
        inner = evaluation.fork()
        for node in schedule.steps[start : Evaluation.run(inner, start)]:  # Skipping no node.
            read = [edge for edge in node.results if edge in schedule.last_use]
            results.append([(_bytes(inner.values[e]), schedule.last_use[e] - start) for e in read])

    with spending(copy.copy(current_budget())):  # The steps spend again when they really run.
        jax.eval_shape(trace)
    return results


def _bytes(value: Value) -> int:
    return sum(
        x.dtype.itemsize * math.prod(n if isinstance(n, int) else _TYPICAL_SIZE for n in x.shape)
        for x in filter(_is_traced, jax.tree.leaves(value))
    )


def cheapest_cuts(steps: Steps) -> list[int]:
    """The steps to cut before. This takes time linear in their number."""
    if len(steps) <= _MAX_CANDIDATES:
        return _planned_cuts(steps)
    bounds = _candidates(steps)
    group_of = np.searchsorted(bounds, np.arange(len(steps) + 1), side="right") - 1
    groups = [
        [(size, int(group_of[min(reader, len(steps))])) for x in steps[a:b] for size, reader in x]
        for a, b in itertools.pairwise(bounds)
    ]
    return [bounds[cut] for cut in _planned_cuts(groups)]


def _candidates(steps: Steps) -> list[int]:
    """Both ends, and where the fewest bytes are live in each of some short runs of steps."""
    count = len(steps)
    made, freed = np.zeros(count), np.zeros(count + 1)
    for step, results in enumerate(steps):
        for size, last_reader in results:
            made[step] += size
            freed[min(last_reader, count)] += size
    live_after = np.cumsum(made - freed[:-1])
    # A run has few steps and makes few bytes.
    progress = np.cumsum(1 / count + made / max(made.sum(), 1)) / 2
    starts = np.unique(np.floor(progress * _MAX_CANDIDATES), return_index=True)[1].tolist()
    runs = itertools.pairwise([*starts, count])
    return sorted({0, count, *(a + 1 + int(live_after[a:b].argmin()) for a, b in runs)})


def _planned_cuts(steps: Steps) -> list[int]:
    """The best steps to cut before.

    The backward pass holds what crosses the cuts, and all that one block makes (Chen et al. 2016,
    "Training Deep Nets with Sublinear Memory Cost"). For each limit on the second, dynamic
    programming finds the least of the first. The limit with the smallest sum wins.
    """
    count = len(steps)
    made = np.cumsum([0.0, *(sum(size for size, _ in results) for results in steps)])
    budgets = made[-1] * _BUDGETS[:, None]
    # For each budget and position: the fewest bytes kept up to a cut there, and the cut before it.
    kept = np.zeros((len(budgets), count + 1))
    previous = np.zeros(kept.shape, int)
    live = np.zeros(count)  # The bytes of each step's results that are still to be read.
    dying: dict[int, list[tuple[int, int]]] = {}
    for step, results in enumerate(steps):
        for size, last_reader in results:
            live[step] += size
            dying.setdefault(last_reader, []).append((step, size))
        for producer, size in dying.pop(step, ()):
            live[producer] -= size
        end = step + 1
        crossing = np.cumsum(live[step::-1])[::-1]
        fits = made[end] - made[:end] <= budgets
        fits[:, step] = True  # One step can't be divided.
        costs = np.where(fits, kept[:, :end] + crossing, np.inf)
        previous[:, end], kept[:, end] = costs.argmin(axis=1), costs.min(axis=1)

    def plan(budget: int) -> tuple[float, list[int]]:
        bounds = [count]
        while bounds[-1]:
            bounds.append(int(previous[budget, bounds[-1]]))
        bounds.reverse()
        return kept[budget, -1] + np.diff(made[bounds]).max(initial=0), bounds[1:-1]

    return min(map(plan, range(len(budgets))))[1]
