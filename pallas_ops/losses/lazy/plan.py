"""What a search returns: calls that will make a formula, once their operands are computed.

The search can't make it as it goes, because it has to know what to compute first.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from ..checks import Shape, Values
from .formula import Unsupported
from .program import Node, Value

T = TypeVar("T", covariant=True)


class NotFollowed(Exception):
    """The search can't go back through `node`."""

    def __init__(self, node: Node | None, reason: str) -> None:
        self.node, self.reason = node, reason


@dataclasses.dataclass(frozen=True)
class Plan(Generic[T]):
    """`function(*arguments)`, where a `Value` stands for its array and a `Plan` for its result."""

    function: Callable[..., T]
    arguments: tuple[object, ...]
    node: Node | None = None  # The step of the logits that this replaces, if it is one.

    def _walk(self) -> Iterator[object]:
        yield self
        for argument in self.arguments:
            yield from argument._walk() if isinstance(argument, Plan) else [argument]

    def values(self) -> list[Value]:
        return [x for x in self._walk() if isinstance(x, Value)]

    def replaced(self) -> list[Node]:
        return [x.node for x in self._walk() if isinstance(x, Plan) and x.node]

    def run(self, arrays: Mapping[Value, Array]) -> T:
        def argument(x: object) -> object:
            return (
                x.run(arrays) if isinstance(x, Plan) else arrays[x] if isinstance(x, Value) else x
            )

        arguments = [*map(argument, self.arguments)]
        try:
            return self.function(*arguments)
        except Unsupported as error:
            raise NotFollowed(self.node, str(error)) from None


def call(function: Callable[..., T], *arguments: object) -> Plan[T]:
    return Plan(function, arguments)


class Compact(NamedTuple):
    """A value as it was before it was broadcast, with size 1 along the axes that repeat it."""

    plan: Plan[Values]  # A constant scalar comes as a NumPy array.
    shape: Shape

    def varies_only_along(self, axis: int) -> bool:
        return all(size == 1 for i, size in enumerate(self.shape) if i != axis)


def compact(value: Value) -> Compact:
    value, node = value.origin()
    if node and node.name in ("broadcast_in_dim", "convert_element_type", "transpose", "pvary"):
        inner = compact(node.operands[0])
        if node.name == "broadcast_in_dim":
            sizes = dict(zip(node.params["broadcast_dimensions"], inner.shape, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in range(len(value.shape)))
            return Compact(call(lambda x: x.reshape(shape), inner.plan), shape)
        if node.name == "transpose":
            order = node.params["permutation"]
            shape = tuple(inner.shape[axis] for axis in order)
            return Compact(call(lambda x: x.transpose(order), inner.plan), shape)
        return Compact(call(lambda x: x.astype(value.aval.dtype), inner.plan), inner.shape)
    return Compact(call(_on_host_if_scalar, value, value.aval), value.shape)


def _on_host_if_scalar(x: Array, aval: jax.core.ShapedArray) -> Values:
    if isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True):
        return x
    return np.asarray(x).astype(aval.dtype) if aval.size == 1 else jax.numpy.asarray(x)
