"""Makes a loaded `Dropout` or `BatchNormalization` follow `training=`."""

import dataclasses

from .. import ops
from ..analysis import edges_with_role
from ..ir import Graph
from ..op import OnnxNode, Op, Role
from .uses import Uses


def following_training(op: Op, node: OnnxNode, *, unbiased: bool) -> Op:
    """`op` without the mode that it was exported in. `unbiased` is PyTorch's running variance."""
    if isinstance(op, ops.Dropout):
        # A mode that the model takes as an input, or computes, is left to its caller.
        if len(node.inputs) > 2 and node.inputs[2] is not None:
            if not isinstance(node.inputs[2].node.op, ops.Constant):
                return op
            del node.inputs[2]
        return dataclasses.replace(op, training_mode=None)
    if isinstance(op, ops.BatchNormalization):
        return dataclasses.replace(op, training_mode=None, unbiased=unbiased)
    return op


def statistics_problems(graph: Graph) -> list[str]:
    """A line for each batch norm whose running statistics have no place of their own in `state`."""
    uses, problems = Uses(graph), []
    for node in uses.upstream:
        for edge in edges_with_role(node, Role.STATISTIC):
            source = node.graph.nodes[edge.node]
            # A norm that is called twice reads the same weights, in the same places, both times.
            ways = {(read.position, read.node.inputs[1:]) for read in uses.reads[source]}
            if not isinstance(source.op, ops.Parameter) or len(ways) != 1:
                problems.append(
                    f"node {node.name!r} can't follow training=: its statistic {source.name!r} is "
                    "merged with an equal tensor, computed, or read in a subgraph"
                )
    return problems
