"""Traces the function that `masked_map` is given: checks it, and separates it from its weights."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
from jax import Array
from jax.core import AbstractValue, ShapedArray

from ..core import jaxprs
from ..core.partition import PyTree, mesh_axes
from ..core.row_axes import PRIME, Lost, follow_rows, leading, reshaped

if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

# Hoisted out of the loop, these would be copies. Inside, XLA folds them into their readers.
_VIEWS = "broadcast_in_dim", "reshape", "squeeze", "transpose", "reshard", "sharding_constraint"
_FAULTS = {
    "mixed": "mixes rows, in {}. A row of its result may depend only on the same row of xs",
    "position": "depends on a row's position in its chunk, through {}. Pass positions among xs",
    "random": "draws random numbers, which would repeat in each chunk. Pass a key for each row "
    "among xs, or the numbers themselves",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """`function` on a chunk whose rows have the shape `rows`."""

    jaxpr: ClosedJaxpr
    structure: jax.tree_util.PyTreeDef
    rows: tuple[int, ...]

    @classmethod
    def of(
        cls, function: Callable[..., PyTree], xs: Sequence[Array], rank: int, size: int, flat: bool
    ) -> Trace:
        """A chunk is split over devices as `xs` are, so that the function's shardings fit it.

        It has one axis of at least `size` rows if `flat`, and otherwise `rank` axes, as `xs` have.
        """
        sharding = max(map(jax.typeof, xs), key=lambda x: any(x.sharding.spec[:rank])).sharding
        split = [mesh_axes(entry) for entry in sharding.spec[:rank]]
        split = [sum(split, ())] if flat else split
        *rows, last = [math.prod(sharding.mesh.shape[axis] for axis in axes) for axes in split]
        rows.append(PRIME * last if size == PRIME else -(-size // math.prod(rows) // last) * last)

        def chunk(x: Array) -> ShapedArray:
            whole = jax.typeof(x)
            spec = jax.P(*(axes or None for axes in split), *whole.sharding.spec[rank:])
            chosen = sharding.update(spec=spec)
            return whole.update(shape=(*rows, *x.shape[rank:]), sharding=chosen)

        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*map(chunk, xs))
        inlined = jax.make_jaxpr(lambda *xs: jaxprs.interpret(jaxpr, xs, jaxprs.inline_jit))
        return cls(inlined(*jaxpr.in_avals), jax.tree.structure(results), tuple(rows))

    def check(self) -> None:
        """Raises unless each row of each result comes from its own row. Needs `PRIME` rows."""
        if any(type(x).__name__ in ("WriteEffect", "AccumEffect") for x in self.jaxpr.effects):
            raise ValueError("masked_map: f writes to a Ref, but may change no state.")
        layout = leading(self.rows)
        found = follow_rows(self.jaxpr, [layout] * len(self.jaxpr.in_avals), PRIME)
        for rows, result in zip(found, self.jaxpr.out_avals, strict=True):
            if isinstance(rows, Lost) and rows.reason in _FAULTS:
                raise ValueError(f"masked_map: f {_FAULTS[rows.reason].format(rows.primitive)}.")
            if result.shape[: len(self.rows)] != self.rows or (
                isinstance(rows, tuple) and rows != reshaped(layout, result.shape, result.shape)
            ):
                raise ValueError(
                    f"masked_map: each result of f must begin with the axes of its rows, but for "
                    f"{self.rows} of them one has shape {result.shape}. So f can't return a "
                    "module's state, or anything else for the whole batch."
                )

    def cost(self) -> tuple[float, float]:
        """For one row: the flops of the matmuls, and a bound on the bytes of the activations."""
        flops = size = 0
        for eqn in self.jaxpr.eqns:
            for result in (x.aval for x in eqn.outvars):
                if isinstance(result, ShapedArray) and result.size % PRIME == 0:
                    size += result.size * result.dtype.itemsize
                    if eqn.primitive.name == "dot_general":
                        (contracted, _), _ = eqn.params["dimension_numbers"]
                        inner = math.prod(eqn.invars[0].aval.shape[i] for i in contracted)
                        flops += 2 * inner * result.size
        return flops / math.prod(self.rows), size / math.prod(self.rows)

    def hoist(self) -> tuple[Body, list[Array]]:
        """Computes what no row reaches, and returns the rest with the values that it reads.

        That is how casts, dequantisation and the collectives of weights stay out of the loop.
        """
        jaxpr = self.jaxpr.jaxpr
        varying, candidates = set(jaxpr.invars), []
        for eqn in jaxpr.eqns:
            if varying.intersection(_reads(eqn)) or _expands(eqn):
                varying.update(eqn.outvars)
            else:
                candidates.append(eqn)
        needed: set[Var] = set()
        outside = {}
        for eqn in reversed(candidates):
            if eqn.primitive.name not in _VIEWS or needed.intersection(eqn.outvars):
                outside[id(eqn)] = eqn
                needed.update(_reads(eqn))
        inside = [eqn for eqn in jaxpr.eqns if id(eqn) not in outside]
        made = {*jaxpr.invars, *(x for eqn in inside for x in eqn.outvars)}
        read = [*(x for eqn in inside for x in eqn.invars), *jaxpr.outvars]
        free = list(dict.fromkeys(x for x in read if not jaxprs.is_literal(x) and x not in made))
        known = zip(jaxpr.constvars, self.jaxpr.consts, strict=True)
        weights = jaxprs.walk(reversed(outside.values()), known, free, jaxprs.replay, lambda x: x)
        return Body(inside, free, jaxpr.invars, jaxpr.outvars, self.rows), weights


def _reads(eqn: JaxprEqn) -> list[Var]:
    return [x for x in eqn.invars if not jaxprs.is_literal(x)]  # type: ignore[misc]


def _expands(eqn: JaxprEqn) -> bool:
    """Whether an equation repeats its operand, perhaps for each row."""
    if eqn.primitive.name != "broadcast_in_dim":
        return False
    return eqn.outvars[0].aval.size != eqn.invars[0].aval.size  # type: ignore[attr-defined]


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """A function of weights and of a chunk of rows, which closes over nothing."""

    eqns: Sequence[JaxprEqn]
    weights: Sequence[Var]
    inputs: Sequence[Var]
    outputs: Sequence[Var | Literal]
    rows: tuple[int, ...]

    @property
    def types(self) -> list[list[AbstractValue]]:
        return [[x.aval for x in group] for group in (self.weights, self.inputs)]

    def __call__(self, weights: Sequence[Array], xs: Sequence[Array]) -> list[Array]:
        known = zip([*self.weights, *self.inputs], [*weights, *xs], strict=True)
        return jaxprs.walk(self.eqns, known, self.outputs, jaxprs.replay, lambda x: x)
