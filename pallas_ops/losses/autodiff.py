"""The backward rule of every loss: which passes give the gradients, and when they run."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from ..core.derivatives import load_flags, save_flags
from ..core.operands import is_float
from ..core.partition import PyTree, Tree, sharded_as, vary_alike, vary_over, varying_axes
from .objectives.targets import Targets
from .row_ops import FromHeads, Loss, Source

Results: TypeAlias = tuple[PyTree, PyTree]  # The values, and the auxiliary results.


def evaluate(loss: Loss, source: Source, targets: Targets, *, summed: bool) -> Results:
    """The weighted values, for each row or `summed`, and the auxiliary results for each row."""
    function = _evaluate.fun if loss.backend.name == "reference" else _evaluate
    axes = varying_axes((source, targets))
    source, varying = vary_over(axes, (source, targets._replace(shared=())))
    results = function(loss, summed, source, varying._replace(shared=targets.shared))
    return same_on_each_device(loss, results)


def same_on_each_device(loss: Loss, results: Tree) -> Tree:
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


def _results(loss: Loss, summed: bool, stats: PyTree, targets: Targets) -> Results:
    values, aux = loss.objective.values(stats, targets)
    values = targets.weigh(values)
    return vary_alike((values.sum() if summed else values, aux))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _evaluate(loss: Loss, summed: bool, source: Source, targets: Targets) -> Results:
    return _results(loss, summed, source.forward(loss, targets), targets)


def _is_fused(loss: Loss, summed: bool, source: Source, targets: Targets, dtypes: PyTree) -> bool:
    """Whether the forward pass computes the gradients too, which saves a head its fourth matmul.

    The cotangent then scales them afterwards.
    """
    if not isinstance(source, FromHeads) or not jax.tree.leaves(dtypes):
        return False
    if summed:  # A float16 gradient underflows unless the loss scale, the cotangent, comes first.
        return not source.has_float16
    # With a frozen head, each row's gradient is its own to scale.
    return loss.objective.is_scalar(targets) and not jax.tree.leaves(dtypes.of_classes())


def _wanted(source: Source, perturbed: Sequence[bool]) -> PyTree:
    """The dtype of each input of the first model that is being differentiated, else None."""
    leaves, tree = jax.tree.flatten(source.models[0])
    pairs = zip(leaves, perturbed, strict=True)
    dtypes = [x.dtype if flag and is_float(x.dtype) else None for x, flag in pairs]
    return jax.tree.unflatten(tree, dtypes)


def _wide_in_range(dtype: np.dtype) -> np.dtype:
    """For a gradient that is scaled later, and would underflow in float16 or float8."""
    return jnp.dtype("float32") if dtype == jnp.float16 or dtype.itemsize == 1 else dtype


def _forward(loss: Loss, summed: bool, *primals: PyTree) -> tuple[Results, PyTree]:
    perturbed = [x.perturbed for x in jax.tree.leaves(primals[0].models[0])]
    source, targets = custom_vjp_primal_tree_values(primals)
    dtypes, gradients = _wanted(source, perturbed), []
    if _is_fused(loss, summed, source, targets, dtypes):
        stats, found = source.fused(loss, targets, jax.tree.map(_wide_in_range, dtypes))
        gradients = jax.tree.leaves(found)
    else:
        stats = source.forward(loss, targets)
    flags = save_flags(perturbed)
    gradients += [flags] * (len(perturbed) - len(gradients))  # One tree, as `save_flags` explains.
    return _results(loss, summed, stats, targets), (flags, source, targets, stats, gradients)


def _backward(
    loss: Loss, summed: bool, saved: PyTree, cotangents: Results
) -> tuple[Source, Targets]:
    (flags, source, targets, stats, unscaled), devices = saved, lax.axis_size(loss.axis_name)
    model, *teachers = source.models
    shares = jax.tree.leaves(cotangents)
    is_used = [not isinstance(x, SymbolicZero) and is_float(x.dtype) for x in shares]

    def used_results(stats: PyTree, targets: Targets) -> list[Array]:
        """A result that is only logged may have an infinite slope, which 0 would not cancel."""
        results = jax.tree.leaves(_results(loss, summed, stats, targets))
        return list(itertools.compress(results, is_used))

    # Each device has a share of the cotangent, and needs all of it for its own classes.
    wholes = [share * devices for share in itertools.compress(shares, is_used)]
    _, pullback = jax.vjp(used_results, stats, targets)
    d_stats, direct = jax.tree.map(_unless_integer, pullback(wholes))
    d_whole = loss.objective.d_targets(model, targets, stats, d_stats, direct)
    d_targets = jax.tree.map(lambda x: x / devices, d_whole._replace(class_weights=None))

    dtypes = _wanted(source, load_flags(flags))
    wanted, tree = jax.tree.flatten(dtypes)
    gradients = None
    # The forward pass's gradients are those of the loss alone, without its auxiliary results.
    if _is_fused(loss, summed, source, targets, dtypes) and is_used[0] and len(wholes) == 1:
        scaled = map(functools.partial(_scale, *wholes), unscaled, wanted)
        gradients = jax.tree.unflatten(tree, scaled)
    elif wanted:
        gradients = source.backward(loss, targets, stats, d_stats, dtypes=dtypes)
    d_models = _sharded_like(model, gradients), *[None] * len(teachers)
    d_source = dataclasses.replace(source, models=d_models)
    return d_source, d_targets._replace(class_weights=d_whole.class_weights)


def _sharded_like(operands: Tree, gradients: Tree | None) -> Tree | None:
    def one(gradient: Array | None, operand: Array) -> Array | None:
        return None if gradient is None else sharded_as(operand, gradient)

    return jax.tree.map(one, gradients, operands, is_leaf=lambda x: x is None)


def _unless_integer(cotangent: Array) -> Array | None:
    return None if cotangent.dtype == jax.dtypes.float0 else cotangent


def _scale(cotangent: Array, gradient: Array, dtype: np.dtype) -> Array:
    cotangent = jnp.expand_dims(cotangent, range(cotangent.ndim, gradient.ndim))
    return (gradient.astype(cotangent.dtype) * cotangent).astype(dtype)


_evaluate.defvjp(_forward, _backward, symbolic_zeros=True)
