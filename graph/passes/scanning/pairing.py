"""Whether a block computes what the block before it does, from other weights.

Nodes are paired from the results back, and never by name or position: an exporter leaves what all
layers share, such as a mask, in the first layer that needs it.
"""

import dataclasses
import enum
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...ir import Edge, Graph, Node
from ...ir.analysis import edges_with_role, live_nodes, value_producers
from ...ir.evaluation import Schedule
from ...op import Op, Role
from ...op.fields import bits
from ...op.sources import Constant, Input, Parameter
from ...op.values import format_type
from ..precision import full_precision_nodes


class Difference(Exception):
    """Says why two blocks can't be steps of one scan."""


class Kind(enum.Enum):
    """What a block reads from outside itself."""

    SHARED = "a value that the blocks share"
    CARRIED = "a result of the block before"
    WEIGHT = "a weight of its own"
    OWN = "an input of its own"


class Pairing(NamedTuple):
    """From the nodes and the outer inputs of a block, to those of the block before."""

    nodes: dict[Node, Node]
    inputs: dict[Edge, Edge]
    kinds: dict[Edge, Kind]
    #: Sizes that the block works out, each with the one that the block before is given instead.
    #: Only tracing shows whether they are equal. The nodes for them are paired with themselves.
    sizes: list[tuple[Edge, Edge]]


@dataclasses.dataclass
class Pairer:
    schedule: Schedule

    def pair(self, before: range, block: range) -> Pairing:
        """Pairs the steps at two ranges of positions, or raises `Difference`."""
        steps, graph = self.schedule.steps, self.schedule.graph
        earlier, later = (steps[x.start : x.stop] for x in (before, block))
        in_earlier, in_later = set(earlier), set(later)
        nodes, inputs, taken = dict[Node, Node](), dict[Edge, Edge](), set[Node]()
        sizes, for_sizes = list[tuple[Edge, Edge]](), set[Edge]()

        def join(node: Node, twin: Node) -> None:
            if self._signature(node) != self._signature(twin):
                raise Difference(f"{_describe(node)}, but {_describe(twin)}")
            if nodes.get(node) is not twin and (node in nodes or twin in taken):
                raise Difference(f"{node.name} and {twin.name} have different readers")
            nodes[node] = twin
            taken.add(twin)

        for node in reversed(later):
            is_read_later = any(
                self.schedule.last_use.get(x, 0) >= block.stop for x in node.results
            )
            if node not in nodes and is_read_later:
                join(node, self._latest_like(node, [x for x in earlier if x not in taken]))
            if node not in nodes:  # It only makes a size, or a value that the blocks share.
                if node.index in self.sizes and not for_sizes.isdisjoint(node.results):
                    nodes[node] = node
                    for_sizes.update(filter(None, node.inputs))
                continue
            for edge, other in zip(node.inputs, nodes[node].inputs, strict=True):
                if edge is None or other is None:
                    continue
                source, twin = graph.nodes[edge.node], graph.nodes[other.node]
                if source not in in_later or self._are_equal(edge, other):
                    if not self._are_equal(inputs.setdefault(edge, other), other):
                        raise Difference(self._reads(node, edge, nodes[node], other))
                elif twin in in_earlier and edge.result == other.result:
                    join(source, twin)
                elif twin not in in_earlier and self.sizes >= {source.index, twin.index}:
                    sizes.append((edge, other))
                    for_sizes.add(edge)
                else:
                    raise Difference(self._reads(node, edge, nodes[node], other))
        inputs = {x: x for x in for_sizes if graph.nodes[x.node] not in nodes} | inputs
        kinds = {edge: self._kind(edge, other, taken) for edge, other in inputs.items()}
        return Pairing(nodes, inputs, kinds, sizes)

    @functools.cached_property
    def sizes(self) -> set[int]:
        """The nodes that read only shapes and constants."""
        found: set[int] = set()
        for node in live_nodes(self.schedule.graph):
            if node.op.folds and found.issuperset(value_producers(node)):
                found.add(node.index)
        return found

    def _latest_like(self, node: Node, candidates: Sequence[Node]) -> Node:
        signature = self._signature(node)
        alike = (x for x in reversed(candidates) if self._signature(x) == signature)
        same_class = (x for x in reversed(candidates) if type(x.op) is type(node.op))
        if twin := next(alike, None) or next(same_class, None):
            return twin
        raise Difference(f"{_describe(node)}, which the block before lacks")

    def _kind(self, edge: Edge, other: Edge, earlier: set[Node]) -> Kind:
        source, twin = (self.schedule.graph.nodes[x.node] for x in (edge, other))
        if self._are_equal(edge, other):
            return Kind.SHARED
        if source in earlier:
            return Kind.CARRIED
        if isinstance(source.op, Parameter) and self._signature(source) == self._signature(twin):
            return Kind.WEIGHT
        if edge.node in self._data and other.node in self._data:
            return Kind.OWN
        raise Difference(f"{_describe(source)}, but {_describe(twin)}")

    def _reads(self, node: Node, edge: Edge, twin: Node, other: Edge) -> str:
        first, second = (self.schedule.graph.nodes[x.node] for x in (edge, other))
        return (
            f"{node.name} reads {first.name} ({first.op.kind}), "
            f"but {twin.name} reads {second.name} ({second.op.kind})"
        )

    def _are_equal(self, edge: Edge, other: Edge) -> bool:
        return edge.result == other.result and self._numbers[edge.node] == self._numbers[other.node]

    @functools.cached_property
    def _numbers(self) -> dict[int, int]:
        """One number for all the nodes that are certain to give the same results."""
        numbers, known = dict[int, int](), dict[Hashable, int]()
        for node in live_nodes(self.schedule.graph):
            is_stateful = node.weight_names or node.tied or edges_with_role(node, Role.STATISTIC)
            if is_stateful or node.op.random or node.subgraphs or isinstance(node.op, Input):
                numbers[node.index] = node.index
            else:
                inputs = tuple(x and (numbers[x.node], x.result) for x in node.inputs)
                numbers[node.index] = known.setdefault((node.op, inputs), node.index)
        return numbers

    @functools.cached_property
    def _data(self) -> set[int]:
        """The inputs, and the nodes that depend on one."""
        found = {node.index for node in self.schedule.graph.inputs}
        for node in self.schedule.steps:
            if not found.isdisjoint(node.producers):
                found.add(node.index)
        return found

    @functools.cached_property
    def _full_precision(self) -> set[Node]:
        return set(full_precision_nodes(self.schedule.graph))

    def _signature(self, node: Node) -> Hashable:
        weights = tuple((x.shape, str(x.dtype), x.trainable) for x in node.weights().values())
        if isinstance(node.op, Parameter):
            return weights
        absent = tuple(edge is None for edge in node.inputs)
        # A node that needs every bit of a double reads them from its own stored weights.
        is_exact = node.index in self.schedule.exact_nodes
        mode = node in self._full_precision, is_exact and node.index
        return _structure(node.op), node.num_outputs, node.tied, absent, weights, mode


def _structure(op: Op) -> Hashable:
    """The op, with its subgraphs compared by their nodes."""

    def of_graph(graph: Graph) -> Hashable:
        nodes = tuple((_structure(x.op), x.inputs, x.tied) for x in graph.nodes)
        return nodes, tuple(graph.outputs), tuple(graph.captures.values())

    if isinstance(op, Input):  # Of a subgraph. Exporters name its sizes anew each time.
        return Input, op.dtype
    settings = op.settings().values()
    if not any(isinstance(x, Graph) for x in settings):
        return op
    return op.kind, tuple(of_graph(x) if isinstance(x, Graph) else bits(x) for x in settings)


def _describe(node: Node) -> str:
    if isinstance(node.op, Parameter):
        weight = node.weights()[node.name]
        role = "trainable" if weight.trainable else "fixed"
        return f"{node.name} is a {role} weight, {format_type(weight.dtype, weight.shape)}"
    if isinstance(node.op, Constant):
        return f"{node.name} is {node.op}"
    is_frozen = not node.graph.policy.frozen.isdisjoint(node.weight_names.values())
    return f"{node.name} is {'a frozen ' * is_frozen}{node.op} of {len(node.producers)} inputs"
