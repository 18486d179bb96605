"""64-bit values while JAX's x64 setting is off.

An int64 tensor is held in 32 bits until an op could overflow them. That op, and those that go on
from its result, are traced with x64 on. The value returns to 32 bits by saturating where it is an
index or a length, and otherwise with a check: see `values.to_device`.

A double keeps its 64 bits until it meets a float32 or an op that has no 64-bit form. On the way to
a classical operator or a large threshold, where a rounding can choose another branch, it always
keeps them.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..op.application import apply_node, as_static, as_tuple, can_fold
from ..op.schema import Role
from ..op.sources import Constant, Parameter
from ..op.values import (
    FOLD_LIMIT,
    Int64,
    TensorType,
    Value,
    canonical,
    fresh_view,
    is_float,
    is_static,
    is_symbolic,
    is_wide,
    refuse_overflow,
    to_device,
    too_wide,
    x64_is_on,
)
from .analysis import all_nodes, value_producers

if TYPE_CHECKING:
    from ..op import Op
    from ..op.context import Context
    from .graph import Node

    Apply = Callable[[Node, Sequence[Value], Context], tuple[Value, ...]]

# The op classes whose integer results can need more bits than their inputs.
_OVERFLOWING = frozenset(
    {"Abs", "Add", "BitShift", "BitwiseNot", "Div", "ElemSum", "Fused", "Mul", "Neg", "Pow"}
    | {"PRelu", "Shrink", "Sub", "CumProd", "CumSum", "Scatter", "ScatterElements", "ScatterND"}
    | {"ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
)
_MATMULS = frozenset({"Einsum", "Gemm", "MatMul"})
# The op classes that have a 64-bit form, besides those that fold or are elementwise.
_WIDE_CLASSES = frozenset({"ConcatFromSequence", "Hardmax", "SplitToSequence", "TopK"})
_COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
# The op classes that only hand values on, whatever their widths.
_PASSING = frozenset(
    {"SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert", "SequenceLength"}
    | {"Optional", "OptionalGetElement", "OptionalHasElement"}
)
# The operators of `ai.onnx.ml` that only move a double, or round it to float32 first.
_MOVING = frozenset({"ArrayFeatureExtractor", "FeatureVectorizer"})

# Whether the op whose subgraph is running takes 64-bit integers back from it.
_owner_keeps_int64 = contextvars.ContextVar("owner_keeps_int64", default=False)


def apply_at_full_width(
    apply: Apply, node: Node, inputs: Sequence[Value], context: Context, exact: bool
) -> tuple[Value, ...]:
    """`apply(node, inputs, context)`, in 64 bits where 32 could give another result.

    Inputs and results may be `Int64`. `exact` says that the node is one of `exact_nodes`.
    """
    if x64_is_on() or (node.op.kind in _PASSING and _is_built_in(node.op)):
        return apply(node, inputs, context)
    data = _leaves([x for i, x in enumerate(inputs) if _role(node, i) is not Role.STATIC])
    if exact and (any(map(_is_double, data)) or _cast_target(node, inputs) == np.float64):
        return _in_64_bits(apply, node, inputs, context)
    # A constant that doesn't fit is an error where it goes to the device, which is the clearest.
    can_widen = _has_64_bit_form(node) and not _folds(node.op, data)
    if can_widen and _needs_64_bits(node, inputs, data) and not any(map(too_wide, data)):
        return _in_64_bits(apply, node, inputs, context)
    return _in_32_bits(apply, node, inputs, context)


def exact_nodes(nodes: Sequence[Node]) -> set[int]:
    """Which of `nodes`, given producers first, need every bit of a double or lead to one."""
    exact: set[int] = set()
    for node in reversed(nodes):
        inner = (x for body in node.subgraphs for x in all_nodes(body))
        if any(_is_classical(x.op) or _has_large_threshold(x) for x in (node, *inner)):
            exact.add(node.index)
        if node.index in exact:
            exact.update(value_producers(node))
    return exact


def rounds_to_float(op: Op) -> bool:
    """Whether a double gives the same result if it was rounded to float32 before."""
    return op.onnx_name == "Cast" and op.settings()["to"] == np.float32


def declared(value: Value, dtype: np.dtype | None, source: str) -> Value:
    """An input or a weight, as an `Int64` if that is the `dtype` that its graph gives it."""
    is_narrowed = isinstance(value, Array) and dtype is not None and value.dtype != dtype
    return Int64(value, source) if is_narrowed and _is_int64(np.dtype(dtype)) else value


def with_stored_bits(weight: Array, stored: np.ndarray) -> Array:
    """A weight that `init` rounded to float32 as a double: the stored one, until it is trained."""
    with np.errstate(all="ignore"):
        rounded = stored.astype(np.float32)
        lost = np.nan_to_num(stored - rounded, posinf=0, neginf=0)
    with jax.enable_x64(True):
        fixed = lax.stop_gradient(weight)
        exact = fixed.astype(np.float64) + jnp.where(fixed == rounded, lost, 0)
    return with_gradient_of(exact, weight)


def leaving_subgraph(values: Sequence[Value]) -> tuple[Value, ...]:
    """A subgraph's results as its op expects them."""
    convert = _carried if _owner_keeps_int64.get() else _narrowed
    return tuple(_map(convert, list(values)))


def width_of(value: Value) -> contextlib.AbstractContextManager[None]:
    """A block in which `jax.numpy` doesn't narrow `value`."""
    is_int64 = isinstance(value, Array | jax.ShapeDtypeStruct) and _is_int64(value.dtype)
    return jax.enable_x64(True) if is_int64 else contextlib.nullcontext()


def as_int64(value: Value) -> Value:
    """An array of integers in 64 bits."""
    with jax.enable_x64(True):
        return jnp.asarray(_array(value)).astype(f"{value.dtype.kind}8")


def _needs_64_bits(node: Node, inputs: Sequence[Value], data: list[Value]) -> bool:
    op = node.op
    floats = [x for x in data if isinstance(x, Array) and is_float(x.dtype)]
    if (target := _cast_target(node, inputs)) is not None and canonical(target) != target:
        source = jnp.result_type(_array(inputs[0])) if _is_numbers(inputs[0]) else None
        may_not_fit = source is not None and not np.can_cast(source, canonical(target))
        return may_not_fit or op.kind == "CastLike"
    if floats and all(map(is_wide, floats)):
        return True
    if floats and not (op.kind == "Pow" and _holds_int64(inputs[0])):
        return False
    operands = _leaves([x for i, x in enumerate(inputs) if _is_operand(node, i)])
    overflows = op.kind in _OVERFLOWING and op.settings().get("reduction") != "none"
    return any(is_wide(_array(x)) or (overflows and _holds_int64(x)) for x in operands)


def _in_64_bits(
    apply: Apply, node: Node, inputs: Sequence[Value], context: Context
) -> tuple[Value, ...]:
    def widen(x: Value) -> Value:
        if isinstance(x, Array) and is_float(x.dtype) and not node.subgraphs:
            return lax.stop_gradient(x)
        return _in_full(x)

    plain = dataclasses.replace(context, implementation="reference", compute_dtype=None)
    values = _fetched(node, inputs)
    with jax.enable_x64(True):
        results = apply(node, _map(widen, values), plain)
        if _cast_target(node, inputs) is not None and _is_floats(inputs[0]):
            results = tuple(map(_clamped_as_constants_are, results))
    traced = (x for x in _leaves(inputs) if isinstance(x, jax.core.Tracer))
    if node.op.differentiable and not node.subgraphs and any(is_float(x.dtype) for x in traced):
        # JAX would trace the op's rules for gradients later, when x64 is off again.
        rounded = apply(node, _map(_rounded, values), dataclasses.replace(plain, updates={}))
        results = jax.tree.map(_with_gradient_if_float, results, rounded)
    # A position fits in 32 bits, and so does the remainder by a number that does.
    is_remainder = node.op.kind == "Mod" and not is_wide(_array(inputs[1]))
    fits = is_remainder or node.op.kind in ("ArgMax", "ArgMin")

    return _tagged(results, node.name, fits)


def _in_32_bits(
    apply: Apply, node: Node, inputs: Sequence[Value], context: Context
) -> tuple[Value, ...]:
    op, values = node.op, _fetched(node, inputs)
    narrowed = values
    if any(isinstance(x, Int64) or is_wide(x) for x in _leaves(values)):
        narrowed = [_map(_narrowing(node, i, values), x) for i, x in enumerate(values)]
    token = _owner_keeps_int64.set(op.keeps_int64)
    try:
        results = apply(node, narrowed, context)
    finally:
        _owner_keeps_int64.reset(token)
    if op.kind in _MATMULS and any(map(_holds_int64, values)):
        return (Int64(_checked_matmul(node, narrowed, context, results[0]), node.name),)
    if node.subgraphs:
        return _tagged(results, node.name)
    arrays = (x for x in jax.tree.leaves(results) if isinstance(x, Array))
    has_int32 = any(x.dtype in (np.int32, np.uint32) for x in arrays)
    if not has_int32 or not (op.onnx_name or _is_built_in(op)):
        return results
    dtypes = iter(_result_dtypes(node, values, context))
    return jax.tree.map(lambda x: declared(x, next(dtypes, None), node.name), results)


def _narrowing(node: Node, position: int, inputs: Sequence[Value]) -> Callable[[Value], Value]:
    """How an op that runs in 32 bits gets one of its inputs."""
    op = node.op
    if position >= node.num_arguments + len(node.tied):
        return lambda captured: captured
    if op.keeps_int64:
        return _carried
    if _role(node, position) is Role.SHAPE_ONLY:
        return _rounded
    # Beside floats an integer is an index or a length. Saturated, it is still out of range.
    has_floats = node.weight_names or any(map(_is_floats, _leaves(inputs)))
    counts = op.kind in ("OneHot", "Pow") or _is_classical(op) or node.subgraphs
    is_index = _name(node, position) == "indices" or (has_floats and not counts)
    return _saturated if is_index and _is_built_in(op) else _narrowed


def _result_dtypes(node: Node, inputs: Sequence[Value], context: Context) -> list[np.dtype | None]:
    """The dtype that each leaf of the node's results has with x64 on."""
    dtypes: list[np.dtype | None] = []

    def type_of(x: Value) -> TensorType:
        return TensorType(np.shape(_array(x)), getattr(x, "dtype", None))

    def trace() -> None:
        values = _map(_in_full, list(inputs))
        fresh = dataclasses.replace(context, implementation="reference", updates={})
        dtypes.extend(type_of(x).dtype for x in jax.tree.leaves(apply_node(node, values, fresh)))

    with jax.enable_x64(True):
        if not node.op.runs_on_host:
            jax.eval_shape(trace)
        elif (types := node.op.infer(*_map(type_of, list(inputs)))) is not NotImplemented:
            dtypes += [getattr(x, "dtype", None) for x in jax.tree.leaves(as_tuple(types))]
    return dtypes


def _checked_matmul(node: Node, inputs: Sequence[Value], context: Context, result: Array) -> Array:
    """JAX can't batch a 64-bit matmul with x64 off, so one in floats finds any wrap-around."""
    floats = jax.tree.map(lambda x: to_device(x).astype(np.float32), inputs)
    with jax.default_matmul_precision("highest"):
        (estimate,) = apply_node(node, floats, dataclasses.replace(context, compute_dtype=None))
    return refuse_overflow(result, abs(estimate - result.astype(np.float32)) > 2.0**31, node.name)


@jax.custom_jvp
def with_gradient_of(value: Array, smooth: Array) -> Array:
    """`value`, with the tangent of `smooth`, which XLA drops if no gradient is taken."""
    return value


@with_gradient_of.defjvp
def _with_gradient_of_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    with jax.enable_x64(True):
        return with_gradient_of(*primals), tangents[1].astype(primals[0].dtype)


def _with_gradient_if_float(exact: Value, rounded: Value) -> Value:
    is_traced = isinstance(rounded, jax.core.Tracer) and is_float(rounded.dtype)
    return with_gradient_of(exact, rounded) if is_traced else exact


def _fetched(node: Node, inputs: Sequence[Value]) -> list[Value]:
    """`inputs`, with all the bits of the `Static` ones."""
    return [
        as_static(x) if _role(node, position) is Role.STATIC else x
        for position, x in enumerate(inputs)
    ]


def _in_full(value: Value) -> Value:
    return as_int64(value) if isinstance(value, Int64) else fresh_view(value)


def _carried(value: Value) -> Value:
    if isinstance(value, Int64):
        return as_int64(value)
    return to_device(value) if is_wide(value) and is_float(value.dtype) else value


def _narrowed(value: Value) -> Value:
    return value if is_static(value) else to_device(value)


def _rounded(value: Value) -> Value:
    """In 32 bits, with no check."""
    array = _array(value)
    return array.astype(canonical(array.dtype)) if is_wide(array) else array


def _saturated(value: Value) -> Value:
    array = _array(value)
    if is_wide(array) and not is_float(array.dtype):
        limits = np.iinfo(canonical(array.dtype))
        with jax.enable_x64(True):
            array = jnp.clip(array, limits.min, limits.max)
    return _rounded(array)


def _clamped_as_constants_are(value: Value) -> Value:
    """A float that not even 64 bits hold becomes the extreme of 32: see `casts.convert`."""
    if not isinstance(value, Array) or not _is_int64(value.dtype):
        return value
    full, half = np.iinfo(value.dtype), np.iinfo(f"{value.dtype.kind}4")
    is_extreme = (value == value.dtype.type(full.min)) | (value == value.dtype.type(full.max))
    return jnp.where(is_extreme, jnp.clip(value, half.min, half.max), value)


def _tagged(results: tuple[Value, ...], source: str, fits: bool = False) -> tuple[Value, ...]:
    """`results`, with an `Int64` for each array of 64-bit integers."""

    def tag(x: Value) -> Value:
        is_int64 = is_wide(x) and not is_float(x.dtype)
        return Int64(_rounded(x) if fits else x, source) if is_int64 else x

    return jax.tree.map(tag, results)


def _has_64_bit_form(node: Node) -> bool:
    op = node.op
    if op.runs_on_host:
        return op.kind in ("NonZero", "Unique") and _is_built_in(op)
    is_simple = op.folds or op.elementwise or op.kind in _WIDE_CLASSES
    has_other_inputs = op.random or node.weight_names or node.tied
    return is_simple and _is_built_in(op) and not has_other_inputs


def _folds(op: Op, data: Sequence[Value]) -> bool:
    """Whether NumPy computes the op, and so with 64 bits."""
    if not op.folds or not all(map(can_fold, data)):
        return False
    if not op.elementwise or math.prod(map(np.size, data)) <= FOLD_LIMIT:
        return True
    return math.prod(jnp.broadcast_shapes(*map(np.shape, data))) <= FOLD_LIMIT


def _cast_target(node: Node, inputs: Sequence[Value]) -> np.dtype | None:
    if node.op.onnx_name == "Cast":
        return node.op.settings()["to"]
    return getattr(inputs[1], "dtype", None) if node.op.onnx_name == "CastLike" else None


def _is_built_in(op: Op) -> bool:
    return type(op).__module__.startswith("graph.") and op.kind != "Custom"


def _is_classical(op: Op) -> bool:
    return op.onnx_domain == "ai.onnx.ml" and op.kind not in _MOVING


def _has_large_threshold(node: Node) -> bool:
    """Whether it compares with a double whose whole neighbours float32 can't tell apart."""
    if node.op.onnx_name not in _COMPARISONS:
        return False
    sources = [node.graph.nodes[index].op for index in node.producers]
    stored = [x.apply() for x in sources if isinstance(x, Constant)]
    stored += [x.weight.init for x in sources if isinstance(x, Parameter)]
    return any(np.any((abs(x) >= 2**24) & (abs(x) < 2**53)) for x in stored if _is_double(x))


def _is_operand(node: Node, position: int) -> bool:
    is_read = _role(node, position) not in (Role.STATIC, Role.SHAPE_ONLY)
    return is_read and _name(node, position) != "indices"


def _role(node: Node, position: int) -> Role:
    return node.op.schema().role(position) if position < node.num_arguments else Role.DATA


def _name(node: Node, position: int) -> str:
    names = node.op.schema().names
    return names[position] if position < min(len(names), node.num_arguments) else ""


def _is_int64(dtype: np.dtype) -> bool:
    return dtype in (np.int64, np.uint64)


def _holds_int64(value: Value) -> bool:
    return is_symbolic(value) or (hasattr(value, "dtype") and _is_int64(value.dtype))


def _is_double(value: Value) -> bool:
    return hasattr(value, "dtype") and value.dtype == np.float64


def _is_numbers(value: Value) -> bool:
    return isinstance(value, Array | Int64) or (is_static(value) and np.asarray(value).dtype != "O")


def _is_floats(value: Value) -> bool:
    return _is_numbers(value) and is_float(jnp.result_type(_array(value)))


def _array(value: Value) -> Value:
    return value.array if isinstance(value, Int64) else value


def _leaves(tree: Value) -> list[Value]:
    return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Int64))


def _map(function: Callable[[Value], Value], tree: Value) -> Value:
    return jax.tree.map(function, tree, is_leaf=lambda x: isinstance(x, Int64))
