"""Graphs for training and for evaluation: one from the two, and each from the one."""

import dataclasses
import difflib
from collections.abc import Hashable

from .. import ops
from ..ir import Edge, Graph, Node, Tensor
from ..ir.analysis import all_nodes, live_nodes
from ..op.application import as_tuple
from .rewriter import Replacement, Rewriter, rewrite


def depends_on_mode(graph: Graph) -> bool:
    """Whether `in_mode` gives two different graphs."""
    return any(isinstance(node.op, ops.ByMode) or _follows(node) for node in all_nodes(graph))


def in_mode(graph: Graph, *, training: bool) -> Graph:
    """`graph` for one value of `training`, so that the other mode's nodes hide no pattern."""

    def choose(rewriter: Rewriter, node: Node) -> Replacement | None:
        if isinstance(node.op, ops.ByMode):
            chosen = [*filter(None, node.inputs)][training]
            return lambda: rewriter.value(chosen)
        if isinstance(node.op, ops.Dropout) and _follows(node):
            fixed = dataclasses.replace(node.op, training_mode=training)
            return lambda: rewriter.copy(dataclasses.replace(node, op=fixed))
        return None

    return rewrite(graph, choose)


def _follows(node: Node) -> bool:
    return type(node.op) is ops.Dropout and node.op.training_mode is None and node.num_arguments < 3


def merge_modes(evaluation: Graph, training: Graph) -> Graph:
    """One graph that computes either, as `training=` says, and shares the nodes that they share.

    The two have the same inputs and outputs, and weights of one name are one weight. A shared
    node reads a `ByMode` wherever its inputs differ, so no choice of pairs changes a result.
    Values have the names that they have in `evaluation`.
    """
    first, second = Rewriter(evaluation), Rewriter(training)
    merged = second.target = first.target
    merged.modules |= training.modules | evaluation.modules
    sources: dict[Hashable, Tensor] = {}
    for rewriter in (first, second):
        for node in rewriter.source.nodes:
            if key := _source_key(node):
                if key not in sources:
                    [sources[key]] = as_tuple(rewriter.copy(node))
                rewriter.bind(Edge(node.index), sources[key])
    choices: dict[tuple[Edge, Edge], Tensor] = {}

    def either(a: Edge | None, b: Edge | None) -> Tensor | None:
        x, y = first.value(a), second.value(b)
        if x is None or y is None or x.edge == y.edge:
            return x
        if (x.edge, y.edge) not in choices:
            choices[x.edge, y.edge] = first.add(ops.ByMode(), f"{x.name}.by_mode", x, y)
        return choices[x.edge, y.edge]

    unshared: set[int] = set()
    for ours, theirs in _aligned(evaluation, training):
        if ours and theirs:
            results = first.copy(ours, list(map(either, ours.inputs, theirs.inputs)))
            for i, result in enumerate(as_tuple(results)):
                first.bind(Edge(ours.index, i), result)
                second.bind(Edge(theirs.index, i), result)
        elif ours:
            first.record(ours)
            unshared.add(len(merged.nodes) - 1)
        elif theirs:
            # The exporter numbers its nodes, so one name may mean two things.
            name = f"{theirs.name}.training"
            merged.modules[name] = theirs.module
            second.record(dataclasses.replace(theirs, name=name))
    outputs = [x for x in map(either, evaluation.outputs, training.outputs) if x is not None]
    first.finish([], [])
    merged.output(*outputs, names=evaluation.output_names)
    # What `cut` finds under the name of an idle dropout must drop out in training.
    chosen = {edge: x.edge for (edge, _), x in choices.items() if edge.node in unshared}
    names = {Tensor(merged, edge).name: edge for edge in chosen} | merged.value_names
    merged.value_names = {name: chosen.get(edge, edge) for name, edge in names.items()}
    return merged


def _source_key(node: Node) -> Hashable:
    """What an input, a weight or a constant is known by in both graphs. `None` for other nodes."""
    if isinstance(node.op, ops.Input | ops.Parameter):
        return node.op.kind, node.name
    return node.op if isinstance(node.op, ops.Constant) else None


def _aligned(one: Graph, other: Graph) -> list[tuple[Node | None, Node | None]]:
    """The nodes of both graphs, each in its own order, with those that are alike in pairs."""

    def key(node: Node) -> Hashable:
        # A matmul is paired only with one of the same weight, where `lora` will look for it.
        reads = tuple(x and (_source_key(node.graph.nodes[x.node]),) for x in node.inputs)
        return node.module, node.op, node.num_outputs, reads

    a, b = ([node for node in live_nodes(g) if not _source_key(node)] for g in (one, other))
    matcher = difflib.SequenceMatcher(None, list(map(key, a)), list(map(key, b)), autojunk=False)
    pairs: list[tuple[Node | None, Node | None]] = []
    for change, i, i_end, j, j_end in matcher.get_opcodes():
        if change == "equal":
            pairs += zip(a[i:i_end], b[j:j_end], strict=True)
        else:
            pairs += [*((x, None) for x in a[i:i_end]), *((None, x) for x in b[j:j_end])]
    return pairs
