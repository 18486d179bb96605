"""Gives a function that JAX can't differentiate the derivatives of its reference.

This is a primitive and not a `custom_jvp`, whose rule is lost when a `scan` around it is
differentiated: a second derivative then meets the kernel, or is silently 0.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

Result = TypeVar("Result")

_call = type(lax.add_p)("differentiable_as")  # `jax.extend` has the class, but imports Pallas.
_call.multiple_results = True


def differentiable_as(
    reference: Callable[..., Result], function: Callable[..., Result]
) -> Callable[..., Result]:
    """`function`, with the derivatives of `reference`, a plain formula for the same values.

    Neither may close over a traced value. Inside a `custom_vjp`, only derivatives of the second
    order and above reach the reference, so ordinary training never does.
    """

    def call(*operands: Any) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*operands)

        def flat(form: Callable[..., Result]) -> Callable[..., list[Array]]:
            return lambda *leaves: jax.tree.leaves(form(*jax.tree.unflatten(tree, leaves)))

        # `function` is kept for `jaxprs.unsharded`, which traces it again on another mesh.
        found = _call.bind(*leaves, jaxpr=jaxpr, reference=flat(reference), function=flat(function))
        return jax.tree.unflatten(jax.tree.structure(results), found)

    return call


def save_flags(flags: Iterable[bool]) -> Array:
    """Static flags as a residual of a `custom_vjp`: an empty array that has them as its shape.

    They can't be in the residuals' tree. JAX remembers one tree for a jitted call, however many
    ways that is differentiated, and would give the backward rule another gradient's.
    """
    return jnp.zeros((0, *map(int, flags)), bool)


def load_flags(saved: Array) -> list[bool]:
    return [bool(flag) for flag in saved.shape[1:]]


def _run(*operands: Array, jaxpr: Any, **_: object) -> Any:
    return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *operands)


def _run_eagerly(*operands: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(lambda *operands: _call.bind(*operands, **params))(*operands)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], reference: Any, **_: object) -> Any:
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def of_moving(chosen: dict[int, Array]) -> list[Array]:
        return reference(*(chosen.get(i, x) for i, x in enumerate(primals)))

    results, slopes = jax.jvp(of_moving, [{i: jnp.asarray(primals[i]) for i in moving}], [moving])
    return results, [
        ad.Zero(jax.typeof(x).to_tangent_aval()) if slope.dtype == jax.dtypes.float0 else slope
        for x, slope in zip(results, slopes, strict=True)
    ]


def _batch(mapped: Any, operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> Any:
    if all(axis is None for axis in axes):
        results = _call.bind(*operands, **params)
        return results, [None] * len(results)
    function = jax.vmap(params["reference"], tuple(axes))
    if mapped.size != 0:
        batched = jax.vmap(functools.partial(_run, **params), tuple(axes))
        function = differentiable_as(function, batched)
    results = function(*operands)
    return results, [0] * len(results)


_call.def_impl(_run_eagerly)
_call.def_effectful_abstract_eval(lambda *_, jaxpr, **forms: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_call, mlir.lower_fun(_run, multiple_results=True))
_call.to_lojax = _run  # type: ignore[method-assign]  # As for `custom_vjp`, after every transform.
ad.primitive_jvps[_call] = _jvp
batching.fancy_primitive_batchers[_call] = _batch
