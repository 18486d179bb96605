"""The backward rule of every loss: which passes give the gradients, and when they run."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from ..core.derivatives import load_flags, save_flags
from ..core.operands import is_float
from ..core.partition import sharded_as, vary_alike, vary_over, varying_axes
from .objectives.interface import Targets
from .row_ops import Heads, Logits, Loss


def evaluate(
    loss: Loss, source: Logits | Heads, inputs: Sequence[Any], targets: Targets, *, summed: bool
) -> tuple[Any, Any]:
    """The objective's values, for each row or `summed`, and its auxiliary results for each row."""
    function = _evaluate.fun if loss.backend.name == "reference" else _evaluate
    axes = varying_axes((inputs, targets))
    inputs, varying = vary_over(axes, (tuple(inputs), targets._replace(shared=None)))
    results = function(loss, source, summed, inputs, varying._replace(shared=targets.shared))
    return same_on_each_device(loss, results)


def same_on_each_device(loss: Loss, results: Any) -> Any:
    """Tells `shard_map` that the devices which split the vocabulary have equal results.

    It also leaves it to JAX to share the cotangent, which it does differently with and without
    `shard_map`'s checks.
    """
    if not loss.axis_name:
        return results

    def same(x: Array) -> Array:
        if is_float(x.dtype):
            return lax.pmean(x, loss.axis_name)
        # Not `pmax`, which has no rule for the tangent that even an integer result is given.
        first = jnp.where(lax.axis_index(loss.axis_name) == 0, x, jnp.zeros_like(x))
        return lax.psum(first, loss.axis_name).astype(x.dtype)

    return jax.tree.map(same, results)


def _values(loss: Loss, summed: bool, stats: Any, targets: Targets) -> tuple[Any, Any]:
    values, aux = loss.objective.values(stats, targets)
    return vary_alike((values.sum() if summed else values, aux))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _evaluate(loss: Loss, source: Any, summed: bool, inputs: Any, targets: Targets) -> Any:
    return _values(loss, summed, source.forward(loss, inputs, targets), targets)


def _is_early(loss: Loss, source: Logits | Heads, summed: bool, inputs: Any, dtypes: Any) -> bool:
    """Whether the forward pass computes the gradients too, which saves a head its fourth product.

    The cotangent then scales them afterwards.
    """
    if not isinstance(source, Heads) or not jax.tree.leaves(dtypes):
        return False
    if summed:  # A float16 gradient underflows unless the loss scale, the cotangent, comes first.
        return not source.has_float16(inputs[0])
    # With a frozen head, each row's gradient is its own to scale.
    return loss.objective.is_scalar and dtypes.weight is None and dtypes.bias is None


def _wanted(inputs: Any, perturbed: Sequence[bool]) -> Any:
    """The dtype of each input of the first model that is being differentiated, else None."""
    leaves, tree = jax.tree.flatten(inputs[0])
    return jax.tree.unflatten(
        tree, [x.dtype if flag else None for x, flag in zip(leaves, perturbed, strict=True)]
    )


def _forward(loss: Loss, source: Any, summed: bool, inputs: Any, targets: Targets) -> Any:
    perturbed = [x.perturbed for x in jax.tree.leaves(inputs[0])]
    inputs, targets = custom_vjp_primal_tree_values((inputs, targets))
    dtypes, gradients = _wanted(inputs, perturbed), []
    if _is_early(loss, source, summed, inputs, dtypes):
        # float16 has too little range to wait for its scale.
        wide = jax.tree.map(lambda x: jnp.dtype("float32") if x == jnp.float16 else x, dtypes)
        stats, found = source.fused(loss, inputs, targets, wide)
        gradients = jax.tree.leaves(found)
    else:
        stats = source.forward(loss, inputs, targets)
    flags = save_flags(perturbed)
    gradients += [flags] * (len(perturbed) - len(gradients))  # One tree, as `save_flags` explains.
    return _values(loss, summed, stats, targets), (flags, inputs, targets, stats, gradients)


def _backward(loss: Loss, source: Any, summed: bool, saved: Any, cotangents: Any) -> Any:
    (flags, inputs, targets, stats, early), devices = saved, lax.axis_size(loss.axis_name)
    shares = jax.tree.leaves(cotangents)
    is_used = [not isinstance(x, SymbolicZero) and is_float(x.dtype) for x in shares]

    def used_results(stats: Any, targets: Targets) -> list[Array]:
        """A result that is only logged may have an infinite slope, which 0 would not cancel."""
        results = jax.tree.leaves(_values(loss, summed, stats, targets))
        return list(itertools.compress(results, is_used))

    # Each device has a share of the cotangent, and needs all of it for its own classes.
    wholes = [share * devices for share in itertools.compress(shares, is_used)]
    _, pullback = jax.vjp(used_results, stats, targets)
    d_stats, d_targets = jax.tree.map(_unless_integer, pullback(wholes))
    d_targets = loss.objective.pullback(inputs, targets, stats, d_stats, d_targets)
    by_row, shared = jax.tree.map(lambda x: x / devices, (d_targets.by_row, d_targets.shared))

    dtypes = _wanted(inputs, load_flags(flags))
    wanted, tree = jax.tree.flatten(dtypes)
    gradients = None
    # The forward pass's gradients are those of the loss alone, without its auxiliary results.
    if _is_early(loss, source, summed, inputs, dtypes) and is_used[0] and len(wholes) == 1:
        gradients = jax.tree.unflatten(tree, map(functools.partial(_scale, *wholes), early, wanted))
    elif wanted:
        gradients = source.backward(loss, inputs, targets, stats, d_stats, dtypes=dtypes)
    d_inputs = _sharded_like(inputs[0], gradients), *[None] * (len(inputs) - 1)
    return d_inputs, d_targets._replace(by_row=by_row, shared=shared)


def _sharded_like(operands: Any, gradients: Any) -> Any:
    def one(gradient: Array | None, operand: Array) -> Array | None:
        return None if gradient is None else sharded_as(operand, gradient)

    return jax.tree.map(one, gradients, operands, is_leaf=lambda x: x is None)


def _unless_integer(cotangent: Any) -> Any:
    return None if cotangent.dtype == jax.dtypes.float0 else cotangent


def _scale(cotangent: Array, gradient: Array, dtype: Any) -> Array:
    cotangent = jnp.expand_dims(cotangent, range(cotangent.ndim, gradient.ndim))
    return (gradient.astype(cotangent.dtype) * cotangent).astype(dtype)


_evaluate.defvjp(_forward, _backward, symbolic_zeros=True)
