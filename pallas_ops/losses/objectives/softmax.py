"""The online softmax, written once for every loss, and for the reference, XLA and the kernels.

A row of logits comes down to a few statistics, from which its loss follows. Those of parts of a row
merge, whether the parts are tiles, threads or devices. The logits' gradient is one more elementwise
pass, given the cotangents of the statistics.

The distribution is `softmax(scale · capped / temperature)`, where `capped` is a logit after the
soft cap's `tanh`. Sums are over `shifted = capped − max`, so that huge logits lose no precision.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ...core.operands import compute_type
from ...core.reducer import Reducer, times
from .targets import DROPPED, Targets

NO_COLUMN = 2**31 - 1
LOWEST_SHIFTED = -1e15  # Its exponential is 0, and its square is finite.
# The cap multiplies the error of `fast_tanh`. Up to this one, that stays below 1e-5 in a logit.
MAX_FAST_SOFTCAP = 50


class RowStats(NamedTuple):
    """The statistics of a row, or of part of one. Those that aren't asked for are None.

    Below, `t = shifted / temperature`, and `exp = exp(scale · t)`.
    """

    max: Array  # The largest capped logit, or one near it; finite even if every class is absent.
    sum_exp: Array  # Σ exp
    label_logit: Array | None = None  # Capped. 0 if the label is elsewhere.
    # For label smoothing, over the classes that are present:
    present: Array | None = None  # Σ 1
    sum_weight: Array | None = None  # Σ w, given class weights.
    sum_shifted: Array | None = None  # Σ w · shifted
    # For the entropy, and the temperature's gradient:
    moment1: Array | None = None  # Σ exp · t
    moment2: Array | None = None  # Σ exp · t²
    sum_exp_untempered: Array | None = None  # `sum_exp` at temperature 1.
    # For the argmax:
    max_logit: Array | None = None  # Before `tanh`, which could round it into a tie.
    argmax: Array | None = None

    def sums(self) -> dict[str, Array]:
        """The fields that add up over the parts of a row."""
        others = "max", "max_logit", "argmax"
        return {key: x for key, x in self._asdict().items() if x is not None and key not in others}

    @property
    def total_weight(self) -> Array:
        return given(self.present if self.sum_weight is None else self.sum_weight)


class Cotangent(NamedTuple):
    """The cotangents of a row's statistics, and the two of their values that the gradient needs."""

    max: Array
    label_logit: Array
    d_sum_exp: Array
    d_label_logit: Array
    d_sum_shifted: Array | None
    d_moment1: Array | None


def given(value: Array | None) -> Array:
    """An optional statistic that is known to have been asked for."""
    assert value is not None
    return value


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


def where(condition: Array, value: ArrayLike, otherwise: ArrayLike, dtype: DTypeLike) -> Array:
    """`jnp.where` without the 64-bit constants that x64 would bring into a kernel."""
    return jnp.where(condition, jnp.asarray(value, dtype), jnp.asarray(otherwise, dtype))


def _finite(values: Array, lowest: float | None = None) -> Array:
    """Raises -inf to a number, so that a weight of zero cancels it."""
    return jnp.maximum(values, lowest or float(jnp.finfo(values.dtype).min))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Softmax:
    """How logits become a distribution, and which of its optional statistics are wanted."""

    logit_scale: float = 1.0
    softcap: float | None = None
    smoothing: bool = False
    entropy: bool = False
    argmax: bool = False
    untempered: bool = False
    soft_labels: bool = False  # Whether the class weights are a row's own, and its target.
    temperature_gradient: bool = True
    inverse_temperature: Array | None = None  # Traced, so only on the copy that `tempered` makes.

    def tempered(self, inverse_temperature: Array | None) -> "Softmax":
        return dataclasses.replace(self, inverse_temperature=inverse_temperature)

    @property
    def scale(self) -> float:
        return self.softcap or self.logit_scale

    @property
    def _moments(self) -> int:
        return self.entropy + (self.temperature_gradient and self.inverse_temperature is not None)

    def cap(self, logits: Array, reducer: Reducer | None = None) -> Array:
        """An absent class stays at -inf."""
        if self.softcap is None:
            return logits
        return jnp.where(logits == -jnp.inf, logits, self.tanh(logits, reducer))

    def tanh(self, logits: Array, reducer: Reducer | None = None) -> Array:
        """`cap`, but under a cap an absent class is -1. That is enough for `gradient`."""
        if self.softcap is None:
            return logits
        if reducer is None or self.softcap > MAX_FAST_SOFTCAP:
            reducer = Reducer()
        return reducer.fast_tanh(logits, self.logit_scale / self.softcap)

    def temper(self, shifted: Array, tile: Reducer | None = None) -> Array:
        """`shifted / temperature`, for the columns of a `tile`, or else for one number a row."""
        if (inverse := self.inverse_temperature) is None:
            return shifted
        if self.temperature_gradient:  # That would be 0 · inf at an absent class.
            shifted = where(shifted < LOWEST_SHIFTED, LOWEST_SHIFTED, shifted, shifted.dtype)
        return shifted * (inverse if tile is None else tile.broadcast(inverse))

    # The forward pass.

    def empty(
        self, full: Callable[[float, DTypeLike], Array], dtype: DTypeLike, weighted: bool = False
    ) -> RowStats:
        """The statistics of no logits of `dtype`, from `full(value, dtype)`, without a label's."""
        dtype = compute_type(dtype)
        zero = full(0, dtype)
        return RowStats(
            max=full(float(jnp.finfo(dtype).min), dtype),
            sum_exp=zero,
            present=zero if self.smoothing else None,
            sum_weight=zero if self.smoothing and weighted else None,
            sum_shifted=zero if self.smoothing else None,
            moment1=zero if self._moments > 0 else None,
            moment2=zero if self._moments > 1 else None,
            sum_exp_untempered=zero if self.untempered else None,
            max_logit=full(-math.inf, dtype) if self.argmax else None,
            argmax=full(NO_COLUMN, jnp.int32) if self.argmax else None,
        )

    def stats_like(self, logits: Array, targets: Targets) -> RowStats:
        """Arrays with the shapes and dtypes of the statistics of `[rows, V]`."""
        full = functools.partial(jnp.full, logits.shape[:1])
        weighted = targets.class_weights is not None
        empty = self.tempered(targets.inverse_temperature).empty(full, logits.dtype, weighted)
        return empty._replace(label_logit=empty.sum_exp)

    def update(
        self,
        reducer: Reducer,
        logits: Array,
        earlier: RowStats | None = None,
        columns: Array | None = None,
        class_weights: Array | None = None,
    ) -> RowStats:
        """The statistics of `logits` and an `earlier` part of the row, without a label's."""
        floor = float(jnp.finfo(logits.dtype).min) if earlier is None else earlier.max
        max_logit = reducer.reduce("max", logits)
        new_max = jnp.maximum(self.cap(max_logit, reducer), floor)
        part = self.measure(reducer, logits, new_max, max_logit, columns, class_weights)
        if earlier is None:
            return part
        parts = [self._rescale(reducer, earlier, new_max), part]
        if earlier.max_logit is not None:
            parts = [_raise_to(x, jnp.maximum(earlier.max_logit, max_logit)) for x in parts]
        return add_up(parts)

    def measure(
        self,
        reducer: Reducer,
        logits: Array,
        row_max: Array,
        max_logit: Array | None = None,
        columns: Array | None = None,
        class_weights: Array | None = None,
    ) -> RowStats:
        """The statistics of `logits`, relative to a max that is given."""
        capped, dtype = self.cap(logits, reducer), logits.dtype
        shifted = capped - reducer.broadcast(row_max)
        tempered = self.temper(shifted, reducer)
        terms = {"sum_exp": (exps := reducer.exp(tempered, self.scale))}
        if self.smoothing:
            present = capped != -jnp.inf
            if self.soft_labels and class_weights is not None:
                present |= class_weights > 0  # As a label on an absent class, it costs infinity.
            terms["present"] = where(present, 1, 0, dtype)
            terms["sum_shifted"] = times(class_weights, where(present, shifted, 0, dtype))
            if class_weights is not None:
                terms["sum_weight"] = where(present, class_weights, 0, dtype)
        if self._moments:
            tempered = _finite(tempered, LOWEST_SHIFTED)
            terms["moment1"] = exps * tempered
            if self._moments > 1:
                terms["moment2"] = terms["moment1"] * tempered
        if self.untempered:
            terms["sum_exp_untempered"] = reducer.exp(shifted, self.scale)
        part = RowStats(row_max, **{name: reducer.reduce("sum", x) for name, x in terms.items()})
        if not self.argmax:
            return part
        is_max = logits == reducer.broadcast(given(max_logit))
        winners = where(is_max, given(columns), NO_COLUMN, jnp.int32)
        return part._replace(max_logit=max_logit, argmax=reducer.reduce("min", winners))

    def merge(self, across: Reducer, part: RowStats) -> RowStats:
        """The statistics of a whole row, from the parts that `across` reduces over."""
        part = self._rescale(across, part, across.reduce("max", part.max))
        whole = part._replace(**{name: across.reduce("sum", x) for name, x in part.sums().items()})
        if part.max_logit is None:
            return whole
        whole = _raise_to(whole, across.reduce("max", part.max_logit))
        return whole._replace(argmax=across.reduce("min", given(whole.argmax)))

    def _rescale(self, reducer: Reducer, part: RowStats, new_max: Array) -> RowStats:
        """The same statistics, relative to a higher max."""
        step = part.max - new_max
        tempered = self.temper(step)
        decay = reducer.exp(tempered, self.scale)
        part = part._replace(max=new_max, sum_exp=part.sum_exp * decay)
        if part.sum_shifted is not None:
            part = part._replace(sum_shifted=part.sum_shifted + part.total_weight * _finite(step))
        if part.moment1 is not None:
            tempered, decayed = _finite(tempered, LOWEST_SHIFTED), part.moment1 * decay
            part = part._replace(moment1=(moment1 := decayed + part.sum_exp * tempered))
            if part.moment2 is not None:
                part = part._replace(moment2=part.moment2 * decay + (decayed + moment1) * tempered)
        if part.sum_exp_untempered is not None:
            decay = reducer.exp(step, self.scale)
            part = part._replace(sum_exp_untempered=part.sum_exp_untempered * decay)
        return part

    # What follows from the statistics of a whole row. JAX can differentiate these.

    def scaled(self, shifted: Array) -> Array:
        """`scale · shifted / temperature`. A -inf is kept from the temperature's gradient."""
        if (inverse := self.inverse_temperature) is not None:
            absent = shifted == -jnp.inf
            fixed = shifted * lax.stop_gradient(inverse)
            shifted = jnp.where(absent, fixed, jnp.where(absent, 0, shifted) * inverse)
        return times(self.scale, shifted)

    def label_loss(self, row: RowStats) -> Array:
        """Minus the label's log-probability."""
        return non_negative(jnp.log(row.sum_exp) - self.scaled(given(row.label_logit) - row.max))

    def logsumexp(self, row: RowStats) -> Array:
        return times(self.scale, times(self.inverse_temperature, row.max)) + jnp.log(row.sum_exp)

    def row_entropy(self, row: RowStats) -> Array:
        mean = times(self.scale, given(row.moment1)) / row.sum_exp
        return non_negative(jnp.log(row.sum_exp) - mean)

    # The backward pass.

    def d_inverse_temperature(self, row: RowStats, d_row: RowStats) -> Array:
        """The part of its gradient that comes through the sums."""
        moment1 = given(row.moment1)
        total = self.scale * moment1 * d_row.sum_exp
        if self.entropy:
            total += (moment1 + self.scale * given(row.moment2)) * given(d_row.moment1)
        return total / given(self.inverse_temperature)

    def cotangent(self, row: RowStats, d_row: RowStats) -> Cotangent:
        label, d_label = given(row.label_logit), given(d_row.label_logit)
        d_moment1 = d_row.moment1 if self.entropy else None  # No value reads a temperature's.
        return Cotangent(row.max, label, d_row.sum_exp, d_label, d_row.sum_shifted, d_moment1)

    def gradient(
        self,
        reducer: Reducer,
        capped: Array,
        class_weights: Array | None,
        d: Cotangent,
        is_label: Array | bool,
        from_tanh: bool = False,
    ) -> Array:
        """The gradient of the logits, given their `cap`, or with `from_tanh` their `tanh`."""
        broadcast = reducer.broadcast
        tempered = self.temper(capped - broadcast(d.max), reducer)
        # The cap's slope is `factor · (capped² − 1)`. The factor goes in once a row.
        factor = self.softcap and -self.logit_scale / self.softcap

        def chained(cotangent: Array) -> Array:
            return broadcast(times(factor, times(self.inverse_temperature, cotangent)))

        d_exp = times(self.scale, d.d_sum_exp)
        result = chained(d_exp if d.d_moment1 is None else d_exp + d.d_moment1)
        if d.d_moment1 is not None:
            result += chained(times(self.scale, d.d_moment1)) * _finite(tempered, LOWEST_SHIFTED)
        result *= reducer.exp(tempered, self.scale)
        if d.d_sum_shifted is not None:
            share = times(class_weights, broadcast(times(factor, d.d_sum_shifted)))
            result = jnp.where(capped != -jnp.inf, result + share, result)
        if is_label is not False:
            d_label = broadcast(times(factor, d.d_label_logit))
            result += d_label if is_label is True else where(is_label, d_label, 0, capped.dtype)
        if self.softcap is None:
            return result
        slope = capped * capped - 1
        return result * (slope if from_tanh else jnp.minimum(slope, 0))  # 0 for an absent class.


def _raise_to(part: RowStats, max_logit: Array) -> RowStats:
    """Gives a part the row's largest logit. It keeps its argmax only if it has that logit."""
    argmax = where(given(part.max_logit) == max_logit, given(part.argmax), NO_COLUMN, jnp.int32)
    return part._replace(max_logit=max_logit, argmax=argmax)


def add_up(parts: Sequence[RowStats]) -> RowStats:
    """Joins parts of a row that are relative to the same max."""
    whole, *others = parts
    for part in others:
        whole = whole._replace(**{key: x + getattr(part, key) for key, x in whole.sums().items()})
        if part.argmax is not None:
            whole = whole._replace(argmax=jnp.minimum(given(whole.argmax), part.argmax))
    return whole


# The reference formulas, on `[rows, V]`. What a dropped row holds reaches no result or derivative.


def _operands(logits: Array, targets: Targets) -> tuple[Array, Array, Array | None]:
    """The widened logits, their columns, and the class weights of one row or of each."""
    kept, weights = targets.labels[:, None] != DROPPED, targets.class_weights
    if weights is not None:
        weights = widen(weights, compute_type(logits.dtype))
        weights = weights[None] if weights.ndim == 1 else jnp.where(kept, weights, 0)
    columns = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
    return jnp.where(kept, widen(logits), 0), columns, weights


def forward(logits: Array, targets: Targets, *, softmax: Softmax) -> RowStats:
    wide, columns, weights = _operands(logits, targets)
    softmax = softmax.tempered(targets.inverse_temperature)
    label_logit = jnp.where(columns == targets.labels[:, None], softmax.cap(wide), 0).sum(axis=1)
    return softmax.update(Reducer(), wide, None, columns, weights)._replace(label_logit=label_logit)


def backward(logits: Array, targets: Targets, d: Cotangent, *, softmax: Softmax) -> Array:
    wide, columns, weights = _operands(logits, targets)
    softmax, labels = softmax.tempered(targets.inverse_temperature), targets.labels[:, None]
    gradient = softmax.gradient(Reducer(), softmax.cap(wide), weights, d, columns == labels)
    return jnp.where(labels != DROPPED, gradient, 0).astype(logits.dtype)
