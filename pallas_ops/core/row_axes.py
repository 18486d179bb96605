"""Follows rows through a jaxpr, to learn whether each row of a result needs only its own."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import jax

from .jaxprs import callee, interpret

if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

#: A function is best checked on a multiple of this many rows, a size that none of its own axes has.
PRIME = 8209


class Place(NamedTuple):
    """Where an array keeps an index of the rows: it is `position // stride % size` on `axis`."""

    axis: int
    stride: int
    size: int


#: A place for each index of the rows that has more than one value, such as batch and position.
Layout: TypeAlias = tuple[Place, ...]


@dataclasses.dataclass(frozen=True)
class Lost:
    """Stands for an array whose rows can't be told apart, since `primitive` made it."""

    reason: Literal["mixed", "random", "position", "unknown"]
    primitive: str = ""


Rows: TypeAlias = Layout | Lost | None  # `None` is an array that no row reaches.
_Axes: TypeAlias = dict[int, int]  # From an operand's axes to the result's. Others are consumed.

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type copy cos cosh
    digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor fma ge gt igamma igammac imag
    integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul name ne neg
    nextafter not one_minus_square or polygamma population_count pow pvary real reduce_precision
    rem reshard round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stage stop_gradient sub tan tanh threefry2x32 xor
    random_bits random_fold_in random_seed random_split random_unwrap random_wrap
    psum psum_invariant pmax pmin
""".split()  # noqa: SIM905
# These keep their axes in place. Most work along some, which one of these parameters names.
_ALONG = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    "rev": "dimensions",
    "sort": "dimension",
    "split": "axis",
    "top_k": "axis",
}
_RESIZING = "slice", "dynamic_slice", "dynamic_update_slice", "tile"
_REMOVING = {"argmax": "axes", "argmin": "axes", "squeeze": "dimensions", "unstack": "axis"}
_EACH_OPERAND = "optimization_barrier", "device_put", "keyed_by"


def leading(shape: Sequence[int]) -> Layout:
    """The layout of an array whose leading axes, of this shape, index the rows."""
    return tuple(Place(axis, 1, size) for axis, size in enumerate(shape) if size != 1)


def follow_rows(
    jaxpr: Jaxpr | ClosedJaxpr, operands: Sequence[Rows], prime: int | None = None
) -> list[Rows]:
    """Where each result has the operands' rows.

    If the number of rows is a multiple of `prime` and no other size is, this also finds results
    that depend on a row's position among the others, or on random numbers drawn for all of them.
    """

    def follow(jaxpr: Jaxpr | ClosedJaxpr, operands: Sequence[Rows]) -> list[Rows]:
        return interpret(jaxpr, operands, rule, constant=lambda _: None)

    def until_settled(body: ClosedJaxpr, operands: list[Rows], carried: slice) -> list[Rows]:
        """A loop's body, on what its carry may be at any step."""
        while True:
            results, before = follow(body, operands), operands[carried]
            after = [_merge("a loop", pair) for pair in zip(before, results, strict=False)]
            if after == before:
                return after + results[len(after) :]
            operands[carried] = after

    def rule(eqn: JaxprEqn, operands: list[Rows]) -> list[Rows]:
        name, params = eqn.primitive.name, eqn.params
        if "reference" in params:  # A primitive of ours, with a plain formula for its values.
            reference = jax.make_jaxpr(params["reference"])(*params["jaxpr"].in_avals)
            return follow(reference, operands)
        if (inner := callee(eqn)) is not None:
            return follow(inner, operands)
        if name in _EACH_OPERAND or not eqn.outvars:
            return operands[: len(eqn.outvars)]
        if name == "cond" and operands[0] is None:
            branches = [follow(branch, operands[1:]) for branch in params["branches"]]
            return [_merge(name, results) for results in zip(*branches, strict=True)]
        if name == "while":
            first, second = params["cond_nconsts"], params["body_nconsts"]
            carry = until_settled(params["body_jaxpr"], operands[first:], slice(second, None))
            if follow(params["cond_jaxpr"], operands[:first] + carry) == [None]:
                return carry
        if name == "scan":
            start, stop = _scan_carry(eqn)
            steps = [_moved(x, _without(eqn.invars[i], [0]), name) for i, x in enumerate(operands)]
            if not any(isinstance(x, Lost) for x in steps[stop:]):
                found = until_settled(
                    params["jaxpr"], operands[:stop] + steps[stop:], slice(start, stop)
                )
                stacked = (_shifted(x) for x in found[stop - start :])
                return [*found[: stop - start], *stacked]
        if prime and name in ("iota", "random_bits") and not any(operands):
            shape = _shape(eqn.outvars[0])
            if any(
                n % prime == 0 for n in ([shape[params["dimension"]]] if name == "iota" else shape)
            ):
                return [Lost("position" if name == "iota" else "random", name)]
        return [_merge(name, list(_each_operand(eqn, operands)))] * len(eqn.outvars)

    return follow(jaxpr, operands)


def _merge(primitive: str, arrays: Sequence[Rows]) -> Rows:
    """The rows of an array that is made of these, element by element."""
    if lost := [x for x in arrays if isinstance(x, Lost)]:
        return min(lost, key=lambda x: ("mixed", "random", "unknown", "position").index(x.reason))
    layouts = {x for x in arrays if x is not None}
    return Lost("mixed", primitive) if len(layouts) > 1 else next(iter(layouts), None)


def _each_operand(eqn: JaxprEqn, operands: list[Rows]) -> Iterator[Rows]:
    """Where the result has each operand's rows."""
    name = eqn.primitive.name
    is_indexed = name == "gather" or name.startswith("scatter")
    if is_indexed and isinstance(operands[1], Lost) and operands[1].reason == "position":
        yield Lost("unknown", name)  # As in `x[jnp.arange(len(x)), labels]`.
        return
    for position, rows in enumerate(operands):
        if not isinstance(rows, tuple):
            yield rows
        elif name == "reshape" and eqn.params["dimensions"] is None:
            yield reshaped(rows, _shape(eqn.invars[0]), _shape(eqn.outvars[0]))
        elif (axes := _axes(eqn, position)) is None:
            yield Lost("unknown", name)
        else:
            yield _moved(rows, axes, name)


def _moved(rows: Rows, axes: _Axes, primitive: str) -> Rows:
    if not isinstance(rows, tuple):
        return rows
    if any(place.axis not in axes for place in rows):
        return Lost("mixed", primitive)
    return tuple(place._replace(axis=axes[place.axis]) for place in rows)


def _shifted(rows: Rows) -> Rows:
    """After a new first axis."""
    return tuple(x._replace(axis=x.axis + 1) for x in rows) if isinstance(rows, tuple) else rows


def reshaped(rows: Layout, before: Sequence[int], after: Sequence[int]) -> Layout | Lost:
    """A reshape leaves each index its stride among all the elements."""
    found = []
    for place in rows:
        stride = place.stride * math.prod(before[place.axis + 1 :])
        for axis, size in enumerate(after):
            inner = math.prod(after[axis + 1 :])
            if stride * inner and stride % inner == 0 and size * inner % (stride * place.size) == 0:
                found.append(Place(axis, stride // inner, place.size))
                break
        else:
            return Lost("mixed", "reshape")
    return tuple(found)


def _shape(variable: object) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())  # type: ignore[attr-defined]


def _without(variable: object, removed: Sequence[int], start: int = 0) -> _Axes:
    kept = [axis for axis in range(len(_shape(variable))) if axis not in removed]
    return {axis: start + i for i, axis in enumerate(kept)}


def _axes(eqn: JaxprEqn, position: int) -> _Axes | None:
    """What becomes of an operand's axes, or `None` for a primitive that isn't known."""
    name, params, operand = eqn.primitive.name, eqn.params, eqn.invars[position]
    shape, result = _shape(operand), _shape(eqn.outvars[0])

    def named(key: str) -> Sequence[int]:
        return params[key] if isinstance(params[key], tuple) else [params[key]]

    def in_place(changed: Sequence[int] = ()) -> _Axes:
        return {axis: axis for axis in range(len(shape)) if axis not in changed}

    if name in _ELEMENTWISE:
        return in_place()
    if name in _ALONG:
        return in_place(named(_ALONG[name]))
    if name in _RESIZING:  # An update that covers only part of an axis changes it too.
        shapes = [x for x in map(_shape, eqn.invars) if x]
        return in_place([i for i, size in enumerate(result) if any(x[i] != size for x in shapes)])
    if name == "concatenate":  # Such as with an empty cache.
        return in_place([i for i, size in enumerate(result) if shape[i] != size])
    if name == "pad":
        return in_place([i for i, x in enumerate(params["padding_config"]) if any(x)])
    if name.startswith("reduce_window"):
        sizes = zip(params["window_dimensions"], shape, result, strict=True)
        return in_place(
            [i for i, (window, old, new) in enumerate(sizes) if window > 1 or old != new]
        )
    if name == "fft":
        return in_place(range(len(shape) - len(params["fft_lengths"]), len(shape)))
    if name in _REMOVING or (name.startswith("reduce_") and "axes" in params):
        return _without(operand, named(_REMOVING.get(name, "axes")))
    if name == "stack":
        return {axis: axis + (axis >= params["axis"]) for axis in range(len(shape))}
    if name == "broadcast_in_dim":
        return dict(enumerate(params["broadcast_dimensions"]))
    if name == "transpose":
        return {axis: i for i, axis in enumerate(params["permutation"])}
    if name == "dot_general":
        contracted, batch = (pair[position] for pair in params["dimension_numbers"])
        free = len(shape) - len(contracted) - len(batch)
        start = len(result) - free if position else len(batch)
        own = _without(operand, [*contracted, *batch], start)
        return own | {axis: i for i, axis in enumerate(batch)}
    if name == "conv_general_dilated" and params["batch_group_count"] == 1:
        numbers = params["dimension_numbers"]
        return None if position else {numbers.lhs_spec[0]: numbers.out_spec[0]}
    if name == "gather":
        return _gather_axes(eqn, position)
    if name.startswith("scatter") and position == 0:
        indexed = params["dimension_numbers"].scatter_dims_to_operand_dims
        return in_place(indexed)
    return None


def _gather_axes(eqn: JaxprEqn, position: int) -> _Axes:
    numbers, result = eqn.params["dimension_numbers"], _shape(eqn.outvars[0])
    of_indices = dict(enumerate(i for i in range(len(result)) if i not in numbers.offset_dims))
    if position == 1:
        return of_indices
    shape, sizes = _shape(eqn.invars[0]), eqn.params["slice_sizes"]
    sliced = _without(eqn.invars[0], numbers.collapsed_slice_dims + numbers.operand_batching_dims)
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    return {
        axis: numbers.offset_dims[i] for axis, i in sliced.items() if sizes[axis] == shape[axis]
    } | {axis: of_indices[paired] for axis, paired in pairs}


def _scan_carry(eqn: JaxprEqn) -> tuple[int, int]:
    """Where the carry starts and stops among a scan's operands."""
    if "ft_in" in eqn.params:  # JAX 0.11 and later.
        constants, carry, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        constants, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    return constants, constants + carry
