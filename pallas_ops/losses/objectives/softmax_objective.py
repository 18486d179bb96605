"""The statistics of one device's `[rows, V]`, and their gradient, by the chosen implementation.

`axis_name` is the mesh axes that split the vocabulary, and may be empty. Labels are columns of the
whole vocabulary, and the statistics are those of whole rows.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...core.dispatch import Backend, Forms, kernel
from ...core.partition import MeshAxes, vary_over, varying_axes
from ...xla import cross_entropy as xla
from . import softmax as statistics
from .softmax import DROPPED, ELSEWHERE, AcrossDevices, Cotangent, RowStats, Softmax

Tree = TypeVar("Tree")


def _two_passes(
    forward: Callable[..., RowStats],
    backward: Callable[..., Array],
    logits: Array,
    labels: Array,
    class_weights: Array | None,
    weights: Any,
    *,
    objective: Any,
) -> tuple[RowStats, Array]:
    stats = forward(logits, labels, class_weights, None, softmax=objective.softmax)
    cotangent = objective.cotangent(stats, weights)
    return stats, backward(
        logits, labels, class_weights, None, cotangent, softmax=objective.softmax
    )


_FORWARD = Forms(
    reference=statistics.forward, xla=xla.forward, kernel=kernel("cross_entropy", "forward")
)
_BACKWARD = Forms(
    reference=statistics.backward, xla=xla.backward, kernel=kernel("cross_entropy", "backward")
)
_FUSED = Forms(
    reference=functools.partial(_two_passes, statistics.forward, statistics.backward),
    xla=functools.partial(_two_passes, xla.forward, xla.backward),
    kernel=kernel("cross_entropy", "fused"),
)


def first_class(vocab: int, axis_name: MeshAxes) -> Any:
    """Where this device's `vocab` classes start."""
    return lax.axis_index(axis_name) * vocab if axis_name else 0


def own_columns(labels: Array, first: Any, vocab: int) -> Array:
    """Labels as columns of the `vocab` classes from `first` on, or ELSEWHERE, or DROPPED."""
    local = labels - first
    return jnp.where((local >= 0) & (local < vocab), local, jnp.minimum(labels, ELSEWHERE))


def fill_dropped(labels: Array, tree: Tree, value: float) -> Tree:
    """`tree`, with `value` in each array's dropped rows."""

    def fill(x: Array) -> Array:
        dropped = jnp.expand_dims(labels == DROPPED, range(labels.ndim, x.ndim))
        return jnp.where(dropped, jnp.asarray(value, x.dtype), x)

    return jax.tree.map(fill, tree)


def forward(
    backend: Backend,
    logits: Array,
    labels: Array,
    class_weights: Array | None,
    inverse_temperature: Array | None,
    *,
    softmax: Softmax,
    axis_name: MeshAxes,
) -> RowStats:
    """The statistics of each row. Those of a dropped row are 1, on which every loss is finite."""
    first = first_class(logits.shape[1], axis_name)
    columns = own_columns(labels, first, logits.shape[1]) if axis_name else labels
    part = _FORWARD(backend, logits, columns, class_weights, inverse_temperature, softmax=softmax)
    part = fill_dropped(labels, part, 1)
    if not axis_name:
        return part
    if softmax.argmax:
        part = part._replace(argmax=part.argmax + first)
    whole = softmax.tempered(inverse_temperature).merge(AcrossDevices(axis_name), part)
    return vary_over(varying_axes(logits), whole)


def backward(
    backend: Backend,
    logits: Array,
    labels: Array,
    class_weights: Array | None,
    inverse_temperature: Array | None,
    cotangent: Cotangent,
    *,
    softmax: Softmax,
    first: Any,
) -> Array:
    """The gradient of logits that are the classes from `first` on, written over them if it can."""
    is_whole = isinstance(first, int) and first == 0  # A first block of classes has it traced.
    columns = labels if is_whole else own_columns(labels, first, logits.shape[1])
    operands = logits, columns, class_weights, inverse_temperature, cotangent
    return _BACKWARD(backend, *operands, softmax=softmax)


def fused(
    backend: Backend,
    logits: Array,
    labels: Array,
    class_weights: Array | None,
    weights: Any,
    *,
    objective: Any,
    axis_name: MeshAxes,
) -> tuple[RowStats, Array]:
    """Both at once, for an objective whose `cotangent(stats, weights)` can run in a kernel."""
    operands = logits, labels, class_weights, weights
    if not axis_name:
        stats, gradient = _FUSED(backend, *operands, objective=objective)
        return fill_dropped(labels, stats, 1), gradient
    # The devices must exchange their statistics between the two passes.
    return _two_passes(
        functools.partial(forward, backend, axis_name=axis_name),
        functools.partial(backward, backend, first=first_class(logits.shape[1], axis_name)),
        *operands,
        objective=objective,
    )
