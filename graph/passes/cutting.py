"""The part of a graph between named values."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence

from .. import ops
from ..ir import Edge, Graph, Node, Tensor
from ..ir.analysis import live_nodes, value_producers
from ..op.sources import Input
from .blocks import scopes
from .naming import listing
from .rewriter import Rewriter, require_graph

Values = str | Tensor | Sequence[str | Tensor]


def cut(graph: Graph, outputs: Values, inputs: Values | None = None) -> Graph:
    """The nodes and weights that compute `outputs` from `inputs`, as a graph of their own.

    To record more on it, take its results with `pop_outputs`, and its other values with `tensor`.

    Args:
        graph: Recorded or loaded.
        outputs: One value or several, each a tensor of `graph`, a name that `graph.tensor` knows,
            or the path of a module or a name scope, which stands for what that computes last.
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
            edges = _edges_called(graph, value)
            named += [(f"{value}:{i}" if i else value, edge) for i, edge in enumerate(edges)]
        elif isinstance(value, Tensor) and value.graph is graph:
            named.append((value.name, value.edge))
        else:
            raise TypeError(f"cut: expected a name or a tensor of this graph, got {value!r}.")
    return named


def _edges_called(graph: Graph, name: str) -> list[Edge]:
    try:
        return [graph.tensor(name).edge]
    except ValueError as error:
        unknown = str(error)
    nodes = live_nodes(graph, keep=() if graph.outputs else graph.nodes)
    paths = dict.fromkeys(path for node in nodes for path in scopes(node) if path != node.name)
    found = [name] if name in paths else _ending_in(name, list(paths))
    if len(found) > 1:
        raise ValueError(f"cut: {name!r} could be any of these modules:{listing(found)}")
    if not found:
        listed = listing(sorted(paths, key=lambda path: len(re.findall("[./]", path))))
        raise ValueError(f"{unknown} Nor is it a module:{listed}" if paths else unknown)
    return _results_of(graph, nodes, found[0])


def _ending_in(pattern: str, paths: list[str]) -> list[str]:
    """The paths whose last components are `pattern`, a regular expression."""
    with contextlib.suppress(re.error):
        found = list(filter(re.compile(rf"(?:^|[./])(?:{pattern})$").search, paths))
        # A node's name, such as `/encoder/layer.0/Add`, may spell its module's path another way.
        return [path for path in found if "/" not in path] or found
    return []


def _results_of(graph: Graph, nodes: list[Node], path: str) -> list[Edge]:
    """The values of a module from which it computes no other. `nodes` has producers first.

    Exporters let later modules read a mask or a size that the first one made, so being read from
    outside is not enough. Values that only leave the graph, as a cache does, come second.
    """
    from_inputs: set[int] = set()
    for node in nodes:
        if isinstance(node.op, Input) or from_inputs.intersection(value_producers(node)):
            from_inputs.add(node.index)
    # A quantiser is named after the value that it reads, but serves the next module.
    quantisers = ops.QuantizeLinear | ops.DynamicQuantizeLinear
    members = {x.index for x in nodes if path in scopes(x) and not isinstance(x.op, quantisers)}
    members = members & from_inputs or members  # A module of weights alone has no other.
    last, feeding = list[int](), set[int]()
    for node in reversed(nodes):
        if node.index in members and node.index not in feeding:
            last.append(node.index)
        if node.index in members or node.index in feeding:
            feeding.update(node.producers)
    results = [edge for index in reversed(last) for edge in graph.nodes[index].results]
    read = {edge for node in nodes for edge in node.inputs}
    return (
        [x for x in results if x in read] or [x for x in results if x in graph.outputs] or results
    )


def _between(graph: Graph, starts: dict[Edge, str], ends: list[Edge]) -> list[Node]:
    """The nodes that `ends` depend on, other than through `starts`, producers first."""
    found, pending = set(), list(ends)
    while pending:
        if (edge := pending.pop()) not in starts and edge.node not in found:
            found.add(edge.node)
            pending += filter(None, graph.nodes[edge.node].inputs)
    return [graph.nodes[index] for index in graph.topological_sort() if index in found]
