"""A head whose logits reach a cross-entropy only after they are cast, scaled or rearranged."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ...op import Array, Context, Value, canonical, is_static, to_device
from ...ops.common import is_float, is_integer
from ...ops.losses.cross_entropy import LinearCrossEntropy
from ...ops.losses.likelihood import ClassLoss
from ...ops.maths.arithmetic import Add, Div, Mul
from ...ops.nn.adapters import LowRankUpdate
from ...ops.nn.softmax import LogSoftmax
from ...ops.tensor.casts import Cast
from ...ops.tensor.structure import Slice, Transpose
from .replay import Idiom, Scaling, Step, require


class HeadLoss(Idiom):
    """From a `MatMul` or `Gemm` to a loss, as one `LinearCrossEntropy` on rearranged inputs."""

    has_kernel = True

    def lean(self, steps: list[Step], context: Context) -> Value:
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
        fused = LinearCrossEntropy(**settings, compute_dtype=logits.product_dtype)
        result = context.call(fused, hidden, logits.weight, labels, logits.bias, *options)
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
        self.dtype = self.product_dtype = jnp.result_type(hidden, weight)
        self.bias: Array | None = None
        self.scaling = Scaling()
        self.is_normalised = False
        for term in bias:
            self._add(term)

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes = self.hidden.shape[:-1]
        return (*sizes[: self.axis], self.weight.shape[0], *sizes[self.axis + 1 :])

    def absorb(self, step: Step, context: Context) -> None:
        op, rank = step.op, len(self.shape)
        if isinstance(op, Cast):
            self.dtype = canonical(op.to)
        elif isinstance(op, LogSoftmax):
            require(op.axis in (self.axis, self.axis - rank))
            require(not op.flatten or self.axis == rank - 1)
            self.is_normalised = True
        elif op.elementwise or isinstance(op, LowRankUpdate):
            require(not self.is_normalised)
            self._compute(step)
        else:
            self._rearrange(step, context)

    def _compute(self, step: Step) -> None:
        op, rank = step.op, len(self.shape)
        if self.scaling.absorb(step, rank):
            return
        require(self.scaling.outer is None)
        if isinstance(op, LowRankUpdate):
            x, a, b = map(to_device, step.operands[1:])
            require(self.scaling.inner == 1 and self.axis == rank - 1)
            require(x.shape[:-1] == self.shape[:-1])
            reduced = (op.scale * jnp.inner(x, a)).astype(self.hidden.dtype)
            self.hidden = _join(self.hidden, reduced[..., None, :])
            self.weight = _join(self.weight, b.astype(self.weight.dtype))
        elif type(op) is Add:
            self._add(to_device(step.other))
        else:  # A learned temperature.
            require(type(op) is Mul or (type(op) is Div and step.position == 0))
            require(np.size(step.other) == 1 and np.ndim(step.other) <= rank)
            factor = jnp.reshape(step.other, ()) ** (1 if type(op) is Mul else -1)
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
        if isinstance(op, Transpose):
            order = normalize_axis_tuple(op.perm or range(len(before))[::-1], len(before))
            self.hidden, self.axis = self.hidden.transpose(*order, -1), order.index(self.axis)
        elif isinstance(op, Slice):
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
