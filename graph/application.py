"""Applying one op: which inputs it gets as NumPy, and what its errors say."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .roles import Role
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
    from .context import Context
    from .ir import Node
    from .op import Op


def apply_op(op: Op, inputs: Sequence[Value], context: Context) -> Any:
    schema = op.schema()
    options = {"context": context} if schema.takes_context else {}
    roles = [schema.role(position) for position in range(len(inputs))]
    values = [_static(x) if r is Role.STATIC else x for x, r in zip(inputs, roles, strict=True)]
    if op.runs_on_host:
        arrays = jax.tree.map(concrete, values)
        if op.differentiable and any(isinstance(x, jax.core.Tracer) for x in values):
            raise ValueError("runs on the host, so it has no gradient; set differentiable = False")
        # Left as NumPy, the results would be static, and compile later segments for each value.
        return jax.tree.map(to_device, op.apply(*arrays, **options))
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


def _in_mixed_precision(op: Op, values: list[Value], options: Any, dtype: np.dtype) -> Any:
    """Rounds the float32 operands of a product to `dtype`, and widens its results again."""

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
    return as_tuple(apply_op(node.op, inputs[: node.num_arguments], context))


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
    # The op has no NumPy form, so JAX runs it in the middle of the trace.
    with jax.ensure_compile_time_eval():
        results = apply_node(node, inputs, dataclasses.replace(context, implementation="reference"))

    def as_static(x: Value) -> Value:
        is_plain = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        return np.asarray(x) if is_plain and x.size <= FOLD_LIMIT and not x.weak_type else x

    return jax.tree.map(as_static, results)


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple) else (results,)


def kept_results(node: Node, results: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(results) < node.num_outputs:
        raise ValueError(f"gives {len(results)} results, but the node has {node.num_outputs}")
    return results[: node.num_outputs or None]


def node_error(node: Node, inputs: Sequence[str], reason: str) -> NodeError:
    """`reason` with the node's name, its op and what it got."""
    reason = reason.removeprefix(f"{node.op.kind}: ").rstrip(".")
    got = f" on {', '.join(inputs)}" if inputs else ""
    return NodeError(f"{node.name}: {node.op}{got}: {reason}.")


def _static(value: Value) -> Value:
    return None if value is None else concrete(value)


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
