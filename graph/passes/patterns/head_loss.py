"""A head that feeds a cross-entropy, perhaps after casts, scales and reshapes, holds no logits."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import pallas_ops

from ... import ops
from ...ir import Node, Tensor
from ...op import Array, Context, Value, canonical, is_static, to_device
from ...ops.common import is_float, is_integer
from ...ops.losses.likelihood import ClassLoss
from ..matcher import Is, Match, replaces
from ..rewriter import Replacement, Rewriter
from .region import ARITHMETIC, COPIES, Region, Scaling, Step, path_from, producers, require

_MATMULS = ops.MatMul(), ops.Gemm(), ops.Gemm(trans_b=True)
_HEAD = Is(ops.Linear) | Is((ops.MatMul, ops.Gemm), where=lambda node: node.op in _MATMULS)
_REARRANGING = ops.Identity, ops.OnnxFlatten, ops.Slice, ops.Squeeze, ops.Transpose, ops.Unsqueeze
_ON_LOGITS = {**ARITHMETIC, **COPIES, **dict.fromkeys((*_REARRANGING, ops.LowRankUpdate), (0,))}
_LOGITS = path_from(_HEAD, _ON_LOGITS)
_HEAD_KEYWORDS = "bias", "compute_dtype", "logits_dtype", "chunk_size"


@replaces(
    Is((ops.CrossEntropy, ops.SoftmaxCrossEntropyLoss), _LOGITS),
    Is(ops.NegativeLogLikelihoodLoss, path_from(Is(ops.LogSoftmax, _LOGITS), _ON_LOGITS)),
)
def head_loss(match: Match) -> Replacement | None:
    rewriter, path = match.rewriter, match.nodes
    head, loss = path[0], path[-1]
    is_direct = rewriter.absorbable(loss.inputs[0]) is head and not _dequantiser(head)
    if is_direct and _surely_fuses(head, loss):
        rewriter.drop(head)
        return functools.partial(_record_fused, rewriter, head, loss)
    if loss.num_outputs > 1 or (type(head.op) is ops.Linear and head.dtype is None):
        return None
    # An exported model returns its logits too. XLA drops them if the caller does.
    if loss.graph.origin != "onnx" and any(map(rewriter.is_output, path[:-1])):
        return None
    return HeadLoss.replacing(rewriter, path, _dequantiser(head))


def _surely_fuses(head: Node, loss: Node) -> bool:
    """Whether the recorded types show that the two are a `LinearCrossEntropy` as they stand."""
    hidden, *weights, labels = (Tensor(head.graph, x) for x in (*head.inputs, loss.inputs[1]) if x)
    if type(loss.op) is not ops.CrossEntropy or _has_floats(labels):
        return False
    return type(head.op) is ops.Linear or (
        weights[0].ndim == 2
        and all(map(_has_floats, [hidden, *weights]))
        and all(head.shape and bias.shape == head.shape[-1:] for bias in weights[1:])
    )


def _has_floats(x: Tensor) -> bool:
    return x.dtype is not None and jnp.issubdtype(x.dtype, jnp.floating)


def _record_fused(rewriter: Rewriter, head: Node, loss: Node) -> Tensor:
    hidden, weight, bias, *_ = *map(rewriter.value, head.inputs), None, None
    labels, *options = map(rewriter.value, loss.inputs[1:])
    if is_layer := type(head.op) is ops.Linear:
        weight, bias = rewriter.weight(head, "weight"), rewriter.weight(head, "bias")
    elif head.op != ops.Gemm(trans_b=True):
        weight = rewriter.add(ops.Transpose(), head.name, weight)
    op = ops.LinearCrossEntropy(
        **loss.op.settings(), compute_dtype=None if is_layer else head.dtype
    )
    return rewriter.add(op, loss.name, hidden, weight, labels, bias, *options)


class HeadLoss(Region):
    """From a `MatMul` or `Gemm` to a loss, as a `LinearCrossEntropy` with adapters and scales."""

    has_kernel = True

    def fused(self, steps: list[Step], context: Context) -> Value:
        logits, loss = _Logits(steps[0]), steps[-1]
        for step in steps[1:-1]:
            logits.absorb(step, context)
        labels, *options = loss.operands[1:]
        settings = loss.op.settings()
        is_onnx = isinstance(loss.op, ClassLoss)
        require(logits.axis == (1 if is_onnx else len(logits.shape) - 1))
        hidden = logits.hidden.squeeze(logits.axis)
        require(np.shape(labels) == hidden.shape[:-1] and is_integer(labels))
        if isinstance(loss.op, ClassLoss):  # Its one optional input is the classes' weights.
            settings = {name: settings[name] for name in ("reduction", "ignore_index")}
            weights = to_device(options[0]) if options and options[0] is not None else None
            options = [None, weights, None, None, loss.op.denominator(to_device(labels), weights)]
        if logits.scaling != Scaling():
            require(settings.get("logit_scale", 1) == 1 and not settings.get("softcap"))
            settings |= {"logit_scale": logits.scaling.scale, "softcap": logits.scaling.outer}
        op = ops.LinearCrossEntropy(**settings, compute_dtype=logits.matmul_dtype)
        keywords = op.head_keywords(context, hidden, logits.bias, *map(to_device, options))
        low_rank = [(x.squeeze(logits.axis), b) for x, b in logits.low_rank]
        inputs = hidden, logits.weight, labels, logits.bias, *options
        context.stands_for(op, *inputs, more_rows=[x for x, _ in low_rank])
        lazy = pallas_ops.LazyLogits(
            hidden,
            logits.weight,
            layout=logits.layout,
            weight_scale=logits.weight_scale,
            low_rank=low_rank,
            **{name: keywords.pop(name, None) for name in _HEAD_KEYWORDS},
        )
        result = pallas_ops.cross_entropy(lazy, to_device(labels), **keywords)
        return result.astype(logits.dtype) if is_onnx else result


def _dequantiser(head: Node) -> list[Node]:
    """The node that makes the head's weight of stored codes, if there is one."""
    if type(head.op) is ops.Linear or not (edge := head.inputs[1]):
        return []
    node = head.graph.nodes[edge.node]
    if type(node.op) is not ops.DequantizeLinear or node.op.block_size:
        return []
    return [node] if isinstance(producers(node)[0].op, ops.Parameter | ops.Constant) else []


def _as_stored(head: Step, class_axis: int) -> tuple[Array, Array] | None:
    """The codes and the scales of a weight that has a scale for each class, and no zero point."""
    if not (source := head.sources[1]) or not isinstance(op := source[0], ops.DequantizeLinear):
        return None
    codes, scales, zero, *_ = *source[1], None
    is_symmetric = zero is None or (is_static(zero) and not np.any(zero))
    is_by_class = np.size(scales) == 1 or op.axis % 2 == class_axis
    if not (is_symmetric and is_by_class and codes.dtype.itemsize == 1):
        return None
    return to_device(codes), to_device(scales).squeeze().astype(jnp.float32)


class _Logits:
    """Logits that are not computed: `hidden @ weight.T + bias`, with the classes on `axis`.

    `hidden` has the logits' axes, with size 1 for the classes, and then its features. So do the
    rows of each adapter in `low_rank`.
    """

    def __init__(self, head: Step) -> None:
        hidden, weight, *bias = (to_device(x) for x in head.operands if x is not None)
        require(weight.ndim == 2 and hidden.ndim >= 1 and is_float(hidden) and is_float(weight))
        self.layout: Literal["vh", "hv"] = "vh" if head.op.settings().get("trans_b") else "hv"
        require(hidden.shape[-1] == weight.shape[self.layout.index("h")])
        self.classes = weight.shape[class_axis := self.layout.index("v")]
        stored: tuple[Array, Array | None] = _as_stored(head, class_axis) or (weight, None)
        self.weight, self.weight_scale = stored
        self.low_rank: list[tuple[Array, Array]] = []
        self.hidden, self.axis = hidden[..., None, :], hidden.ndim - 1
        self.dtype = self.matmul_dtype = jnp.result_type(hidden, weight)
        self.bias: Array | None = None
        self.scaling = Scaling()
        self.is_normalised = False
        for term in bias:
            self._add(term)

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = self.hidden.shape[:-1]
        return (*sizes[: self.axis], self.classes, *sizes[self.axis + 1 :])

    def _map_rows(self, function: Callable[[Array], Array]) -> None:
        self.hidden = function(self.hidden)
        self.low_rank = [(function(x), b) for x, b in self.low_rank]

    def absorb(self, step: Step, context: Context) -> None:
        op, rank = step.op, len(self.shape)
        if isinstance(op, ops.Cast):
            self.dtype = canonical(op.to)
        elif isinstance(op, ops.LogSoftmax):
            require(op.axis in (self.axis, self.axis - rank))
            require(not op.flatten or self.axis == rank - 1)
            self.is_normalised = True
        elif op.elementwise or isinstance(op, ops.LowRankUpdate):
            require(not self.is_normalised)
            self._compute(step)
        else:
            self._rearrange(step, context)

    def _compute(self, step: Step) -> None:
        op, rank = step.op, len(self.shape)
        if self.scaling.absorb(step, rank):
            return
        require(self.scaling.outer is None)
        if isinstance(op, ops.LowRankUpdate):
            x, a, b = map(to_device, step.operands[1:])
            require(self.scaling.inner == 1 and self.axis == rank - 1)
            require(x.shape[:-1] == self.shape[:-1])
            reduced = (op.scale * jnp.inner(x, a)).astype(self.hidden.dtype)
            self.low_rank.append((reduced[..., None, :], b if self.layout == "vh" else b.T))
        elif type(op) is ops.Add:
            self._add(to_device(step.other))
        else:  # A learned temperature.
            require(type(op) is ops.Mul or (type(op) is ops.Div and step.position == 0))
            require(np.size(step.other) == 1 and np.ndim(step.other) <= rank)
            factor = jnp.reshape(step.other, ()) ** (1 if type(op) is ops.Mul else -1)
            self._map_rows(lambda x: x * factor.astype(x.dtype))
            self.bias = None if self.bias is None else self.bias * factor

    def _add(self, term: Array) -> None:
        classes, after = self.classes, len(self.shape) - 1 - self.axis
        require(after < term.ndim <= len(self.shape) and is_float(term))
        require(term.size == classes == term.shape[-1 - after])
        term = term.reshape(classes) / self.scaling.inner
        self.bias = term if self.bias is None else self.bias + term

    def _rearrange(self, step: Step, context: Context) -> None:
        op, settings, before = step.op, step.operands[1:], self.shape
        require(all(x is None or is_static(x) for x in settings))

        def move(x: Array) -> Array:
            return context.call(op, x, *settings)

        after = jax.eval_shape(move, jax.ShapeDtypeStruct(before, self.dtype)).shape
        if isinstance(op, ops.Transpose):
            order = normalize_axis_tuple(op.perm or range(len(before))[::-1], len(before))
            self._map_rows(lambda x: x.transpose(*order, -1))
            self.axis = order.index(self.axis)
        elif isinstance(op, ops.Slice):
            strides = settings[3].tolist() if len(settings) > 3 else []
            require(after[self.axis] == before[self.axis] and all(n > 0 for n in strides))
            self._map_rows(jax.vmap(move, -1, -1))
        else:  # A reshape, which must leave the classes an axis of their own.
            place = math.prod(before[: self.axis]), before[self.axis]
            axes = [i for i, size in enumerate(after) if (math.prod(after[:i]), size) == place]
            require(axes)
            self.axis = axes[0]
            sizes = *after[: self.axis], 1, *after[self.axis + 1 :]
            self._map_rows(lambda x: x.reshape(*sizes, x.shape[-1]))
