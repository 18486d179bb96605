"""The backward rule of `masked_map`: a second pass over the kept rows, running each again."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from ..core.derivatives import load_flags, save_flags
from ..core.dispatch import Backend
from ..core.partition import PyTree, sharded_as
from .passes import Arrays, Pass
from .tracing import Body


def map_rows(backend: Backend, body: Body, weights: Arrays, xs: Arrays, mask: Array) -> Arrays:
    """`body` where `mask` is true, and zeros elsewhere."""

    def forward(weights: Arrays, xs: Arrays, mask: Array) -> Arrays:
        return Pass(backend, jax.make_jaxpr(body)(*body.types), body.rows)(weights, xs, [], mask)

    def forward_and_save(*primals: PyTree) -> tuple[Arrays, PyTree]:
        operands = custom_vjp_primal_tree_values(primals)
        flags = (x.perturbed and _is_inexact(x.value) for x in jax.tree.leaves(primals[:2]))
        return forward(*operands), (operands, save_flags(flags))

    def backward(saved: PyTree, cotangents: Arrays) -> PyTree:
        (weights, xs, mask), flags = saved
        wanted = [i for i, flag in enumerate(load_flags(flags)) if flag]
        used = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}
        used = {i: x for i, x in used.items() if _is_inexact(x)}
        gradients: list[Array | None] = [None] * len(operands := [*weights, *xs])
        if wanted and used:
            found = _pullback(backend, body, wanted, [*used])(weights, xs, [*used.values()], mask)
            for i, gradient in zip(wanted, found, strict=True):
                gradients[i] = sharded_as(operands[i], gradient)
        return gradients[: len(weights)], gradients[len(weights) :], None

    if backend.name == "reference":
        return forward(weights, xs, mask)
    call = jax.custom_vjp(forward)
    call.defvjp(forward_and_save, backward, symbolic_zeros=True)
    return call(weights, xs, mask)


def _pullback(backend: Backend, body: Body, wanted: list[int], used: list[int]) -> Pass:
    """From cotangents of the `used` results to the `wanted` gradients, of weights and then rows."""
    count = len(body.weights)

    def on_chunk(weights: Arrays, xs: Arrays, cotangents: Arrays) -> Arrays:
        operands = [*weights, *xs]

        def of_wanted(chosen: dict[int, Array]) -> Arrays:
            values = [chosen.get(i, x) for i, x in enumerate(operands)]
            results = body(values[:count], values[count:])
            return [results[i] for i in used]

        [gradients] = jax.vjp(of_wanted, {i: operands[i] for i in wanted})[1](cotangents)
        return [gradients[i] for i in wanted]

    jaxpr = jax.make_jaxpr(on_chunk)(*body.types, [body.outputs[i].aval for i in used])
    return Pass(backend, jaxpr, body.rows, summed=tuple(i for i in wanted if i < count))


def _is_inexact(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)
