"""Applying one op: which inputs it gets as NumPy, and what its errors say."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from . import limits
from .schema import Role
from .values import (
    FOLD_LIMIT,
    NodeError,
    Value,
    concrete,
    is_static,
    is_string,
    to_device,
    to_device_in_full,
    too_wide,
)

if TYPE_CHECKING:
    from ..ir import Node
    from .base import Op
    from .context import Context


def apply_op(op: Op, inputs: Sequence[Value], context: Context) -> Any:
    schema = op.schema()
    options = {"context": context} if schema.takes_context else {}
    roles = [schema.role(position) for position in range(len(inputs))]
    values = [as_static(x) if r is Role.STATIC else x for x, r in zip(inputs, roles, strict=True)]
    if any(map(is_string, jax.tree.leaves(values))):
        _spend_on_strings(op, values, options)
    if op.runs_on_host:
        arrays = jax.tree.map(concrete, values)
        if op.differentiable and any(isinstance(x, jax.core.Tracer) for x in values):
            raise ValueError("runs on the host, so it has no gradient; set differentiable = False")
        # Left as NumPy, the results would be static, and compile later segments for each value.
        return jax.tree.map(to_device, op.apply(*arrays, **options))
    values = [
        _device_if_empty(x) if r is not Role.STATIC else x
        for x, r in zip(values, roles, strict=True)
    ]
    data = [x for x, role in zip(values, roles, strict=True) if role is not Role.SHAPE_ONLY]
    leaves = jax.tree.leaves(data)
    if op.folds and all(map(can_fold, leaves)):
        partners = [x for x in leaves if op.elementwise and not is_string(x)]
        values = jax.tree.map(lambda x: _as_array(x, partners), values)
        with np.errstate(all="ignore"):
            results = op.apply(*values, **options)
        return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, np.generic) else x, results)
    convert = to_device_in_full if op.keeps_int64 else to_device
    values = [
        jax.tree.map(_as_array, x) if role in (Role.STATIC, Role.MAYBE_STATIC) else convert(x)
        for x, role in zip(values, roles, strict=True)
    ]
    if context.compute_dtype is not None and op.product_inputs:
        return _in_mixed_precision(op, values, options, context.compute_dtype)
    return op.apply(*values, **options)


def _spend_on_strings(op: Op, values: list[Value], options: Mapping[str, Context]) -> None:
    """Counts what an op on strings will allocate, before it does."""
    budget, arrays = limits.current_budget(), [x for x in values if hasattr(x, "shape")]
    if op.elementwise or op.onnx_name == "StringConcat":
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        budget.spend_on_strings(elements=math.prod(shape))
        arrays = [np.broadcast_to(x, shape) for x in filter(is_string, arrays)]
    elif op.folds and op.onnx_name != "CastLike":  # It only moves them, as it would numbers.

        def stand_in(x: Value) -> Value:
            return jnp.zeros(x.shape, np.int8) if is_string(x) else x

        results = jax.eval_shape(lambda: op.apply(*jax.tree.map(stand_in, values), **options))
        moved = (x for x in jax.tree.leaves(results) if x.dtype == np.int8)
        budget.spend_on_strings(elements=sum(limits.extent(x.shape) for x in moved))
        return
    elif not (op.runs_on_host or op.folds):
        return
    budget.spend_on_strings(size=limits.string_bytes(arrays))


def _in_mixed_precision(op: Op, values: list[Value], options: Any, dtype: np.dtype) -> Any:
    """Rounds the float32 operands of a matmul to `dtype`, and widens its results again."""

    def convert(x: Value, source: Any, target: Any) -> Value:
        return x.astype(target) if x is not None and x.dtype == source else x

    narrowed = [
        convert(x, np.float32, dtype) if position in op.product_inputs else x
        for position, x in enumerate(values)
    ]
    results = op.apply(*narrowed, **options)
    if all(map(operator.is_, narrowed, values)):
        return results
    return jax.tree.map(lambda x: convert(x, dtype, np.float32), results)


def apply_node(node: Node, inputs: Sequence[Value], context: Context) -> tuple[Value, ...]:
    """A node's results from the values of all its `inputs`. `context` has its own weights."""
    rest = iter(inputs[node.num_arguments :])
    if node.num_arguments < len(inputs):
        weights = {**context.weights, **{name: to_device(next(rest)) for name in node.tied}}
        captured = {body: [next(rest) for _ in body.captures] for body in node.subgraphs}
        context = dataclasses.replace(context, weights=weights, captured=captured)
    with limits.spending(limits.current_budget()):
        results = as_tuple(apply_op(node.op, inputs[: node.num_arguments], context))
    for result in results:
        limits.require_shape_fits(getattr(result, "shape", ()))
    return results


def apply_for_shape(node: Node, inputs: Sequence[Value], context: Context) -> tuple[Value, ...]:
    """`apply_node` for results that may decide a shape: they are static wherever they can be."""
    op, leaves = node.op, jax.tree.leaves(inputs)
    data = (x for position, x in enumerate(inputs) if op.schema().role(position) is Role.DATA)
    if op.folds and any(map(too_wide, data)):
        # A constant such as INT64_MAX doesn't fit on the device, so the other inputs are fetched.
        inputs = jax.tree.map(lambda x: concrete(x) if _is_small_integer(x) else x, inputs)
    has_other_inputs = op.random or node.weight_names or node.subgraphs
    if op.folds or has_other_inputs or not all(map(can_fold, leaves)):
        return apply_node(node, inputs, context)
    reference = dataclasses.replace(context, implementation="reference")
    if not (op.elementwise or op.runs_on_host or _has_small_results(node, inputs, reference)):
        return apply_node(node, inputs, context)
    # The op has no NumPy form, so JAX runs it in the middle of the trace.
    with jax.ensure_compile_time_eval():
        results = apply_node(node, inputs, reference)

    def fetched(x: Value) -> Value:
        is_plain = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        return np.asarray(x) if is_plain and x.size <= FOLD_LIMIT and not x.weak_type else x

    return jax.tree.map(fetched, results)


def _has_small_results(node: Node, inputs: Sequence[Value], context: Context) -> bool:
    shapes: list[tuple[int, ...]] = []
    jax.eval_shape(
        lambda: shapes.extend(map(np.shape, jax.tree.leaves(apply_node(node, inputs, context))))
    )
    return all(limits.extent(shape) <= FOLD_LIMIT for shape in shapes)


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple) else (results,)


def kept_results(node: Node, results: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(results) < node.num_outputs:
        raise ValueError(f"gives {len(results)} results, but the node has {node.num_outputs}")
    return results[: node.num_outputs or None]


def node_error(
    node: Node, inputs: Iterable[str], reason: str, error: type[NodeError] = NodeError
) -> NodeError:
    """`reason` with the node's name, its op and what it got."""
    reason = reason.removeprefix(f"{node.op.kind}: ").rstrip(".")
    got = f" on {', '.join(inputs)}" if node.inputs else ""
    return error(f"{node.name}: {node.op}{got}: {reason}.")


def as_static(value: Value) -> Value:
    """The value of a `Static` input."""
    if value is None:
        return None
    limits.require_static_fits(getattr(value, "shape", ()))
    return concrete(value)


def _device_if_empty(value: Value) -> Value:
    """An empty array with long axes goes to the device, or NumPy could make a full one from it."""
    is_empty = isinstance(value, np.ndarray) and not value.size and value.dtype != object
    return to_device(value) if is_empty and limits.extent(value.shape) > FOLD_LIMIT else value


def can_fold(value: Value) -> bool:
    return is_string(value) or (is_static(value) and np.size(value) <= FOLD_LIMIT)


def _is_small_integer(value: Value) -> bool:
    return isinstance(value, jax.Array) and value.dtype.kind in "biu" and value.size <= FOLD_LIMIT


def _as_array(value: Value, partners: Sequence[Value] = ()) -> Value:
    """A Python number as an array that doesn't widen its partners. Arrays pass through."""
    if type(value) not in (bool, int, float):
        return value
    dtypes = [x.dtype for x in partners if isinstance(x, np.ndarray) and x.dtype != object]
    return np.asarray(value, np.result_type(*dtypes, value))
