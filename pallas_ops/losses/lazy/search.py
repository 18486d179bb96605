"""Goes back from a model's logits to the matmul that made them, with a rule for each primitive.

A rule gets a value and its axis of classes, and plans the `Formula` of that value. A formula has
the classes last, and the other axes in their order. A primitive with no rule ends the search.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from ...core.operands import FLOATS, common_type
from ..checks import Values
from ..head.matmuls import is_quantised
from .formula import Formula, Options
from .logits import reciprocal
from .plan import Compact, NotFollowed, Plan, call, compact
from .program import Node, Value
from .shardings import spec_of, unless_taken
from .weights import Matmul, follow_weight

T = TypeVar("T")


class Step(NamedTuple):
    """A node on the way from the matmul to the logits."""

    node: Node
    result: Value
    axis: int  # Of the classes, in the result.

    @property
    def rows(self) -> tuple[int, ...]:
        return self.of_rows(self.result.shape)

    def of_rows(self, by_axis: Sequence[T]) -> tuple[T, ...]:
        return _without(by_axis, self.axis)

    def operand(self, axis: int | None = None) -> Plan[Formula]:
        """The first operand, whose classes are on `axis`: by default, where the result's are."""
        return follow(self.node.operands[0], self.axis if axis is None else axis)

    def plan(self, function: Callable[..., Formula], *arguments: object) -> Plan[Formula]:
        return Plan(function, arguments, self.node)

    def require(self, condition: object, reason: str) -> None:
        if not condition:
            raise NotFollowed(self.node, reason)


Rule: TypeAlias = Callable[[Step], Plan[Formula]]
_RULES: dict[str, Rule] = {}
_MIXES_CLASSES = "it doesn't leave the classes whole on an axis of their own"


def follow(logits: Value, axis: int) -> Plan[Formula]:
    """Raises `NotFollowed` unless `logits`, with their classes on `axis`, come from a head."""
    logits, node = logits.origin()
    if node is None:
        raise NotFollowed(None, "they were not computed by the function")
    if node.name not in _RULES:
        raise NotFollowed(node, "it is not a step that the losses can take in the head's place")
    step, dtype = Step(node, logits, axis), logits.aval.dtype
    step.require(dtype in FLOATS, f"it gives {dtype}, and logits have 16 bits or more of float")
    return call(Formula.astype, _RULES[node.name](step), dtype)


def _rule(*primitives: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def _without(entries: Sequence[T], axis: int) -> tuple[T, ...]:
    return (*entries[:axis], *entries[axis + 1 :])


# The matmul.


@_rule("dot_general")
def _matmul(step: Step) -> Plan[Formula]:
    operands, (inner, batch) = step.node.operands, step.node.params["dimension_numbers"]
    # The result has the batch axes, then the other axes of each operand.
    free = [
        (side, axis)
        for side, x in enumerate(operands)
        for axis in range(len(x.shape))
        if axis not in (*inner[side], *batch[side])
    ]
    step.require(step.axis >= len(batch[0]), "the classes are one of its batch axes")
    side, classes = free[step.axis - len(batch[0])]
    weight, hidden = operands[side], operands[1 - side]
    others = [n for i, n in enumerate(weight.shape) if i not in (classes, *inner[side])]
    step.require(
        all(size == 1 for size in others),
        f"its weight has shape {weight.shape}, which is more than one matrix. To map over heads, "
        "put both lazy_logits and the loss inside vmap",
    )
    computed, stored = hidden.aval.dtype, weight.aval.dtype
    is_valid = computed in FLOATS and (stored in FLOATS or is_quantised(stored))
    step.require(is_valid, f"it multiplies {computed} by {stored}, and needs float hidden states")
    computed = computed if is_quantised(stored) else common_type(computed, stored)
    dtype = step.result.aval.dtype
    held = dtype if dtype.itemsize > computed.itemsize else None
    options = Options(computed, held, step.node.params["precision"])

    vocab, features = weight.shape[classes], math.prod(weight.shape[i] for i in inner[side])
    # Taking the contracted axes in the weight's order saves a copy of it.
    last = [axis for _, axis in sorted(zip(inner[side], inner[1 - side], strict=True))]

    def as_rows(x: Array) -> Array:
        return jnp.moveaxis(x, last, range(-len(last), 0)).reshape(*step.rows, features)

    matmul = Matmul(call(as_rows, hidden), dtype, options)
    if len(weight.shape) == 2 and len(last) == 1:
        formula = follow_weight(matmul, weight, classes)
    elif all(classes < axis for axis in inner[side]):
        matrix = call(lambda x: x.reshape(vocab, features), weight)
        formula = matmul.by(matrix, 0)
    else:
        matrix = call(lambda x: jnp.moveaxis(x, classes, -1).reshape(features, vocab), weight)
        formula = matmul.by(matrix, 1)
    return step.plan(_reshard, formula, step)


# Steps that change no number.


@_rule("convert_element_type", "copy", "name", "pvary")
def _identity(step: Step) -> Plan[Formula]:
    return step.plan(_reshard, step.operand(), step)


@_rule("stop_gradient")
def _stop_gradient(step: Step) -> Plan[Formula]:
    return step.plan(lax.stop_gradient, step.operand())


@_rule("reshard")
def _explicit_sharding(step: Step) -> Plan[Formula]:
    return step.plan(_reshard, step.operand(), step)


def _reshard(formula: Formula, step: Step) -> Formula:
    """Under explicit axes, splits the rows and the classes as the step's result has them."""
    sharding = step.result.aval.sharding
    if not sharding.mesh.explicit_axes:
        return formula

    def split(x: Array, axes: range, entries: Sequence[object]) -> Array:
        spec = unless_taken(spec_of(x), entries)
        spec[axes.start : axes.stop] = entries
        if tuple(spec) == spec_of(x):
            return x
        return jax.reshard(x, NamedSharding(sharding.mesh, PartitionSpec(*spec)))

    rows, classes = step.of_rows(tuple(sharding.spec)), sharding.spec[step.axis]
    formula = formula.map_rows(lambda x: split(x, range(len(rows)), rows))
    return formula.map_classes(lambda x, axis: split(x, range(axis, axis + 1), [classes]))


@_rule("sharding_constraint")
def _constraint(step: Step) -> Plan[Formula]:
    """The hidden states get the constraint on the rows, and the weight that on the classes."""
    sharding, free = step.node.params["sharding"], PartitionSpec.UNCONSTRAINED
    if len(getattr(sharding, "device_set", ()) if _is_concrete(sharding) else ()) == 1:
        return step.plan(lambda formula: formula, step.operand())
    step.require(isinstance(sharding, NamedSharding), "it takes only a NamedSharding")
    spec = [*sharding.spec, *[None] * (len(step.result.shape) - len(sharding.spec))]
    spec = [free if i in step.node.params["unconstrained_dims"] else x for i, x in enumerate(spec)]

    def constrain(x: Array, entries: Sequence[object]) -> Array:
        return lax.with_sharding_constraint(x, sharding.update(spec=PartitionSpec(*entries)))

    def of_classes(x: Array, axis: int) -> Array:
        return constrain(x, [spec[step.axis] if i == axis else free for i in range(x.ndim)])

    def constrained(formula: Formula) -> Formula:
        formula = formula.map_rows(lambda x: constrain(x, [*step.of_rows(spec), free]))
        return formula.map_classes(of_classes)

    return step.plan(constrained, step.operand())


def _is_concrete(sharding: jax.sharding.Sharding) -> bool:
    return not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)


# Steps that rearrange.


@_rule("transpose")
def _transpose(step: Step) -> Plan[Formula]:
    permutation = step.node.params["permutation"]
    axis = permutation[step.axis]
    order = [i - (i > axis) for i in step.of_rows(permutation)]
    return step.plan(Formula.map_rows, step.operand(axis), lambda x: x.transpose(*order, -1))


@_rule("reshape", "squeeze")
def _reshape(step: Step) -> Plan[Formula]:
    before, after = step.node.operands[0].shape, step.result.shape
    step.require(step.node.name == "squeeze" or not step.node.params["dimensions"], "it transposes")
    place = math.prod(after[: step.axis]), after[step.axis]
    axes = [i for i, size in enumerate(before) if (math.prod(before[:i]), size) == place]
    step.require(axes, _MIXES_CLASSES)
    sharding = step.result.aval.sharding
    if not sharding.mesh.explicit_axes:
        return step.plan(Formula.reshape_rows, step.operand(axes[-1]), step.rows)

    def reshape(x: Array) -> Array:
        rows = step.of_rows(tuple(sharding.spec))
        spec = PartitionSpec(*rows, *unless_taken(spec_of(x)[-1:], rows))
        return lax.reshape(x, (*step.rows, x.shape[-1]), out_sharding=sharding.update(spec=spec))

    return step.plan(Formula.map_rows, step.operand(axes[-1]), reshape)


@_rule("broadcast_in_dim")
def _broadcast(step: Step) -> Plan[Formula]:
    before, kept = step.node.operands[0].shape, step.node.params["broadcast_dimensions"]
    sizes = dict(zip(kept, before, strict=True))
    step.require(sizes.get(step.axis) == step.result.shape[step.axis], _MIXES_CLASSES)
    step.require(list(kept) == sorted(kept), "it transposes")
    rows = step.of_rows([sizes.get(axis, 1) for axis in range(len(step.result.shape))])

    def broadcast(formula: Formula) -> Formula:
        return _reshard(formula.reshape_rows(rows).broadcast_rows(step.rows), step)

    return step.plan(broadcast, step.operand(kept.index(step.axis)))


def _slices(step: Step, index: Sequence[slice]) -> Plan[Formula]:
    def take(formula: Formula) -> Formula:
        rows = formula.map_rows(lambda x: x[step.of_rows(index)])
        return rows.slice_classes(index[step.axis])

    return step.plan(take, step.operand())


@_rule("slice")
def _slice(step: Step) -> Plan[Formula]:
    starts, stops = step.node.params["start_indices"], step.node.params["limit_indices"]
    strides = step.node.params["strides"] or [1] * len(starts)
    return _slices(step, [*map(slice, starts, stops, strides)])


@_rule("rev")
def _reverse(step: Step) -> Plan[Formula]:
    axes = range(len(step.result.shape))
    strides = [-1 if axis in step.node.params["dimensions"] else 1 for axis in axes]
    return _slices(step, [slice(None, None, stride) for stride in strides])


@_rule("split")
def _split(step: Step) -> Plan[Formula]:
    sizes, part = step.node.params["sizes"], step.node.results.index(step.result)
    index = [slice(None)] * len(step.result.shape)
    index[step.node.params["axis"]] = slice(sum(sizes[:part]), sum(sizes[: part + 1]))
    return _slices(step, index)


@_rule("unstack")
def _unstack(step: Step) -> Plan[Formula]:
    along, part = step.node.params["axis"], step.node.results.index(step.result)
    axis = step.axis + (step.axis >= along)
    index = (slice(None),) * (along - (along > axis)) + (part,)
    return step.plan(Formula.map_rows, step.operand(axis), lambda x: x[index])


@_rule("dynamic_slice")
def _dynamic_slice(step: Step) -> Plan[Formula]:
    operand, *starts = step.node.operands
    step.require(operand.shape[step.axis] == step.result.shape[step.axis], _MIXES_CLASSES)

    def take(formula: Formula, *starts: Array) -> Formula:
        def of_rows(x: Array) -> Array:
            corner = *step.of_rows(starts), jnp.zeros_like(starts[0])
            sizes = *step.rows, x.shape[-1]
            return lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)

        return formula.map_rows(of_rows)

    return step.plan(take, step.operand(), *starts)


@_rule("gather")
def _gather(step: Step) -> Plan[Formula]:
    (operand, indices), params = step.node.operands, dict(step.node.params)
    numbers, sizes = params.pop("dimension_numbers"), params.pop("slice_sizes")
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    sliced = [axis for axis in range(len(operand.shape)) if axis not in dropped]
    step.require(step.axis in numbers.offset_dims, _MIXES_CLASSES)
    axis = sliced[numbers.offset_dims.index(step.axis)]
    is_whole = sizes[axis] == operand.shape[axis] and axis not in numbers.start_index_map
    step.require(is_whole, _MIXES_CLASSES)
    # A row of NaN in the hidden states gives one in the logits, but no other number does that.
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    step.require(not fills or np.isnan(params["fill_value"]), "it fills rows with a number")
    params.pop("out_sharding", None)

    def take(formula: Formula, indices: Array) -> Formula:
        def of_rows(x: Array) -> Array:
            own_sizes = *sizes[:axis], x.shape[-1], *sizes[axis + 1 :]
            found = lax.gather(jnp.moveaxis(x, -1, axis), indices, numbers, own_sizes, **params)
            return jnp.moveaxis(found, step.axis, -1)

        return formula.map_rows(of_rows)

    return step.plan(take, step.operand(axis), indices)


# Arithmetic. An operand is a scalar or has the result's rank, maybe with axes of size 1.


@_rule("tanh")
def _tanh(step: Step) -> Plan[Formula]:
    return step.plan(Formula.tanh, step.operand())


@_rule("neg")
def _negate(step: Step) -> Plan[Formula]:
    return step.plan(Formula.times, step.operand(), np.asarray(-1.0))


def _term(step: Step, operand: Value) -> Plan[Formula]:
    """An operand of arithmetic, as logits of the result's shape."""
    has_classes = operand.shape[step.axis : step.axis + 1] == (step.result.shape[step.axis],)
    step.require(has_classes, "an operand that differs between rows has no classes")
    return call(Formula.broadcast_rows, follow(operand, step.axis), step.rows)


def _first_term(step: Step, operands: Sequence[Value]) -> tuple[int, Plan[Formula]]:
    """Which operand is logits. The largest is tried first, and explains a failure."""
    sizes = [math.prod(compact(x).shape) for x in operands]
    errors = []
    for position in sorted(range(len(operands)), key=lambda i: -sizes[i]):
        try:
            return position, _term(step, operands[position])
        except NotFollowed as error:
            errors.append(error)
    raise next((error for error in errors if error.node), errors[0])


def _classes_last(step: Step, operand: Compact) -> Plan[Values]:
    order = [*step.of_rows(range(len(operand.shape))), step.axis] if operand.shape else []
    return call(lambda x: x.transpose(order), operand.plan)


@_rule("mul", "div")
def _multiply(step: Step) -> Plan[Formula]:
    operands, is_division = step.node.operands, step.node.name == "div"
    if is_division:
        step.require(operands[0].shape == step.result.shape, "it divides by the logits")
    position, logits = _first_term(step, operands[:1] if is_division else operands)
    factor = compact(operands[1 - position])
    is_simple = factor.varies_only_along(step.axis) or factor.shape[step.axis] == 1
    step.require(is_simple, "its factor differs between both rows and classes")
    values = _classes_last(step, factor)
    return step.plan(Formula.times, logits, call(reciprocal, values) if is_division else values)


@_rule("add", "sub")
def _add(step: Step) -> Plan[Formula]:
    position, logits = _first_term(step, step.node.operands)
    other, signs = step.node.operands[1 - position], (1, -1 if step.node.name == "sub" else 1)
    logits = call(Formula.times, logits, np.asarray(signs[position]))
    sign, bias = signs[1 - position], compact(other)
    try:
        term = call(Formula.times, _term(step, other), np.asarray(sign))
    except NotFollowed as error:
        cause = f" (which comes from {error.node})" if error.node not in (None, step.node) else ""
        reason = f"one of its terms{cause} is neither a bias nor the result of a matmul"
        step.require(bias.varies_only_along(step.axis), reason)
    else:
        # With a single row, a bias has the shape of an adapter's term.
        if not bias.varies_only_along(step.axis) or math.prod(step.rows) == 1:
            return step.plan(Formula.plus, logits, term)
    values = bias.plan if sign > 0 else call(lambda x: -x, bias.plan)
    return step.plan(Formula.plus_bias, logits, values)
