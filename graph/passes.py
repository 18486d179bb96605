"""Rewrites from graph to graph.

Each leaves its input alone, keeps every weight's name, and takes time linear in the graph's size.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import ops
from .analysis import live_nodes, shape_deciding, use_counts
from .ir import Graph, Node
from .op import Op
from .ops.composite import is_fusable_elementwise
from .tensor import Edge, Tensor
from .values import is_float


class _Rewrite:
    """Changes to a graph, collected so that they are all made in one copy."""

    def __init__(self, graph: Graph, kept: Sequence[Node] | None = None) -> None:
        self.graph = graph
        kept = graph.nodes if kept is None else kept
        self._uses = use_counts(graph, kept)
        dropped = set(range(len(graph.nodes))).difference(node.index for node in kept)
        self._changes: dict[int, Node | None] = dict.fromkeys(dropped)
        self._count = len(graph.nodes)

    def absorbable(self, edge: Edge | None, *kinds: type[Op]) -> Node | None:
        """The producer of `edge`, if nothing else reads it and it is exactly one of any `kinds`."""
        if edge is None or self._uses[edge.node] != 1:
            return None
        node = self.graph.nodes[edge.node]
        return node if not kinds or type(node.op) in kinds else None

    def drop(self, *nodes: Node) -> None:
        self._changes.update(dict.fromkeys(node.index for node in nodes))

    def replace(self, node: Node, op: Op, arguments: Iterable[Edge | None], **changes: Any) -> None:
        inputs = tuple(arguments)
        changes.setdefault("num_arguments", len(inputs))
        self._changes[node.index] = dataclasses.replace(node, op=op, inputs=inputs, **changes)

    def add(self, op: Op, name: str, *inputs: Edge | None) -> Edge:
        index, self._count = self._count, self._count + 1
        names = dict.fromkeys(op.weights(), name)
        self._changes[index] = Node(op, name, inputs, len(inputs), 1, names, (), self.graph, index)
        return Edge(index)

    def weight(self, node: Node, local: str) -> Edge | None:
        """A weight of `node` as a value: what it is tied to, or a new parameter of its name."""
        if local not in node.weight_names:
            return node.tied_edges.get(local)
        weight = node.op.weights()[local]
        if node.dtype == "float64":  # A parameter is cast to its own type; the layer was not.
            weight = dataclasses.replace(weight, dtype=node.dtype)
        return self.add(ops.Parameter(weight), node.weight_names[local])

    def done(self) -> Graph:
        return self.graph.rewritten(self._changes)


def fuse_conv_bn_silu(graph: Graph) -> Graph:
    rewrite, fusion_of = _Rewrite(graph), functools.cache(ops.Conv2dBnSilu.of)
    for silu in graph.nodes:
        if not (
            type(silu.op) is ops.Silu
            and (bn := rewrite.absorbable(silu.inputs[0], ops.BatchNorm2d))
            and (conv := rewrite.absorbable(bn.inputs[0], ops.Conv2d))
            and isinstance(bn.op, ops.BatchNorm2d)
            and isinstance(conv.op, ops.Conv2d)
            and bn.op.track_running_stats
            and not conv.op.bias
        ):
            continue
        fused = fusion_of(conv.op, bn.op)
        names = _under("conv", conv.weight_names) | _under("bn", bn.weight_names)
        tied = _under("conv", conv.tied_edges) | _under("bn", bn.tied_edges)
        for unread in names.keys() - fused.weights().keys():  # Still part of the checkpoint.
            del names[unread]
            rewrite.weight(bn, unread.removeprefix("bn."))
        rewrite.drop(conv, bn)
        inputs = [conv.inputs[0], *tied.values()]
        changes = {"name": conv.name, "num_arguments": 1, "weight_names": names, "tied": (*tied,)}
        rewrite.replace(silu, fused, inputs, **changes)
    return rewrite.done()


def _under(scope: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{scope}.{name}": entry for name, entry in entries.items()}


def fuse_elementwise_chains(graph: Graph) -> Graph:
    rewrite = _Rewrite(graph)
    static = shape_deciding(graph)  # A kernel's result is not known at trace time.
    runs: dict[int, list[Node]] = {}  # By the index of the last member so far.
    for index in graph.topological_sort():
        node = graph.nodes[index]
        if is_fusable_elementwise(node.op) and index not in static:
            producer = rewrite.absorbable(node.inputs[0])
            runs[index] = runs.pop(producer.index, []) if producer else []
            runs[index].append(node)
    for run in runs.values():
        if len(run) > 1:
            members = (n.op.members if isinstance(n.op, ops.Fused) else (n.op,) for n in run)
            fused = ops.Fused(tuple(op for group in members for op in group))
            rewrite.drop(*run)
            rewrite.replace(run[-1], fused, run[0].inputs)
    return rewrite.done()


def prepare_for_compiling(graph: Graph) -> Graph:
    """Drops dead nodes, and finds the patterns that `pallas_ops` has one function for."""
    kept = [*graph.inputs, *live_nodes(graph)]
    rewrite = _Rewrite(graph, kept)
    for node in kept:
        if type(node.op) is ops.Mul:
            _fuse_silu_gate(rewrite, node)
        elif type(node.op) in (ops.CrossEntropy, ops.SoftmaxCrossEntropyLoss):
            _fuse_linear_loss(rewrite, node)
    return rewrite.done()


def _fuse_silu_gate(rewrite: _Rewrite, product: Node) -> None:
    for gate, other in (product.inputs, reversed(product.inputs)):
        if (silu := rewrite.absorbable(gate, ops.Silu)) and _promotes_alike(silu):
            rewrite.drop(silu)
            rewrite.replace(product, ops.SiluGate(), [silu.inputs[0], other])
            return


def _promotes_alike(silu: Node) -> bool:
    """False if `Silu` reads an integer or a Python number, which a gate would promote otherwise."""
    [(index, result)] = filter(None, silu.inputs)
    given = silu.graph.result_types(index)[result]
    return given.dtype is None or (is_float(given.dtype) and not given.weak_type)


def _fuse_linear_loss(rewrite: _Rewrite, loss: Node) -> None:
    logits, labels, *options = loss.inputs
    head = rewrite.absorbable(logits, ops.Linear, ops.Gemm, ops.MatMul)
    settings = loss.op.settings()
    is_onnx = isinstance(loss.op, ops.SoftmaxCrossEntropyLoss)
    # ONNX has its classes on axis 1, and can return the log-probabilities.
    if not head or (is_onnx and (len(head.shape or ()) != 2 or settings.pop("num_outputs") > 1)):
        return
    if not (operands := _head_operands(rewrite, head)):
        return
    weight, bias = operands
    dtype = None if isinstance(head.op, ops.Linear) else head.dtype
    fused = ops.LinearCrossEntropy(**settings, compute_dtype=dtype)
    inputs = [head.inputs[0], weight, labels, bias, *([None] if is_onnx else []), *options]
    rewrite.drop(head)
    if is_onnx:  # Its loss has the dtype of the logits.
        rewrite.replace(loss, ops.Cast(head.dtype), [rewrite.add(fused, loss.name, *inputs)])
    else:
        rewrite.replace(loss, fused, inputs)


def _head_operands(rewrite: _Rewrite, head: Node) -> tuple[Edge | None, Edge | None] | None:
    """The `[V, H]` weight and the bias of a product, if it is that simple."""
    if isinstance(head.op, ops.Linear):
        return rewrite.weight(head, "weight"), rewrite.weight(head, "bias")
    hidden, weight, *bias = (Tensor(head.graph, edge) for edge in head.inputs if edge)
    form = head.op if isinstance(head.op, ops.Gemm) else ops.Gemm()
    if (
        form not in (ops.Gemm(), ops.Gemm(trans_b=True))
        or weight.ndim != 2
        or not all(x.dtype is not None and is_float(x.dtype) for x in (hidden, weight, *bias))
        or any(not head.shape or x.shape != head.shape[-1:] for x in bias)
    ):
        return None
    rows = weight.edge if form.trans_b else rewrite.add(ops.Transpose(), head.name, weight.edge)
    return rows, bias[0].edge if bias else None
