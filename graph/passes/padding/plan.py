"""Which nodes may leave garbage in their padded rows, because nothing that is kept reads it."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from pallas_ops.core.rowwise import PRIME, Rows, leading

from ... import ops
from ...ir import Edge, Node
from ...ir.evaluation import Evaluation
from ...op import NotConcreteError, Value
from ...op.limits import current_budget, spending
from ...op.values import NodeError
from .flow import Flow, Read
from .layouts import leading_axes

# Ops that are linear in their first input, and read some of its elements, or move them all.
_PICKING = ops.Gather, ops.GatherElements, ops.GatherND, ops.Index, ops.Slice
_RESHAPING = ops.Identity, ops.OnnxFlatten, ops.Reshape, ops.Squeeze, ops.Unsqueeze
_MOVING = *_RESHAPING, ops.Cast, ops.Transpose
# Ops that are linear in these inputs, and read some of their elements when given a mask.
_MASKING = {ops.MaskedFill: (0,), ops.MatMul: (0, 1), ops.Mul: (0, 1), ops.Where: (1, 2)}


class Plan(Flow):
    """What can be skipped.

    Attributes:
        skippable: The nodes that are right on a chunk of rows, and whose padded rows no one needs.
        attending, picking: Reads of rows that the mask may lack. Only a run can tell which.
    """

    def __init__(self, evaluation: Evaluation, mask: Edge, start: int) -> None:
        self.attending: list[Read] = []
        self.picking: list[Read] = []
        #: The late values whose padded rows are needed, each with the node to blame, if any.
        self._leaks: dict[Edge, Node | None] = {}
        with spending(copy.copy(current_budget())):  # The steps spend again when they really run.
            super().__init__(evaluation, mask, start)
            self._find_leaks()
            self.skippable = set(filter(self._is_skippable, self.steps))

    @property
    def has_work(self) -> bool:
        return any(self.steps[node].has_matmul for node in self.skippable)

    def require_work(self) -> None:
        if self.has_work:
            return
        if leak := next(filter(None, self._leaks.values()), None):
            reason = f"padded positions reach kept ones through {leak.name} ({leak.op.kind})"
        elif self._leaks:
            reason = "no output is known to have the mask's positions"
        else:
            reason = "no matmul works on a tensor whose leading axes are the mask's"
        raise ValueError(f"skip_padding: found nothing to skip, because {reason}.")

    def shared_by(self, columns: Sequence[Sequence[Node]]) -> Self:
        """The plan for a scan's body, whose nodes end the columns and stand for all in them.

        It skips nothing if another layer's padded rows are needed where the body's are not.
        """
        inside = {node for column in columns for node in column}

        def is_needed(edge: Edge) -> bool:
            if edge in self.late:
                return edge in self._leaks
            return self.is_read_later(edge) or not inside.issuperset(self.readers[edge])

        if not any(
            is_needed(edge) and self.is_safe(edge._replace(node=column[-1].index))
            for column in columns
            for node in column
            for edge in node.results
        ):
            return self
        plan = copy.copy(self)
        plan._leaks, plan.skippable = dict.fromkeys(self.late), set()
        return plan

    def is_safe(self, edge: Edge) -> bool:
        """Whether a value may have garbage in its padded rows."""
        return edge in self.late and edge not in self._leaks

    def is_reshape(self, node: Node) -> bool:
        return type(node.op) in _RESHAPING

    def is_dropout(self, node: Node) -> bool:
        """Whether the node drops elements, so that it has to draw for the whole batch."""
        is_plain = type(node.op) is ops.Dropout and not node.op.return_mask
        return is_plain and "random_bits" in self.steps[node].primitives

    def is_picked(self, edge: Edge) -> bool:
        """Whether only some of a value's elements may be read."""
        return not self.is_read_later(edge) and all(map(self._picks, self.reads_of(edge)))

    def _picks(self, read: Read) -> bool:
        """Whether a read is of the elements that early values choose."""
        node, edge = read
        if not _is_float(self.types[edge]):
            return False
        if losses := self.reach(read).losses:
            (counted, *_), *others = self.reach_of_late(node).losses
            return any(losses[0][1:]) and counted is None and not others
        is_alone = [x for x in node.inputs if x in self.late] == [edge]
        if not (is_alone and node.num_outputs == 1 and _is_float(self.types[node.results[0]])):
            return False
        if read.position in _MASKING.get(type(node.op), ()):
            return any(x in self.layouts for x in node.inputs if x != edge)
        is_moved = type(node.op) in _MOVING and self.is_picked(node.results[0])
        return is_moved or type(node.op) in _PICKING

    def _find_leaks(self) -> None:
        """From the outputs back, finds the values whose padded rows something needs."""
        later = {x for node in self.schedule.steps[self.stop :] for x in node.inputs}
        later |= {*self.schedule.graph.outputs} - self._outputs_with_the_masks_rows()
        for edge in (x for node in reversed(self.steps) for x in self.used(node) if x in self.late):
            reads = self.reads_of(edge)
            if edge not in self.layouts:
                self._leaks[edge] = self.schedule.graph.nodes[edge.node] if reads else None
            elif edge in later:
                self._leaks[edge] = None
            else:
                attending = list(filter(self._attends, reads))
                others = [x for x in reads if x not in attending and not self._is_harmless(x)]
                if blocked := [read for read in others if not self._picks(read)]:
                    self._leaks[edge] = self._blame(blocked[0])
                else:
                    self.attending += attending
                    self.picking += others

    def _blame(self, read: Read) -> Node | None:
        after = (self._leaks[x] for x in read.node.results if x in self._leaks)
        return next(after, read.node) if self._is_row_wise(read) else read.node

    def _is_row_wise(self, read: Read) -> bool:
        """Whether a row of the value reaches only that row of the node's results."""
        found = dict(zip(read.node.results, self.reach(read).results, strict=True))
        is_own = all(found[x] in (None, self.layouts.get(x)) for x in self.used(read.node))
        return is_own and not self.steps[read.node].has_updates

    def _stays_in_padding(self, read: Read) -> bool:
        pairs = zip(read.node.results, self.reach(read).results, strict=True)
        return self._is_row_wise(read) and not any(rows and x in self._leaks for x, rows in pairs)

    def _is_harmless(self, read: Read) -> bool:
        is_attended = any(any(call[1:]) for call in self.reach(read).attention)
        return not is_attended and self._stays_in_padding(read)

    def _attends(self, read: Read) -> bool:
        """Whether a value is attention's keys or values, under masks that early values make."""
        calls = self.reach(read).attention
        places = {rows for call in calls for rows in call[1:3] if rows is not None}
        if not (len(calls) == len(places) == 1 and is_by_position(*places)):
            return False
        # Where every query counts, only the mask itself could hide the padding from them.
        early = (self.sources[x] for x in read.node.inputs if x and x not in self.late)
        reads_mask = any(self.sources[self.mask] & sources for sources in early)
        can_hide = reads_mask or self._leaks.keys().isdisjoint(read.node.results)
        has_late_masks = any(self.reach_of_late(read.node).attention[0][3:])
        return can_hide and not has_late_masks and self._stays_in_padding(read)

    def _outputs_with_the_masks_rows(self) -> set[Edge]:
        """A model may have two sequences of one shape, as a translator does. The mask is for one.

        It is for those that read it, or, if none does, for the only one.
        """
        matmuls = (node.results[0] for node, step in self.steps.items() if step.has_matmul)
        sequences, own = (
            {self.sources[x] for x in matmuls if x in self.late},
            self.sources[self.mask],
        )
        if sequences and not any(own & sequence for sequence in sequences):
            own = frozenset.intersection(*sequences)
        return {edge for edge in self.schedule.graph.outputs if own & self.sources[edge]}

    def _is_skippable(self, node: Node) -> bool:
        if self.steps[node].has_calls or node.subgraphs or self.is_static(node):
            return False
        if not all(self.is_safe(x) and self.chunk_shape(x, PRIME) for x in self.used(node)):
            return False
        shapes = {x: shape for x in node.inputs if x and (shape := self.chunk_shape(x, PRIME))}
        # A lookup isn't: each chunk would add a whole table to the table's gradient.
        has_floats = any(_is_float(self.types[x]) for x in shapes)
        if not (has_floats and all(self._is_row_wise(Read(node, x)) for x in shapes)):
            return False
        if self.is_reshape(node) or self.is_dropout(node):
            return node.inputs[0] in shapes
        return self._runs_on_a_chunk(node, shapes)

    def _runs_on_a_chunk(self, node: Node, shapes: dict[Edge, tuple[int, ...]]) -> bool:
        types = {x: self.types[x] for x in node.inputs if x}
        types |= {x: _resized(types[x], shape) for x, shape in shapes.items()}
        try:
            chunk = self.trace(node, [x and types[x] for x in node.inputs])
        except (NodeError, NotConcreteError):  # It reads a shape, or a value for each position.
            return False
        rows = {Read(node, x).position: leading(y[: y.index(PRIME) + 1]) for x, y in shapes.items()}
        layouts = chunk.reach(rows, PRIME).results
        for edge in self.used(node):
            layout, found = layouts[edge.result], chunk.results[edge.result]
            if not (isinstance(layout, tuple) and leading_axes(found.shape, layout)):
                return False
            if found.size != PRIME * math.prod(self.row_shape(edge)):
                return False
        return True


def is_by_position(layout: Rows) -> bool:
    """Whether an operand of attention has the rows on its axes of samples and of positions."""
    return isinstance(layout, tuple) and all(place.axis in (0, 2) for place in layout)


def _resized(whole: ShapedArray, shape: tuple[int, ...]) -> ShapedArray:
    unsplit = whole.sharding.update(spec=jax.P(*[None] * len(shape)))
    return whole.update(shape=shape, sharding=unsplit)


def _is_float(value: Value) -> bool:
    return isinstance(value, ShapedArray) and jnp.issubdtype(value.dtype, jnp.floating)
