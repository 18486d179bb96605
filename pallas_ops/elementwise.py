"""Turns one scalar formula into an op with a forward and a backward kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from . import dispatch
from .dispatch import Implementation, Resolved
from .operands import ALL_TYPES, check, check_dtype, compute_type


def elementwise(formula: Callable[..., Any], *, name: str | None = None) -> Callable[..., Array]:
    """An op that applies `formula` to each element of its operands, in one kernel."""
    name = name or getattr(formula, "__name__", "elementwise")

    def on_arrays(*operands: Array) -> Array:
        scalars = [jax.ShapeDtypeStruct((), x.dtype, weak_type=x.weak_type) for x in operands]
        dtype = jax.eval_shape(formula, *scalars).dtype
        check_dtype(name, "the result", dtype, ALL_TYPES)
        return jnp.vectorize(formula)(*(x.astype(compute_type(x.dtype)) for x in operands)).astype(
            dtype
        )

    def op(*operands: ArrayLike, implementation: Implementation | None = None) -> Array:
        check(name, {f"operand {i}": x for i, x in enumerate(operands)})
        return apply(name, on_arrays, *operands, implementation=implementation)

    return op


def apply(
    name: str, formula: Callable[..., Array], *operands: Any, implementation: Implementation | None
) -> Array:
    return _apply(name, formula, dispatch.resolve(name, implementation), *operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _apply(
    name: str, formula: Callable[..., Array], implementation: Resolved, *operands: Array
) -> Array:
    return formula(*operands)
