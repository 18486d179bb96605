"""Runs of ops that spell out something which has a leaner form. Only the compiler records them.

A loaded graph's shapes and constants are certain only when it is traced. So an idiom keeps its
members, and runs them as they stand wherever the lean form turns out not to apply.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...op import Context, MaybeStatic, Op, Value, is_static
from ...ops.maths.arithmetic import Div, Mul
from ...ops.nn.activations import Tanh


class Inapplicable(Exception):
    """The lean form would not give what the members do."""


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


class Idiom(Op):
    """`members` in order. The first `num_aside` are off the main path, which the others form.

    `wiring` says what each reads: an index into the inputs followed by the members' results, or
    -1 for an absent input.
    """

    members: tuple[Op, ...]
    wiring: tuple[tuple[int, ...], ...]
    num_aside: int

    def lean(self, steps: list[Step], context: Context) -> Value:
        raise NotImplementedError

    def fallback_context(self, context: Context) -> Context:
        """How the main path's members run where the lean form doesn't apply."""
        return context

    def apply(self, *inputs: MaybeStatic, context: Context) -> Value:
        values: list[Value] = list(inputs)
        for op, wires in zip(self.members[: self.num_aside], self.wiring, strict=False):
            values.append(context.call(op, *_read(values, wires)))
        try:
            return self.lean(list(self._steps(values, len(inputs))), context)
        except Inapplicable:
            context = self.fallback_context(context)
        for op, wires in list(zip(self.members, self.wiring, strict=True))[self.num_aside :]:
            values.append(context.call(op, *_read(values, wires)))
        return values[-1]

    def _steps(self, values: list[Value], num_inputs: int) -> Iterator[Step]:
        def source(wire: int) -> tuple[Op, list[Value]] | None:
            if not 0 <= (member := wire - num_inputs) < self.num_aside:
                return None
            return self.members[member], _read(values, self.wiring[member])

        for op, wires in list(zip(self.members, self.wiring, strict=True))[self.num_aside :]:
            position = next((i for i, wire in enumerate(wires) if wire >= len(values)), 0)
            yield Step(op, _read(values, wires), position, list(map(source, wires)))

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(op.kind for op in self.members[self.num_aside :])})"


def _read(values: list[Value], wires: tuple[int, ...]) -> list[Value]:
    return [values[wire] if 0 <= wire < len(values) else None for wire in wires]


def require(condition: Any) -> None:
    if not condition:
        raise Inapplicable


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
        if type(step.op) is Tanh and self.outer is None:
            self.outer = 1.0
            return True
        is_quotient = type(step.op) is Div and step.position == 0
        if not (is_quotient or type(step.op) is Mul) or np.ndim(step.other) > rank:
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
