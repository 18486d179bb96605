"""What attention and the head share: a path of nodes that is fused once it is traced.

A loaded graph's shapes and constants are certain only then. So a `Region` keeps the ops that it
replaces, and runs them as they stand wherever the fused form turns out not to apply.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ... import ops
from ...ir import Edge, Node, Tensor
from ...ir.analysis import readers, value_readers
from ...op import Context, MaybeStatic, Op, Value, is_static
from ...op.values import is_float
from ..matcher import Path, Pattern
from ..rewriter import Replacement, Rewriter

#: Op classes that a path may pass through, each with the inputs by which it may enter them.
Through = Mapping[type[Op], tuple[int, ...]]
ARITHMETIC: Through = {ops.Add: (0, 1), ops.Mul: (0, 1), ops.Div: (0,), ops.Tanh: (0,)}
COPIES: Through = {ops.Cast: (0,), ops.Reshape: (0,)}


def path_from(start: Pattern, through: Through) -> Path:
    """The pattern for a part of a region's main path."""
    # A value may have a second reader: see `attention._nan_check`.
    return Path(start, through, max_steps=10, where=_can_fuse, max_readers=2)


def _can_fuse(node: Node) -> bool:
    op = node.op
    if node.num_outputs > 1:
        return False
    if isinstance(op, ops.Cast):
        return is_float(op.to) and op.to.itemsize > 1
    return not op.elementwise or len(set(node.inputs)) == len(node.inputs)


class CannotFuse(Exception):
    """The fused form would not give what the members do."""


class Step(NamedTuple):
    """A member, its operands, and the position among them of the main path's value."""

    op: Op
    operands: list[Value]
    position: int
    #: For each operand that a member off the main path makes, that member and its operands.
    sources: list["tuple[Op, list[Value]] | None"]

    @property
    def other(self) -> Value:
        return self.operands[1 - self.position]


class Region(Op):
    """`members` in order. The first `num_off_path` are off the main path, which the others form.

    `wiring` says what each reads: an index into the inputs followed by the members' results, or
    -1 for an absent input.
    """

    members: tuple[Op, ...]
    wiring: tuple[tuple[int, ...], ...]
    num_off_path: int

    def fused(self, steps: list[Step], context: Context) -> Value:
        raise NotImplementedError

    def fallback_context(self, context: Context) -> Context:
        """How the main path's members run where the fused form doesn't apply."""
        return context

    def apply(self, *inputs: MaybeStatic, context: Context) -> Value:
        values: list[Value] = list(inputs)
        for op, wires in zip(self.members[: self.num_off_path], self.wiring, strict=False):
            values.append(context.call(op, *_read(values, wires)))
        try:
            return self.fused(list(self._steps(values, len(inputs))), context)
        except CannotFuse:
            context = self.fallback_context(context)
        for op, wires in list(zip(self.members, self.wiring, strict=True))[self.num_off_path :]:
            values.append(context.call(op, *_read(values, wires)))
        return values[-1]

    def _steps(self, values: list[Value], num_inputs: int) -> Iterator[Step]:
        def source(wire: int) -> tuple[Op, list[Value]] | None:
            if not 0 <= (member := wire - num_inputs) < self.num_off_path:
                return None
            return self.members[member], _read(values, self.wiring[member])

        for op, wires in list(zip(self.members, self.wiring, strict=True))[self.num_off_path :]:
            position = next((i for i, wire in enumerate(wires) if wire >= len(values)), 0)
            yield Step(op, _read(values, wires), position, list(map(source, wires)))

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(op.kind for op in self.members[self.num_off_path :])})"

    @classmethod
    def replacing(
        cls, rewriter: Rewriter, path: Sequence[Node], off_path: Sequence[Node] = ()
    ) -> Replacement | None:
        """One node for `path`, or `None` if a node outside it reads a value on it."""
        on_path, read_by = set(path), rewriter.analysis(value_readers)
        if len(on_path) < len(path) or not all(read_by[x.index] <= on_path for x in path[:-1]):
            return None
        if any(on_path.intersection(producers(node)) for node in off_path):
            return None
        # As an input, a Python number would arrive as an array, and widen what it meets.
        sources = (x for node in (*off_path, *path) for x in producers(node))
        numbers = [x for x in sources if isinstance(x.op, ops.Constant) and x.op.weak]
        members = list(dict.fromkeys([*numbers, *off_path, *path]))
        member_ops, operands = zip(*map(_as_member, members), strict=True)
        results = [Edge(node.index) for node in members]
        inputs = list(dict.fromkeys(x for xs in operands for x in xs if x and x not in results))
        wires = {x: wire for wire, x in enumerate([*inputs, *results])}
        wiring = tuple(tuple(wires[x] if x else -1 for x in xs) for xs in operands)
        op = cls(member_ops, wiring, len(members) - len(path))
        # A node stays if its shape is read, which costs nothing, or it is an output.
        dropped = {path[-1]}
        for node in reversed(path[:-1]):
            if rewriter.analysis(readers)[node.index] <= dropped and not rewriter.is_output(node):
                dropped.add(node)
                rewriter.drop(node)
        # A node's random key derives from its name, so a dropout draws what it would alone.
        name = next((node.name for node in path if node.op.random), path[-1].name)
        return lambda: rewriter.add(op, name, *(_input(rewriter, path[0], x) for x in inputs))


def producers(node: Node) -> list[Node]:
    return [node.graph.nodes[index] for index in node.producers]


def _as_member(node: Node) -> tuple[Op, Sequence[Edge | str | None]]:
    """A region owns no weights, so a `Linear` becomes a `Gemm` that takes them as inputs."""
    if type(node.op) is ops.Linear:
        return ops.Gemm(trans_b=True), [node.inputs[0], *node.op.weights()]
    return node.op, node.inputs


def _input(rewriter: Rewriter, first: Node, operand: Edge | str) -> Tensor:
    """The tensor for an edge, or for the name of a weight of the path's first node."""
    if isinstance(operand, Edge):
        return rewriter.value(operand)
    weight, x = rewriter.weight(first, operand), rewriter.value(first.inputs[0])
    return rewriter.add(ops.CastLike(), first.name, weight, x)


def _read(values: list[Value], wires: tuple[int, ...]) -> list[Value]:
    return [values[wire] if 0 <= wire < len(values) else None for wire in wires]


def require(condition: object) -> None:
    if not condition:
        raise CannotFuse


def number(value: Value) -> float | None:
    """The one element of a static value."""
    return float(np.asarray(value).item()) if is_static(value) and np.size(value) == 1 else None


@dataclasses.dataclass
class Scaling:
    """`inner * x`, or after a `Tanh`, `outer * tanh(inner * x)`: a scale and a soft cap."""

    inner: float = 1.0
    outer: float | None = None

    def absorb(self, step: Step, rank: int) -> bool:
        """Takes in a `Tanh`, or a `Mul` or `Div` by a positive number. False for any other step."""
        if type(step.op) is ops.Tanh and self.outer is None:
            self.outer = 1.0
            return True
        is_quotient = type(step.op) is ops.Div and step.position == 0
        if not (is_quotient or type(step.op) is ops.Mul) or np.ndim(step.other) > rank:
            return False
        if (factor := number(step.other)) is None or not 0 < factor < math.inf:
            return False
        factor = 1 / factor if is_quotient else factor
        if self.outer is None:
            self.inner *= factor
        else:
            self.outer *= factor
        return True

    @property
    def scale(self) -> float:
        return self.inner * (self.outer or 1)
