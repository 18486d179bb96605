"""Keeps calls that XLA partitions apart in JAX's persistent compilation cache.

A `custom_partitioning` call shows only a pointer to its callback. With the pointer removed from the
cache's key, `relu` and `gelu` of one shape would be the same program. So the call's body goes into
the module as dead code, which the key covers and XLA drops.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array, lax
from jax.interpreters import mlir

Tree = TypeVar("Tree")

_keyed = type(lax.add_p)("keyed_by")  # `jax.extend` has the class, but imports Pallas.
_keyed.multiple_results = True


def keyed_by(function: Callable[[Tree], object], operands: Tree) -> Tree:
    """`operands`, in a program whose key depends on what `function` would do with them."""
    leaves, tree = jax.tree.flatten(operands)

    def body(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(jax.tree.unflatten(tree, leaves)))

    return jax.tree.unflatten(tree, _keyed.bind(*leaves, body=body))


def _lower(
    context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, body: Callable[..., list[Array]]
) -> Sequence[mlir.ir.Value]:
    if jax.config.values["jax_remove_custom_partitioning_ptr_from_cache_key"]:
        results = jax.make_jaxpr(body)(*context.avals_in).out_avals
        mlir.lower_fun(body)(context.replace(avals_out=results), *operands)
    return operands


_keyed.def_impl(lambda *operands, body: operands)
_keyed.def_abstract_eval(lambda *operands, body: operands)
mlir.register_lowering(_keyed, _lower)
