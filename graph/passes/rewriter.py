"""The one way to change a graph: record it again, with some nodes replaced.

No type is copied, so the new graph derives its own, when they are read.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, overload

from jax.typing import ArrayLike

from ..ir import Edge, Graph, Node, Tensor
from ..ir.analysis import live_nodes
from ..op import Op
from ..op.application import as_tuple
from ..op.sources import Parameter

T = TypeVar("T")
#: A tensor for each of a node's results.
Results = Tensor | tuple[Tensor, ...]
#: Records what replaces a node.
Replacement = Callable[[], Results]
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


def _keep(rewriter: "Rewriter", node: Node) -> None:
    """The rule that replaces nothing."""


def with_policy(graph: Graph, **changes: Any) -> Graph:
    """A copy of `graph` with some fields of its `Policy` changed."""
    copy = rewrite(graph, _keep)
    copy.policy = dataclasses.replace(graph.policy, **changes)
    return copy


class Rewriter:
    """Records `source` again as `target`. A rule gets one for each graph and subgraph."""

    def __init__(
        self, source: Graph, rule: Rule = _keep, prune: bool = False, parent: Graph | None = None
    ) -> None:
        self.source, self.target = source, source.blank(parent)
        self._rule, self._prune = rule, prune
        self._uses: collections.Counter[int] = collections.Counter()
        self._dropped: set[int] = set()
        self._values: dict[Edge, Tensor] = {}
        self._analyses: dict[Callable[[Graph], object], object] = {}
        #: For each `Input` node that stands for a captured value, that value in the parent.
        self._captured = {i: Tensor(parent, edge) for edge, i in source.captures.items() if parent}

    # For a rule

    def absorbable(self, edge: Edge | None, *classes: type[Op]) -> Node | None:
        """The producer of `edge`, if nothing else reads it and, given `classes`, it is of one."""
        if edge is None or self._uses[edge.node] != 1:
            return None
        node = self.source.nodes[edge.node]
        return node if not classes or type(node.op) in classes else None

    def is_output(self, node: Node) -> bool:
        return node.index in self._outputs

    @functools.cached_property
    def _outputs(self) -> set[int]:
        return {edge.node for edge in self.source.roots}

    def analysis(self, analyse: Callable[[Graph], T]) -> T:
        """`analyse(source)`, which is computed once."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self.source)
        return cast(T, self._analyses[analyse])

    def drop(self, *nodes: Node) -> None:
        """Leaves out nodes whose work a replacement takes over."""
        self._dropped.update(node.index for node in nodes)

    # For a replacement

    @overload
    def value(self, edge: Edge) -> Tensor: ...
    @overload
    def value(self, edge: Edge | None) -> Tensor | None: ...
    def value(self, edge: Edge | None) -> Tensor | None:
        """The tensor of `target` for an edge of `source`; `None` for an absent input."""
        return self._values[edge] if edge else None

    def add(self, op: Op, name: str, *inputs: Tensor | ArrayLike | None, **options: Any) -> Tensor:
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

    def copy(self, node: Node, inputs: Iterable[Tensor | None] | None = None) -> Results:
        """Records `node` again, on other `inputs` if given: one for each of `node.inputs`."""
        if node.index in self._captured:
            return self.target.capture(self._captured[node.index])
        values = [self.value(edge) for edge in node.inputs] if inputs is None else list(inputs)
        own = node.num_arguments + len(node.tied)
        captured, bodies = (x for x in values[own:] if x is not None), {}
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
        self._uses.update(edge.node for edge in source.roots)
        self._uses.update(edge.node for node in nodes for edge in node.inputs if edge)
        replacements = {
            node.index: self._rule(self, node)
            for node in reversed(nodes)
            if node.index not in self._dropped and node.index not in self._captured
        }
        for node in nodes:
            if node.index not in self._dropped:
                self.record(node, replacements.get(node.index))
        return self.finish(source.outputs, source.output_names)

    def record(self, node: Node, replacement: Replacement | None = None) -> None:
        for i, tensor in enumerate(as_tuple(replacement() if replacement else self.copy(node))):
            self.bind(Edge(node.index, i), tensor)

    def bind(self, edge: Edge, tensor: Tensor) -> None:
        """Makes `tensor` stand for an edge of `source`, unless one does already."""
        self._values.setdefault(edge, tensor)

    def finish(self, outputs: Iterable[Edge], names: Iterable[str]) -> Graph:
        self.target.output(*(self._values[edge] for edge in outputs))
        self.target.output_names = list(names)
        self.target.lazy = self.source.lazy
        for name, edge in self.source.value_names.items():
            if (tensor := self._values.get(edge)) is not None and tensor.graph is self.target:
                self.target.value_names[name] = tensor.edge
        return self.target
