"""Which nodes may leave garbage in their padded rows, because nothing that is kept reads it."""

import collections
import copy
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from pallas_ops.core.rowwise import PRIME, Layout, Lost, Rows, leading

from ... import ops
from ...ir import Edge, Node
from ...ir.analysis import edges_with_role
from ...ir.evaluation import Evaluation
from ...op import NotConcreteError, Role, Value
from ...op.limits import current_budget, spending
from ...op.values import NodeError
from .layouts import leading_axes
from .steps import Step, is_traced, step_tracer, type_of

# Each is linear in a float input. The first kind reads only some of its elements, the second does
# when it is given a mask, and the third moves them all.
_PICKING = ops.Gather, ops.GatherElements, ops.GatherND, ops.Index, ops.Slice
_MASKING = ops.MaskedFill, ops.MatMul, ops.Mul, ops.Where
_MOVING = (
    ops.Cast,
    ops.Identity,
    ops.OnnxFlatten,
    ops.Reshape,
    ops.Squeeze,
    ops.Transpose,
    ops.Unsqueeze,
)


class Read(NamedTuple):
    """A node's read of a value."""

    node: Node
    edge: Edge

    @property
    def position(self) -> int:
        """Of several, the last, which is the one that a `Step` follows."""
        return max(i for i, edge in enumerate(self.node.inputs) if edge == self.edge)


class Plan:
    """For the steps from `start` that can be traced, at the shapes that `evaluation` has.

    Attributes:
        types: Each value with types in the place of traced arrays.
        layouts: Where values have the mask's rows.
        late: The values that a matmul of rows leads to. The others are computed in full.
        skippable: The nodes that are right on a chunk of rows, and whose padded rows no one needs.
        attending, picking: Reads of rows that the mask may lack. Only a run can tell which.
    """

    def __init__(self, evaluation: Evaluation, start: int) -> None:
        self.evaluation, self.graph = evaluation, evaluation.schedule.graph
        assert self.graph.padding_mask is not None
        self.mask, self._trace = self.graph.padding_mask, step_tracer(evaluation)
        self.types: dict[Edge, Value] = {}
        self.steps: dict[Node, Step] = {}
        self.layouts: dict[Edge, Layout] = {}
        self._guessed: set[Edge] = set()
        self.late: set[Edge] = set()
        self.skippable: set[Node] = set()
        self.attending: list[Read] = []
        self.picking: list[Read] = []
        self.readers: dict[Edge, list[Node]] = collections.defaultdict(list)
        #: For each late value, the node that needs its padded rows, if one does.
        self._leaks: dict[Edge, Node | None] = {}
        with spending(copy.copy(current_budget())):  # The steps spend again when they really run.
            self._trace_steps(start)
            self.stop = start + len(self.steps)
            self.rows = tuple(getattr(self.types.get(self.mask), "shape", ()))
            if self.has_rows:
                self._find_layouts()
                self._find_leaks()
                self.skippable = set(filter(self._is_skippable, self.steps))

    @property
    def has_rows(self) -> bool:
        """Whether there are several, and `jax.export` hasn't left their number open."""
        return all(isinstance(size, int) for size in self.rows) and math.prod(self.rows) > 1

    @property
    def has_work(self) -> bool:
        return any(self.steps[node].has_matmul for node in self.skippable)

    def require_work(self) -> None:
        if self.has_work:
            return
        if leak := next(filter(None, self._leaks.values()), None):
            reason = f"padded positions reach kept ones through {leak.name} ({leak.op.kind})"
        elif self.late:
            reason = "no output is known to have the mask's positions"
        else:
            reason = "no matmul works on a tensor whose leading axes are the mask's"
        raise ValueError(f"skip_padding: found nothing to skip, because {reason}.")

    def ancestors(self, edges: Iterable[Edge]) -> list[Node]:
        """The steps that these values need, in order."""
        needed, found = {edge.node for edge in edges}, []
        for node in reversed(self.steps):
            if node.index in needed and not self.is_static(node):
                needed.update(node.producers)
                found.append(node)
        return found[::-1]

    def is_static(self, node: Node) -> bool:
        return not (is_traced(self.steps[node].results) or self.steps[node].has_updates)

    def is_safe(self, edge: Edge) -> bool:
        """Whether a value may have garbage in its padded rows."""
        return edge in self.late and edge not in self._leaks

    def chunk_shape(self, edge: Edge, rows: int) -> tuple[int, ...] | None:
        """A value's shape on a chunk of rows. It keeps its rank, since ops count their axes."""
        if edge not in self.layouts or not isinstance(whole := self.types[edge], ShapedArray):
            return None
        rank = leading_axes(whole.shape, self.layouts[edge])
        return None if rank is None else (*[1] * (rank - 1), rows, *whole.shape[rank:])

    def row_shape(self, edge: Edge) -> tuple[int, ...]:
        shape = self.types[edge].shape
        return shape[leading_axes(shape, self.layouts[edge]) :]

    def is_reshape(self, node: Node) -> bool:
        return isinstance(node.op, _MOVING) and self.steps[node].primitives <= {
            "reshape",
            "squeeze",
        }

    def is_dropout(self, node: Node) -> bool:
        """Whether the node drops elements, so that its draws have to be made for the whole batch."""
        is_plain = type(node.op) is ops.Dropout and not node.op.return_mask
        return is_plain and "random_bits" in self.steps[node].primitives

    def picks(self, read: Read) -> bool:
        """Whether a read may be of some elements only, which early values choose."""
        node, edge = read
        others = [x for x in node.inputs if x and x != edge]
        if not _is_float(self.types[edge]):
            return False
        if (reach := self.steps[node].reach({read.position: Lost("unknown")})).losses:
            late = self.steps[node].reach(self._late_inputs(node))
            has_operand = any(any(loss[1:]) for loss in reach.losses)
            return len(reach.losses) == 1 and has_operand and late.losses[0][0] is None
        if node.inputs.count(edge) > 1 or self.late.intersection(others):
            return False
        if node.num_outputs > 1 or not _is_float(self.types[result := node.results[0]]):
            return False
        if type(node.op) in _PICKING or (
            type(node.op) in _MASKING and self.layouts.keys() & others
        ):
            return type(node.op) is not ops.Where or read.position > 0
        return type(node.op) in _MOVING and self.is_picked(result)

    def is_picked(self, edge: Edge) -> bool:
        is_inside = self.evaluation.schedule.last_use.get(edge, 0) < self.stop
        return is_inside and all(self.picks(Read(node, edge)) for node in self.value_readers(edge))

    def value_readers(self, edge: Edge) -> list[Node]:
        shapes_only = {
            x
            for x in self.readers[edge]
            if edges_with_role(x, Role.SHAPE_ONLY).count(edge) == x.inputs.count(edge)
        }
        return [node for node in self.readers[edge] if node not in shapes_only]

    def _trace_steps(self, start: int) -> None:
        evaluation = self.evaluation
        for node in evaluation.schedule.steps[start:]:
            for edge in {*filter(None, node.inputs), self.mask} - self.types.keys():
                if evaluation.has(edge):
                    self.types[edge] = type_of(evaluation.read(edge))
            if not all(edge in self.types for edge in node.inputs if edge):
                break
            try:
                step = self._trace(node, [edge and self.types[edge] for edge in node.inputs])
            except NotConcreteError:
                break
            self.steps[node] = step
            self.types.update(zip(node.results, step.results, strict=True))
            if not self.is_static(node):
                for edge in dict.fromkeys(filter(None, node.inputs)):
                    self.readers[edge].append(node)

    def _reads(self, node: Node) -> Iterator[Read]:
        """The node's reads of rows, the late ones first."""
        edges = [x for x in dict.fromkeys(node.inputs) if x in self.layouts]
        return (Read(node, x) for x in sorted(edges, key=lambda x: x not in self.late))

    def _reached(self, read: Read) -> list[Rows]:
        return self.steps[read.node].reach({read.position: self.layouts[read.edge]}).results

    def _late_inputs(self, node: Node) -> dict[int, Lost]:
        return {i: Lost("unknown") for i, edge in enumerate(node.inputs) if edge in self.late}

    def _find_layouts(self) -> None:
        """Follows the rows from the inputs, and marks the late values."""
        for edge, value in self.types.items():
            source = self.graph.nodes[edge.node]
            if source not in self.steps and not isinstance(source.op, ops.Parameter | ops.Constant):
                self._guess_layout(edge, value, is_input=True)
        before_mask = set(self.ancestors([self.mask]))
        for node, step in self.steps.items():
            if self.is_static(node):
                continue
            for read in self._reads(node):
                for edge, rows in zip(node.results, self._reached(read), strict=True):
                    if isinstance(rows, tuple):
                        self.layouts.setdefault(edge, rows)
            starts = (
                step.has_matmul and self.layouts.keys() & node.results and node not in before_mask
            )
            if starts or any(
                node in self.value_readers(x) for x in self.late.intersection(node.inputs)
            ):
                self.late.update(node.results)
            for edge in node.results:
                self._guess_layout(edge, self.types[edge], is_input=False)

    def _guess_layout(self, edge: Edge, value: Value, is_input: bool) -> None:
        """By its shape: for an input, or after a node that mixes rows if no other axis could fit."""
        shape, rank = getattr(value, "shape", ()), len(self.rows)
        sizes = [size for size in self.rows if size != 1]
        is_clear = is_input or all(shape.count(size) == 1 for size in sizes)
        if edge not in self.layouts and is_traced(value) and shape[:rank] == self.rows and is_clear:
            self.layouts[edge] = leading(self.rows)
            self._guessed.add(edge)

    def _find_leaks(self) -> None:
        """From the outputs back, finds the values whose padded rows something needs."""
        outputs, last_use = self._outputs_with_the_masks_rows(), self.evaluation.schedule.last_use
        later = {x for node in self.evaluation.schedule.steps[self.stop :] for x in node.inputs}
        for node in reversed(self.steps):
            for edge in self.late.intersection(node.results, last_use):
                reads = [Read(reader, edge) for reader in self.value_readers(edge)]
                if edge not in self.layouts:
                    self._leaks[edge] = node if reads else None
                elif edge in later or (edge in self.graph.outputs and edge not in outputs):
                    self._leaks[edge] = None
                elif blocked := [read for read in reads if self._allows(read) is None]:
                    reader = blocked[0].node
                    after = (self._leaks[x] for x in reader.results if x in self._leaks)
                    self._leaks[edge] = (
                        next(after, reader) if self._is_row_wise(blocked[0]) else reader
                    )
                else:
                    for read in reads:
                        self._allows(read).append(read)  # type: ignore[union-attr]

    def _is_row_wise(self, read: Read) -> bool:
        """Whether a row of the value reaches only that row of the node's results."""
        pairs = zip(read.node.results, self._reached(read), strict=True)
        used = self.evaluation.schedule.last_use
        is_own = all(x is None or x == self.layouts.get(edge) for edge, x in pairs if edge in used)
        return is_own and not self.steps[read.node].has_updates

    def _allows(self, read: Read) -> list[Read] | None:
        """`None` if a read needs the padded rows, and otherwise the list that it belongs in."""
        node, step = read.node, self.steps[read.node]
        pairs = zip(node.results, self._reached(read), strict=True)
        is_harmless = self._is_row_wise(read) and not any(x and y in self._leaks for y, x in pairs)
        calls = step.reach({read.position: self.layouts[read.edge]}).attention
        if not any(any(call[1:]) for call in calls):
            return [] if is_harmless else self.picking if self.picks(read) else None
        places = {x for x in calls[0][1:3] if x is not None}
        has_early_masks = not any(step.reach(self._late_inputs(node)).attention[0][3:])
        is_plain = len(calls) == len(places) == 1 and is_by_position(*places)
        # Where every query counts, only the mask itself could hide the padding from them.
        own = self._sources.get(self.mask, frozenset())
        reads_mask = any(
            own & self._sources.get(x, set()) for x in node.inputs if x not in self.late
        )
        can_hide = reads_mask or self._leaks.keys().isdisjoint(node.results)
        return self.attending if is_harmless and is_plain and has_early_masks and can_hide else None

    def _outputs_with_the_masks_rows(self) -> set[Edge]:
        """A model may have two sequences of one shape, as a translator does. The mask is for one.

        It is for those that read it, or, if none does, for the only one.
        """
        sources = self._sources = {x: frozenset([x]) for x in self.layouts}
        for node, step in self.steps.items():
            reads = [x for x in node.inputs if x in sources and node in self.value_readers(x)]
            found = [sources[x] for x in reads]
            if step.has_calls:
                marked = [
                    step.reach({Read(node, x).position: Lost("unknown")}).attention for x in reads
                ]
                query, key = (
                    frozenset().union(
                        *(
                            x
                            for x, calls in zip(found, marked, strict=True)
                            if calls and calls[0][i]
                        )
                    )
                    for i in (0, 1)
                )
                found = [query] if query and query.isdisjoint(key) else found
            for edge in node.results:  # Rearranged tokens, such as a decoder's, are a new sequence.
                if edge in self.late or edge not in self._guessed:
                    sources[edge] = frozenset().union(*found)
        streams = {
            sources[node.results[0]]
            for node, x in self.steps.items()
            if x.has_matmul and node.results[0] in self.late
        }
        own = sources.get(self.mask, frozenset())
        if not any(own & stream for stream in streams) and streams:
            own = frozenset.intersection(*streams)
        return {edge for edge in self.graph.outputs if own & sources.get(edge, frozenset())}

    def _is_skippable(self, node: Node) -> bool:
        step, used = self.steps[node], self.evaluation.schedule.last_use
        results = [edge for edge in node.results if edge in used]
        shapes = {
            x: shape for x in filter(None, node.inputs) if (shape := self.chunk_shape(x, PRIME))
        }
        if step.has_calls or node.subgraphs or self.is_static(node):
            return False
        if not all(self.is_safe(x) and self.chunk_shape(x, PRIME) for x in results):
            return False
        # A lookup isn't: each chunk would add a whole table to the table's gradient.
        if not any(_is_float(self.types[x]) for x in shapes):
            return False
        if not all(self._is_row_wise(Read(node, x)) for x in shapes):
            return False
        if self.is_reshape(node) or self.is_dropout(node):
            return node.inputs[0] in shapes
        inputs = [
            _resized(self.types[x], shapes[x]) if x in shapes else x and self.types[x]
            for x in node.inputs
        ]
        try:
            chunk = self._trace(node, inputs)
        except (NodeError, NotConcreteError):  # It reads a shape, or a value for each position.
            return False
        rows = {
            i: leading(shapes[x][: shapes[x].index(PRIME) + 1])
            for i, x in enumerate(node.inputs)
            if x in shapes
        }
        found = zip(node.results, chunk.results, chunk.reach(rows, PRIME).results, strict=True)
        return all(
            isinstance(layout, tuple)
            and leading_axes(value.shape, layout)
            and value.size == math.prod(self.chunk_shape(edge, PRIME) or ())
            for edge, value, layout in found
            if edge in used
        )


def is_by_position(layout: Rows) -> bool:
    """Whether an operand of attention has the rows on its axes of samples and of positions."""
    return isinstance(layout, tuple) and all(place.axis in (0, 2) for place in layout)


def _resized(whole: ShapedArray, shape: tuple[int, ...]) -> ShapedArray:
    return whole.update(
        shape=shape, sharding=whole.sharding.update(spec=jax.P(*[None] * len(shape)))
    )


def _is_float(value: Value) -> bool:
    return isinstance(value, ShapedArray) and jnp.issubdtype(value.dtype, jnp.floating)
