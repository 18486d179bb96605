"""Counts the flops of matmuls as a program runs, so a loop counts for the trips that it makes."""

import math

import jax
from jax import lax

from pallas_ops.core.jaxprs import callee, interpret, primitives, replay


def matmul_flops(function, *arrays):
    """For one call on one device."""
    counts = []

    def rule(eqn, operands):
        name, params = eqn.primitive.name, eqn.params
        if inner := (params["jaxpr"] if "reference" in params else callee(eqn)):
            return interpret(inner, operands, rule)
        if name == "while":
            first = params["cond_nconsts"]
            last = first + params["body_nconsts"]
            return lax.while_loop(
                lambda xs: interpret(params["cond_jaxpr"], operands[:first] + xs, rule)[0],
                lambda xs: interpret(params["body_jaxpr"], operands[first:last] + xs, rule),
                operands[last:],
            )
        if name == "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            terms = math.prod(operands[0].shape[axis] for axis in contracted)
            jax.debug.callback(lambda: counts.append(2 * terms * eqn.outvars[0].aval.size))
        for body in filter(lambda x: hasattr(x, "eqns"), jax.tree.leaves(dict(params))):
            assert "dot_general" not in primitives(body), f"can't count inside {name}"
        return replay(eqn, operands)

    jaxpr = jax.make_jaxpr(function)(*arrays)
    jax.block_until_ready(jax.jit(lambda *xs: interpret(jaxpr, xs, rule))(*arrays))
    jax.effects_barrier()
    return sum(counts)
