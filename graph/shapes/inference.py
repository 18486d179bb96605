"""Shape inference: `jax.eval_shape` on an op's own body, cached by op and input types."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from ..op import Role, Weight
from ..op.application import apply_for_shape, apply_node, as_tuple, kept_results, node_error
from ..op.context import Context
from ..op.fields import bits
from ..op.limits import LimitError
from ..op.sources import Constant, Input, Parameter
from ..op.values import (
    FOLD_LIMIT,
    STRING,
    NotConcreteError,
    TensorType,
    Value,
    canonical,
    format_type,
    is_static,
    is_symbolic,
)
from .probing import probe_sizes, probe_values
from .sizes import ANONYMOUS, Dimension, Results, Size, Types, from_jax, map_sizes, readable_shape

if TYPE_CHECKING:
    from ..ir import Node

# Within one node, d0, d1, ... are its inputs' unknown sizes, and v0, v1, ... values from data.
_LOCAL_SYMBOL = re.compile(r"\b[dv]\d+\b")


class ShapeInference:
    """The symbols of one graph and its subgraphs, and the results derived so far."""

    def __init__(self) -> None:
        self._derived: dict[Hashable, Results] = {}
        self._compound_symbols: dict[str, str] = {}
        self._num_symbols = 0

    def result_types(self, node: "Node", inputs: Types) -> Results:
        op = node.op
        if isinstance(op, Input):
            declared = TensorType(op.shape, op.dtype)
            return (map_sizes(lambda name: Size((name or self._new_symbol(),)), declared),)
        if isinstance(op, Parameter):
            return (TensorType(op.weight.shape, np.dtype(op.weight.dtype)),)
        if isinstance(op, Constant):
            return (_type_of(op.apply()),)
        local: dict[str, str] = {}

        def localise(symbol: str) -> str:
            return local.setdefault(symbol, f"d{len(local)}")

        pattern = map_sizes(lambda size: size.renamed(localise), _without_unread(node, inputs))
        originals = collections.defaultdict(self._new_symbol, {d: s for s, d in local.items()})
        key = op, node.tied, node.num_outputs, canonical(int), _key(pattern)
        if key not in self._derived:
            try:
                _check_tied(node, inputs)
                self._derived[key] = _derive(node, pattern)
            except LimitError as error:
                if node.graph.lazy:  # Unlike a mismatch, this doesn't wait until the graph runs.
                    raise ValueError(f"{node.name}: {error}") from None
                raise node_error(node, map(_describe, inputs), str(error)) from None
            except Exception as error:  # JAX reports mismatches with many classes.
                cause = None if isinstance(error, ValueError | TypeError) else error
                names = {new: str(Size((old,)).name) for new, old in originals.items()}
                reason = _LOCAL_SYMBOL.sub(lambda match: names.get(match[0], match[0]), str(error))
                raise node_error(node, map(_describe, inputs), reason) from cause
        restore = functools.partial(self._restore, originals)
        return map_sizes(lambda size: size.renamed(restore), self._derived[key])

    def _new_symbol(self) -> str:
        self._num_symbols += 1
        return f"{ANONYMOUS}{self._num_symbols - 1}"

    def _restore(self, originals: dict[str, str], symbol: str) -> str:
        """One of a node's symbols in the graph's terms. Equal expressions share one new symbol."""
        if _LOCAL_SYMBOL.fullmatch(symbol):
            return originals[symbol]
        if symbol == ANONYMOUS:
            return self._new_symbol()
        expression = _LOCAL_SYMBOL.sub(lambda match: repr(originals[match[0]]), symbol)
        return self._compound_symbols.setdefault(expression, self._new_symbol())


def _derive(node: "Node", inputs: Types) -> Results:
    unknown = (TensorType(),) * (node.num_outputs or 1)
    attempt = functools.partial(_attempt, node)
    opaque = any(t.shape is None or t.dtype is None or t.dtype == STRING for t in _traced(inputs))
    if opaque or node.op.runs_on_host:
        return _by_rule(node, map_sizes(Size.to_jax, inputs)) or unknown
    schema = node.op.schema()
    from_data = [
        position
        for position, given in enumerate(inputs[: node.num_arguments])
        if schema.role(position) is Role.STATIC and _traced(given)
    ]
    try:
        if from_data:
            by_rule = _by_rule(node, map_sizes(Size.to_jax, inputs))
            return by_rule or probe_values(attempt, inputs, from_data) or unknown
        return attempt(inputs, Size.to_jax)
    except NotConcreteError:
        return unknown
    except LimitError:
        if node.subgraphs:  # With real sizes and values, a loop may be staged or a branch skipped.
            return unknown
        raise
    except Exception as error:
        # With unknown sizes, a failure may only mean that JAX can't prove something true.
        if results := probe_sizes(attempt, inputs, node.op):
            return results
        if isinstance(error, jax.errors.InconclusiveDimensionOperation):
            return unknown
        raise


def _attempt(node: "Node", inputs: Types, size_of: Callable[[Size], Dimension]) -> Results:
    """The types of the results when each unknown size is `size_of` it."""
    inputs = map_sizes(size_of, inputs)
    if by_rule := _by_rule(node, inputs):
        return by_rule
    try:
        return _trace(node, inputs)
    except LimitError:
        raise
    except Exception:
        schema = node.op.schema()
        # NumPy can't do all arithmetic on symbolic sizes. The result then has no static value.
        traced = [
            dataclasses.replace(given, value=None)
            if is_symbolic(getattr(given, "value", None)) and schema.role(i) is not Role.STATIC
            else given
            for i, given in enumerate(inputs)
        ]
        if len(_traced(traced)) == len(_traced(inputs)):
            raise
        return _trace(node, traced)


def _by_rule(node: "Node", inputs: Types) -> Results | None:
    results = node.op.infer(*inputs[: node.num_arguments])
    if results is NotImplemented:
        return None

    def normalised(result: TensorType | jax.ShapeDtypeStruct) -> TensorType:
        shape = None if result.shape is None else tuple(result.shape)
        dtype = None if result.dtype is None else jnp.dtype(result.dtype)
        return TensorType(shape, dtype, getattr(result, "value", None))

    return map_sizes(from_jax, jax.tree.map(normalised, kept_results(node, as_tuple(results))))


def _trace(node: "Node", inputs: Types) -> Results:
    found = []

    def run(arrays: list[Value], weights: dict[str, Value]) -> None:
        supply = iter(arrays)
        values = jax.tree.map(lambda t: next(supply) if t.value is None else t.value, inputs)
        key = jax.random.key(0) if node.op.schema().takes_context else None
        context = Context(implementation="reference", model_key=key, weights=weights)
        apply = apply_for_shape if _is_scalar_arithmetic(node, inputs) else apply_node
        results = kept_results(node, apply(node, values, context))
        found.append(jax.tree.map(_type_of, results))

    def abstract(given: TensorType | Weight) -> jax.ShapeDtypeStruct:
        weak_type = getattr(given, "weak_type", False)
        return jax.ShapeDtypeStruct(given.shape, canonical(given.dtype), weak_type=weak_type)

    weights = {name: abstract(weight) for name, weight in node.op.weights().items()}
    jax.eval_shape(run, [abstract(given) for given in _traced(inputs)], weights)
    return map_sizes(from_jax, found[0])


def _type_of(value: Value) -> TensorType:
    if not is_static(value):
        aval = jax.typeof(value)
        return TensorType(aval.shape, aval.dtype, weak_type=aval.weak_type)
    array = np.asarray(value)
    dtype = np.dtype(np.int64) if is_symbolic(array) else array.dtype
    known = value if array.size <= FOLD_LIMIT else None
    return TensorType(array.shape, dtype, known, weak_type=type(value) in (int, float))


def _traced(types: TensorType | Types | None) -> list[TensorType]:
    return [given for given in jax.tree.leaves(types) if given.value is None]


def _is_scalar_arithmetic(node: "Node", inputs: Types) -> bool:
    """Whether a node is cheap to run while recording, in case it gives a size or a trip count."""
    values = [given.value for given in jax.tree.leaves(inputs)]
    is_known = all(x is not None and np.size(x) == 1 and not is_symbolic(x) for x in values)
    return node.op.elementwise and is_known


def _without_unread(node: "Node", inputs: Types) -> Types:
    """Drops the static values that the op gets as JAX arrays, so that the cache hits more often."""
    schema = node.op.schema()
    if node.op.folds or node.op.host or node.subgraphs or _is_scalar_arithmetic(node, inputs):
        return inputs
    return [
        dataclasses.replace(given, value=None)
        if getattr(given, "value", None) is not None
        and schema.role(position) not in (Role.STATIC, Role.MAYBE_STATIC)
        else given
        for position, given in enumerate(inputs)
    ]


def _check_tied(node: "Node", inputs: Types) -> None:
    for name, given in zip(node.tied, inputs[node.num_arguments :], strict=False):
        needed, shape = node.op.weights()[name].shape, getattr(given, "shape", ())
        if shape is not None and (
            len(shape) != len(needed)
            or any(isinstance(a, int) and a != b for a, b in zip(shape, needed, strict=True))
        ):
            raise ValueError(f"{name} has shape {readable_shape(shape)}, but must be {needed}")


def _key(types: TensorType | Types | None) -> Hashable:
    if not isinstance(types, TensorType):
        return types if types is None else tuple(map(_key, types))
    # `np.dtype("float64") == None` is true, so the key tells them apart.
    return types.shape, types.dtype is None, types.dtype, types.weak_type, bits(types.value)


def _describe(given: TensorType | Types | None) -> str:
    if not isinstance(given, TensorType):
        return "None" if given is None else f"a sequence of {len(given)}"
    return format_type(given.dtype and canonical(given.dtype), readable_shape(given.shape))
