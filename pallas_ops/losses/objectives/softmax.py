"""The statistics of a row of logits, written once for the reference, XLA and the kernels.

A row comes down to a few numbers, from which its loss follows. Those of parts of a row merge,
whether the parts are tiles, threads or devices. The logits' gradient is one more elementwise pass,
given the cotangents of those numbers.

A *score* is a logit after the soft cap's `tanh`, and `z = gain · score`. A score's *margin* is
`max − score`, over the row's temperature if it has one. Sums are over margins, so that huge logits
lose no precision.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ...core.operands import compute_type

# Labels below zero stand for these.
ELSEWHERE = -1  # A kept row whose label is not one of these columns.
DROPPED = -2

NO_COLUMN = 2**31 - 1
MAX_MARGIN = 1e15  # Its exponential is 0, and its square is finite.
# The cap multiplies the error of `fast_tanh`. Up to this one, that stays below 1e-5 in a logit.
MAX_FAST_SOFTCAP = 50


class RowStats(NamedTuple):
    """The statistics of a row, or of part of one. Those that aren't asked for are None."""

    max: Any  # The largest score, or one near it; finite even if every class is absent.
    sum_exp: Any  # Σ exp(−gain · margin)
    label_score: Any = None  # 0 if the label is elsewhere.
    # For label smoothing, over the classes that are present:
    count: Any = None  # Σ 1
    sum_weight: Any = None  # Σ w, given class weights.
    sum_margin: Any = None  # Σ w · margin
    # For the entropy:
    sum_exp_margin: Any = None  # Σ exp(−gain · margin) · margin
    sum_exp_margin2: Any = None  # The same of margin², for the temperature's gradient.
    # For the argmax:
    max_logit: Any = None  # Before `tanh`, which could round it into a tie.
    argmax: Any = None

    def sums(self) -> dict[str, Any]:
        """The fields that add up over the parts of a row."""
        fields = self._replace(max=None, max_logit=None, argmax=None)._asdict()
        return {name: x for name, x in fields.items() if x is not None}

    @property
    def total_weight(self) -> Array:
        return self.count if self.sum_weight is None else self.sum_weight


class Cotangent(NamedTuple):
    """The cotangents of a row's statistics, and the two of their values that the gradient needs."""

    max: Any
    label_score: Any
    d_sum_exp: Any
    d_label_score: Any
    d_sum_margin: Any = None
    d_sum_exp_margin: Any = None

    @classmethod
    def of(cls, stats: RowStats, d_stats: RowStats) -> "Cotangent":
        slopes = d_stats.sum_exp, d_stats.label_score, d_stats.sum_margin
        return cls(stats.max, stats.label_score, *slopes, d_stats.sum_exp_margin)


class Reducer:
    """How to reduce over the columns of a row. Here they are the last axis of an array."""

    def reduce(self, op: str, values: Array) -> Array:
        """The "max", "min" or "sum" of each row. Only a sum has a derivative."""
        # No loss depends on the max that margins are measured from.
        return getattr(jnp, op)(values if op == "sum" else lax.stop_gradient(values), axis=-1)

    def broadcast(self, values: Array) -> Array:
        """One value a row, made to broadcast against the columns."""
        return values[..., None]

    def exp(self, values: Array, gain: float) -> Array:
        """exp(gain · values)"""
        return jnp.exp(times(gain, values))

    def fast_tanh(self, values: Array, gain: float) -> Array:
        """tanh(gain · values), which needs only a small absolute error."""
        return jnp.tanh(values * gain)

    def fast_log(self, values: Array) -> Array:
        """log(values), which near 1 needs only a small absolute error."""
        return jnp.log(values)


class AcrossDevices(Reducer):
    """Reduces over the devices that each hold a part of the vocabulary."""

    def __init__(self, axis_name: Hashable) -> None:
        self.axis_name = axis_name

    def reduce(self, op: str, values: Array) -> Array:
        if op == "sum":
            return lax.psum(values, self.axis_name)
        return getattr(lax, f"p{op}")(lax.stop_gradient(values), self.axis_name)


def times(factor: Any, values: Array) -> Array:
    """A product that costs nothing where `factor` is None or a constant 1."""
    trivial = factor is None or (isinstance(factor, float) and factor == 1)
    return values if trivial else factor * values


def widen(values: Array, dtype: DTypeLike | None = None) -> Array:
    """`astype`, by default to the compute type, that gives every pass the same numbers.

    XLA may skip the rounding of a value that is widened next, and does so in only some of its uses.
    A softmax of rounded logits over the sum of unrounded ones doesn't add up to 1.
    """
    wide = values.astype(compute_type(values.dtype) if dtype is None else dtype)
    if wide.dtype.itemsize <= values.dtype.itemsize:
        return wide
    return lax.reduce_precision(wide, jnp.finfo(wide.dtype).nexp, jnp.finfo(values.dtype).nmant)


def non_negative(values: Array, error: Array | float = math.inf) -> Array:
    """0 for values that rounding, by up to `error`, has put below it. Their gradient stays."""
    is_rounded = (values < 0) & (values > -error)
    return values - lax.stop_gradient(jnp.where(is_rounded, values, 0))


def _choose(condition: Array, value: Any, otherwise: Any, dtype: DTypeLike) -> Array:
    """`jnp.where` without the 64-bit constants that x64 would bring into a kernel."""
    return jnp.where(condition, jnp.asarray(value, dtype), jnp.asarray(otherwise, dtype))


def _finite(margin: Array, limit: float | None = None) -> Array:
    """Caps a margin, so that a weight of zero cancels it."""
    return jnp.minimum(margin, limit or float(jnp.finfo(margin.dtype).max))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Softmax:
    """How logits become a distribution, and which of its optional statistics are wanted."""

    logit_scale: float = 1.0
    softcap: float | None = None
    smoothing: bool = False
    entropy: bool = False
    argmax: bool = False
    soft_labels: bool = False  # Whether the class weights are a row's own, and its target.
    inverse_temperature: Any = None  # Traced, so only on the copy that `tempered` gives a pass.

    def tempered(self, inverse_temperature: Array | None) -> "Softmax":
        return dataclasses.replace(self, inverse_temperature=inverse_temperature)

    def _shift(self, scores: Array, max_score: Array, broadcast: Any = None) -> Array:
        """−margin, of a tile given its `broadcast`, or else of one number a row."""
        broadcast = broadcast or (lambda number: number)
        shifted = scores - broadcast(max_score)
        if self.inverse_temperature is None:
            return shifted
        bounded = _choose(shifted < -MAX_MARGIN, -MAX_MARGIN, shifted, shifted.dtype)
        return bounded * broadcast(self.inverse_temperature)

    @property
    def _moments(self) -> int:
        """How many sums of `exp · margin ** k` are needed, beyond `sum_exp`."""
        return self.entropy + (self.inverse_temperature is not None)

    @property
    def gain(self) -> float:
        return self.softcap or self.logit_scale

    def score(self, logits: Array, reducer: Reducer | None = None) -> Array:
        if self.softcap is None:
            return logits
        return jnp.where(logits == -jnp.inf, logits, self.capped(logits, reducer))

    def capped(self, logits: Array, reducer: Reducer | None = None) -> Array:
        """`score`, but under a cap an absent class is -1. That is enough for `gradient`."""
        if self.softcap is None:
            return logits
        gain = self.logit_scale / self.softcap
        if reducer is None or self.softcap > MAX_FAST_SOFTCAP:
            return jnp.tanh(logits * gain)
        return reducer.fast_tanh(logits, gain)

    def stats_like(self, shape: tuple[int, ...], dtype: DTypeLike, weighted: bool) -> RowStats:
        """The shapes and dtypes of the statistics of logits of `dtype`."""
        number = jax.ShapeDtypeStruct(shape, compute_type(dtype))
        moments = ("sum_exp_margin", "sum_exp_margin2")[: self._moments]
        stats = RowStats(number, number, number, **dict.fromkeys(moments, number))
        if self.smoothing:
            sum_weight = number if weighted else None
            stats = stats._replace(count=number, sum_margin=number, sum_weight=sum_weight)
        if self.argmax:
            stats = stats._replace(max_logit=number, argmax=jax.ShapeDtypeStruct(shape, jnp.int32))
        return stats

    def update(
        self,
        reducer: Reducer,
        logits: Array,
        columns: Array | None,
        class_weights: Array | None,
        earlier: RowStats | None = None,
    ) -> RowStats:
        """The statistics of `logits` and an `earlier` part of the row, without `label_score`."""
        floor = float(jnp.finfo(logits.dtype).min) if earlier is None else earlier.max
        max_logit = reducer.reduce("max", logits)
        max_score = jnp.maximum(self.score(max_logit, reducer), floor)
        part = self.measure(reducer, logits, columns, class_weights, max_score, max_logit)
        if earlier is None:
            return part
        parts = [self._rescale(reducer, earlier, max_score), part]
        if self.argmax:
            parts = [_raise_to(x, jnp.maximum(earlier.max_logit, max_logit)) for x in parts]
        return add_up(parts)

    def measure(
        self,
        reducer: Reducer,
        logits: Array,
        columns: Array | None,
        class_weights: Array | None,
        max_score: Array,
        max_logit: Array | None,
    ) -> RowStats:
        """The statistics of `logits`, relative to a max that is given."""
        scores, dtype = self.score(logits, reducer), logits.dtype
        shifted = self._shift(scores, max_score, reducer.broadcast)
        exps = reducer.exp(shifted, self.gain)
        part = RowStats(max_score, reducer.reduce("sum", exps))
        if self.smoothing:
            present = scores != -jnp.inf
            if self.soft_labels and class_weights is not None:
                present |= class_weights > 0  # As a label on an absent class, it costs infinity.
            margins = times(class_weights, _choose(present, -shifted, 0, dtype))
            part = part._replace(
                count=reducer.reduce("sum", _choose(present, 1, 0, dtype)),
                sum_margin=reducer.reduce("sum", margins),
            )
            if class_weights is not None:
                weights = _choose(present, class_weights, 0, dtype)
                part = part._replace(sum_weight=reducer.reduce("sum", weights))
        if self._moments:
            margins = _finite(-shifted, MAX_MARGIN)
            part = part._replace(sum_exp_margin=reducer.reduce("sum", exps * margins))
            if self._moments > 1:
                part = part._replace(
                    sum_exp_margin2=reducer.reduce("sum", exps * margins * margins)
                )
        if self.argmax and max_logit is not None:
            winners = _choose(logits == reducer.broadcast(max_logit), columns, NO_COLUMN, jnp.int32)
            part = part._replace(max_logit=max_logit, argmax=reducer.reduce("min", winners))
        return part

    def merge(self, across: Reducer, part: RowStats) -> RowStats:
        """The statistics of a whole row, from the parts that `across` reduces over."""
        part = self._rescale(across, part, across.reduce("max", part.max))
        whole = part._replace(**{name: across.reduce("sum", x) for name, x in part.sums().items()})
        if not self.argmax:
            return whole
        whole = _raise_to(whole, across.reduce("max", part.max_logit))
        return whole._replace(argmax=across.reduce("min", whole.argmax))

    def _rescale(self, reducer: Reducer, part: RowStats, max_score: Array) -> RowStats:
        """The same statistics, relative to a higher max."""
        shift = self._shift(part.max, max_score)
        decay = reducer.exp(shift, self.gain)
        part = part._replace(max=max_score, sum_exp=part.sum_exp * decay)
        if self.smoothing:
            part = part._replace(sum_margin=part.sum_margin + part.total_weight * _finite(-shift))
        if self._moments:
            step, first = _finite(-shift, MAX_MARGIN), part.sum_exp_margin * decay
            part = part._replace(sum_exp_margin=first + part.sum_exp * step)
            if self._moments > 1:
                second = part.sum_exp_margin2 * decay + (first + part.sum_exp_margin) * step
                part = part._replace(sum_exp_margin2=second)
        return part

    def logsumexp(self, row: RowStats) -> Array:
        return times(self.gain, times(self.inverse_temperature, row.max)) + jnp.log(row.sum_exp)

    def row_entropy(self, row: RowStats) -> Array:
        mean_margin = times(self.gain, row.sum_exp_margin) / row.sum_exp
        return non_negative(jnp.log(row.sum_exp) + mean_margin)

    def d_inverse_temperature(self, row: RowStats, d_row: RowStats) -> Array:
        """The part of its gradient that comes through the sums."""
        total = -self.gain * row.sum_exp_margin * d_row.sum_exp
        if self.entropy:
            total += (row.sum_exp_margin - self.gain * row.sum_exp_margin2) * d_row.sum_exp_margin
        return total / self.inverse_temperature

    def gradient(
        self,
        reducer: Reducer,
        scores: Array,
        class_weights: Array | None,
        cotangent: Cotangent,
        is_label: Array | bool,
        from_capped: bool = False,
    ) -> Array:
        """The gradient of the logits that have these scores, which may come from `capped`."""
        broadcast, dtype = reducer.broadcast, scores.dtype
        shifted = self._shift(scores, cotangent.max, broadcast)
        # A score's slope is `factor · (score² − 1)`. The factor goes in once a row.
        factor = self.softcap and -self.logit_scale / self.softcap
        d_exp, d_moment = times(self.gain, cotangent.d_sum_exp), cotangent.d_sum_exp_margin

        def chained(cotangent: Array) -> Array:
            return broadcast(times(factor, times(self.inverse_temperature, cotangent)))

        result = chained(d_exp if d_moment is None else d_exp - d_moment)
        if d_moment is not None:
            result += chained(times(self.gain, d_moment)) * _finite(-shifted, MAX_MARGIN)
        result *= reducer.exp(shifted, self.gain)
        if self.smoothing:
            share = times(class_weights, broadcast(times(factor, cotangent.d_sum_margin)))
            result = jnp.where(scores != -jnp.inf, result - share, result)
        if is_label is not False:
            d_label = broadcast(times(factor, cotangent.d_label_score))
            result += d_label if is_label is True else _choose(is_label, d_label, 0, dtype)
        if self.softcap is None:
            return result
        slope = scores * scores - 1
        return result * (slope if from_capped else jnp.minimum(slope, 0))  # 0 for an absent class.


def _raise_to(part: RowStats, max_logit: Array) -> RowStats:
    """Gives a part the row's largest logit. It keeps its argmax only if it has that logit."""
    argmax = _choose(part.max_logit == max_logit, part.argmax, NO_COLUMN, jnp.int32)
    return part._replace(max_logit=max_logit, argmax=argmax)


def add_up(parts: Sequence[RowStats]) -> RowStats:
    """Joins parts of a row that are relative to the same max."""
    whole, *others = parts
    for part in others:
        whole = whole._replace(**{key: x + getattr(part, key) for key, x in whole.sums().items()})
        if part.argmax is not None:
            whole = whole._replace(argmax=jnp.minimum(whole.argmax, part.argmax))
    return whole


# The plain formulas, on `[rows, V]`. What a dropped row holds reaches no result or derivative.


def _operands(logits: Array, labels: Array, class_weights: Array | None) -> tuple[Any, ...]:
    """The widened logits, their columns, and the weights of one row or of each."""
    kept, dtype = labels[:, None] != DROPPED, compute_type(logits.dtype)
    if class_weights is not None:
        weights = widen(class_weights, dtype)
        class_weights = weights[None] if weights.ndim == 1 else jnp.where(kept, weights, 0)
    columns = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
    return jnp.where(kept, widen(logits), 0), columns, class_weights


def forward(
    logits: Array,
    labels: Array,
    class_weights: Array | None,
    inverse_temperature: Array | None,
    *,
    softmax: Softmax,
) -> RowStats:
    """The statistics of each row."""
    wide, columns, weights = _operands(logits, labels, class_weights)
    label_score = jnp.where(columns == labels[:, None], softmax.score(wide), 0).sum(axis=1)
    stats = softmax.tempered(inverse_temperature).update(Reducer(), wide, columns, weights)
    return stats._replace(label_score=label_score)


def backward(
    logits: Array,
    labels: Array,
    class_weights: Array | None,
    inverse_temperature: Array | None,
    cotangent: Cotangent,
    *,
    softmax: Softmax,
) -> Array:
    """The gradient of the logits."""
    wide, columns, weights = _operands(logits, labels, class_weights)
    softmax, is_label = softmax.tempered(inverse_temperature), columns == labels[:, None]
    gradient = softmax.gradient(Reducer(), softmax.score(wide), weights, cotangent, is_label)
    return jnp.where(labels[:, None] != DROPPED, gradient, 0).astype(logits.dtype)
