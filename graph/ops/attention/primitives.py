"""JAX primitives that let a cuDNN call replace a formula under every transform."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir

Function: TypeAlias = Callable[..., Sequence[Array]]

_Primitive = type(lax.add_p)  # `jax.extend` has the class, but imports Pallas.
_library_call = _Primitive("library_call")
_library_call.multiple_results = True
_linear_call = _Primitive("transposable_call")


def library_call(on_cuda: Function, portable: Function, *operands: Array) -> Sequence[Array]:
    """`on_cuda(*operands)` in a program for CUDA, and else `portable`. It takes no transform.

    Unlike `lax.platform_dependent`, it keeps the library out of `jax.export`, which refuses it.
    """
    return _library_call.bind(*operands, on_cuda=on_cuda, portable=portable)


def _lower(
    context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, is_cuda: bool, **forms: Function
) -> Sequence[mlir.ir.Value]:
    uses_library = is_cuda and not context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(forms["on_cuda" if uses_library else "portable"])(context, *operands)


_library_call.def_abstract_eval(
    lambda *xs, on_cuda, portable: jax.make_jaxpr(on_cuda)(*xs).out_avals
)
mlir.register_lowering(_library_call, functools.partial(_lower, is_cuda=False))
mlir.register_lowering(_library_call, functools.partial(_lower, is_cuda=True), platform="cuda")


def linear_call(
    function: Callable[..., Array],
    transpose: Function,
    residuals: Sequence[Array],
    tangents: Sequence[Array],
) -> Array:
    """`function(*residuals, *tangents)`, which is linear in the tangents and like `residuals[0]`.

    Reverse mode calls `transpose(*residuals, cotangent)` in its place. So this is a `custom_vjp`
    that leaves forward mode working. JAX's own `linear_call` has no `vmap` or second derivative.
    """
    params = {"function": function, "transpose": transpose, "count": len(residuals)}
    return _linear_call.bind(*residuals, *tangents, **params)


def _run(*operands: Array, function: Callable[..., Array], **_: object) -> Array:
    return function(*operands)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], function: Callable[..., Array], **_: object
) -> tuple[Array, Array]:
    return jax.jvp(function, list(primals), [ad.instantiate_zeros(x) for x in tangents])


def _transpose(
    cotangent: Array, *operands: Array, function: object, transpose: Function, count: int
) -> list[Array | None]:
    def typed_as(wanted: ShapedArray, x: Array) -> Array:
        return jax.reshard(x, wanted.sharding) if wanted.sharding.mesh.explicit_axes else x

    found = transpose(*operands[:count], ad.instantiate_zeros(cotangent))
    return [None] * count + [
        typed_as(operand.aval, x) if ad.is_undefined_primal(operand) else None
        for operand, x in zip(operands[count:], found, strict=True)
    ]


def _batch(
    _: object,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    function: Callable[..., Array],
    transpose: Function,
    count: int,
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return linear_call(function, transpose, operands[:count], operands[count:]), None
    leading = jax.vmap(lambda *xs: xs, tuple(axes))(*operands)
    return linear_call(jax.vmap(function), jax.vmap(transpose), leading[:count], leading[count:]), 0


_linear_call.def_impl(_run)
_linear_call.def_abstract_eval(lambda like, *_, **params: like)
mlir.register_lowering(_linear_call, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_linear_call] = _jvp
ad.primitive_transposes[_linear_call] = _transpose
batching.fancy_primitive_batchers[_linear_call] = _batch
