"""Matmuls in half precision, and everything else as it was.

The rounding itself is in `op.application.apply_op`, so that it reaches ops that other ops call.
"""

from collections.abc import Iterator

import jax.numpy as jnp

from ..ir import Graph, Node
from ..ir.analysis import live_nodes, value_producers
from ..op.fields import DType
from .rewriter import with_policy


def mixed_precision(graph: Graph, dtype: DType) -> Graph:
    """A graph whose matmuls, convolutions, attention and gates run in `dtype`.

    Each rounds its operands, and its result is widened again. So weights, norms, softmax,
    reductions and losses stay in float32, and inputs and outputs keep their types. A matmul that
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


def full_precision_nodes(graph: Graph) -> Iterator[Node]:
    """The matmuls, of subgraphs too, whose results only become arguments of `Sin` and `Cos`."""
    other_uses = {edge.node for edge in graph.outputs}
    for node in reversed(live_nodes(graph)):
        is_angle = node.index not in other_uses
        if is_angle and node.op.product_inputs:
            yield node
        if node.op.product_inputs or not (is_angle or node.op.onnx_name in ("Sin", "Cos")):
            other_uses.update(value_producers(node))
        for body in node.subgraphs:
            yield from full_precision_nodes(body)
