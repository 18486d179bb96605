"""Adds trained adapters to the weights that they adapt."""

import collections
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...ir import Graph, Node
from ...ir.analysis import all_nodes
from ...ir.signature import completed, unknown_weights, weight_problems
from ...op import Role
from .layers import PASS_THROUGH, Adapter, Matrix, adapters, stored
from .names import adapter_names, former_names, renamed


def merge_lora(
    graph: Graph, params: Mapping[str, Array], state: Mapping[str, Array]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """`(params, state)` for the graph as it was before `lora`, with the adapters added in.

    A merged matrix is float32 or wider, because 16 bits would round a small update away.

    Args:
        graph: What `lora` returned, or a graph made from it.
        params: Its trained weights.
        state: Its other weights.

    Raises:
        ValueError: An adapted matrix is quantised, or is also read without its adapter, as a head
            that is tied to an embedding is. `export_onnx` writes such a model unmerged.
    """
    if not isinstance(graph, Graph) or not adapter_names(graph):
        raise ValueError(f"merge_lora: needs a graph that lora returned, got {graph!r}.")
    weights = renamed({**state, **params}, former_names(graph))
    unknown = unknown_weights(weights, graph.weights(), graph.policy.dropped)
    if problems := weight_problems(graph.weights(), weights) + unknown:
        raise ValueError("\n  ".join(["merge_lora: the weights do not fit the graph:", *problems]))
    declared, given, weights = graph.weights(), set(weights), completed(graph.weights(), weights)
    by_matrix: dict[Matrix, list[Adapter]] = {}
    for adapter in adapters(graph):
        by_matrix.setdefault(adapter.layer.matrix, []).append(adapter)
    readers = collections.Counter(name for node in all_nodes(graph) for name in _reads(node))
    for matrix, uses in by_matrix.items():
        if matrix.is_fixed or readers[matrix.name] > len(uses):
            reason = "is quantised or constant" if matrix.is_fixed else "has other readers"
            raise ValueError(
                f"merge_lora: {matrix.name} {reason}, so its adapter can't be added to it. "
                "export_onnx writes the model with its adapters."
            )
        base = jnp.asarray(weights[matrix.name])
        wide = jnp.promote_types(base.dtype, jnp.float32)
        a, b = (jnp.asarray(weights[name], wide) for name in uses[0].names)
        product = jnp.tensordot(b.reshape(b.shape[:2]), a, 1, precision="highest")
        change = uses[0].update.op.settings()["scale"] * product
        weights[matrix.name] = base.astype(wide) + _as_stored(change, matrix)
        # A file's two copies of a tied matrix now differ, so both are given.
        given |= {
            matrix.name,
            *(n for n, w in declared.items() if w.tie and w.tie.name == matrix.name),
        }
    trainable = {
        name: node.op.weights()[local].trainable
        for node in graph.nodes
        for local, name in node.weight_names.items()
    }
    names = sorted((trainable.keys() & given) - adapter_names(graph))
    return (
        {name: weights[name] for name in names if trainable[name]},
        {name: weights[name] for name in names if not trainable[name]},
    )


def _as_stored(change: Array, matrix: Matrix) -> Array:
    """An array of `matrix.shape`, laid out as the stored weight is."""
    if matrix.is_swapped:
        by_group = change.reshape(matrix.groups, -1, *change.shape[1:]).swapaxes(1, 2)
        change = by_group.reshape(-1, *by_group.shape[2:])
    return change.transpose(np.argsort(matrix.axes))


def _reads(node: Node) -> Iterator[str]:
    """The name of the source of each value that a node computes with."""
    if isinstance(node.op, PASS_THROUGH):
        return
    schema = node.op.schema()
    for position, edge in enumerate(node.inputs[: node.num_arguments + len(node.tied)]):
        if edge and (position >= node.num_arguments or schema.role(position) != Role.SHAPE_ONLY):
            yield stored(node, position)[0].name
