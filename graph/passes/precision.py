"""Products in half precision, and everything else as it was."""

import jax.numpy as jnp

from ..ir import Graph
from ..op.fields import DType
from .rewriter import with_policy


def mixed_precision(graph: Graph, dtype: DType) -> Graph:
    """A graph whose products, convolutions, attention and gates run in `dtype`.

    Each rounds its operands, and its result is widened again. So weights, norms, softmax,
    reductions and losses stay in float32, and inputs and outputs keep their types. A product that
    only gives angles to `Sin` and `Cos`, as for rotary embeddings, is left alone.

    Args:
        graph: Recorded or loaded.
        dtype: `bfloat16`, or `float16`, whose gradients usually need the loss to be scaled.
            `float32` undoes an earlier call.
    """
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = None
    if name not in ("bfloat16", "float16", "float32"):
        raise ValueError(f"mixed_precision: dtype must be bfloat16 or float16, got {dtype!r}.")
    return with_policy(graph, compute_dtype=None if name == "float32" else jnp.dtype(name))
