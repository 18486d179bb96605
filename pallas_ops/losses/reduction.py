"""The jitted body of every loss: from checked arguments to a mean, a sum or each row's value."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from ..core.dispatch import always_jit
from ..core.partition import PyTree
from . import autodiff
from .batch import Batch, divide, to_targets
from .row_ops import FromHeads, Loss, Source


@functools.partial(always_jit, static_argnums=0)
def compute(loss: Loss, source: Source, batch: Batch) -> autodiff.Results:
    """The reduced values, and each row's auxiliary results."""
    models: PyTree = source.models[0], *lax.stop_gradient(source.models[1:])
    source = dataclasses.replace(source, models=models)
    targets, count = to_targets(loss, source, batch)
    if (weights := targets.weights) is None:
        return autodiff.evaluate(loss, source, targets, summed=loss.reduction == "sum")
    divisor = count if batch.denominator is None else batch.denominator
    evaluate = functools.partial(autodiff.evaluate, loss, source)

    if isinstance(source, FromHeads) and loss.reduction != "none" and not source.has_float16:
        # Dividing first leaves the usual cotangent a constant 1: no further pass, and no rounding.
        scaled = weights if loss.reduction == "sum" else divide(weights, divisor)
        value, aux = evaluate(targets._replace(weights=scaled), summed=True)
    else:
        if isinstance(source, FromHeads):
            # Apply the weights afterwards, or float16 gradients underflow.
            ones = jnp.where(jnp.isnan(weights), weights, 1)
            value, aux = evaluate(targets._replace(weights=ones), summed=False)
            value = targets.weigh(value)
        else:
            value, aux = evaluate(targets, summed=False)
        if loss.reduction != "none":
            value = value.sum() if loss.reduction == "sum" else divide(value.sum(), divisor)

    if aux is None:
        return value, None
    fills = jax.tree.broadcast(loss.objective.dropped_aux, aux)
    return value, jax.tree.map(lambda x, fill: jnp.where(weights == 0, fill, x), aux, fills)
