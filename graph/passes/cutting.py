"""The part of a graph between named values."""

import dataclasses
from collections.abc import Sequence

from ..ir import Edge, Graph, Node, Tensor
from ..op.sources import Input
from .rewriter import Rewriter, require_graph

Values = str | Tensor | Sequence[str | Tensor]


def cut(graph: Graph, outputs: Values, inputs: Values | None = None) -> Graph:
    """The nodes and weights that compute `outputs` from `inputs`, as a graph of their own.

    To record more on it, take its results with `pop_outputs`, and its other values with `tensor`.

    Args:
        graph: Recorded or loaded.
        outputs: One value or several, each a tensor of `graph` or a name that `graph.tensor` knows.
        inputs: The values that become the inputs, in order. By default, those of the graph's own
            inputs that `outputs` depend on.
    """
    require_graph(graph)
    if not (ends := _named(graph, outputs)):
        raise ValueError("cut: needs at least one output.")
    starts = {edge: name for name, edge in _named(graph, () if inputs is None else inputs)}
    needed = _between(graph, starts, [edge for _, edge in ends])
    missing = [repr(node.name) for node in needed if isinstance(node.op, Input)]
    if inputs is not None and missing:
        raise ValueError(f"cut: the outputs also depend on {', '.join(missing)}; add to inputs.")

    if mask := graph.padding_mask:  # It stays if it needs no further input or weight.
        with_mask = _between(graph, starts, [mask, *(edge for _, edge in ends)])
        extra = set(with_mask).difference(needed)
        if not any(isinstance(node.op, Input) or node.weight_names for node in extra):
            needed = with_mask

    rewriter = Rewriter(graph)
    for edge, name in starts.items():
        tensor = Tensor(graph, edge)
        op = tensor.node.op
        declared = op if isinstance(op, Input) else Input(tensor.dtype, tensor.shape)
        rewriter.bind(edge, rewriter.add(declared, name))
    for node in needed:
        rewriter.record(node)
    part = rewriter.finish([edge for _, edge in ends], [name for name, _ in ends])
    dropped = graph.policy.dropped | (graph.weights().keys() - part.weights().keys())
    part.policy = dataclasses.replace(part.policy, dropped=frozenset(dropped))
    return part


def _named(graph: Graph, values: Values) -> list[tuple[str, Edge]]:
    named = []
    for value in [values] if isinstance(values, str | Tensor) else values:
        if isinstance(value, str):
            named.append((value, graph.tensor(value).edge))
        elif isinstance(value, Tensor) and value.graph is graph:
            named.append((value.name, value.edge))
        else:
            raise TypeError(f"cut: expected a name or a tensor of this graph, got {value!r}.")
    return named


def _between(graph: Graph, starts: dict[Edge, str], ends: list[Edge]) -> list[Node]:
    """The nodes that `ends` depend on, other than through `starts`, producers first."""
    found, pending = set(), list(ends)
    while pending:
        if (edge := pending.pop()) not in starts and edge.node not in found:
            found.add(edge.node)
            pending += filter(None, graph.nodes[edge.node].inputs)
    return [graph.nodes[index] for index in graph.topological_sort() if index in found]
