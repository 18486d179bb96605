"""Sharding constraints on a graph that is recorded already."""

import re

from jax.sharding import PartitionSpec

from .. import ops
from ..ir import Edge, Graph, Node, Tensor
from ..ir.evaluation import Schedule
from ..op.application import as_tuple
from .blocks import named_blocks, require_blocks
from .naming import compile_pattern
from .rewriter import Replacement, Rewriter, require_graph, rewrite


def constrain(graph: Graph, where: str | re.Pattern[str] | Tensor, spec: PartitionSpec) -> Graph:
    """A graph with an `ops.ShardingConstraint` after some of its values.

    Args:
        graph: Recorded or loaded.
        where: A tensor of `graph`, such as `graph.tensor("logits")`. Or a regular expression that
            finds blocks as `checkpoint` does: then the last value of each block is constrained.
        spec: How those values are split.
    """
    require_graph(graph)
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"constrain: spec must be a PartitionSpec, got {spec!r}.")
    op, edges = ops.ShardingConstraint(tuple(spec)), _chosen(graph, where)

    def rule(rewriter: Rewriter, node: Node) -> Replacement | None:
        def constrained(x: Tensor) -> Tensor:
            name = f"{node.name}.sharding"
            if node.module:
                rewriter.target.modules[name] = node.module
            return rewriter.add(op, name, x)

        def record() -> tuple[Tensor, ...]:
            pairs = zip(node.results, as_tuple(rewriter.copy(node)), strict=True)
            return tuple(constrained(x) if edge in edges else x for edge, x in pairs)

        return record if node.graph is graph and not edges.isdisjoint(node.results) else None

    return rewrite(graph, rule)


def _chosen(graph: Graph, where: str | re.Pattern[str] | Tensor) -> set[Edge]:
    if isinstance(where, Tensor):
        if where.graph is not graph:
            raise ValueError(f"constrain: {where} belongs to another graph.")
        return {where.edge}
    pattern = compile_pattern("constrain: where", where)
    require_blocks("constrain", graph, pattern)
    steps = Schedule(graph).steps if graph.outputs else graph.nodes
    return {Edge(steps[block[-1]].index) for block in named_blocks(steps, pattern)}
