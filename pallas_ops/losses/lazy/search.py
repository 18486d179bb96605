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


@_rule("convert_element_type", "copy", "name", "pvary", "reshard")
def _same_numbers(step: Step) -> Plan[Formula]:
    return step.plan(_reshard, step.operand(), step)


@_rule("stop_gradient")
def _stop_gradient(step: Step) -> Plan[Formula]:
    return step.plan(lax.stop_gradient, step.operand())


def _reshard(formula: Formula, step: Step) -> Formula:
    """Under explicit axes, splits the rows and the classes as the step's result has them."""
    sharding = step.result.aval.sharding
    if not sharding.mesh.explicit_axes:
        return formula

    def split(x: Array, axes: range, entries: Sequence[object]) -> Array:
        spec = unless_taken(spec_of(x), entries)
        spec[axes.start : axes.stop] = entries
        return jax.reshard(x, NamedSharding(sharding.mesh, PartitionSpec(*spec)))

    rows, classes = step.of_rows(tuple(sharding.spec)), sharding.spec[step.axis]
    formula = formula.map_rows(lambda x: split(x, range(len(rows)), rows))
    return formula.map_classes(lambda x, axis: split(x, range(axis, axis + 1), [classes]))


@_rule("sharding_constraint")
def _constraint(step: Step) -> Plan[Formula]:
    """The hidden states get the constraint on the rows, and the weight that on the classes."""
    sharding, free = step.node.params["sharding"], PartitionSpec.UNCONSTRAINED
    if sharding.num_devices == 1:
        return step.plan(lambda formula: formula, step.operand())
    step.require(isinstance(sharding, NamedSharding), "it takes only a NamedSharding")
    spec = [*sharding.spec, *[None] * (len(step.result.shape) - len(sharding.spec))]
    for axis in step.node.params.get("unconstrained_dims", ()):  # JAX 0.12 has them in the spec.
        spec[axis] = free

    def constrain(x: Array, entries: Sequence[object]) -> Array:
        return lax.with_sharding_constraint(x, sharding.update(spec=PartitionSpec(*entries)))

    def of_classes(x: Array, axis: int) -> Array:
        return constrain(x, [spec[step.axis] if i == axis else free for i in range(x.ndim)])

    def constrained(formula: Formula) -> Formula:
        formula = formula.map_rows(lambda x: constrain(x, [*step.of_rows(spec), free]))
        return formula.map_classes(of_classes)

    return step.plan(constrained, step.operand())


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
    return step.plan(_negated, step.operand())


def _negated(formula: Formula) -> Formula:
    return formula.times(np.asarray(-1.0))


def _term(step: Step, operand: Value) -> Plan[Formula] | NotFollowed:
    """An operand of arithmetic as logits of the result's shape, or why it is none."""
    if operand.shape[step.axis : step.axis + 1] != (step.result.shape[step.axis],):
        return NotFollowed(None, "they don't come from a matmul")
    try:
        return call(Formula.broadcast_rows, follow(operand, step.axis), step.rows)
    except NotFollowed as error:
        return error


def _find_logits(
    step: Step, terms: Sequence[Plan[Formula] | NotFollowed]
) -> tuple[int, Plan[Formula]]:
    """The position of the largest operand that is logits, and its plan."""
    sizes = [sum(n != 1 for n in compact(x).shape) for x in step.node.operands]  # In axes.
    by_size = sorted(enumerate(terms), key=lambda x: -sizes[x[0]])
    for position, term in by_size:
        if isinstance(term, Plan):
            return position, term
    causes = (term for _, term in by_size if isinstance(term, NotFollowed) and term.node)
    raise next(causes, NotFollowed(step.node, "none of its operands comes from a matmul"))


def _classes_last(step: Step, operand: Compact) -> Plan[Values]:
    order = [*step.of_rows(range(len(operand.shape))), step.axis] if operand.shape else []
    return call(lambda x: x.transpose(order), operand.plan)


@_rule("mul", "div")
def _multiply(step: Step) -> Plan[Formula]:
    operands, is_division = step.node.operands, step.node.name == "div"
    terms = [_term(step, x) for x in (operands[:1] if is_division else operands)]
    position, logits = _find_logits(step, terms)
    factor = compact(operands[1 - position])
    is_simple = factor.varies_only_along(step.axis) or factor.shape[step.axis] == 1
    step.require(is_simple, "its factor differs between both rows and classes")
    values = _classes_last(step, factor)
    return step.plan(Formula.times, logits, call(reciprocal, values) if is_division else values)


@_rule("add", "sub")
def _add(step: Step) -> Plan[Formula]:
    terms = [_term(step, x) for x in step.node.operands]
    is_negated = False, step.node.name == "sub"
    position, logits = _find_logits(step, terms)
    if is_negated[position]:
        logits = call(_negated, logits)
    other, bias = terms[1 - position], compact(step.node.operands[1 - position])
    is_bias = bias.varies_only_along(step.axis)
    # With a single row, an adapter's term has the shape of a bias.
    if isinstance(other, Plan) and (not is_bias or math.prod(step.rows) == 1):
        other = call(_negated, other) if is_negated[1 - position] else other
        return step.plan(Formula.plus, logits, other)
    source = f", from {other.node}," if other.node else ""
    step.require(is_bias, f"one of its terms{source} is neither a bias nor an adapter's")
    values = call(lambda x: -x, bias.plan) if is_negated[1 - position] else bias.plan
    return step.plan(Formula.plus_bias, logits, values)
