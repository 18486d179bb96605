"""Gradient checkpointing: the pass, which steps form a block, and running one."""

import copy
import itertools
import math
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import cast

import jax
import numpy as np

from .. import ops
from ..ir import Graph, Node
from ..ir.analysis import all_nodes
from ..ir.evaluation import Evaluation
from ..op.limits import current_budget, spending
from ..op.values import Value
from .blocks import named_blocks, require_blocks, scope_of
from .naming import compile_pattern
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
    update once. Each step of a `Scan` or a `Loop` is computed again by itself.

    Args:
        graph: Recorded or loaded.
        blocks: A regular expression, such as `r"layers\\.\\d+"`. Each outermost name scope or
            module path in which `re.search` finds it is a block, and other nodes are left alone.
            By default the whole graph is cut where few bytes are live, anew for each input shape.
    """
    pattern = None if blocks is None else compile_pattern("checkpoint: blocks", blocks)
    result = with_policy(graph, recompute=True, blocks=pattern)
    if pattern:
        require_blocks("checkpoint", graph, pattern, (body for _, body in _loops(graph)))
    return result


def recomputed_bodies(graph: Graph) -> frozenset[Graph]:
    """The bodies of the loops whose steps are computed again."""
    if not graph.policy.recompute:
        return frozenset()
    pattern = graph.policy.blocks
    return frozenset(
        body
        for loop, body in _loops(graph)
        if not pattern or any(scope_of(node, pattern) for node in (loop, *all_nodes(body)))
    )


def _loops(graph: Graph) -> Iterator[tuple[Node, Graph]]:
    for node in all_nodes(graph):
        if isinstance(node.op, ops.Scan | ops.BatchedScan | ops.Loop):
            yield node, node.op.body


def _recomputes(evaluation: Evaluation) -> bool:
    return evaluation.schedule.graph.policy.recompute and evaluation.context.can_recompute


def run_checkpointed(evaluation: Evaluation, start: int, stop: int) -> int:
    """`Evaluation.run`. After `checkpoint`, only what crosses between blocks is kept."""
    if not _recomputes(evaluation):
        return evaluation.run(start, stop)
    steps = evaluation.schedule.steps
    if pattern := evaluation.schedule.graph.policy.blocks:
        blocks = _named_blocks_within(steps, pattern, start, stop)
        blocks = [x for x in blocks if len(x) > 1 or not _recomputes_itself(evaluation, x.start)]
        return run_blocks(evaluation, range(start, stop), blocks)
    # A loop over layers stays out of the blocks, or it would run three times.
    loops = [i for i in range(start, stop) if _recomputes_itself(evaluation, i)]
    for end in (*(i for i in loops if _scans_weights(steps[i])), stop):
        cuts = [start + cut for cut in cheapest_cuts(_measure(evaluation, start, end))]
        # What ends the graph is differentiated first, so dropping it would save nothing.
        cuts += [end] * (start < end < len(steps))
        blocks, following = list(map(range, [start, *cuts], cuts)), min(end + 1, stop)
        if (start := run_blocks(evaluation, range(start, following), blocks)) < following:
            break
    return start


def recomputed_in_a_scan(
    evaluation: Evaluation, layers: Sequence[Sequence[Node]], body: range
) -> list[range]:
    """The blocks in a `body` that stands for all `layers`: those of the most recomputed one."""
    if not _recomputes(evaluation):
        return []
    if not (pattern := evaluation.schedule.graph.policy.blocks):
        return [body]
    found = (named_blocks(nodes, pattern) for nodes in layers)
    return [body[x.start : x.stop] for x in max(found, key=lambda blocks: sum(map(len, blocks)))]


def run_blocks(
    evaluation: Evaluation, steps: range, blocks: Sequence[range], prevent_cse: bool = True
) -> int:
    """`Evaluation.run` for `steps`, among which the backward pass computes `blocks` again."""
    position = steps.start
    for block in blocks:
        if (position := evaluation.run(position, block.start)) < block.start:
            return position
        if (position := _run_block(evaluation, position, block.stop, prevent_cse)) < block.stop:
            return position
    return evaluation.run(position, steps.stop)


def _named_blocks_within(
    steps: Sequence[Node], pattern: re.Pattern[str], start: int, stop: int
) -> list[range]:
    return [
        range(start + x.start, start + x.stop) for x in named_blocks(steps[start:stop], pattern)
    ]


def _recomputes_itself(evaluation: Evaluation, position: int) -> bool:
    return not evaluation.context.recomputed.isdisjoint(
        evaluation.schedule.steps[position].subgraphs
    )


def _scans_weights(loop: Node) -> bool:
    arguments = filter(None, loop.inputs[: loop.num_arguments])
    return any(isinstance(loop.graph.nodes[x.node].op, ops.Parameter) for x in arguments)


def _run_block(evaluation: Evaluation, start: int, stop: int, prevent_cse: bool) -> int:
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

    arrays = iter(jax.checkpoint(block, prevent_cse=prevent_cse, policy=_POLICY)())
    merged = [next(arrays) if _is_traced(x) else x for x in leaves]
    end, values, updates = jax.tree.unflatten(structure, merged)
    evaluation.values.update(values)
    evaluation.updates.update(updates)
    return end


def _is_traced(value: Value) -> bool:
    return isinstance(value, jax.core.Tracer)


def _measure(evaluation: Evaluation, start: int, stop: int) -> Steps:
    """The steps that can be traced, from `start` to `stop`."""
    schedule, results = evaluation.schedule, []

    def trace() -> None:
        inner = evaluation.fork()
        for node in schedule.steps[start : Evaluation.run(inner, start, stop)]:  # Skipping no node.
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
