"""Groups a plan's skippable nodes into stretches, and runs each through `masked_map`."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

import pallas_ops

from ...ir import Edge, Node
from ...ir.evaluation import Evaluation
from ...op import Array
from .layouts import from_rows_first, rows_first, spread
from .marking import trial_plan
from .needed import needed_rows, zeros_of
from .plan import Plan

#: Names the results that `checkpoint` keeps, since `masked_map` computes them again by itself.
SAVED = "skip_padding"
# Rows of zeros would give these infinities, which a cotangent of 0 doesn't cancel.
_SINGULAR = {"atan2", "div", "integer_pow", "log", "pow", "rem", "rsqrt", "sqrt"}


def skipping_padding(evaluation: Evaluation, start: int) -> Evaluation:
    """The same evaluation, which after `skip_padding` skips from the step at `start` on."""
    graph = evaluation.schedule.graph
    if (mask := graph.padding_mask) is None:
        return evaluation
    plan = Plan(evaluation, mask, start)
    if not plan.has_work:
        # Some shapes and modes leave nothing to skip. If the pass couldn't try any, say so now.
        is_whole = plan.stop - start == len(evaluation.schedule.steps)
        if is_whole and plan.has_rows and trial_plan(graph, mask) is None:
            plan.require_work()
        return evaluation
    done = set(filter(plan.is_static, plan.steps))
    evaluation.values.update({edge: plan.types[edge] for node in done for edge in node.results})

    def compute(edges: list[Edge]) -> None:
        for node in plan.ancestors(edges):
            if node not in done:
                # Of a value that isn't there yet, it reads only the type.
                absent = {x for x in node.inputs if x and not evaluation.has(x)}
                evaluation.values.update({x: zeros_of(plan.types[x]) for x in absent})
                evaluation.step(node)
                for edge in absent:
                    evaluation.values.pop(edge, None)
                done.add(node)

    return _Skipping(**vars(evaluation), plan=plan, mask=needed_rows(plan, compute), done=done)


class _Stretch(NamedTuple):
    nodes: list[Node]
    #: Whether one of its matmuls feeds another, so that its backward pass computes that one again.
    is_deep: bool


@dataclasses.dataclass(kw_only=True)
class _Skipping(Evaluation):
    plan: Plan
    mask: Array
    done: set[Node]

    def run(self, start: int, stop: int | None = None) -> int:
        end = max(start, self.plan.stop if stop is None else min(stop, self.plan.stop))
        nodes = [node for node in self.schedule.steps[start:end] if node not in self.done]
        for part in _ordered(self.plan, nodes):
            if isinstance(part, _Stretch):
                self._run_stretch(part)
            else:
                self._run_in_full(part)
        return super().run(end, stop)

    def standing_for(self, columns: Sequence[Sequence[Node]]) -> Self:
        if not all(column[-1] in self.plan.steps for column in columns):
            return self
        stale = {column[-1] for column in columns if not self.plan.is_static(column[-1])}
        return dataclasses.replace(self, plan=self.plan.shared_by(columns), done=self.done - stale)

    def _run_in_full(self, node: Node) -> None:
        plan, step, inner = self.plan, self.plan.steps[node], self.fork()
        if step.primitives & _SINGULAR and not step.has_calls:
            for edge in {x for x in node.inputs if x and plan.is_safe(x) and x in plan.layouts}:
                if isinstance(x := self.read(edge), Array):
                    is_needed = spread(self.mask, plan.layouts[edge], x.shape)
                    inner.values[edge] = jnp.where(is_needed, x, jnp.ones_like(x))
        inner.updates = self.updates
        inner.step(node)
        self.values.update({edge: inner.values[edge] for edge in node.results})

    def _run_stretch(self, stretch: _Stretch) -> None:
        plan, nodes = self.plan, stretch.nodes
        made = [edge for node in nodes for edge in node.results]
        read = dict.fromkeys(x for node in nodes for x in node.inputs if x and x not in made)
        inputs = {x: self._rows_first(x, self.read(x)) for x in read if plan.chunk_shape(x, 1)}
        outputs = [edge for edge in made if _leaves(plan, edge, set(nodes))]
        scales = {node.index: self._dropout_scales(node) for node in nodes if plan.is_dropout(node)}

        def on_chunk(given: dict[Edge, Array], scales: dict[int, Array]) -> list[Array]:
            inner, [size] = self.fork(), {len(x) for x in given.values()}

            def write(edge: Edge, x: Array) -> None:
                inner.values[edge] = x.reshape(plan.chunk_shape(edge, size))

            for edge, x in given.items():
                write(edge, x)
            for node in nodes:
                if plan.is_dropout(node):
                    x = inner.read(node.inputs[0])
                    write(node.results[0], x * scales[node.index].reshape(x.shape))
                elif plan.is_reshape(node):
                    write(node.results[0], inner.read(node.inputs[0]))
                else:
                    inner.step(node)
                    for edge in plan.used(node):
                        write(edge, inner.values[edge])
            return [inner.values[x].reshape(size, *plan.row_shape(x)) for x in outputs]

        results = pallas_ops.masked_map(
            on_chunk, inputs, scales, mask=self.mask, implementation=self.context.implementation
        )
        for edge, x in zip(outputs, results, strict=True):
            x = checkpoint_name(x, SAVED) if stretch.is_deep else x
            self.values[edge] = from_rows_first(x, plan.layouts[edge], plan.types[edge].shape)

    def _rows_first(self, edge: Edge, x: Array) -> Array:
        return rows_first(x, self.plan.layouts[edge], self.plan.rows)

    def _dropout_scales(self, node: Node) -> Array:
        """The draws that the node makes on the whole batch, so that skipping changes none."""
        edge, inner = node.inputs[0], self.fork()
        assert edge is not None
        whole = self.plan.types[edge]
        inner.values[edge] = jnp.ones(whole.shape, whole.dtype)
        inner.step(node)
        return self._rows_first(edge, inner.values[node.results[0]])


def _leaves(plan: Plan, edge: Edge, group: set[Node]) -> bool:
    """Whether anything outside a group reads one of its results."""
    return plan.is_read_later(edge) or not group.issuperset(plan.readers[edge])


def _ordered(plan: Plan, nodes: Sequence[Node]) -> Iterator[Node | _Stretch]:
    """`nodes` in an order that brings the skippable ones together, such as those of Q, K and V."""
    levels: dict[int, int] = {}  # Odd for the skippable nodes, and even for the others.
    stateful = 0
    for node in nodes:
        level = max((levels.get(index, 0) for index in node.producers), default=0)
        if plan.steps[node].has_updates:  # Those that share a state update it in their order.
            level = stateful = max(level, stateful)
        levels[node.index] = level + (level + (node in plan.skippable)) % 2
    by_level = sorted(nodes, key=lambda node: levels[node.index])
    for level, members in itertools.groupby(by_level, lambda node: levels[node.index]):
        group = list(members)
        yield from _stretches(plan, group) if level % 2 else group


def _stretches(plan: Plan, nodes: list[Node]) -> Iterator[Node | _Stretch]:
    """Skippable nodes, cut so that the backward pass computes as few matmuls again as it can.

    It needn't compute a stretch's last matmuls. So a stretch ends where a result has to be stored
    anyway, as a layer's is, and one that isn't deep leaves out what follows its matmuls.
    """
    group = set(nodes)
    part: dict[int, int] = {}
    depth: dict[int, int] = {}  # The longest chain of matmuls in its part that leads to a node.
    for node in nodes:
        edges = {i: x for i, x in enumerate(node.inputs) if x and x.node in part}
        ends = {x for x in edges.values() if depth[x.node] > 1 and _leaves(plan, x, group)}
        part[node.index] = max((part[x.node] + (x in ends) for x in edges.values()), default=0)
        is_matmul = plan.steps[node].has_matmul
        factors = (node.op.product_inputs or edges) if is_matmul else ()
        own = {i: x.node for i, x in edges.items() if part[x.node] == part[node.index]}
        depth[node.index] = max(
            [int(is_matmul), *(depth[x] + (i in factors) for i, x in own.items())]
        )
    by_part = sorted(nodes, key=lambda node: part[node.index])
    for _, members in itertools.groupby(by_part, lambda node: part[node.index]):
        candidates, needed = list(members), set[int]()
        for node in reversed(candidates):
            if plan.steps[node].has_matmul or depth[node.index] > 1 or node.index in needed:
                needed.update((node.index, *node.producers))
        if inside := [node for node in candidates if node.index in needed]:
            yield _Stretch(inside, any(depth[node.index] > 1 for node in inside))
        yield from (node for node in candidates if node.index not in needed)
