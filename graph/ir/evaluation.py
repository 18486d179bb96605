"""Evaluating a graph's nodes in order, on real or traced values."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import warnings
from collections.abc import Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..op import limits
from ..op.application import apply_for_shape, apply_node, kept_results, node_error
from ..op.context import Context
from ..op.schema import Role
from ..op.sources import Constant, Input, Parameter
from ..op.values import (
    Int64,
    NodeError,
    NotConcreteError,
    Value,
    canonical,
    format_type,
    is_static,
    is_wide,
    to_device,
    x64_is_on,
)
from . import widths
from .analysis import edges_with_role, live_nodes, wanted_static
from .tensor import Edge

if TYPE_CHECKING:
    from .graph import Graph, Node


class Schedule:
    """The nodes of a graph that compute something, in the order in which they run."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        nodes = live_nodes(graph)
        self.reorder([n for n in nodes if not isinstance(n.op, Input | Constant | Parameter)])
        self.wanted_static = wanted_static(nodes)
        # A node's random key derives from its name. Names may repeat, so each gets a number.
        self.streams: dict[int, str] = {}
        seen: collections.Counter[str] = collections.Counter()
        for node in self.steps:
            if node.op.random or node.subgraphs:
                self.streams[node.index] = f"{node.name}#{seen[node.name]}"
                seen[node.name] += 1

    def reorder(self, steps: list[Node]) -> None:
        """Runs the steps in this order, in which producers must still come first."""
        self.steps = steps
        self.last_use = {edge: i for i, node in enumerate(steps) for edge in node.inputs}
        self.last_use.update(dict.fromkeys(self.graph.roots, len(steps)))

    @functools.cached_property
    def exact_nodes(self) -> set[int]:
        return widths.exact_nodes(self.steps)

    def still_needed(self, values: Mapping[Edge, Value], position: int) -> dict[Edge, Value]:
        return {edge: x for edge, x in values.items() if self.last_use.get(edge, -1) >= position}


@dataclasses.dataclass
class Evaluation:
    """One run of a schedule: the values so far, and the updates to the model's state."""

    schedule: Schedule
    context: Context
    weights: Mapping[str, Array]
    values: MutableMapping[Edge, Value]
    updates: MutableMapping[str, Array] = dataclasses.field(default_factory=dict)

    def fork(self) -> Self:
        """An evaluation that goes on from this one, and keeps what it computes to itself."""
        inner = copy.copy(self)
        inner.values = collections.ChainMap({}, self.values)
        inner.updates = collections.ChainMap({}, self.updates)
        return inner

    def standing_for(self, columns: Sequence[Sequence[Node]]) -> Self:
        """An evaluation that runs the last node of each column in a way that suits them all."""
        return self

    def has(self, edge: Edge | None) -> bool:
        if edge is None or edge in self.values:
            return True
        return isinstance(self.schedule.graph.nodes[edge.node].op, Constant | Parameter)

    def read(self, edge: Edge | None) -> Value:
        """Constants and parameters are fetched where they are used, so no segment returns them."""
        if edge is None:
            return None
        node = self.schedule.graph.nodes[edge.node]
        if isinstance(node.op, Input):
            return widths.declared(self.values[edge], node.op.dtype, node.name)
        if edge in self.values:
            return self.values[edge]
        if isinstance(node.op, Parameter):
            weight = node.op.apply(context=self._context_for(node))
            return widths.declared(weight, node.op.weight.dtype, node.name)
        return node.op.apply()

    def run(self, start: int, stop: int | None = None) -> int:
        """Runs steps until one needs a real value, and returns the position of the next."""
        for node in self.schedule.steps[start:stop]:
            if not all(map(self.has, node.inputs)):
                break
            try:
                self.step(node)
            except NotConcreteError:
                break
            start += 1
        return start

    def step(self, node: Node) -> None:
        statistics = edges_with_role(node, Role.STATISTIC)
        # In training, nodes that share a state update it one after another.
        shared = [*node.tied_edges.values(), *(statistics if self.context.training else ())]
        names = {edge: name for edge in shared if (name := self._state_at(edge))}
        latest = {edge: self.updates[name] for edge, name in names.items() if name in self.updates}
        inputs = [latest[edge] if edge in latest else self.read(edge) for edge in node.inputs]
        context = self._context_for(node)
        try:
            if exact := node.index in self.schedule.exact_nodes:
                inputs = [self._exact(node, *x) for x in zip(node.inputs, inputs, strict=True)]
            apply = apply_for_shape if node.index in self.schedule.wanted_static else apply_node
            with jax.named_scope(node.name):
                results = widths.apply_at_full_width(apply, node, inputs, context, exact)
            kept = kept_results(node, results)
        except NotConcreteError:
            raise
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            error_class = limits.LimitError if isinstance(error, limits.LimitError) else NodeError
            raise node_error(node, map(_describe, inputs), str(error), error_class) from None
        self.values.update((Edge(node.index, i), result) for i, result in enumerate(kept))
        updates = dict(zip(map(self._state_at, statistics), results[1:], strict=False))
        updates |= {self._state_name(node, local): x for local, x in context.updates.items()}
        for name, value in updates.items():
            if name:
                dtype = jnp.result_type(self.weights[name])
                self.updates[name] = lax.stop_gradient(to_device(value)).astype(dtype)

    def _exact(self, reader: Node, edge: Edge | None, value: Value) -> Value:
        """An input of one of the `exact_nodes`, with all its bits if it is a double."""
        if edge is None or is_static(value) or is_wide(value) or x64_is_on():
            return value
        source = self.schedule.graph.nodes[edge.node]
        if isinstance(source.op, Parameter) and np.dtype(source.op.weight.dtype) == np.float64:
            init = source.op.weight.init
            return widths.with_stored_bits(value, np.asarray(0 if callable(init) else init, float))
        is_double = isinstance(source.op, Input) and str(source.op.dtype) == "float64"
        is_read = edge not in edges_with_role(reader, Role.SHAPE_ONLY)
        if is_double and is_read and not widths.rounds_to_float(reader.op):
            raise ValueError(
                f"the model needs all 64 bits of the input {source.name!r}, which jit, vmap and "
                "grad round to float32; turn on jax_enable_x64, or call model.apply outside them"
            )
        return value

    def _context_for(self, node: Node) -> Context:
        is_exempt = node in self.context.full_precision
        return dataclasses.replace(
            self.context,
            compute_dtype=None if is_exempt else self.context.compute_dtype,
            name=self.schedule.streams.get(node.index, node.name),
            weights={local: self._weight(node, name) for local, name in node.weight_names.items()},
            updates={},
        )

    def _weight(self, node: Node, name: str) -> Array:
        tie = None if name in self.weights else node.weights()[name].tie
        return jnp.asarray(tie.read(self.weights) if tie else self.weights[name])

    def _state_name(self, node: Node, local: str) -> str | None:
        """Where a node's update goes: to its own weight, or to the parameter that it is tied to."""
        if local not in node.tied:
            return node.weight_names[local]
        if not (name := self._state_at(node.tied_edges[local])):
            warnings.warn(
                f"{node.name}: {local} is not updated. For that it must be tied to a parameter "
                "with trainable=False, and the node must not be in a subgraph.",
                stacklevel=2,
            )
        return name

    def _state_at(self, edge: Edge) -> str | None:
        source = self.schedule.graph.nodes[edge.node]
        is_state = isinstance(source.op, Parameter) and not source.op.weight.trainable
        return source.name if is_state else None


def run_subgraph(
    graph: Graph, inputs: Sequence[Value], captured: Sequence[Value], context: Context
) -> tuple[Value, ...]:
    indices = [node.index for node in graph.inputs]
    if len(inputs) != len(indices):
        raise ValueError(f"its subgraph takes {len(indices)} inputs, but got {len(inputs)}")
    edges = map(Edge, [*indices, *graph.captures.values()])
    values = dict(zip(edges, [*inputs, *captured], strict=True))
    evaluation = Evaluation(Schedule(graph), context, {}, values)
    budget = limits.current_budget()
    budget.spend_on_subgraphs(runs=1)
    shapes: set[tuple[int, ...]] = set()
    for node in evaluation.schedule.steps:
        evaluation.step(node)
        result = evaluation.values[Edge(node.index)]
        array = result.array if isinstance(result, Int64) else result
        if isinstance(array, Array) and not isinstance(array, jax.core.Tracer):
            shapes.add(array.shape)  # The node has run, and leaves nothing in a program.
        else:
            budget.spend_on_subgraphs(nodes=1)
    budget.spend_on_compiling(shapes)
    return widths.leaving_subgraph([evaluation.read(edge) for edge in graph.outputs])


def _describe(value: Value) -> str:
    if value is None or isinstance(value, list):
        return "None" if value is None else f"a sequence of {len(value)}"
    if not hasattr(value, "dtype"):
        return repr(value)
    return format_type(value.dtype if is_static(value) else canonical(value.dtype), value.shape)
