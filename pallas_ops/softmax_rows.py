"""The mathematics of cross-entropy, written once for the reference, XLA and the kernels.

A row of logits is boiled down to a `Summary` of a few numbers, from which its loss follows.
Summaries of parts of a row merge, whether the parts are tiles, threads or devices. The gradient
is one more elementwise pass, steered by the few numbers in a `Pullback`.

A *score* is a logit after the soft cap's `tanh`, and `z = gain · score`. Everything is kept
relative to the row's largest score, so that huge logits lose no precision.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

# Labels below zero stand for these.
ELSEWHERE = -1  # A kept row whose label is not one of these columns.
DROPPED = -2

NO_COLUMN = 2**31 - 1


class Summary(NamedTuple):
    """A row, or part of one. Fields that the formula has no use for are None."""

    peak: Any  # The largest score, or one near it; finite even if every class is absent.
    total: Any  # Σ exp(gain · (score − peak))
    target: Any = None  # The label's score, or 0 if the label is elsewhere.
    # For label smoothing, over the classes that are present:
    classes: Any = None  # Σ 1
    weight: Any = None  # Σ w, given class weights.
    gap: Any = None  # Σ w · (peak − score)
    # For the statistics:
    surprise: Any = None  # Σ exp(gain · (score − peak)) · (peak − score)
    best: Any = None  # The largest logit, which `tanh` can't round into a tie.
    argmax: Any = None

    def sums(self) -> dict[str, Any]:
        """The fields that add up over the parts of a row."""
        names = "total", "target", "classes", "weight", "gap", "surprise"
        return {name: x for name in names if (x := getattr(self, name)) is not None}


class Pullback(NamedTuple):
    """The cotangents of a row's summary, and the two of its values that the gradient needs."""

    peak: Any
    target: Any
    d_total: Any
    d_target: Any
    d_gap: Any = None


class Seed(NamedTuple):
    """The cotangent of a row's loss, known before the row is: it allows a single pass."""

    scale: Any
    label_weight: Any = None


class Along:
    """How to reduce over the columns of a row. Here they are the last axis of an array."""

    def reduce(self, op: str, values: Array) -> Array:
        """The "max", "min" or "sum" of each row. Only a sum has a derivative."""
        # The loss doesn't depend on the peak that it is measured from.
        return getattr(jnp, op)(values if op == "sum" else lax.stop_gradient(values), axis=-1)

    def spread(self, values: Array) -> Array:
        """One value a row, made to broadcast against the columns."""
        return values[..., None]

    def exp(self, values: Array, gain: float) -> Array:
        """exp(gain · values)"""
        return jnp.exp(times(gain, values))


class AcrossDevices(Along):
    """Reduces over the devices that each hold a part of the vocabulary."""

    def __init__(self, axis_name: Hashable) -> None:
        self.axis_name = axis_name

    def reduce(self, op: str, values: Array) -> Array:
        if op == "sum":
            return lax.psum(values, self.axis_name)
        return getattr(lax, f"p{op}")(lax.stop_gradient(values), self.axis_name)


def accumulation_dtype(dtype: DTypeLike) -> Any:
    """float32, or float64 for float64."""
    return jnp.promote_types(dtype, jnp.float32)


def times(factor: Any, values: Array) -> Array:
    """A product that costs nothing where `factor` is None or a constant 1."""
    trivial = factor is None or (isinstance(factor, float) and factor == 1)
    return values if trivial else factor * values


def _choose(condition: Array, value: Any, otherwise: Any, dtype: DTypeLike) -> Array:
    """`jnp.where` without the 64-bit constants that x64 would bring into a kernel."""
    return jnp.where(condition, jnp.asarray(value, dtype), jnp.asarray(otherwise, dtype))


def _finite(distance: Array) -> Array:
    """Caps a distance, so that a weight of zero cancels it."""
    return jnp.minimum(distance, float(jnp.finfo(distance.dtype).max))


@dataclasses.dataclass(frozen=True)
class Formula:
    """The options that shape the loss of a row, and are fixed at trace time."""

    label_smoothing: float = 0.0
    z_loss: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    stats: bool = False

    @property
    def gain(self) -> float:
        return self.softcap or self.logit_scale

    def score(self, logits: Array) -> Array:
        if self.softcap is None:
            return logits
        capped = jnp.tanh(logits * (self.logit_scale / self.softcap))
        return jnp.where(logits == -jnp.inf, logits, capped)

    def summary_like(self, shape: tuple[int, ...], dtype: DTypeLike, weighted: bool) -> Summary:
        """The shapes and dtypes in the summary of logits of `dtype`."""
        number = jax.ShapeDtypeStruct(shape, accumulation_dtype(dtype))
        summary = Summary(number, number, number)
        if self.label_smoothing:
            summary = summary._replace(
                classes=number, gap=number, weight=number if weighted else None
            )
        if self.stats:
            column = jax.ShapeDtypeStruct(shape, jnp.int32)
            summary = summary._replace(surprise=number, best=number, argmax=column)
        return summary

    def summarise(
        self,
        along: Along,
        logits: Array,
        columns: Array | None,
        class_weights: Array | None,
        earlier: Summary | None = None,
    ) -> Summary:
        """Summarises `logits`, together with an `earlier` part of the row. Leaves `target` out."""
        floor = float(jnp.finfo(logits.dtype).min) if earlier is None else earlier.peak
        best = along.reduce("max", logits)
        peak = jnp.maximum(self.score(best), floor)
        part = self.measure(along, logits, columns, class_weights, peak, best)
        if earlier is None:
            return part
        parts = [self._rebase(along, earlier, peak), part]
        if self.stats:
            best = jnp.maximum(earlier.best, best)
            parts = [x._replace(best=best, argmax=_argmax_if(x, best)) for x in parts]
        return add_up(parts)

    def measure(
        self,
        along: Along,
        logits: Array,
        columns: Array | None,
        class_weights: Array | None,
        peak: Array,
        best: Array | None,
    ) -> Summary:
        """The summary of `logits` relative to a given peak and, for the statistics, best logit."""
        scores, dtype = self.score(logits), logits.dtype
        below = scores - along.spread(peak)
        mass = along.exp(below, self.gain)
        part = Summary(peak, along.reduce("sum", mass))
        if self.label_smoothing:
            present = scores != -jnp.inf
            gaps = times(class_weights, _choose(present, -below, 0, dtype))
            part = part._replace(
                classes=along.reduce("sum", _choose(present, 1, 0, dtype)),
                gap=along.reduce("sum", gaps),
            )
            if class_weights is not None:
                weights = _choose(present, class_weights, 0, dtype)
                part = part._replace(weight=along.reduce("sum", weights))
        if self.stats and best is not None:
            winners = _choose(logits == along.spread(best), columns, NO_COLUMN, jnp.int32)
            part = part._replace(
                surprise=along.reduce("sum", mass * _finite(-below)),
                best=best,
                argmax=along.reduce("min", winners),
            )
        return part

    def merge(self, across: Along, part: Summary) -> Summary:
        """The summary of a whole row, from the parts that `across` reduces over."""
        peak = across.reduce("max", part.peak)
        part = self._rebase(across, part, peak)
        whole = part._replace(**{name: across.reduce("sum", x) for name, x in part.sums().items()})
        if not self.stats:
            return whole
        best = across.reduce("max", part.best)
        return whole._replace(best=best, argmax=across.reduce("min", _argmax_if(part, best)))

    def _rebase(self, along: Along, part: Summary, peak: Array) -> Summary:
        """The same summary, relative to a higher peak."""
        fall = part.peak - peak
        decay = along.exp(fall, self.gain)
        part = part._replace(peak=peak, total=part.total * decay)
        if self.label_smoothing:
            part = part._replace(gap=part.gap + _class_weight(part) * _finite(-fall))
        if self.stats:
            part = part._replace(surprise=part.surprise * decay + part.total * _finite(-fall))
        return part

    def logsumexp(self, row: Summary) -> Array:
        return times(self.gain, row.peak) + jnp.log(row.total)

    def entropy(self, row: Summary) -> Array:
        return jnp.log(row.total) + times(self.gain, row.surprise) / row.total

    def loss(self, row: Summary, label_weight: Array | None) -> Array:
        """The loss of each row, before its token weight."""
        log_total, smoothing = jnp.log(row.total), self.label_smoothing
        loss = times(label_weight, log_total + times(self.gain, row.peak - row.target))
        if smoothing:
            spread = _class_weight(row) * log_total + times(self.gain, row.gap)
            loss = smoothing / row.classes * spread + (
                (1 - smoothing) * loss if smoothing < 1 else 0
            )
        if self.z_loss:
            loss += self.z_loss * jnp.square(self.logsumexp(row))
        return loss

    def pullback(self, row: Summary, seed: Seed) -> Pullback:
        """The derivative of `loss`, by hand because a kernel can't lower what `jax.vjp` emits."""
        hard = times(seed.label_weight, times(1.0 - self.label_smoothing, seed.scale))
        d_log_total, d_gap = hard, None
        if self.label_smoothing:
            soft = seed.scale * self.label_smoothing / row.classes
            d_log_total, d_gap = hard + soft * _class_weight(row), times(self.gain, soft)
        if self.z_loss:
            d_log_total += seed.scale * (2 * self.z_loss) * self.logsumexp(row)
        return Pullback(row.peak, row.target, d_log_total / row.total, hard * -self.gain, d_gap)

    def gradient(
        self,
        along: Along,
        scores: Array,
        class_weights: Array | None,
        pullback: Pullback,
        is_label: Array | bool,
    ) -> Array:
        """The gradient of the logits that have these scores."""
        spread, dtype = along.spread, scores.dtype
        mass = along.exp(scores - spread(pullback.peak), self.gain)
        result = mass * spread(times(self.gain, pullback.d_total))
        if self.label_smoothing:
            share = times(class_weights, spread(pullback.d_gap))
            result = jnp.where(scores != -jnp.inf, result - share, result)
        if is_label is not False:
            d_target = spread(pullback.d_target)
            result += d_target if is_label is True else _choose(is_label, d_target, 0, dtype)
        if self.softcap is None:
            return result
        bounded = jnp.maximum(scores, jnp.asarray(-1, dtype))  # An absent class has slope 0.
        return result * ((1 - bounded) * (1 + bounded) * (self.logit_scale / self.softcap))


def _class_weight(part: Summary) -> Array:
    return part.classes if part.weight is None else part.weight


def _argmax_if(part: Summary, best: Array) -> Array:
    return _choose(part.best == best, part.argmax, NO_COLUMN, jnp.int32)


def add_up(parts: Sequence[Summary]) -> Summary:
    """Joins parts of a row that are relative to the same peak and best logit."""
    whole, *others = parts
    for part in others:
        whole = whole._replace(**{key: x + getattr(part, key) for key, x in whole.sums().items()})
        if part.argmax is not None:
            whole = whole._replace(argmax=jnp.minimum(whole.argmax, part.argmax))
    return whole


def sweep(
    formula: Formula,
    logits: Array,
    labels: Array,
    class_weights: Array | None,
    steer: Pullback | Seed | None,
) -> tuple[Summary | None, Array | None]:
    """One visit to every row, as a plain formula. The XLA form and the kernels mirror this.

    Returns the rows' summaries unless `steer` is a `Pullback`, and the gradient unless it is None.
    What a dropped row holds reaches neither a result nor a derivative.
    """
    along, kept = Along(), labels != DROPPED
    wide = jnp.where(kept[..., None], logits.astype(accumulation_dtype(logits.dtype)), 0)
    columns = lax.broadcasted_iota(jnp.int32, wide.shape, wide.ndim - 1)
    is_label, scores = columns == labels[..., None], formula.score(wide)
    summary = None
    if not isinstance(steer, Pullback):
        summary = formula.summarise(along, wide, columns, class_weights)
        summary = summary._replace(target=jnp.where(is_label, scores, 0).sum(axis=-1))
        if steer is None:
            return summary, None
        steer = formula.pullback(summary, steer)
    gradient = formula.gradient(along, scores, class_weights, steer, is_label)
    return summary, jnp.where(kept[..., None], gradient, 0).astype(logits.dtype)
