"""`lazy_logits`, which gives the fused losses to a model that returns its logits."""

import functools
from collections.abc import Callable
from typing import ParamSpec

from ...core.partition import PyTree

P = ParamSpec("P")


def lazy_logits(
    f: Callable[P, PyTree], *, where: Callable[[PyTree], PyTree] | None = None
) -> Callable[P, PyTree]:
    """A function like `f` that doesn't run its head, and returns `LazyLogits` for its logits.

    Each call traces `f`, and follows the logits back to their matmul: through casts, reshapes,
    slices, transposes, biases, scales, a soft cap, adapters, sharding constraints, and nested
    `jit`, `vmap` and `checkpoint`. The rest of `f` runs once, as it was written. Flax NNX modules
    that `f` is given or closes over are updated as by a plain call.

    Args:
        f: A model or any other function. The classes are the last axis of its logits.
        where: Picks the logits from the results of `f`, as in `lambda results: results[1]`. It may
            pick several. By default they are the result itself, or else its entry or attribute
            `logits`, or else those of its first element.

    Raises:
        ValueError: A step between the matmul and the logits is not one of those above, or another
            result needs the logits. The message names the primitive and its source line.

    Examples:
        >>> from pallas_ops import cross_entropy
        >>> model = lambda x: 30 * jnp.tanh(x @ jnp.ones((8, 4)) / 30)
        >>> logits = lazy_logits(model)(jnp.ones((2, 8)))
        >>> round(float(cross_entropy(logits, jnp.array([0, 3]))), 4)
        1.3863
    """
    if not callable(f):
        raise TypeError(f"lazy_logits: f must be a function or a model, but is {f!r:.60}.")
    if where is not None and not callable(where):
        raise TypeError(f"lazy_logits: where must be a function of the results, but is {where!r}.")

    @functools.wraps(f, updated=())  # A model's attributes stay its own.
    def lazy(*args: P.args, **kwargs: P.kwargs) -> PyTree:
        from .tracing import without_head  # It needs `jax.extend`, which imports Pallas.

        return without_head(lambda: f(*args, **kwargs), where, reaches=(f, args, kwargs))

    return lazy
