"""Ops made of other ops, or of the user's own function."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from ..op import Array, Context, OnnxValue, OnnxWriter, Op, is_static
from .elementwise import Elementwise, kernel_of


def is_fusable_elementwise(op: Op) -> bool:
    """Whether `op` is elementwise, takes one input and has a kernel, so `Fused` can hold it."""
    schema = op.schema()
    takes_one = len(schema.names) == 1 and not schema.variadic
    return op.elementwise and op.has_kernel and takes_one and not op.random and not op.weights()


class Fused(Elementwise):
    """Elementwise ops applied in order, as one kernel forward and one backward."""

    members: tuple[Op, ...]

    def validate(self) -> None:
        if not self.members:
            raise ValueError("members is empty.")
        for member in self.members:
            if not is_fusable_elementwise(member):
                raise ValueError(f"{member} is not a single-input elementwise op with a kernel.")

    def formula(self, x: Array) -> Array:
        for member in self.members:
            x = Context(implementation="reference").call(member, x)
        return x

    def on_device(self, context: Context, x: Array) -> Array:
        if not context.suits_kernels(x):
            return self.formula(x)
        return kernel_of(self)(x, implementation=context.implementation)

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        return functools.reduce(lambda x, member: w.call(member, x), self.members, x)


class Custom(Op):
    """A plain function of JAX arrays, which returns one array or a tuple.

    `name` labels it in summaries and errors. `data`, if given, is passed to it by that keyword.
    """

    fn: Callable[..., Any]
    name: str | None = None
    data: Any = None

    def apply(self, *inputs: Array) -> Any:
        results = self.fn(*inputs) if self.data is None else self.fn(*inputs, data=self.data)
        results = tuple(results) if isinstance(results, list | tuple) else (results,)
        if not results or not all(isinstance(x, jax.Array) or is_static(x) for x in results):
            got = ", ".join(type(x).__name__ for x in results)
            raise TypeError(f"fn must return an array or a tuple of arrays, got ({got})")
        return results[0] if len(results) == 1 else results
