"""Finds spelled-out attention, and heads that feed a cross-entropy indirectly."""

import collections
import functools
from collections.abc import Callable, Sequence

from ... import ops
from ...ir import Edge, Graph, Node, Tensor
from ...ir.analysis import live_nodes, value_producers
from ...op import Op
from ...op.values import is_float
from ..rewriter import Replacement, Rewriter
from .attention import SpelledOutAttention
from .head_loss import HeadLoss
from .replay import Idiom

# For each kind that may be on a path, the inputs by which the path may reach it.
Kinds = dict[type, tuple[int, ...]]
_ARITHMETIC: Kinds = {ops.Add: (0, 1), ops.Mul: (0, 1), ops.Div: (0,), ops.Tanh: (0,)}
_COPIES: Kinds = {ops.Cast: (0,), ops.Reshape: (0,)}
_ON_SCORES = _ARITHMETIC | _COPIES | {ops.Where: (1, 2)}
_ON_PROBABILITIES = _COPIES | {ops.Where: (2,), ops.Dropout: (0,), ops.Identity: (0,)}
_REARRANGING = ops.Identity, ops.OnnxFlatten, ops.Slice, ops.Squeeze, ops.Transpose, ops.Unsqueeze
_ON_LOGITS = _ARITHMETIC | _COPIES | dict.fromkeys((*_REARRANGING, ops.LowRankUpdate), (0,))
HEADS = ops.MatMul(), ops.Gemm(), ops.Gemm(trans_b=True)
_LONGEST_PATH = 12


class IdiomFinder:
    """A rule for the graph that `rewriter` reads."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter, self.graph = rewriter, rewriter.source
        #: The nodes that read each node, and those of them that need more than its shape.
        self.users: dict[int, set[Node]] = collections.defaultdict(set)
        self.readers: dict[int, set[Node]] = collections.defaultdict(set)
        for node in live_nodes(self.graph):
            for index in node.producers:
                self.users[index].add(node)
            for index in value_producers(node):
                self.readers[index].add(node)
        self.outputs = {edge.node for edge in self.graph.outputs}

    def attention(self, product: Node) -> Replacement | None:
        after = self._path(product, 0, _ON_PROBABILITIES, lambda x: type(x.op) is ops.Softmax)
        before = after and self._path(after[0], 0, _ON_SCORES, lambda x: type(x.op) is ops.MatMul)
        if not before:
            return None
        path, aside = [*before], list[Node]()
        for node in after[1:]:
            if type(node.op) is ops.Where:  # PyTorch replaces the NaN of a row that is all masked.
                guard = self._producer(node, 0)
                if type(guard.op) is not ops.IsNaN or guard.inputs[0] != node.inputs[2]:
                    return None
                path.append(guard)
            path.append(node)
        for node in (node for node in before if type(node.op) is ops.Add):
            terms = (self._producer(node, position) for position in (0, 1))
            aside += [term for term in terms if type(term.op) is ops.Where and term not in path]
        if any(node.index in self.outputs for node in path[:-1]):
            return None
        return self._replace(SpelledOutAttention, aside, path)

    def head_loss(self, loss: Node) -> Replacement | None:
        last = [loss]
        if isinstance(loss.op, ops.NegativeLogLikelihoodLoss):
            last = self._path(loss, 0, _ON_LOGITS, lambda x: type(x.op) is ops.LogSoftmax)
        path = last and self._path(last[0], 0, _ON_LOGITS, _is_head)
        # An exported model returns its logits too. XLA drops them if the caller does.
        is_output = any(node.index in self.outputs for node in path[:-1])
        if not path or loss.num_outputs > 1 or (is_output and self.graph.origin != "onnx"):
            return None
        return self._replace(HeadLoss, [], [*path, *last[1:]])

    def _producer(self, node: Node, position: int) -> Node:
        edge = node.inputs[position]
        return self.graph.nodes[edge.node] if edge else node

    def _path(
        self, end: Node, position: int, kinds: Kinds, is_start: Callable[[Node], bool]
    ) -> list[Node]:
        """The shortest path from a start to an input of `end`, both included; or else nothing."""
        paths = collections.deque([[self._producer(end, position), end]])
        while paths:
            path = paths.popleft()
            node = path[0]
            if node.num_outputs > 1 or len(self.readers[node.index]) > 2:
                continue
            if is_start(node):
                return path
            if len(path) < _LONGEST_PATH and self._is_transparent(node):
                paths += ([self._producer(node, i), *path] for i in kinds.get(type(node.op), ()))
        return []

    def _is_transparent(self, node: Node) -> bool:
        if isinstance(node.op, ops.Dropout):
            mode = self._producer(node, 2).op if node.num_arguments > 2 else None
            is_off = isinstance(mode, ops.Constant) and not mode.value.any()
            return is_off if mode else node.op.training_mode is False
        is_repeated = len(set(node.inputs)) < len(node.inputs) and node.op.elementwise
        return not is_repeated and (not isinstance(node.op, ops.Cast) or _is_wide(node.op))

    def _replace(
        self, kind: type[Idiom], aside: Sequence[Node], path: Sequence[Node]
    ) -> Replacement | None:
        on_path = set(path)
        if len(on_path) < len(path) or not all(self.readers[x.index] <= on_path for x in path[:-1]):
            return None
        if any(on_path & set(_sources(self.graph, node)) for node in aside):
            return None
        # As an input, a Python number would arrive as an array, and widen what it meets.
        sources = (x for node in (*aside, *path) for x in _sources(self.graph, node))
        numbers = [x for x in sources if isinstance(x.op, ops.Constant) and x.op.weak]
        members = list(dict.fromkeys([*numbers, *aside, *path]))
        member_ops, operands = zip(*map(_as_member, members), strict=True)
        results = [Edge(node.index) for node in members]
        inputs = list(dict.fromkeys(x for xs in operands for x in xs if x and x not in results))
        wires = {x: wire for wire, x in enumerate([*inputs, *results])}
        wiring = tuple(tuple(wires[x] if x else -1 for x in xs) for xs in operands)
        op = kind(member_ops, wiring, len(members) - len(path))
        # A node stays if its shape is read, which costs nothing, or it is an output.
        unused = {path[-1]}
        for node in reversed(path[:-1]):
            if self.users[node.index] <= unused and node.index not in self.outputs:
                unused.add(node)
                self.rewriter.drop(node)
        value = functools.partial(self._value, path[0])
        return lambda: self.rewriter.add(op, path[-1].name, *map(value, inputs))

    def _value(self, head: Node, operand: Edge | str) -> Tensor:
        if isinstance(operand, Edge):
            return self.rewriter.value(operand)
        weight, x = self.rewriter.weight(head, operand), self.rewriter.value(head.inputs[0])
        return self.rewriter.add(ops.CastLike(), head.name, weight, x)


def _is_head(node: Node) -> bool:
    return node.op in HEADS or (type(node.op) is ops.Linear and node.dtype is not None)


def _as_member(node: Node) -> tuple[Op, Sequence[Edge | str | None]]:
    """An idiom owns no weights, so a `Linear` becomes a `Gemm` that takes them as inputs."""
    if type(node.op) is ops.Linear:
        return ops.Gemm(trans_b=True), [node.inputs[0], *node.op.weights()]
    return node.op, node.inputs


def _sources(graph: Graph, node: Node) -> list[Node]:
    return [graph.nodes[index] for index in node.producers]


def _is_wide(cast: ops.Cast) -> bool:
    return is_float(cast.to) and cast.to.itemsize > 1
