"""Measures what a model's local functions expand to, before anything is expanded."""

import graphlib
from typing import NamedTuple

import onnx_ir as ir

from .errors import MAX_EXPANDED_NODES, MAX_FUNCTION_DEPTH, MAX_SUBGRAPH_DEPTH


class _Expansion(NamedTuple):
    added_nodes: int
    call_depth: int
    subgraph_depth: int


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The graphs that the node itself holds as attributes."""
    attributes = node.attributes.values()
    return [a.value for a in attributes if a.type == ir.AttributeType.GRAPH and not a.is_ref()]


def expansion_problems(model: ir.Model) -> list[str]:
    """Why the model's functions can't be expanded. This takes time linear in the file's size."""
    callees = {
        identifier: {node.op_identifier() for node in function.all_nodes()} & model.functions.keys()
        for identifier, function in model.functions.items()
    }
    measured: dict[ir.OperatorIdentifier, _Expansion] = {}

    def measure(graph: ir.Graph) -> _Expansion:
        nodes = calls = depth = 0
        for node in graph:
            for inner in map(measure, subgraphs(node)):
                nodes += inner.added_nodes
                calls, depth = max(calls, inner.call_depth), max(depth, inner.subgraph_depth + 1)
            if callee := measured.get(node.op_identifier()):
                nodes += callee.added_nodes
                calls, depth = max(calls, callee.call_depth + 1), max(depth, callee.subgraph_depth)
        return _Expansion(nodes, calls, depth)

    try:
        for identifier in graphlib.TopologicalSorter(callees).static_order():
            function = model.functions[identifier]
            body = measure(function.graph)
            own_nodes = sum(1 for _ in function.all_nodes())
            measured[identifier] = body._replace(added_nodes=body.added_nodes + own_nodes)
    except graphlib.CycleError as error:
        return [f"functions call themselves: {' → '.join(name for _, name, _ in error.args[1])}"]
    limits = {
        "functions expand to {} nodes": MAX_EXPANDED_NODES,
        "function calls nest {} deep": MAX_FUNCTION_DEPTH,
        "subgraphs nest {} deep": MAX_SUBGRAPH_DEPTH,
    }
    return [
        f"{text.format(size)}, past the limit of {limit}"
        for (text, limit), size in zip(limits.items(), measure(model.graph), strict=True)
        if size > limit
    ]
