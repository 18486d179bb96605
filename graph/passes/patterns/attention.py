"""Attention that a graph spells out as matmuls, masks and a softmax."""

import dataclasses
import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np

from ... import ops
from ...ir import Node
from ...op import Array, Context, Op, Value, to_device
from ...ops.attention import dispatch
from ...ops.attention.scores import Scoring
from ...ops.common import is_float, widened
from ..matcher import Is, Match, replaces
from ..rewriter import Replacement
from .region import ARITHMETIC, COPIES, Region, Scaling, Step, number, path_from, producers, require

# A finite mask of this or less leaves a key no weight, unless the whole row is masked.
_MASK_THRESHOLD = -1e4

_SCORES = path_from(Is(ops.MatMul), {**ARITHMETIC, **COPIES, ops.Where: (1, 2)})
_PROBABILITIES = path_from(
    Is(ops.Softmax, _SCORES), {**COPIES, ops.Where: (2,), ops.Dropout: (0,), ops.Identity: (0,)}
)


@replaces(Is(ops.MatMul, _PROBABILITIES))
def attention(match: Match) -> Replacement | None:
    path, masks, is_after_softmax = list[Node](), list[Node](), False
    for node in match.nodes:
        is_after_softmax |= type(node.op) is ops.Softmax
        if type(node.op) is ops.Add:
            masks += [x for x in producers(node) if type(x.op) is ops.Where and x not in path]
        elif type(node.op) is ops.Where and is_after_softmax:
            if not (check := _nan_check(node)):
                return None
            path.append(check)
        path.append(node)
    if any(map(match.rewriter.is_output, path[:-1])) or sum(x.op.random for x in path) > 1:
        return None
    return SpelledOutAttention.replacing(match.rewriter, path, masks)


def _nan_check(where: Node) -> Node | None:
    """The `IsNaN` in `Where(IsNaN(p), 0, p)`, which PyTorch writes for a row that is all masked."""
    check = producers(where)[0]
    return check if type(check.op) is ops.IsNaN and check.inputs[0] == where.inputs[2] else None


class SpelledOutAttention(Region):
    """From `query @ keys` to `probabilities @ value`. With few scores, the members just run.

    Not so in a half type, to which they would round the scores, and in float16 overflow. They
    also run while a dropout among them is active.
    """

    random = True

    def fallback_context(self, context: Context) -> Context:
        overflows = context.compute_dtype == np.float16
        return dataclasses.replace(context, compute_dtype=None) if overflows else context

    def fused(self, steps: list[Step], context: Context) -> Value:
        query, keys = map(to_device, steps[0].operands)
        value = to_device(steps[-1].other)
        for x in (query, keys, value):
            require(is_float(x) and x.ndim >= 2 and all(isinstance(n, int) for n in x.shape))
        has_many = query.shape[-2] * keys.shape[-1] > dispatch.FEW_SCORES
        is_half = context.compute_dtype is not None or query.dtype.itemsize < 4
        if not dispatch.stand_in.get():  # That wants only to see the operands and the masks.
            require(is_half or (has_many and context.implementation != "reference"))
            for op, operands, *_ in steps:
                require(not isinstance(op, ops.Dropout) or op.is_idle(context, *operands[1:]))
        require(query.shape[-1] == keys.shape[-2] and keys.shape[-1] == value.shape[-2])
        scores = _Scores(query, keys)
        softmax = next(i for i, step in enumerate(steps) if type(step.op) is ops.Softmax)
        for step in steps[1:softmax]:
            scores.absorb(step, context)
        require(steps[softmax].op.settings()["dim"] in (-1, len(scores.shape) - 1))
        for step in steps[softmax + 1 : -1]:  # The others only cast, or replace NaN with 0.
            if type(step.op) is ops.Reshape:
                scores.absorb(step, context)
            elif type(step.op) is ops.Where:
                require(number(step.operands[1]) == 0)
        return scores.attend(value, context)


class _Scores:
    """Scores that are not computed: the operands of their matmul, and what is done to it."""

    def __init__(self, query: Array, keys: Array) -> None:
        batch = _broadcast(query.shape[:-2], keys.shape[:-2])
        self.query, self.key = _with_batch(query, batch), _with_batch(keys.mT, batch)
        #: The scores' shape in the graph. Its batch differs from `query`'s if a mask came before
        #: a reshape.
        self.shape = (*batch, query.shape[-2], keys.shape[-1])
        self.scaling = Scaling()
        self.biases: list[Array] = []
        #: Which keys are kept, the number for the others, and whether it overwrites their scores.
        self.masks: list[tuple[Array, float, bool]] = []

    def absorb(self, step: Step, context: Context) -> None:
        op_class, is_plain = type(step.op), not (self.biases or self.masks)
        if op_class is ops.Cast or (is_plain and self.scaling.absorb(step, len(self.shape))):
            return
        if op_class is ops.Reshape:
            self._reshape(step, context)
        elif op_class is ops.Where:
            self._mask(step.operands, step.position, overwrites=True)
        elif op_class is ops.Add:
            self._add(step)
        else:  # A learned temperature, or a scale after a bias.
            require(op_class is ops.Mul or (op_class is ops.Div and step.position == 0))
            factor = self._operand(step.other)
            require(factor.shape[-1] == 1 and not self.masks and self.scaling.outer is None)
            apply = operator.mul if op_class is ops.Mul else operator.truediv
            self.query = apply(self.query, factor).astype(self.query.dtype)
            self.biases = [apply(bias, factor) for bias in self.biases]

    def _operand(self, x: Value) -> Array:
        require(self.shape[:-1] == self.query.shape[:-1])
        require(_broadcast(np.shape(x), self.shape) == self.shape)
        return to_device(x)[(None,) * (len(self.shape) - np.ndim(x))]

    def _reshape(self, step: Step, context: Context) -> None:
        scores = jax.ShapeDtypeStruct(self.shape, self.query.dtype)
        shape = jax.eval_shape(lambda x: context.call(step.op, x, step.other), scores).shape
        require(shape[-2:] == self.shape[-2:])
        self.shape = shape
        # A term that broadcasts over the batch would have to be repeated first.
        if not self.masks and all(x.shape[:-2] == self.query.shape[:-2] for x in self.biases):
            terms = self.query, self.key, *self.biases
            self.query, self.key, *self.biases = (_reshaped(x, shape[:-2]) for x in terms)

    def _add(self, step: Step) -> None:
        op, operands = step.sources[1 - step.position] or (None, [])
        if type(op) is ops.Where:
            choices = [number(x) for x in operands[1:]]
            for kept, (zero, fill) in enumerate((choices, choices[::-1]), 1):
                if zero == 0 and fill is not None and fill <= _MASK_THRESHOLD:
                    self._operand(step.other)
                    self._mask(operands, kept, overwrites=False)
                    return
        self.biases.append(widened(self._operand(step.other)))

    def _mask(self, operands: list[Value], kept: int, overwrites: bool) -> None:
        """Takes in a `Where` whose operand at `kept` is for the keys that take part."""
        condition, fill = self._operand(operands[0]).astype(bool), number(operands[3 - kept])
        require(fill is not None and fill <= _MASK_THRESHOLD)
        self.masks.append((condition if kept == 1 else ~condition, fill or 0, overwrites))

    def _mask_and_bias(self) -> tuple[Array, Array | None, Array | None]:
        """The queries, and a boolean mask where possible, since tiles that it hides are skipped."""
        query, biases = self.query, list(self.biases)
        masks = [keep for keep, fill, _ in self.masks if fill == -math.inf]
        for keep, fill, overwrites in (mask for mask in self.masks if mask[1] > -math.inf):
            if len(self.masks) + len(self.biases) > 1:
                require(not overwrites)
                biases.append(jnp.where(keep, 0.0, fill))
                continue
            # Under a finite mask, a query that is left no key sees them all.
            sees_none = ~keep.any(-1, keepdims=True)
            masks.append(keep | sees_none)
            if overwrites:
                query = jnp.where(sees_none, 0, query)
            else:
                biases.append(jnp.where(sees_none, fill, 0.0))
        mask = functools.reduce(operator.and_, masks) if masks else None
        return query, mask, functools.reduce(operator.add, biases) if biases else None

    def attend(self, value: Array, context: Context) -> Array:
        outer, batch = self.shape[:-2], self.query.shape[:-2]
        require(len(batch) <= 2 and _broadcast(value.shape[:-2], outer) == outer)
        query, mask, bias = self._mask_and_bias()
        operands = query, self.key, _reshaped(_with_batch(value, outer), batch), mask, bias
        op = _Attend(self.scaling.scale, self.scaling.outer or 0)
        y = context.call(op, *(x if x is None else _with_heads(x) for x in operands))
        return y.reshape(*outer, *y.shape[-2:]).astype(value.dtype)


class _Attend(Op):
    scale: float
    softcap: float

    product_inputs = (0, 1, 2)

    def apply(
        self,
        query: Array,
        key: Array,
        value: Array,
        mask: Array | None,
        bias: Array | None,
        *,
        context: Context,
    ) -> Array:
        scoring = Scoring(self.scale, self.softcap, mask=mask, bias=bias)
        return dispatch.attention(query, key, value, scoring, None, context.implementation)


def _broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    require(all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False)))
    return jnp.broadcast_shapes(a, b)


def _with_batch(x: Array, batch: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(x, (*batch, *x.shape[-2:]))


def _reshaped(x: Array, batch: tuple[int, ...]) -> Array:
    return x.reshape(*batch, *x.shape[-2:])


def _with_heads(x: Array) -> Array:
    return _reshaped(x, (*x.shape[:-2], 1, 1)[:2])
