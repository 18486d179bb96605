"""Follows the mask's rows through a graph's steps, at the shapes that it is being traced with."""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

from jax.core import ShapedArray

from pallas_ops.core.rowwise import Layout, Lost, leading

from ... import ops
from ...ir import Edge, Node
from ...ir.analysis import edges_with_role
from ...ir.evaluation import Evaluation
from ...op import NotConcreteError, Role, Value
from .layouts import leading_axes
from .steps import Reach, Step, is_traced, step_tracer, type_of


class Read(NamedTuple):
    """A node's read of a value."""

    node: Node
    edge: Edge

    @property
    def position(self) -> int:
        """Of several, the last, which is the one that a `Step` follows."""
        return max(i for i, edge in enumerate(self.node.inputs) if edge == self.edge)

    @property
    def is_of_value(self) -> bool:
        """Whether it needs more than a shape."""
        shapes = edges_with_role(self.node, Role.SHAPE_ONLY)
        return shapes.count(self.edge) < self.node.inputs.count(self.edge)


class Flow:
    """The steps from `start` to `stop`, which are those that can be traced.

    Attributes:
        types: Each value, with types in the place of traced arrays.
        rows: The mask's shape.
        layouts: Where values have the mask's rows.
        late: The values that a matmul of rows leads to. The others are early, and computed in full.
        sources: For each value, the inputs with rows that it comes from. Rearranged tokens, such as
            a decoder's, count as an input, and another sequence's keys and values as none.
    """

    def __init__(self, evaluation: Evaluation, mask: Edge, start: int) -> None:
        self.evaluation, self.mask, self.schedule = evaluation, mask, evaluation.schedule
        self.trace = step_tracer(evaluation)
        self.types: dict[Edge, Value] = {}
        self.steps: dict[Node, Step] = {}
        self.readers: dict[Edge, list[Node]] = collections.defaultdict(list)
        self.layouts: dict[Edge, Layout] = {}
        self.late: set[Edge] = set()
        self.sources: dict[Edge, frozenset[Edge]] = collections.defaultdict(frozenset)
        self._trace_steps(start)
        self.stop = start + len(self.steps)
        self.rows = tuple(getattr(self.types.get(mask), "shape", ()))
        if self.has_rows:
            self._follow_rows()

    @property
    def has_rows(self) -> bool:
        """Whether there are several, and `jax.export` hasn't left their number open."""
        return all(isinstance(size, int) for size in self.rows) and math.prod(self.rows) > 1

    def is_static(self, node: Node) -> bool:
        return not (is_traced(self.steps[node].results) or self.steps[node].has_updates)

    def is_read_later(self, edge: Edge) -> bool:
        """By a step past these, or as an output."""
        return self.schedule.last_use.get(edge, 0) >= self.stop

    def used(self, node: Node) -> list[Edge]:
        return [edge for edge in node.results if edge in self.schedule.last_use]

    def reads_of(self, edge: Edge) -> list[Read]:
        return [read for node in self.readers[edge] if (read := Read(node, edge)).is_of_value]

    def ancestors(self, edges: Iterable[Edge]) -> list[Node]:
        """The steps whose values these need, in order."""
        needed, found = {edge.node for edge in edges}, []
        for node in reversed(self.steps):
            if node.index in needed and not self.is_static(node):
                needed.update(x.node for x in node.inputs if x and Read(node, x).is_of_value)
                found.append(node)
        return found[::-1]

    def reach(self, read: Read) -> Reach:
        """Where a value's rows end up in a node, or whether it is there at all if it has none."""
        rows = self.layouts.get(read.edge, Lost("unknown"))
        return self.steps[read.node].reach({read.position: rows})

    def reach_of_late(self, node: Node) -> Reach:
        late = (Read(node, edge) for edge in node.inputs if edge in self.late)
        rows = {x.position: self.layouts.get(x.edge, Lost("unknown")) for x in late}
        return self.steps[node].reach(rows)

    def row_shape(self, edge: Edge) -> tuple[int, ...]:
        shape = self.types[edge].shape
        return shape[leading_axes(shape, self.layouts[edge]) :]

    def chunk_shape(self, edge: Edge, rows: int) -> tuple[int, ...] | None:
        """A value's shape on a chunk of rows. It keeps its rank, since ops count their axes."""
        if edge not in self.layouts or not isinstance(whole := self.types[edge], ShapedArray):
            return None
        rank = leading_axes(whole.shape, self.layouts[edge])
        return None if rank is None else (*[1] * (rank - 1), rows, *whole.shape[rank:])

    def _trace_steps(self, start: int) -> None:
        for node in self.schedule.steps[start:]:
            edges = dict.fromkeys(filter(None, node.inputs))
            for edge in (*edges, self.mask):
                if edge not in self.types and self.evaluation.has(edge):
                    self.types[edge] = type_of(self.evaluation.read(edge))
            if not edges.keys() <= self.types.keys():
                return
            try:
                self.steps[node] = self.trace(node, [x and self.types[x] for x in node.inputs])
            except NotConcreteError:
                return
            self.types.update(zip(node.results, self.steps[node].results, strict=True))
            for edge in () if self.is_static(node) else edges:
                self.readers[edge].append(node)

    def _follow_rows(self) -> None:
        for edge in self.types:
            node = self.schedule.graph.nodes[edge.node]
            if node not in self.steps and not isinstance(node.op, ops.Parameter | ops.Constant):
                self._guess_layout(edge, is_input=True)
        before_mask = set(self.ancestors([self.mask]))
        for node in (node for node in self.steps if not self.is_static(node)):
            reads = [Read(node, edge) for edge in dict.fromkeys(node.inputs) if edge]
            reads = [read for read in reads if read.is_of_value]
            for read in sorted(reads, key=lambda read: read.edge not in self.late):
                found = self.reach(read).results if read.edge in self.layouts else ()
                for edge, rows in zip(node.results, found, strict=False):
                    if isinstance(rows, tuple):
                        self.layouts.setdefault(edge, rows)
            is_matmul = self.steps[node].has_matmul and self.layouts.keys() & node.results
            if (is_matmul and node not in before_mask) or any(x.edge in self.late for x in reads):
                self.late.update(node.results)
            for edge in node.results:
                self.sources[edge] = self._sources_of(reads)
                self._guess_layout(edge, is_input=False)

    def _guess_layout(self, edge: Edge, is_input: bool) -> None:
        """By shape: for an input, or after a node that mixes rows if no other axis could fit."""
        shape = getattr(self.types[edge], "shape", ())
        is_clear = is_input or all(size == 1 or shape.count(size) == 1 for size in self.rows)
        fits = is_traced(self.types[edge]) and shape[: len(self.rows)] == self.rows
        if fits and is_clear and edge not in self.layouts:
            self.layouts[edge] = leading(self.rows)
            if edge not in self.late:
                self.sources[edge] = frozenset([edge])

    def _sources_of(self, reads: list[Read]) -> frozenset[Edge]:
        query, key, every = set[Edge](), set[Edge](), set[Edge]()
        for read in reads:
            every |= (sources := self.sources[read.edge])
            for call in self.reach(read).attention if self.steps[read.node].has_calls else ():
                query |= sources if call[0] else set()
                key |= sources if call[1] else set()
        return frozenset(query if query and query.isdisjoint(key) else every)
