"""What keeps a graph from training as it should: errors where we can tell, and else warnings."""

import collections
import warnings
from collections.abc import Callable, Iterator, Sequence

import jax
from jax import Array
from jax.core import Tracer

from .. import ops
from ..ir import Edge, Graph, Node, Tensor
from ..ir.analysis import edges_with_role, live_nodes, outer_tensor, value_producers
from ..op import Role
from ..op.values import Value, is_float


def statistics_problems(graph: Graph) -> Iterator[str]:
    """A line for each batch norm that can't update its running statistics."""
    nodes = live_nodes(graph)
    # A norm that is called twice reads the same weights, in the same places, both times.
    ways: dict[Edge | None, set[object]] = collections.defaultdict(set)
    for node in nodes:
        for position, edge in enumerate(node.inputs):
            if node.op.schema().roles and node.op.schema().role(position) is not Role.SHAPE_ONLY:
                ways[edge].add((position, node.inputs[1:]))
    for node in nodes:
        for body in node.subgraphs:
            yield from statistics_problems(body)
        is_norm = isinstance(node.op, ops.BatchNormalization) and node.op.training_mode is not False
        edges = edges_with_role(node, Role.STATISTIC) if is_norm else []
        stored = [edge for edge in edges if not _comes_from_inputs(Tensor(graph, edge))]
        if graph.parent and (stored or any(name.endswith("running_mean") for name in node.tied)):
            yield f"{node.name!r} is in a subgraph"
        elif stored and node.op.settings()["training_mode"] is None:
            for edge in stored:
                source = graph.nodes[edge.node]
                subject = f"the statistic {source.name!r} of {node.name!r}"
                if not isinstance(source.op, ops.Parameter) or len(ways[edge]) > 1:
                    yield f"{subject} is merged with an equal tensor, computed or constant"
                elif source.op.weight.trainable:
                    yield f"{subject} is in params"


def _comes_from_inputs(tensor: Tensor) -> bool:
    """Such a statistic is the batch's own, or its caller's to keep."""
    pending, seen = [tensor], set[Node]()
    while pending:
        node = outer_tensor(pending.pop()).node
        if isinstance(node.op, ops.Input) and node.graph.parent is None:
            return True
        if node not in seen:
            seen.add(node)
            pending += (Tensor(node.graph, Edge(index)) for index in value_producers(node))
    return False


def warn_of(caveats: Sequence[str]) -> None:
    lines = ["This model will not train as its PyTorch module does.", *caveats]
    warnings.warn("\n  ".join(lines), stacklevel=3)


def when_differentiated(outputs: Value, sources: Value, call: Callable[[], None]) -> Value:
    """`outputs`, unchanged. `call` runs when JAX traces a derivative with respect to `sources`.

    Watching the outputs alone would miss those whose derivative is zero, as a rounded value's is.
    """
    traced = [x for x in jax.tree.leaves(sources) if isinstance(x, Tracer) and _is_floats(x)]

    @jax.custom_jvp
    def watched(x: Array, *traced: Array) -> Array:
        return x

    def jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        call()
        return primals[0], tangents[0]

    watched.defjvp(jvp, symbolic_zeros=True)
    return jax.tree.map(lambda x: watched(x, *traced) if traced and _is_floats(x) else x, outputs)


def _is_floats(x: Value) -> bool:
    return isinstance(x, Array) and is_float(x.dtype)
