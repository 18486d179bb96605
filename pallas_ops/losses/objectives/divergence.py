"""The divergence of a student's row from its teacher's, written once for XLA and the kernels.

With teacher p and student q, one pass of the online softmax over both rows, with one more sum,
gives either KL. The Jensen-Shannon divergence needs the normalisers first, and so a second pass.

Equal rows must give exactly 0. So the models' values are subtracted before they are scaled: a fused
multiply-add would round only one of two equal terms.
"""

import dataclasses
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ...core.reducer import Reducer, times
from .softmax import RowStats, Softmax, given, where
from .targets import Targets

T = TypeVar("T")

# An absent class's shifted logit in a mixture. Its probability is 0, and differences stay finite.
ABSENT = -1e20


class Pair(NamedTuple, Generic[T]):
    """Something that each model has."""

    student: T
    teacher: T


class Sums(NamedTuple):
    """What the first pass finds in a row, or in part of one."""

    rows: Pair[RowStats]
    difference: Array | None  # For KL(a‖b): Σ a's exp · the difference of the shifted logits.

    def with_label(self, logit: Array | None) -> "Sums":
        student = self.rows.student._replace(label_logit=logit)
        return self._replace(rows=self.rows._replace(student=student))


class Stats(NamedTuple):
    """A row's loss, and what its gradient needs."""

    max: Pair[Array]
    log_sum: Pair[Array]
    label_log_sum: Array | None  # The student's at temperature 1.
    baseline: Array | None  # KL(q‖m), where m is p at beta = 1. None at beta = 0.
    loss: Array | None


def each(function: Callable[..., T], *pairs: tuple[object, object]) -> Pair[T]:
    return Pair(*map(function, *pairs))


def tie(equal: Array, pair: Pair[Array]) -> Pair[Array]:
    """Equal rows need equal bits, but XLA may fuse, and so round, each model's in its own way."""
    return pair._replace(teacher=jnp.where(equal, lax.stop_gradient(pair.student), pair.teacher))


def _weigh(weights: Array, values: Array) -> Array:
    """`weights * values`, where a weight of 0 cancels anything, in derivatives too."""
    return weights * where(weights != 0, values, 0, values.dtype)


@dataclasses.dataclass(frozen=True)
class Divergence:
    """KL(p‖q) at `beta` 0, KL(q‖p) at 1, and the generalised Jensen-Shannon divergence between."""

    beta: float
    softmax: Pair[Softmax]

    def tempered(self, inverse_temperature: Array | None) -> "Divergence":
        return Divergence(self.beta, each(lambda x: x.tempered(inverse_temperature), self.softmax))

    @property
    def has_mixture(self) -> bool:
        return 0 < self.beta < 1

    @property
    def has_labels(self) -> bool:
        return self.softmax.student.untempered

    # The first pass. Its compiler shares the exponentials of `difference` with the softmax.

    def empty(self, full: Callable[[float, DTypeLike], Array], dtype: DTypeLike) -> Sums:
        rows = each(lambda x: x.empty(full, dtype), self.softmax)
        return Sums(rows, None if self.has_mixture else rows.student.sum_exp)

    def update(self, reducer: Reducer, logits: Pair[Array], earlier: Sums | None = None) -> Sums:
        """The sums of `logits` and an `earlier` part of the row, without the label's logit."""
        before = (None, None) if earlier is None else earlier.rows
        rows = each(lambda s, x, part: s.update(reducer, x, part), self.softmax, logits, before)
        difference = self.sum_difference(reducer, logits, each(lambda x: x.max, rows))
        if earlier is None or difference is None:
            return Sums(rows, difference)
        return Sums(rows, difference + self._rescaled(reducer, earlier, rows))

    def merge(self, across: Reducer, part: Sums) -> Sums:
        """The sums of a whole row, from the parts that `across` reduces over."""
        rows = each(lambda softmax, x: softmax.merge(across, x), self.softmax, part.rows)
        if self.has_mixture:
            return Sums(rows, None)
        return Sums(rows, across.reduce("sum", self._rescaled(across, part, rows)))

    def sum_difference(
        self, reducer: Reducer, logits: Pair[Array], maxes: Pair[Array]
    ) -> Array | None:
        if self.has_mixture:
            return None
        shifted, softmax = self._shifted(reducer, logits, maxes), self._first(self.softmax)
        exps = reducer.exp(softmax.temper(self._first(shifted), reducer), softmax.scale)
        return reducer.reduce("sum", _weigh(exps, self._difference(shifted)))

    def _rescaled(self, reducer: Reducer, part: Sums, rows: Pair[RowStats]) -> Array:
        """A part's `difference`, relative to the higher maxes of `rows`."""
        steps = each(lambda old, new: old.max - new.max, part.rows, rows)
        softmax = self._first(self.softmax)
        decay = reducer.exp(softmax.temper(self._first(steps)), softmax.scale)
        moved = _weigh(self._first(part.rows).sum_exp * decay, self._difference(steps))
        return _weigh(decay, given(part.difference)) + moved

    def tied(self, sums: Sums, equal: Array) -> Sums:
        """`sums`, with one normaliser for both models in the rows where their logits are equal."""
        student, teacher = self.softmax
        if (student.logit_scale, student.softcap) != (teacher.logit_scale, teacher.softcap):
            return sums
        tied = tie(equal, each(lambda x: x.sum_exp, sums.rows))
        return sums._replace(rows=each(lambda x, total: x._replace(sum_exp=total), sums.rows, tied))

    def normalise(self, sums: Sums, log_sum: Pair[Array], targets: Targets) -> Stats:
        """The statistics of a whole row. With a mixture, `add_mixture` completes them."""
        softmax, student, loss = self.softmax.student, sums.rows.student, None
        if sums.difference is not None:
            loss = times(self._rate(softmax), sums.difference / self._first(sums.rows).sum_exp)
            loss += log_sum.student - log_sum.teacher
            loss = 0 - loss if self.beta else loss  # Negation would give -0.
        maxes = each(lambda x: x.max, sums.rows)
        stats = Stats(maxes, log_sum, None, loss if self.beta else None, loss)
        if student.label_logit is None:
            return stats
        label_log_sum = jnp.log(given(student.sum_exp_untempered))
        label_loss = label_log_sum + times(softmax.scale, student.max - student.label_logit)
        if targets.label_weights is not None:
            label_loss = _weigh(targets.label_weights, label_loss)
        return stats._replace(label_log_sum=label_log_sum, loss=_plus(loss, label_loss))

    # The second pass.

    def mixture_terms(self, reducer: Reducer, logits: Pair[Array], row: Stats) -> Pair[Array]:
        """KL(q‖m) and KL(p‖m), summed over these classes."""
        shifted = self._shifted(reducer, logits, row.max)
        probabilities = self._probabilities(reducer, shifted, row)
        log_ratios = self._against_mixture(reducer, shifted, row)
        return each(lambda x, y: reducer.reduce("sum", x * y), probabilities, log_ratios)

    def add_mixture(self, row: Stats, kl: Pair[Array]) -> Stats:
        divergence = self.beta * kl.teacher + (1 - self.beta) * kl.student
        return row._replace(baseline=kl.student, loss=_plus(row.loss, divergence))

    # The backward pass.

    def gradient(
        self,
        reducer: Reducer,
        logits: Pair[Array],
        is_label: Array | None,
        targets: Targets,
        row: Stats,
    ) -> Array:
        """The gradient of the row's loss times its weight, for the student's logits."""
        broadcast, softmax = reducer.broadcast, self.softmax.student
        weight = times(softmax.logit_scale, given(targets.weights))
        capped = each(lambda softmax, x: softmax.cap(x, reducer), self.softmax, logits)
        shifted = each(lambda x, row_max: x - broadcast(row_max), capped, row.max)
        q, p = self._probabilities(reducer, shifted, row)
        scale = times(softmax.inverse_temperature, weight)
        if row.baseline is None:
            result = q - p
        elif self.has_mixture:
            log_ratio = self._against_mixture(reducer, shifted, row).student
            result, scale = q * (log_ratio - broadcast(row.baseline)), scale * (1 - self.beta)
        else:
            result = _weigh(q, -self._log_ratio(reducer, shifted, row) - broadcast(row.baseline))
        result *= broadcast(scale)
        if row.label_log_sum is not None:
            q = reducer.exp(times(softmax.scale, shifted.student) - broadcast(row.label_log_sum))
            weight = times(targets.label_weights, weight)
            result += jnp.where(given(is_label), q - 1, q) * broadcast(weight)
        if softmax.softcap is None:
            return result
        tanh = jnp.maximum(capped.student, -1)  # An absent class has no slope.
        return result * (1 - tanh * tanh)

    def _first(self, pair: Pair[T]) -> T:
        """That of the distribution over which a KL is a mean."""
        return pair.student if self.beta else pair.teacher

    def _shifted(self, reducer: Reducer, logits: Pair[Array], maxes: Pair[Array]) -> Pair[Array]:
        def shifted(softmax: Softmax, logits: Array, row_max: Array) -> Array:
            return softmax.cap(logits, reducer) - reducer.broadcast(row_max)

        return each(shifted, self.softmax, logits, maxes)

    def _difference(self, shifted: Pair[Array]) -> Array:
        """The teacher's less the student's, in units of the student's scale."""
        student, teacher = self.softmax
        return times(teacher.scale / student.scale, shifted.teacher) - shifted.student

    @staticmethod
    def _rate(softmax: Softmax, tile: Reducer | None = None) -> Array | float:
        """`scale / temperature`, for the columns of a `tile`, or else for one number a row."""
        if softmax.inverse_temperature is None:
            return softmax.scale
        rate = times(softmax.scale, softmax.inverse_temperature)
        return rate if tile is None else tile.broadcast(rate)

    def _probabilities(self, reducer: Reducer, shifted: Pair[Array], row: Stats) -> Pair[Array]:
        def probability(softmax: Softmax, shifted: Array, log_sum: Array) -> Array:
            scaled = times(self._rate(softmax, reducer), shifted)
            return reducer.exp(scaled - reducer.broadcast(log_sum))

        return each(probability, self.softmax, shifted, row.log_sum)

    def _log_ratio(self, reducer: Reducer, shifted: Pair[Array], row: Stats) -> Array:
        """log p − log q"""
        offset = reducer.broadcast(row.log_sum.student - row.log_sum.teacher)
        return times(self._rate(self.softmax.student, reducer), self._difference(shifted)) + offset

    def _against_mixture(self, reducer: Reducer, shifted: Pair[Array], row: Stats) -> Pair[Array]:
        """log(q / m) and log(p / m), from m's ratio to the larger of the two."""
        r = self._log_ratio(reducer, each(lambda x: jnp.maximum(x, ABSENT), shifted), row)
        # Not `abs` or `maximum`: at r = 0, derivatives must all come from one side.
        is_teachers = r > 0
        ratio = reducer.exp(jnp.where(is_teachers, -r, r))
        q_share, p_share = self._shares(r.dtype)
        mixture = jnp.where(is_teachers, p_share + q_share * ratio, q_share + p_share * ratio)
        of_larger = -reducer.fast_log(mixture)
        above, below = where(is_teachers, r, 0, r.dtype), where(r <= 0, r, 0, r.dtype)
        return Pair(of_larger - above, of_larger + below)

    def _shares(self, dtype: np.dtype) -> Pair[float]:
        """1 − beta and beta, rounded so that in `dtype` they add up to exactly 1."""
        less = float(dtype.type(min(self.beta, 1 - self.beta)))
        return Pair(1 - less, less) if self.beta < 0.5 else Pair(less, 1 - less)


def _plus(total: Array | None, term: Array) -> Array:
    return term if total is None else total + term
