"""Symbolic tensors: handles on the results of nodes, with Python's operators."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .. import upward
from ..op.sources import Input
from ..op.values import TensorType, canonical, format_type
from ..shapes.sizes import Shape, readable_shape

if TYPE_CHECKING:
    from .graph import Graph, Node


class Edge(NamedTuple):
    """The index of a producer, and which of its results."""

    node: int
    result: int = 0


Operator = Callable[..., "Tensor"]


def _operator(name: str) -> Operator:
    return lambda *operands: getattr(upward.ops, name)()(*operands)


def _logical(name: str) -> Operator:
    return lambda x, *others: _operator(name if x.dtype == bool else f"Bitwise{name}")(x, *others)


def _with_reflection(operator: Operator) -> tuple[Operator, Operator]:
    return operator, lambda a, b: operator(b, a)


def _is_exact(operand: Any) -> bool:
    dtype = operand.dtype if isinstance(operand, Tensor) else np.asarray(operand).dtype
    return dtype is not None and dtype.kind in "biu"


def _true_divide(a: Any, b: Any) -> "Tensor":
    if _is_exact(a) and _is_exact(b):  # `Div` is ONNX's, which truncates integers.
        a, b = (x.astype(canonical(float)) if isinstance(x, Tensor) else x for x in (a, b))
    return upward.ops.Div()(a, b)


def _floor_divide(a: Any, b: Any) -> "Tensor":
    quotient = upward.ops.Div()(a - a % b, b)
    return quotient if _is_exact(quotient) else upward.ops.Round()(quotient)


class Tensor:
    """One result of a node. It has a shape and a dtype, but no values."""

    __slots__ = ("edge", "graph")
    __array_ufunc__ = None  # Makes `array + tensor` come here.

    def __init__(self, graph: "Graph", edge: Edge) -> None:
        self.graph = graph
        self.edge = edge

    @property
    def node(self) -> "Node":
        return self.graph.nodes[self.edge.node]

    @property
    def name(self) -> str:
        """Its node's name, with `:1` after it for the node's second result, and so on."""
        return f"{self.node.name}:{self.edge.result}" if self.edge.result else self.node.name

    @property
    def _type(self) -> TensorType:
        result = self.graph.result_types(self.edge.node)[self.edge.result]
        return result if isinstance(result, TensorType) else TensorType()

    @property
    def shape(self) -> Shape | None:
        """An unknown size reads as its name, or as `None`. So does a shape of unknown rank."""
        return readable_shape(self._type.shape)

    @property
    def dtype(self) -> np.dtype | None:
        dtype = self._type.dtype
        return dtype if dtype is None or isinstance(self.node.op, Input) else canonical(dtype)

    @property
    def ndim(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def astype(self, dtype: Any) -> "Tensor":
        return upward.ops.Cast(dtype)(self)

    def reshape(self, *shape: Any) -> "Tensor":
        """As ONNX's `Reshape`: -1 is worked out, and 0 keeps the size of that axis."""
        sizes = shape[0] if len(shape) == 1 else shape
        if not isinstance(sizes, Tensor):
            sizes = np.atleast_1d(sizes)
            if sizes.size and sizes.dtype.kind not in "iu":
                raise TypeError(f"reshape: sizes must be ints, got {shape}; use -1 or 0.")
            sizes = sizes.astype(np.int64)
        return upward.ops.Reshape()(self, sizes)

    def transpose(self, *axes: Any) -> "Tensor":
        return upward.ops.Transpose(tuple(np.ravel(axes)) or None)(self)

    def __getitem__(self, key: Any) -> "Tensor":
        parts = key if isinstance(key, tuple) else (key,)
        is_array = [isinstance(p, Tensor | np.ndarray | jnp.ndarray | list | tuple) for p in parts]
        arrays = [part for part, flag in zip(parts, is_array, strict=True) if flag]
        index = upward.ops.Index
        pattern = [index.ARRAY if flag else p for p, flag in zip(parts, is_array, strict=True)]
        return index(tuple(pattern))(self, *arrays)

    def __iter__(self) -> Iterator["Tensor"]:
        if not self.shape or not isinstance(self.shape[0], int):
            raise TypeError(f"{self} has no known length to iterate over.")
        return (self[row] for row in range(self.shape[0]))

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no value while it is recorded; use ops.Where or ops.If.")

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None else upward.ops.Equal()(self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None else ~(self == other)

    def __pos__(self) -> "Tensor":
        return self

    __hash__ = object.__hash__
    __add__, __radd__ = _with_reflection(_operator("Add"))
    __sub__, __rsub__ = _with_reflection(_operator("Sub"))
    __mul__, __rmul__ = _with_reflection(_operator("Mul"))
    __truediv__, __rtruediv__ = _with_reflection(_true_divide)
    __floordiv__, __rfloordiv__ = _with_reflection(_floor_divide)
    __mod__, __rmod__ = _with_reflection(_operator("Mod"))
    __pow__, __rpow__ = _with_reflection(_operator("Pow"))
    __matmul__, __rmatmul__ = _with_reflection(_operator("MatMul"))
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __neg__, __abs__ = _operator("Neg"), _operator("Abs")
    __and__ = __rand__ = _logical("And")
    __or__ = __ror__ = _logical("Or")
    __xor__ = __rxor__ = _logical("Xor")
    __invert__ = _logical("Not")

    def __repr__(self) -> str:
        return f"Tensor({self.node.name!r}, {format_type(self.dtype, self.shape)})"
