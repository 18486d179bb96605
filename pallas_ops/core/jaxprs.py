"""Walks a jaxpr: to run it, to inline its calls, and to run it on one device of a mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import jax
from jax import Array
from jax.sharding import NamedSharding

if TYPE_CHECKING:  # `jax.extend` imports Pallas.
    from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

T = TypeVar("T")

# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "custom_partitioning": "call",
}
_CONTROL_FLOW = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",)}


def callee(eqn: JaxprEqn) -> Jaxpr | ClosedJaxpr | None:
    """What an equation calls, if it does nothing else."""
    return eqn.params.get(_CALLS.get(eqn.primitive.name, ""))


def primitives(jaxpr: Jaxpr | ClosedJaxpr) -> set[str]:
    """The names of the primitives in a jaxpr and in those that it holds, less the plain calls."""
    found = set()
    for eqn in jaxpr.eqns:
        found.add(eqn.primitive.name)
        for inner in jax.tree.leaves(dict(eqn.params)):
            found |= primitives(inner) if hasattr(inner, "eqns") else set()
    return found - _CALLS.keys()


def is_literal(atom: Var | Literal) -> bool:
    return hasattr(atom, "val")


def walk(
    eqns: Iterable[JaxprEqn],
    known: Iterable[tuple[Var, T]],
    wanted: Iterable[Var | Literal],
    rule: Callable[[JaxprEqn, list[T]], Sequence[T]],
    constant: Callable[[Array], T],
) -> list[T]:
    """Applies `rule` to each equation in turn, and returns the values of the `wanted` variables."""
    values = dict(known)

    def read(atom: Var | Literal) -> T:
        return constant(atom.val) if is_literal(atom) else values[atom]  # type: ignore

    for eqn in eqns:
        values.update(zip(eqn.outvars, rule(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, wanted))


def interpret(
    jaxpr: Jaxpr | ClosedJaxpr,
    operands: Iterable[T],
    rule: Callable[[JaxprEqn, list[T]], Sequence[T]],
    constant: Callable[[Array], T] = lambda x: x,  # type: ignore[assignment, return-value]
) -> list[T]:
    """`walk` for a whole jaxpr."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    values = [*map(constant, getattr(jaxpr, "consts", ())), *operands]
    known = zip([*inner.constvars, *inner.invars], values, strict=True)
    return walk(inner.eqns, known, inner.outvars, rule, constant)


def _bind(eqn: JaxprEqn, operands: Sequence[Array], **changes: object) -> list[Array]:
    params = eqn.primitive.get_bind_params(eqn.params | changes)
    with jax.named_scope(str(eqn.source_info.name_stack)):
        results = eqn.primitive.bind(*operands, **params)
    return results if eqn.primitive.multiple_results else [results]


def replay(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
    """The rule that runs an equation as it was traced."""
    with eqn.ctx.manager:
        return _bind(eqn, operands)


def inline_jit(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
    """`replay`, with the equations of each jitted function in the place of its call."""
    if eqn.primitive.name == "jit":
        return interpret(eqn.params["jaxpr"], operands, inline_jit)
    return replay(eqn, operands)


def unsharded(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
    """The rule that runs a sharded program on one device that holds the whole operands.

    It drops custom derivatives, so the result must not be differentiated.
    """
    name = eqn.primitive.name
    if name in ("reshard", "sharding_constraint"):
        return operands
    if name == "shard_map":
        raise ValueError("a shard_map can't run on one device's rows; put it around the call")
    if "function" in eqn.params:  # One of our ops, which chose its layout as it was traced.
        return interpret(jax.make_jaxpr(eqn.params["function"])(*operands), operands, unsharded)
    if (inner := callee(eqn)) is not None:
        return interpret(inner, operands, unsharded)
    changes: dict[str, object] = {
        key: None for key, value in eqn.params.items() if isinstance(value, NamedSharding)
    }
    for key in _CONTROL_FLOW.get(name, ()):
        changes[key] = jax.tree.map(_unsharded_body, eqn.params[key])
    return _bind(eqn, operands, **changes)


def _unsharded_body(body: ClosedJaxpr) -> ClosedJaxpr:
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in body.in_avals]
    return jax.make_jaxpr(functools.partial(interpret, body, rule=unsharded))(types)
