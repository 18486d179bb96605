"""Cross-entropy in plain XLA, shaped on a CPU into two parallel passes with small temporaries.

XLA's CPU backend stores the whole input of a reduction, and runs a loop over blocks of rows on one
thread. So the first pass adds up a few strips of columns elementwise, in one fusion, and reduces
only their sum. The second is one fusion in place.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from .. import softmax_rows
from ..softmax_rows import DROPPED, Along, Formula, Pullback, Seed, Summary

STRIPS = 12  # From 16 on, XLA stops fusing the conversion of a half type into each strip.
MIN_VOCAB = 256  # Shorter strips don't fill the vector units.
SAMPLED_COLUMNS = 32
MAX_TOTAL = 2.0**60  # Leaves room to divide the smallest cotangents by it.

# 2 ** x on [-0.5, 0.5], highest power first: the minimax fit, to 9e-8, that is exact at 0.
_EXP2 = (1.3264729e-3, 9.6715126e-3, 5.5507337e-2, 0.24022242, 0.69314698, 1.0)


class _Elementwise(Along):
    """Leaves the reduction for later."""

    def reduce(self, op: str, values: Array) -> Array:
        return values

    def exp(self, values: Array, gain: float) -> Array:
        """In two thirds of the time of `jnp.exp`, which bounds both passes. Flushes subnormals."""
        if values.dtype != jnp.float32:
            return super().exp(values, gain)
        power = values * (gain * math.log2(math.e))
        power = jnp.where(power < -127, -127, jnp.where(power > 128, 128, power))
        whole = jnp.rint(power)
        fraction = power - whole
        mantissa = jnp.full_like(fraction, _EXP2[0])
        for term in _EXP2[1:]:
            mantissa = mantissa * fraction + term
        # Adding 2 ** 23 leaves an integer in the low bits, more cheaply than a conversion.
        exponent = lax.bitcast_convert_type(whole + (2**23 + 127), jnp.int32) << 23
        return mantissa * lax.bitcast_convert_type(exponent, jnp.float32)


def sweep(
    formula: Formula,
    logits: Array,
    labels: Array,
    class_weights: Array | None,
    steer: Pullback | Seed | None,
) -> tuple[Summary | None, Array | None]:
    """`softmax_rows.sweep` on `[rows, V]`, except that a dropped row's summary is arbitrary."""
    operands = logits, labels, class_weights, steer
    plain = functools.partial(softmax_rows.sweep, formula)
    if logits.shape[1] < MIN_VOCAB:
        return plain(*operands)
    return lax.platform_dependent(*operands, cpu=functools.partial(_on_cpu, formula), default=plain)


def _on_cpu(
    formula: Formula,
    logits: Array,
    labels: Array,
    class_weights: Array | None,
    steer: Pullback | Seed | None,
) -> tuple[Summary | None, Array | None]:
    summary = None
    if not isinstance(steer, Pullback):
        summary = _summarise(formula, logits, labels, class_weights)
        if steer is None:
            return summary, None
        steer = formula.pullback(summary, steer)
    # Patching the label's element afterwards is faster, but XLA then keeps a second buffer.
    is_label = jnp.arange(logits.shape[1], dtype=jnp.int32) == labels[:, None]
    scores = formula.score(_widen(logits))
    gradient = formula.gradient(_Elementwise(), scores, class_weights, steer, is_label)
    return summary, _narrow(jnp.where(labels[:, None] == DROPPED, 0, gradient), logits.dtype)


def _summarise(
    formula: Formula, logits: Array, labels: Array, class_weights: Array | None
) -> Summary:
    """Any score within some 40 of the largest serves as the peak, which saves a pass.

    The label's is tried, or a sampled one that is larger. Only if the total shows that a row has a
    far larger one is the true peak found.
    """

    def peak_of(largest: Array) -> Array:
        return jnp.maximum(formula.score(largest), jnp.finfo(largest.dtype).min)

    def exactly() -> Summary:
        best = _widen(logits.max(axis=1))
        return _measure(formula, logits, class_weights, peak_of(best), best)

    chosen = _widen(_take(logits, jnp.maximum(labels, 0)))
    if formula.stats:  # They need the true one anyway.
        summary = exactly()
    else:
        guess = jnp.maximum(chosen, _widen(logits[:, :SAMPLED_COLUMNS]).max(axis=1))
        guessed = _measure(formula, logits, class_weights, peak_of(guess), None)
        close_enough = (guessed.total <= MAX_TOTAL) | (labels == DROPPED)
        summary = lax.cond(close_enough.all(), lambda: guessed, exactly)
    return summary._replace(target=jnp.where(labels >= 0, formula.score(chosen), 0))


def _take(logits: Array, columns: Array) -> Array:
    return jnp.take_along_axis(logits, columns[:, None], axis=1, mode="clip")[:, 0]


def _measure(
    formula: Formula, logits: Array, class_weights: Array | None, peak: Array, best: Array | None
) -> Summary:
    vocab = logits.shape[1]
    width = vocab // STRIPS

    def strip(start: int, stop: int) -> Summary:
        weights = None if class_weights is None else class_weights[:, start:stop]
        columns, values = jnp.arange(start, stop, dtype=jnp.int32), _widen(logits[:, start:stop])
        return formula.measure(_Elementwise(), values, columns, weights, peak, best)

    groups = [[strip(i * width, (i + 1) * width) for i in range(STRIPS)]]
    if vocab % STRIPS:
        groups.append([strip(STRIPS * width, vocab)])
    return softmax_rows.add_up([_reduce(softmax_rows.add_up(group)) for group in groups])


def _reduce(part: Summary) -> Summary:
    def total(values: Array) -> Array:
        # Dropping a bit keeps XLA from pulling the strips into the reduction, which stores them.
        info = jnp.finfo(values.dtype)
        return lax.reduce_precision(values, info.nexp, info.nmant - 1).sum(axis=1)

    part = part._replace(**{name: total(x) for name, x in part.sums().items()})
    return part if part.argmax is None else part._replace(argmax=part.argmax.min(axis=1))


def _widen(logits: Array) -> Array:
    return logits.astype(softmax_rows.accumulation_dtype(logits.dtype))


def _narrow(values: Array, dtype: jnp.dtype) -> Array:
    """`astype`, which for bfloat16 is faster when it is spelled out."""
    if dtype != jnp.bfloat16:
        return values.astype(dtype)
    # Rounding would carry out of some NaNs. Mended afterwards, they make LLVM emit scalar stores.
    bits = lax.bitcast_convert_type(jnp.where(jnp.isnan(values), jnp.nan, values), jnp.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return lax.bitcast_convert_type(nearest_even.astype(jnp.uint16), dtype)
