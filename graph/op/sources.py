"""The ops that take no inputs: where a graph's values come from."""

from typing import Any

import numpy as np
from jax import Array

from .base import OnnxNode, OnnxOp, Op, Weight, normal
from .context import Context
from .fields import DType, as_dtype
from .values import STRING, Value, canonical, is_float, is_string


class Input(Op):
    """An argument of the model.

    A dimension is an int, `None`, or a name: dimensions with one name have one size. `shape=None`
    allows any rank, and `dtype=None` any value, sequences and optionals included.
    """

    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None

    def validate(self) -> None:
        if any(isinstance(size, int) and size < 0 for size in self.shape or ()):
            raise ValueError(f"shape {self.shape} has a negative size; None means unknown.")

    def apply(self) -> Value:
        raise ValueError("was given no value")


class Parameter(Op):
    """A free weight, under the name of its node."""

    weight: Weight

    def weights(self) -> dict[str, Weight]:
        return {"": self.weight}

    def apply(self, *, context: Context) -> Array:
        return context.weight("", canonical(self.weight.dtype))


def free_weight(shape: Any, dtype: Any, init: Any, trainable: bool) -> Weight:
    """The checked arguments of `Graph.parameter`."""
    dtype = as_dtype(dtype)
    if np.ndim(shape) != 1 or not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        raise ValueError(f"shape must hold known sizes, got {shape}")
    shape = tuple(map(int, shape))
    if init is None:
        init = normal(0.02) if is_float(dtype) else 0
    elif isinstance(init, str):
        raise TypeError(f"init must be a number, an array or a function, got {init!r}")
    elif not callable(init) and np.shape(init) not in ((), shape):
        raise ValueError(f"init has shape {np.shape(init)}, not {shape}")
    return Weight(shape, init, trainable and is_float(dtype), dtype)


class Constant(OnnxOp):
    """A static value, cast to `dtype` and broadcast to `shape` if those are given.

    A `weak` constant is a Python number: it doesn't widen the array that it meets.
    """

    value: np.ndarray = 0.0  # type: ignore[assignment]
    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    weak: bool = False

    folds = True
    differentiable = False

    def apply(self) -> Value:
        if self.weak:
            return self.value.item()
        dtype = STRING if is_string(self.value) else self.dtype or self.value.dtype
        value = self.value.astype(dtype, copy=False)
        return value if self.shape is None else np.broadcast_to(value, self.shape)

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        if len(node.attributes) != 1:
            raise ValueError(f"Constant: needs one value attribute, got {list(node.attributes)}.")
        ((attribute, value),) = node.attributes.items()
        dtypes = {"value_float": "float32", "value_int": "int64", "value_string": "object"}
        return cls(np.asarray(value, dtypes.get(attribute.removesuffix("s"))))
