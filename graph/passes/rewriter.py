"""The one way to change a graph: record it again, with some nodes replaced.

No type is copied, so the new graph derives its own, when they are read.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..ir import Edge, Graph, Node, Tensor
from ..ir.analysis import live_nodes
from ..ir.ordering import sort_topologically
from ..op import Op
from ..op.application import as_tuple
from ..op.sources import Parameter

#: Records what replaces a node, and returns a tensor for each of the node's results.
Replacement = Callable[[], Any]
Rule = Callable[["Rewriter", Node], Replacement | None]


def rewrite(graph: Graph, rule: Rule, *, prune: bool = False) -> Graph:
    """A copy of `graph`, and of its subgraphs, with the replacements that `rule` chooses.

    `rule(rewriter, node)` sees each node, consumers first, and returns `None` to keep it or a
    function that records its replacement. Those functions then run, producers first.
    `prune` drops the nodes that no output depends on, except for inputs.
    """
    require_graph(graph)
    return Rewriter(graph, rule, prune, graph.parent).run()


def require_graph(graph: Graph) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(f"A pass takes a graph, before it is compiled, but got {graph!r}.")


def with_policy(graph: Graph, **changes: Any) -> Graph:
    """A copy of `graph` with some fields of its `Policy` changed."""
    copy = rewrite(graph, lambda rewriter, node: None)
    copy.policy = dataclasses.replace(graph.policy, **changes)
    return copy


def replace_nodes(graph: Graph, changes: Mapping[int, Node | None]) -> Graph:
    """What `Graph.rewritten` returns."""
    nodes = list((dict(enumerate(graph.nodes)) | dict(changes)).values())
    producers = [node.producers if node else [] for node in nodes]
    order = sort_topologically(producers, [node.name if node else "" for node in nodes])
    kept = (dataclasses.replace(node, index=i) for i in order if (node := nodes[i]))
    return Rewriter(graph, lambda rewriter, node: None, False, graph.parent).replay(kept, {})


class Rewriter:
    """Records `source` again as `target`. A rule gets one for each graph and subgraph."""

    def __init__(self, source: Graph, rule: Rule, prune: bool, parent: Graph | None) -> None:
        self.source, self.target = source, source.blank(parent)
        self._rule, self._prune = rule, prune
        self._uses: collections.Counter[int] = collections.Counter()
        self._dropped: set[int] = set()
        self._values: dict[Edge, Tensor] = {}
        #: For each `Input` node that stands for a captured value, that value in the parent.
        self._captured: dict[int, Any] = {
            index: parent and Tensor(parent, edge) for edge, index in source.captures.items()
        }

    # For a rule

    def absorbable(self, edge: Edge | None, *kinds: type[Op]) -> Node | None:
        """The producer of `edge`, if nothing else reads it and it is exactly one of any `kinds`."""
        if edge is None or self._uses[edge.node] != 1:
            return None
        node = self.source.nodes[edge.node]
        return node if not kinds or type(node.op) in kinds else None

    def drop(self, *nodes: Node) -> None:
        """Leaves out nodes whose work a replacement takes over."""
        self._dropped.update(node.index for node in nodes)

    # For a replacement

    def value(self, edge: Edge | None) -> Any:
        """The tensor of `target` for an edge of `source`; `None` for an absent input."""
        return edge and self._values[edge]

    def add(self, op: Op, name: str, *inputs: Any, **options: Any) -> Tensor:
        """Records a node with one result. `options` go to `add_node`."""
        return self.target.add_node(op, inputs, name=name, num_outputs=1, **options)

    def weight(self, node: Node, local: str) -> Tensor | None:
        """A weight of a replaced node: what it is tied to, or a new parameter of its name."""
        if local not in node.weight_names:
            return self.value(node.tied_edges.get(local))
        weight = node.op.weights()[local]
        if node.dtype == "float64":  # A float32 parameter would round what the layer reads whole.
            weight = dataclasses.replace(weight, dtype=node.dtype)
        name = node.weight_names[local]  # Given twice, since the node may stay and own it too.
        return self.add(Parameter(weight), name, weight_names={"": name})

    def copy(self, node: Node, inputs: Iterable[Any] | None = None) -> Any:
        """Records `node` again, on other `inputs` if given: one for each of `node.inputs`."""
        if node.index in self._captured:
            return self.target.capture(self._captured[node.index])
        values = list(map(self.value, node.inputs) if inputs is None else inputs)
        own = node.num_arguments + len(node.tied)
        captured, bodies = iter(values[own:]), {}
        for field, body in vars(node.op).items():
            if isinstance(body, Graph):
                inner = Rewriter(body, self._rule, self._prune, self.target)
                inner._captured = {index: next(captured) for index in body.captures.values()}
                bodies[field] = inner.run()
        op = dataclasses.replace(node.op, **bodies) if bodies else node.op
        return self.target.add_copy(node, op, values[:own])

    # Driving

    def run(self) -> Graph:
        source = self.source
        nodes = live_nodes(source, keep=source.inputs if self._prune else source.nodes)
        self._uses.update(edge.node for edge in source.outputs)
        self._uses.update(edge.node for node in nodes for edge in node.inputs if edge)
        replacements = {
            node.index: self._rule(self, node)
            for node in reversed(nodes)
            if node.index not in self._dropped and node.index not in self._captured
        }
        return self.replay((n for n in nodes if n.index not in self._dropped), replacements)

    def replay(
        self, nodes: Iterable[Node], replacements: Mapping[int, Replacement | None]
    ) -> Graph:
        for node in nodes:
            self.record(node, replacements.get(node.index))
        return self.finish(self.source.outputs, self.source.output_names)

    def record(self, node: Node, replacement: Replacement | None = None) -> None:
        for i, tensor in enumerate(as_tuple(replacement() if replacement else self.copy(node))):
            self.bind(Edge(node.index, i), tensor)

    def bind(self, edge: Edge, tensor: Tensor) -> None:
        """Makes `tensor` stand for an edge of `source`, unless one does already."""
        self._values.setdefault(edge, tensor)

    def finish(self, outputs: Iterable[Edge], names: Iterable[str]) -> Graph:
        self.target.output(*map(self.value, outputs))
        self.target.output_names = list(names)
        self.target.lazy = self.source.lazy
        for name, edge in self.source.value_names.items():
            if (tensor := self._values.get(edge)) is not None and tensor.graph is self.target:
                self.target.value_names[name] = tensor.edge
        return self.target
