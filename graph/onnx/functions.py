"""Measures what a model's local functions expand to, before anything is expanded."""

import graphlib
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from .errors import MAX_EXPANDED_BYTES, MAX_EXPANDED_NODES, MAX_FUNCTION_DEPTH, MAX_SUBGRAPH_DEPTH


class _Expansion(NamedTuple):
    added_nodes: int
    added_bytes: int
    #: How many attributes are copies of those of a call.
    references: int
    call_depth: int
    subgraph_depth: int


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The graphs that the node itself holds as attributes."""
    attributes = node.attributes.values()
    return [a.value for a in attributes if a.type == ir.AttributeType.GRAPH and not a.is_ref()]


def _name_bytes(node: ir.Node) -> int:
    return len(node.name or "") + sum(len(value.name or "") for value in node.outputs[:1])


def _attribute_bytes(attributes: Iterable[ir.Attr]) -> int:
    def size(value: object) -> int:
        if isinstance(value, ir.TensorProtocol):
            return 8 * value.size if value.dtype == ir.DataType.STRING else value.nbytes
        if isinstance(value, ir.Graph):
            return sum(size(x.const_value) for x in value.initializers.values())
        return 8 * len(value) if isinstance(value, list | tuple) else 0

    return sum(size(attribute.value) for attribute in attributes)


def expansion_problems(model: ir.Model) -> list[str]:
    """Why the model's functions can't be expanded. This takes time linear in the file's size."""
    callees = {
        identifier: {node.op_identifier() for node in function.all_nodes()} & model.functions.keys()
        for identifier, function in model.functions.items()
    }
    measured: dict[ir.OperatorIdentifier, _Expansion] = {}

    def measure(graph: ir.Graph) -> _Expansion:
        nodes = size = references = calls = depth = 0
        for node in graph:
            references += sum(attribute.is_ref() for attribute in node.attributes.values())
            for inner in map(measure, subgraphs(node)):
                nodes, size = nodes + inner.added_nodes, size + inner.added_bytes
                references += inner.references
                calls, depth = max(calls, inner.call_depth), max(depth, inner.subgraph_depth + 1)
            if callee := measured.get(node.op_identifier()):
                nodes, references = nodes + callee.added_nodes, references + callee.references
                size += callee.added_bytes + callee.added_nodes * _name_bytes(node)
                size += callee.references * _attribute_bytes(node.attributes.values())
                calls, depth = max(calls, callee.call_depth + 1), max(depth, callee.subgraph_depth)
        return _Expansion(nodes, size, references, calls, depth)

    stored = 0
    try:
        for identifier in graphlib.TopologicalSorter(callees).static_order():
            function = model.functions[identifier]
            body, own = measure(function.graph), list(function.all_nodes())
            size = sum(_name_bytes(x) + _attribute_bytes(x.attributes.values()) for x in own)
            defaults = body.references * _attribute_bytes(function.attributes.values())
            stored += size
            measured[identifier] = body._replace(
                added_nodes=body.added_nodes + len(own),
                added_bytes=body.added_bytes + size + defaults,
            )
    except graphlib.CycleError as error:
        return [f"functions call themselves: {' → '.join(name for _, name, _ in error.args[1])}"]
    whole = measure(model.graph)
    limits = [
        ("functions expand to {} nodes", whole.added_nodes, MAX_EXPANDED_NODES),
        ("expanding functions adds {} bytes", whole.added_bytes - stored, MAX_EXPANDED_BYTES),
        ("function calls nest {} deep", whole.call_depth, MAX_FUNCTION_DEPTH),
        ("subgraphs nest {} deep", whole.subgraph_depth, MAX_SUBGRAPH_DEPTH),
    ]
    return [
        f"{text.format(size)}, past the limit of {limit}"
        for text, size, limit in limits
        if size > limit
    ]
