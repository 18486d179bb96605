"""The compiler's own passes: they find the patterns that have a leaner form."""

import functools

from ... import ops
from ...ir import Graph, Node, Tensor
from ...op.values import is_float
from ..rewriter import Replacement, Rewriter, rewrite
from .idioms import HEADS, IdiomFinder
from .singular_points import settle_singular_point
from .straight_through import Twins

_LOSSES = ops.CrossEntropy, ops.SoftmaxCrossEntropyLoss


def prepare_for_compiling(graph: Graph) -> Graph:
    """Drops dead nodes, fuses gates, attention and heads, and mends misleading gradients."""
    finder_for, twins_for = functools.cache(IdiomFinder), functools.cache(Twins)

    def fuse(rewriter: Rewriter, node: Node) -> Replacement | None:
        kind = type(node.op)
        if replacement := twins_for(rewriter).replacement(node):
            return replacement
        if kind is ops.Mul:
            return _silu_gate(rewriter, node)
        if kind is ops.MatMul:
            return finder_for(rewriter).attention(node)
        if kind in _LOSSES and (replacement := _linear_loss(rewriter, node)):
            return replacement
        if kind in (*_LOSSES, ops.NegativeLogLikelihoodLoss):
            return finder_for(rewriter).head_loss(node)
        return settle_singular_point(rewriter, node)

    return rewrite(graph, fuse, prune=True)


def _silu_gate(rewriter: Rewriter, product: Node) -> Replacement | None:
    for gate, other in (product.inputs, reversed(product.inputs)):
        if (silu := rewriter.absorbable(gate, ops.Silu)) and _promotes_alike(silu):
            rewriter.drop(silu)
            edges = silu.inputs[0], other
            break
    else:
        return None
    return lambda: rewriter.add(ops.SiluGate(), product.name, *map(rewriter.value, edges))


def _promotes_alike(silu: Node) -> bool:
    """False if `Silu` reads an integer or a Python number, which a gate would promote otherwise."""
    [(index, result)] = filter(None, silu.inputs)
    given = silu.graph.result_types(index)[result]
    return given.dtype is None or (is_float(given.dtype) and not given.weak_type)


def _linear_loss(rewriter: Rewriter, loss: Node) -> Replacement | None:
    head = rewriter.absorbable(loss.inputs[0], ops.Linear, ops.Gemm, ops.MatMul)
    settings = loss.op.settings()
    is_onnx = isinstance(loss.op, ops.SoftmaxCrossEntropyLoss)
    # ONNX has its classes on axis 1, and can return the log-probabilities.
    if not head or (is_onnx and (len(head.shape or ()) != 2 or settings.pop("num_outputs") > 1)):
        return None
    [(index, result)] = filter(None, loss.inputs[1:2])
    if (dtype := loss.graph.result_types(index)[result].dtype) is not None and is_float(dtype):
        return None  # Soft labels are as large as the logits, so there is nothing to save.
    is_layer = isinstance(head.op, ops.Linear)
    if not (is_layer or _is_affine(head)):
        return None
    rewriter.drop(head)
    fused = ops.LinearCrossEntropy(**settings, compute_dtype=None if is_layer else head.dtype)

    def record() -> Tensor:
        hidden, weight, bias, *_ = *map(rewriter.value, head.inputs), None, None
        labels, *options = map(rewriter.value, loss.inputs[1:])
        if is_layer:
            weight, bias = rewriter.weight(head, "weight"), rewriter.weight(head, "bias")
        elif head.op != ops.Gemm(trans_b=True):
            weight = rewriter.add(ops.Transpose(), head.name, weight)
        if not is_onnx:
            return rewriter.add(fused, loss.name, hidden, weight, labels, bias, *options)
        # ONNX's one optional input is the class weights, and its loss has the logits' dtype.
        result = rewriter.add(fused, loss.name, hidden, weight, labels, bias, None, *options)
        return rewriter.add(ops.Cast(head.dtype), loss.name, result)

    return record


def _is_affine(head: Node) -> bool:
    """Whether a `MatMul` or `Gemm` is a product of floats with a matrix, plus at most a vector."""
    hidden, weight, *bias = (Tensor(head.graph, edge) for edge in head.inputs if edge)
    return (
        head.op in HEADS
        and weight.ndim == 2
        and all(x.dtype is not None and is_float(x.dtype) for x in (hidden, weight, *bias))
        and all(head.shape and x.shape == head.shape[-1:] for x in bias)
    )
