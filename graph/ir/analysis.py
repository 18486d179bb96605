"""Analyses of a whole graph, each in time linear in its size."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ..op.schema import Role
from ..op.sources import Input, Parameter
from .tensor import Edge, Tensor

if TYPE_CHECKING:
    from .graph import Graph, Node


def live_nodes(graph: Graph, keep: Sequence[Node] = ()) -> list[Node]:
    """The nodes that the outputs and `keep` depend on, producers first."""
    order = graph.topological_sort()
    live = {edge.node for edge in graph.roots} | {node.index for node in keep}
    for index in reversed(order):
        if index in live:
            live.update(graph.nodes[index].producers)
    return [graph.nodes[index] for index in order if index in live]


def readers(
    graph: Graph, producers: Callable[[Node], list[int]] = lambda node: node.producers
) -> dict[int, set[Node]]:
    """The live nodes that read each node."""
    found: dict[int, set[Node]] = collections.defaultdict(set)
    for node in live_nodes(graph):
        for index in producers(node):
            found[index].add(node)
    return found


def value_readers(graph: Graph) -> dict[int, set[Node]]:
    """Those of the `readers` that need more than a shape."""
    return readers(graph, value_producers)


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes of a graph and of its subgraphs."""
    for node in graph.nodes:
        yield node
        for body in node.subgraphs:
            yield from all_nodes(body)


def outer_tensor(tensor: Tensor) -> Tensor:
    """`tensor`, or the value of an enclosing graph that it stands for."""
    while (parent := tensor.graph.parent) and isinstance(tensor.node.op, Input):
        outer = [edge for edge, i in tensor.graph.captures.items() if i == tensor.edge.node]
        if not outer:
            break
        tensor = Tensor(parent, outer[0])
    return tensor


def edges_with_role(node: Node, *roles: Role) -> list[Edge]:
    schema, arguments = node.op.schema(), node.inputs[: node.num_arguments]
    if not any(role in schema.roles for role in roles):
        return []
    return [edge for i, edge in enumerate(arguments) if edge and schema.role(i) in roles]


def wanted_static(nodes: Sequence[Node]) -> set[int]:
    """Which of `nodes`, given producers first, feed a `Static` or `MaybeStatic` input."""
    wanted: set[int] = set()
    for node in reversed(nodes):
        wanted.update(edge.node for edge in edges_with_role(node, Role.STATIC, Role.MAYBE_STATIC))
        if node.index in wanted:
            wanted.update(value_producers(node))
    return wanted


def shape_deciding(graph: Graph) -> set[int]:
    """The nodes whose values reach a `Static` input through ops that all fold."""
    nodes = live_nodes(graph)
    foldable: set[int] = set()
    for node in nodes:
        can_fold = node.op.folds or isinstance(node.op, (Input, Parameter))
        if can_fold and foldable.issuperset(value_producers(node)):
            foldable.add(node.index)
    needed: set[int] = set()
    for node in reversed(nodes):
        needed.update(edge.node for edge in edges_with_role(node, Role.STATIC))
        for body in node.subgraphs if node.num_arguments < len(node.inputs) else ():
            inner = shape_deciding(body)
            needed.update(outer.node for outer, index in body.captures.items() if index in inner)
        if node.index in needed and node.index in foldable:
            needed.update(value_producers(node))
    return needed & foldable


def value_producers(node: Node) -> list[int]:
    """The producers whose values a node reads, and not just their shapes."""
    shape_only = edges_with_role(node, Role.SHAPE_ONLY)
    return [edge.node for edge in node.inputs if edge and edge not in shape_only]
