"""The fused losses, spelled out. The file holds all the logits, in float32 or wider.

A bad label, window, weight or temperature makes its row NaN, as a traced one does in `pallas_ops`.
"""

import math
from typing import Any

import numpy as np

from ... import ops
from ...op.values import is_float
from .writer import Value, Writer, exports


@exports(ops.CrossEntropy)
def _cross_entropy(
    op: ops.CrossEntropy,
    w: Writer,
    logits: Value,
    labels: Any,
    token_weights: Any = None,
    class_weights: Any = None,
    start: Any = None,
    end: Any = None,
    denominator: Any = None,
    mask: Any = None,
    temperature: Any = None,
) -> Value:
    logits, labels = w.widened(logits), w.value(labels)
    is_soft = labels.dtype is not None and is_float(labels.dtype)
    scaled = logits if op.logit_scale == 1 else op.logit_scale * logits
    logits = _tempered(w, scaled, op.softcap, temperature)
    shape = w.Shape(logits, end=-1)
    weights = w.Expand(w.like(1 if token_weights is None else token_weights, logits), shape)
    is_own_mean = op.reduction == "mean" and denominator is None
    if is_own_mean and token_weights is not None:
        weights = w.Where(weights < 0, math.nan, weights)
    weights = _in_window(w, weights, start, end)
    if op.ignore_index is not None and not is_soft:
        weights = w.Where(w.Equal(w.cast(labels, np.int64), op.ignore_index), 0, weights)
    if mask is not None:
        weights = w.Where(w.cast(mask, bool), weights, 0)
    dropped, absent = w.Equal(weights, 0), w.Equal(logits, -math.inf)

    losses, counts = -w.LogSoftmax(logits), weights
    if class_weights is not None:
        class_weights = w.like(class_weights, logits)
        if is_own_mean and not is_soft:
            class_weights = w.Where(class_weights < 0, math.nan, class_weights)
        losses *= class_weights
    if is_soft:
        labels = w.like(labels, losses)
        rows = _row_sums(w, labels * w.Where(absent & (labels <= 0), 0, losses))
    else:
        labels = w.Where(dropped, 0, w.cast(labels, np.int64))
        rows = w.Squeeze(_at_labels(w, losses, w.Unsqueeze(labels, [-1])), [-1])
        if class_weights is not None:
            of_labels = _at_labels(w, class_weights, w.Reshape(labels, [-1]))
            counts = weights * w.Reshape(of_labels, shape)
    if op.label_smoothing:
        uniform = _row_sums(w, w.Where(absent, 0, losses)) / _row_sums(w, w.like(~absent, losses))
        rows = (1 - op.label_smoothing) * rows + op.label_smoothing * uniform
    if op.z_loss:
        rows += op.z_loss * w.Pow(w.ReduceLogSumExp(logits, [-1], keepdims=False), 2.0)
    rows = w.Where(dropped, 0, weights * rows)
    return _reduced(op.reduction, w, rows, counts, denominator)


@exports(ops.LogProbs)
def _log_probs(
    op: ops.LogProbs,
    w: Writer,
    logits: Value,
    labels: Any,
    mask: Any = None,
    temperature: Any = None,
) -> Any:
    logs = w.LogSoftmax(_tempered(w, w.widened(logits), op.softcap, temperature))
    labels = w.cast(labels, np.int64)
    # One label a row, or several.
    columns = w.Reshape(labels, w.Concat(w.Shape(logs, end=-1), [-1], axis=0))
    ignored = op.ignore_index
    kept = w.Equal(columns, columns) if ignored is None else ~w.Equal(columns, ignored)
    kept = kept if mask is None else kept & w.Unsqueeze(w.cast(mask, bool), [-1])
    chosen = w.Where(kept, _at_labels(w, logs, columns), 0)
    chosen = w.Reshape(chosen, w.Shape(labels))
    if not op.return_entropy:
        return chosen
    any_kept = w.ReduceMax(kept, [-1], keepdims=False)
    return chosen, w.Where(any_kept, -_expectation(w, logs, logs), 0)


@exports(ops.LinearCrossEntropy, ops.LinearLogProbs)
def _after_head(
    op: Any, w: Writer, hidden: Value, weight: Any, labels: Any, bias: Any = None, *options: Any
) -> Any:
    rule = _log_probs if isinstance(op, ops.LinearLogProbs) else _cross_entropy
    return rule(op, w, _head(w, hidden, weight, bias), labels, *options)


@exports(ops.DistillationLoss)
def _distillation(
    op: ops.DistillationLoss,
    w: Writer,
    logits: Value,
    teacher_logits: Any,
    mask: Any = None,
    temperature: Any = None,
    labels: Any = None,
    label_weight: Any = None,
    denominator: Any = None,
) -> Value:
    q = w.LogSoftmax(_tempered(w, w.widened(logits), op.softcap, temperature))
    p = w.LogSoftmax(_tempered(w, w.like(teacher_logits, q), op.teacher_softcap, temperature))
    if op.beta in (0, 1):
        rows = _expectation(w, q, q - p) if op.beta else _expectation(w, p, p - q)
    else:
        parts = w.Unsqueeze(p + math.log(op.beta), [0]), w.Unsqueeze(q + math.log1p(-op.beta), [0])
        m = w.ReduceLogSumExp(w.Concat(*parts, axis=0), [0], keepdims=False)
        rows = op.beta * _expectation(w, p, p - m) + (1 - op.beta) * _expectation(w, q, q - m)
    rows = w.Where(rows < 0, 0, rows)  # Only by rounding.
    kept = w.Expand(w.cast(True if mask is None else mask, bool), w.Shape(rows))
    if labels is not None:
        if op.ignore_index is not None:
            kept &= ~w.Equal(labels, op.ignore_index)
        hard = ops.CrossEntropy("none", ignore_index=None, softcap=op.softcap)
        weights = w.Where(kept, w.like(1 if label_weight is None else label_weight, rows), 0)
        rows += _cross_entropy(hard, w, logits, labels, weights)
    return _reduced(op.reduction, w, w.Where(kept, rows, 0), w.like(kept, rows), denominator)


@exports(ops.LinearDistillationLoss)
def _linear_distillation(
    op: Any,
    w: Writer,
    hidden: Value,
    weight: Any,
    teacher_hidden: Any,
    teacher_weight: Any,
    bias: Any = None,
    teacher_bias: Any = None,
    *options: Any,
) -> Value:
    teacher = _head(w, w.value(teacher_hidden), teacher_weight, teacher_bias)
    return _distillation(op, w, _head(w, hidden, weight, bias), teacher, *options)


def _head(w: Writer, hidden: Value, weight: Any, bias: Any) -> Value:
    logits = w.widened(hidden) @ w.Transpose(w.widened(w.like(weight, hidden)))
    return logits if bias is None else logits + w.like(bias, logits)


def _in_window(w: Writer, weights: Value, start: Value | None, end: Value | None) -> Value:
    sides = (start, w.Less), (end, w.GreaterOrEqual)
    bounds = [(w.Unsqueeze(x, [-1]), is_outside) for x, is_outside in sides if x is not None]
    given = weights
    for bound, is_outside in bounds:
        weights = w.Where(is_outside(w.Range(0, w.size(given, -1), 1), bound), 0, weights)
    for bound, _ in bounds:
        weights = w.Where((bound < 0) & ~w.Equal(given, 0), math.nan, weights)
    return weights


def _at_labels(w: Writer, values: Value, labels: Value) -> Value:
    """Gathers along the last axis. ONNX alone would count a negative label from the end."""
    is_class = (labels >= 0) & (labels < w.size(values, -1))
    chosen = w.GatherElements(values, w.Where(is_class, labels, 0), axis=-1)
    return w.Where(is_class, chosen, math.nan)


def _tempered(w: Writer, logits: Value, softcap: float | None, temperature: Any) -> Value:
    """The logits after the cap and the temperature. An absent class stays at minus infinity."""
    if softcap:
        logits = w.Where(w.Equal(logits, -math.inf), logits, softcap * w.Tanh(logits / softcap))
    if temperature is None:
        return logits
    temperature = w.like(temperature, logits)
    is_valid = (temperature > 0) & (temperature < math.inf)
    return logits / w.Unsqueeze(w.Where(is_valid, temperature, math.nan), [-1])


def _expectation(w: Writer, logs: Value, x: Value) -> Value:
    """The mean of `x` under log-probabilities. An absent class counts for nothing."""
    return _row_sums(w, w.Where(w.Equal(logs, -math.inf), 0, w.Exp(logs) * x))


def _row_sums(w: Writer, x: Value) -> Value:
    return w.ReduceSum(x, [-1], keepdims=False)


def _reduced(reduction: str, w: Writer, rows: Value, counts: Value, denominator: Any) -> Value:
    if reduction == "none":
        return rows
    total = w.ReduceSum(rows, keepdims=False)
    if reduction == "sum":
        return total
    count = w.ReduceSum(counts, keepdims=False) if denominator is None else denominator
    return w.Where(w.Equal(count, 0), 0, total / w.like(count, total))
