"""The divergence of a student's row from its teacher's, written once for XLA and the kernels.

With teacher p and student q, one pass over the two rows gives both normalisers and either KL. The
Jensen-Shannon divergence needs the normalisers first, and so a second pass. Scores are as in
`statistics`, and a *shift* is a score less its row's max.

Equal rows must give exactly 0. So the models' values are subtracted before they are scaled: a fused
multiply-add would round only one of two equal products.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...core.operands import compute_type
from .softmax import Reducer, Softmax, times

# An absent class's shift in a mixture. Its probability is 0, and differences stay finite.
LOWEST_SHIFT = -1e20


class Pair(NamedTuple):
    """Something that each model has."""

    student: Any
    teacher: Any


class Factors(NamedTuple):
    """The traced numbers of a row."""

    token: Any  # Of its whole loss: NaN for a label out of range.
    inverse_temperature: Any
    label: Any = None  # Of its cross-entropy, if there are labels.


class Sums(NamedTuple):
    """What the first pass finds in a row, or in part of one. Unneeded fields are None."""

    max: Any  # Each model's largest score; finite even if every class is absent.
    sum_exp: Pair  # Σ exp(gain · shift / temperature)
    sum_difference: Any  # For a KL: Σ the first distribution's exp · the shifts' difference
    label_sum_exp: Any  # The student's Σ exp(gain · shift)
    label_score: Any = None  # 0 if the label is elsewhere.


class Stats(NamedTuple):
    """A row's loss, and what its gradient needs."""

    max: Pair
    log_sum: Pair
    label_log_sum: Any
    baseline: Any  # KL(q‖m), where m is p at beta = 1. None at beta = 0.
    loss: Any


def each(function: Callable[..., Any], *pairs: Pair) -> Pair:
    return Pair(*map(function, *pairs))


def tie(equal: Array, pair: Pair) -> Pair:
    """Equal rows need equal bits, but XLA may fuse, and so round, each model's in its own way."""
    return pair._replace(teacher=jnp.where(equal, lax.stop_gradient(pair.student), pair.teacher))


def _where(condition: Array, values: Array) -> Array:
    """`values` or 0, without the 64-bit constant that x64 would bring into a kernel."""
    return jnp.where(condition, values, jnp.asarray(0, values.dtype))


def _weigh(weights: Array, values: Array) -> Array:
    """A product in which a weight of 0 cancels anything, in derivatives too."""
    return weights * _where(weights != 0, values)


@dataclasses.dataclass(frozen=True)
class Divergence:
    """KL(p‖q) at `beta` 0, KL(q‖p) at 1, and the generalised Jensen-Shannon divergence between."""

    beta: float
    softmax: Pair

    @property
    def has_mixture(self) -> bool:
        return 0 < self.beta < 1

    def sums_like(self, logits: Array, factors: Factors) -> Sums:
        """The shapes and dtypes of the sums of `[rows, V]`."""
        number = jax.ShapeDtypeStruct(logits.shape[:1], compute_type(logits.dtype))
        pair, label = Pair(number, number), None if factors.label is None else number
        return Sums(pair, pair, None if self.has_mixture else number, label, label)

    def stats_like(self, logits: Array, factors: Factors) -> Stats:
        pair, _, _, label, _ = self.sums_like(logits, factors)
        return Stats(pair, pair, label, pair.student if self.beta else None, pair.student)

    def update(
        self, reducer: Reducer, logits: Pair, factors: Factors, earlier: Sums | None = None
    ) -> Sums:
        """The sums of `logits` and an `earlier` part of the row, without `label_score`."""
        maxes = self.max_scores(reducer, logits, None if earlier is None else earlier.max)
        sums = self.measure(reducer, logits, factors, maxes)
        if earlier is not None:
            sums = jax.tree.map(jnp.add, sums, self._rescale(reducer, earlier, factors, maxes))
        return sums._replace(max=maxes)

    def max_scores(self, reducer: Reducer, logits: Pair, earlier: Pair | None = None) -> Pair:
        lowest = float(jnp.finfo(logits.student.dtype).min)
        maxes = self._scores(reducer, each(lambda x: reducer.reduce("max", x), logits))
        return each(jnp.maximum, maxes, earlier or Pair(lowest, lowest))

    def measure(self, reducer: Reducer, logits: Pair, factors: Factors, maxes: Pair) -> Sums:
        """The fields that add up, relative to maxes that are given."""
        shifts = self._shifts(reducer, self._scores(reducer, logits), maxes)
        exps = self._exps(reducer, shifts, reducer.broadcast(factors.inverse_temperature))
        terms = Sums(None, exps, None, None)
        if not self.has_mixture:
            weighted = _weigh(self._first(exps), self._difference(shifts))
            terms = terms._replace(sum_difference=weighted)
        if factors.label is not None:
            terms = terms._replace(label_sum_exp=reducer.exp(shifts.student, self._gain))
        return jax.tree.map(lambda x: reducer.reduce("sum", x), terms)

    def merge(self, across: Reducer, part: Sums, factors: Factors) -> Sums:
        """The sums of a whole row, from the parts that `across` reduces over."""
        maxes = each(lambda x: across.reduce("max", x), part.max)
        part = self._rescale(across, part, factors, maxes)
        return jax.tree.map(lambda x: across.reduce("sum", x), part)._replace(max=maxes)

    def _rescale(self, reducer: Reducer, part: Sums, factors: Factors, maxes: Pair) -> Sums:
        """The fields that add up, relative to higher maxes."""
        shifts = each(jnp.subtract, part.max, maxes)
        decays = self._exps(reducer, shifts, factors.inverse_temperature)
        part = part._replace(max=None, sum_exp=each(jnp.multiply, part.sum_exp, decays))
        if part.sum_difference is not None:
            moved = _weigh(self._first(part.sum_exp), self._difference(shifts))
            decayed = _weigh(self._first(decays), part.sum_difference)
            part = part._replace(sum_difference=decayed + moved)
        if part.label_sum_exp is not None:
            decay = reducer.exp(shifts.student, self._gain)
            part = part._replace(label_sum_exp=part.label_sum_exp * decay)
        return part

    def normalise(self, row: Sums, log_sum: Pair, factors: Factors) -> Stats:
        """The statistics of a whole row. With a mixture, `add_mixture` completes them."""
        loss = None
        if not self.has_mixture:
            mean_difference = row.sum_difference / self._first(row.sum_exp)
            loss = mean_difference * times(self._gain, factors.inverse_temperature)
            loss += log_sum.student - log_sum.teacher
            loss = 0 - loss if self.beta else loss  # Negation would give -0.
        stats = Stats(row.max, log_sum, None, loss if self.beta else None, loss)
        if factors.label is None:
            return stats
        label_log_sum = jnp.log(row.label_sum_exp)
        margin = times(self._gain, row.max.student - row.label_score)
        term = _weigh(factors.label, label_log_sum + margin)
        return stats._replace(label_log_sum=label_log_sum, loss=_plus(loss, term))

    def mixture_terms(self, reducer: Reducer, logits: Pair, factors: Factors, row: Stats) -> Pair:
        """The second pass: KL(q‖m) and KL(p‖m), summed over these classes."""
        shifts = self._shifts(reducer, self._scores(reducer, logits), row.max)
        probabilities = self._probabilities(reducer, shifts, factors, row)
        log_ratios = self._against_mixture(reducer, shifts, factors, row)
        return each(lambda x, y: reducer.reduce("sum", x * y), probabilities, log_ratios)

    def add_mixture(self, row: Stats, kl: Pair) -> Stats:
        divergence = self.beta * kl.teacher + (1 - self.beta) * kl.student
        return row._replace(baseline=kl.student, loss=_plus(row.loss, divergence))

    def gradient(
        self, reducer: Reducer, logits: Pair, is_label: Any, factors: Factors, row: Stats
    ) -> Array:
        """The gradient of `factors.token` times the row's loss, for the student's logits."""
        broadcast, scores = reducer.broadcast, self._scores(reducer, logits)
        shifts = self._shifts(reducer, scores, row.max)
        q, p = self._probabilities(reducer, shifts, factors, row)
        scale = factors.token * factors.inverse_temperature
        if self.has_mixture:
            log_ratio = self._against_mixture(reducer, shifts, factors, row).student
            result, scale = q * (log_ratio - broadcast(row.baseline)), scale * (1 - self.beta)
        elif self.beta:
            log_ratio = -self._log_ratio(reducer, shifts, factors, row)
            result = _weigh(q, log_ratio - broadcast(row.baseline))
        else:
            result = q - p
        result *= broadcast(scale)
        if factors.label is not None:
            log_q = times(self._gain, shifts.student) - broadcast(row.label_log_sum)  # Untempered.
            q, weight = reducer.exp(log_q, 1.0), broadcast(factors.token * factors.label)
            result += jnp.where(is_label, q - 1, q) * weight
        if self.softmax.student.softcap is None:
            return result
        capped = jnp.maximum(scores.student, -1)  # An absent class has no slope.
        return result * (1 - capped * capped)

    @property
    def _gain(self) -> float:
        return self.softmax.student.gain

    def _first(self, pair: Pair) -> Array:
        """That of the distribution over which a KL is a mean."""
        return pair.student if self.beta else pair.teacher

    def _scores(self, reducer: Reducer, logits: Pair) -> Pair:
        return each(Softmax.score, self.softmax, logits, Pair(reducer, reducer))

    def _shifts(self, reducer: Reducer, scores: Pair, maxes: Pair) -> Pair:
        return each(lambda x, max_score: x - reducer.broadcast(max_score), scores, maxes)

    def _difference(self, shifts: Pair) -> Array:
        """The teacher's shift less the student's, in units of the student's scores."""
        return times(self.softmax.teacher.gain / self._gain, shifts.teacher) - shifts.student

    def _exps(self, reducer: Reducer, shifts: Pair, inverse_temperature: Array) -> Pair:
        def exp(softmax: Softmax, shift: Array) -> Array:
            return reducer.exp(shift * inverse_temperature, softmax.gain)

        return each(exp, self.softmax, shifts)

    def _probabilities(self, reducer: Reducer, shifts: Pair, factors: Factors, row: Stats) -> Pair:
        def probability(softmax: Softmax, shift: Array, log_sum: Array) -> Array:
            rate = reducer.broadcast(times(softmax.gain, factors.inverse_temperature))
            return reducer.exp(shift * rate - reducer.broadcast(log_sum), 1.0)

        return each(probability, self.softmax, shifts, row.log_sum)

    def _log_ratio(self, reducer: Reducer, shifts: Pair, factors: Factors, row: Stats) -> Array:
        """log p − log q"""
        rate = reducer.broadcast(times(self._gain, factors.inverse_temperature))
        offset = reducer.broadcast(row.log_sum.student - row.log_sum.teacher)
        return self._difference(shifts) * rate + offset

    def _against_mixture(
        self, reducer: Reducer, shifts: Pair, factors: Factors, row: Stats
    ) -> Pair:
        """log(q / m) and log(p / m), from m's ratio to the larger of the two."""
        shifts = each(lambda x: jnp.maximum(x, LOWEST_SHIFT), shifts)
        r = self._log_ratio(reducer, shifts, factors, row)
        # Not `abs` or `maximum`: at r = 0, derivatives must all come from one side.
        is_teachers = r > 0
        ratio = reducer.exp(jnp.where(is_teachers, -r, r), 1.0)
        q_share, p_share = self._shares(r.dtype)
        mixture = jnp.where(is_teachers, p_share + q_share * ratio, q_share + p_share * ratio)
        of_larger = -reducer.fast_log(mixture)
        return Pair(of_larger - _where(is_teachers, r), of_larger + _where(r <= 0, r))

    def _shares(self, dtype: Any) -> Pair:
        """1 − beta and beta, rounded so that in `dtype` they add up to exactly 1."""
        less = float(dtype.type(min(self.beta, 1 - self.beta)))
        return Pair(1 - less, less) if self.beta < 0.5 else Pair(less, 1 - less)


def _plus(total: Array | None, term: Array) -> Array:
    return term if total is None else total + term
