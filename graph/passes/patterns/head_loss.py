"""A head that feeds a cross-entropy, perhaps after casts, scales and reshapes, holds no logits."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ... import ops
from ...ir import Node, Tensor
from ...op import Array, Context, Value, canonical, is_static, to_device
from ...ops.common import is_float, is_integer
from ...ops.losses.likelihood import ClassLoss
from ..matcher import Is, Match, replaces
from ..rewriter import Replacement, Rewriter
from .region import ARITHMETIC, COPIES, Region, Scaling, Step, path_from, require

_MATMULS = ops.MatMul(), ops.Gemm(), ops.Gemm(trans_b=True)
_HEAD = Is(ops.Linear) | Is((ops.MatMul, ops.Gemm), where=lambda node: node.op in _MATMULS)
_REARRANGING = ops.Identity, ops.OnnxFlatten, ops.Slice, ops.Squeeze, ops.Transpose, ops.Unsqueeze
_ON_LOGITS = {**ARITHMETIC, **COPIES, **dict.fromkeys((*_REARRANGING, ops.LowRankUpdate), (0,))}
_LOGITS = path_from(_HEAD, _ON_LOGITS)


@replaces(
    Is((ops.CrossEntropy, ops.SoftmaxCrossEntropyLoss), _LOGITS),
    Is(ops.NegativeLogLikelihoodLoss, path_from(Is(ops.LogSoftmax, _LOGITS), _ON_LOGITS)),
)
def head_loss(match: Match) -> Replacement | None:
    rewriter, path = match.rewriter, match.nodes
    head, loss = path[0], path[-1]
    if rewriter.absorbable(loss.inputs[0]) is head and _surely_fuses(head, loss):
        rewriter.drop(head)
        return functools.partial(_record_fused, rewriter, head, loss)
    if loss.num_outputs > 1 or (type(head.op) is ops.Linear and head.dtype is None):
        return None
    # An exported model returns its logits too. XLA drops them if the caller does.
    if loss.graph.origin != "onnx" and any(map(rewriter.is_output, path[:-1])):
        return None
    return HeadLoss.replacing(rewriter, path)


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
    """From a `MatMul` or `Gemm` to a loss, as one `LinearCrossEntropy` on rearranged inputs."""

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
        result = context.call(op, hidden, logits.weight, labels, logits.bias, *options)
        return result.astype(logits.dtype) if is_onnx else result


def _join(x: Array, extra: Array) -> Array:
    """Adds features to `x`. Explicit mesh axes keep splitting its other axes."""
    shardings = [jax.typeof(part).sharding for part in (x, extra)]
    if mesh := next((s.mesh for s in shardings if s.mesh.explicit_axes), None):
        x, extra = jax.reshard((x, extra), jax.NamedSharding(mesh, jax.P(*shardings[0].spec[:-1])))
    return jnp.concatenate([x, extra], -1)


class _Logits:
    """Logits that are not computed: `hidden @ weight.T + bias`, with the classes on `axis`.

    `hidden` has the logits' axes, with size 1 for the classes, and then its features.
    """

    def __init__(self, head: Step) -> None:
        hidden, weight, *bias = (to_device(x) for x in head.operands if x is not None)
        require(weight.ndim == 2 and hidden.ndim >= 1 and is_float(hidden) and is_float(weight))
        self.weight = weight if head.op.settings().get("trans_b") else weight.T
        require(hidden.shape[-1] == self.weight.shape[1])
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
        return (*sizes[: self.axis], self.weight.shape[0], *sizes[self.axis + 1 :])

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
            self.hidden = _join(self.hidden, reduced[..., None, :])
            self.weight = _join(self.weight, b.astype(self.weight.dtype))
        elif type(op) is ops.Add:
            self._add(to_device(step.other))
        else:  # A learned temperature.
            require(type(op) is ops.Mul or (type(op) is ops.Div and step.position == 0))
            require(np.size(step.other) == 1 and np.ndim(step.other) <= rank)
            factor = jnp.reshape(step.other, ()) ** (1 if type(op) is ops.Mul else -1)
            self.hidden = self.hidden * factor.astype(self.hidden.dtype)
            self.bias = None if self.bias is None else self.bias * factor

    def _add(self, term: Array) -> None:
        classes, after = self.weight.shape[0], len(self.shape) - 1 - self.axis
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
            self.hidden, self.axis = self.hidden.transpose(*order, -1), order.index(self.axis)
        elif isinstance(op, ops.Slice):
            strides = settings[3].tolist() if len(settings) > 3 else []
            require(after[self.axis] == before[self.axis] and all(n > 0 for n in strides))
            self.hidden = jax.vmap(move, -1, -1)(self.hidden)
        else:  # A reshape, which must leave the classes an axis of their own.
            place = math.prod(before[: self.axis]), before[self.axis]
            axes = [i for i, size in enumerate(after) if (math.prod(after[:i]), size) == place]
            require(axes)
            self.axis = axes[0]
            sizes = *after[: self.axis], 1, *after[self.axis + 1 :]
            self.hidden = self.hidden.reshape(*sizes, self.hidden.shape[-1])
