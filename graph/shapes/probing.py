"""Shapes that symbolic evaluation can't give, found by trying real sizes.

JAX can't prove that the two halves of a U-Net's skip agree, or that an unknown size splits evenly.
If some real sizes suit the op, the node is accepted, and only what is the same for all that suit
it counts as known. If none do, the mismatch is real, or the op is broken.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ..op import Op
from ..op.limits import require_static_fits
from ..op.values import TensorType
from .sizes import ANONYMOUS, Dimension, Results, Size, Types, map_sizes

#: Gives a node's result types from its input types and a value for each unknown size, or raises.
Attempt = Callable[[Types, Callable[[Size], Dimension]], Results]
Assignment = dict[Size, int]

_UNKNOWN = Size((ANONYMOUS,))
_ROUND_SIZE = 960  # Divisible by most strides and split counts.
_MAX_CANDIDATES = 24  # Bounds the time that a real mismatch takes to report.
# How ops and JAX refuse a size or a value. Any other error is a fault in the op.
_REFUSALS = (
    AssertionError,
    IndexError,
    OverflowError,
    TypeError,
    ValueError,
    jax.errors.InconclusiveDimensionOperation,
)


def _try(
    attempt: Attempt, faults: list[Exception], inputs: Types, size_of: Callable[[Size], Dimension]
) -> Results | None:
    """An error that is not a refusal joins `faults`, to be raised if no trial succeeds."""
    try:
        return attempt(inputs, size_of)
    except Exception as error:
        if not isinstance(error, _REFUSALS):  # It may yet be this trial's, as a division by 0 is.
            faults.append(error)
        return None


def probe_sizes(attempt: Attempt, inputs: Types, op: Op) -> Results | None:
    """The result types that hold for the real sizes that suit `op`, or `None` if none do."""
    sizes, faults = _unknown_sizes(inputs), list[Exception]()

    def run(fixed: Assignment) -> Results | None:
        return _try(attempt, faults, inputs, lambda size: fixed.get(size) or size.to_jax())

    groups = _assignment_groups(sizes, inputs, op) if sizes else ()
    suitable = ((first, group) for group in groups for first in group if run(first))
    fixed, group = next(suitable, ({}, []))
    if not fixed:
        if faults:
            raise faults[0]
        return None
    for size in sizes:  # A size that the op accepts as a symbol stays one, and keeps its name.
        if run(others := {other: value for other, value in fixed.items() if other != size}):
            fixed = others
    variations = [{size: assignment[size] for size in fixed} for assignment in group]
    for size, value in fixed.items():
        alike = [other for other in fixed if fixed[other] == value]
        variations += [fixed | {size: 2 * value}, fixed | dict.fromkeys(alike, 2 * value)]
    distinct = {tuple(trial.values()): trial for trial in variations}.values()
    accepted = [(trial, results) for trial in distinct if (results := run(trial))]
    # If just one size failed at every other value, the op requires that value. If several did,
    # they may only constrain each other, so their values must not be reported as known.
    types = jax.tree.leaves(inputs)
    partners = _broadcast_partners(types)
    forced = [
        value
        for size, value in fixed.items()
        if partners.get(size) != value and all(trial[size] == value for trial, _ in accepted)
    ]
    trusted = set(_candidate_sizes(types, op)) - set(forced) if len(forced) > 1 else None
    return _common(accepted, [given.shape for given in types], trusted)


def probe_values(attempt: Attempt, inputs: Types, unknown: list[int]) -> Results | None:
    """The result types when the `Static` inputs at the positions `unknown` come from data."""
    if any(not isinstance(size, int) for i in unknown for size in inputs[i].shape):
        return None
    for i in unknown:
        require_static_fits(inputs[i].shape)

    numbers = itertools.count()

    def symbols(count: int, dtype: np.dtype) -> np.ndarray:
        return np.array([Size((f"v{next(numbers)}",)) for _ in range(count)], object)

    def filled(fill: Callable[..., np.ndarray]) -> Types:
        types = list(inputs)
        for i in unknown:
            value = fill(math.prod(types[i].shape), dtype=types[i].dtype).reshape(types[i].shape)
            types[i] = dataclasses.replace(types[i], value=value)
        return types

    # NumPy fails on symbols in many ways, so only the real values below can show a fault.
    is_integer = all(inputs[i].dtype.kind in "iu" for i in unknown)
    if is_integer and (results := _try(attempt, [], filled(symbols), Size.to_jax)):
        return results
    # Any values that the op accepts show the ranks and dtypes of its results.
    faults: list[Exception] = []
    for fill in (np.ones, np.arange):
        given = filled(fill)
        for shapes in (given, [_with_sizes(x, 1) if _is_traced(x) else x for x in given]):
            if results := _try(attempt, faults, shapes, lambda size: _ROUND_SIZE):
                return jax.tree.map(lambda result: _with_sizes(result, _UNKNOWN), results)
    if faults:
        raise faults[0]
    return None


def _is_traced(given: object) -> bool:
    return isinstance(given, TensorType) and given.value is None


def _with_sizes(given: TensorType, size: Size | int) -> TensorType:
    return TensorType(given.shape and (size,) * len(given.shape), given.dtype)


def _unknown_sizes(inputs: Types) -> list[Size]:
    found: dict[Size, Size] = {}
    map_sizes(lambda size: found.setdefault(size, size), inputs)
    return list(found)


def _assignment_groups(sizes: list[Size], inputs: Types, op: Op) -> Iterator[list[Assignment]]:
    """Groups of assignments, the least constrained first."""
    types = jax.tree.leaves(inputs)
    candidates = _candidate_sizes(types, op)
    large = math.lcm(_ROUND_SIZE, *(candidate for candidate in candidates if candidate < 32))
    values = (large, 2 * large, 8, 3, 2)
    yield [dict.fromkeys(sizes, value) for value in values]
    yield [{size: size.factor * value ** len(size.symbols) for size in sizes} for value in values]
    partners = _broadcast_partners(types)
    yield [{size: partners.get(size, value) for size in sizes} for value in values]
    for candidate in candidates:
        yield [dict.fromkeys(sizes, candidate)]
        for chosen in sizes if len(sizes) > 1 else ():
            yield [dict.fromkeys(sizes, 1) | {chosen: candidate}]


def _broadcast_partners(types: list[TensorType]) -> Assignment:
    """For each unknown size, a known one on the same axis, from the end, of another input."""
    return {
        a: b
        for one in types
        for other in types
        for a, b in zip(reversed(one.shape or ()), reversed(other.shape or ()), strict=False)
        if isinstance(a, Size) and isinstance(b, int) and b > 1
    }


def _candidate_sizes(types: list[TensorType], op: Op) -> list[int]:
    """The numbers that an op could require an unknown size to be."""
    shapes = [[size for size in t.shape or () if isinstance(size, int)] for t in types]
    statics = [np.ravel(t.value).tolist() for t in types if t.value is not None]
    totals = [
        total([abs(n) for n in numbers if isinstance(n, int)])
        for numbers in statics
        for total in (math.prod, sum)
    ]
    quotients = [total // max(math.prod(shape), 1) for total in totals for shape in shapes]
    weights = [weight.shape for weight in op.weights().values()]
    numbers = jax.tree.leaves([weights, shapes, quotients, totals, op.settings(), 1, statics])
    return list(dict.fromkeys(n for n in numbers if type(n) is int and n > 0))[:_MAX_CANDIDATES]


def _common(
    trials: list[tuple[Assignment, Results]],
    given: list[tuple[Size | int, ...]],
    trusted: set[int] | None,
) -> Results:
    """The result types that all trials agree on. `given` holds the inputs' shapes.

    With `trusted`, other numbers count as unknown. A dimension that equals an unknown size in every
    trial is that size.
    """
    assignments = [assignment for assignment, _ in trials]

    def dimension(axis: int, *found: Size | int) -> Size | int:
        if len(set(found)) == 1:
            is_sure = trusted is None or isinstance(found[0], Size) or found[0] in trusted
            return found[0] if is_sure else _UNKNOWN
        followed = [s for s in assignments[0] if tuple(a[s] for a in assignments) == found]
        if len(followed) > 1:  # These sizes were equal in every trial: take the one on this axis.
            on_axis = [shape[axis] for shape in given if len(shape) >= -axis]
            return next((size for size in on_axis if size in followed), _UNKNOWN)
        return followed[0] if followed else _UNKNOWN

    def merged(*types: Any) -> TensorType:
        first, shapes = types[0], [t.shape for t in types]
        if None in shapes or len(set(map(len, shapes))) > 1:
            return TensorType(None, first.dtype)
        shape = tuple(map(dimension, range(-len(first.shape), 0), *shapes))
        return TensorType(shape, first.dtype, weak_type=first.weak_type)

    if len({jax.tree.structure(results) for _, results in trials}) > 1:
        return (TensorType(),) * len(trials[0][1])
    return jax.tree.map(merged, *(results for _, results in trials))
