"""Cross-entropy in plain XLA, shaped on a CPU into two parallel passes with small temporaries.

XLA's CPU backend stores the whole input of a reduction, and runs a loop over blocks of rows on one
thread. So the first pass adds up a few strips of columns elementwise, in one fusion, and reduces
only their sum. The second is one fusion in place.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ..core.partition import vary_over, varying_axes
from ..losses.objectives import softmax as statistics
from ..losses.objectives.softmax import DROPPED, Cotangent, Reducer, RowStats, Softmax

STRIPS = 12  # From 16 on, XLA stops fusing the conversion of a half type into each strip.
MIN_VOCAB = 256  # Shorter strips don't fill the vector units.
SAMPLED_COLUMNS = 32
MAX_SUM_EXP = 2.0**60  # Leaves room to divide the smallest cotangents by it.

# 2 ** x on [-0.5, 0.5], highest power first: the minimax fit, to 9e-8, that is exact at 0.
_EXP2 = (1.3264729e-3, 9.6715126e-3, 5.5507337e-2, 0.24022242, 0.69314698, 1.0)


class Elementwise(Reducer):
    """Leaves the reduction for later."""

    def reduce(self, op: str, values: Array) -> Array:
        return values

    def exp(self, values: Array, gain: float) -> Array:
        if values.dtype != jnp.float32:
            return super().exp(values, gain)
        return _exp2(values * (gain * math.log2(math.e)))


@jax.jit  # Traced once for all the strips.
def _exp2(power: Array) -> Array:
    """In two thirds of the time of `jnp.exp`, which bounds both passes. Flushes subnormals."""
    power = jnp.where(power < -127, -127, jnp.where(power > 128, 128, power))
    whole = jnp.rint(power)
    fraction = power - whole
    mantissa = jnp.full_like(fraction, _EXP2[0])
    for term in _EXP2[1:]:
        mantissa = mantissa * fraction + term
    # Adding 2 ** 23 leaves an integer in the low bits, more cheaply than a conversion.
    exponent = lax.bitcast_convert_type(whole + (2**23 + 127), jnp.int32) << 23
    return mantissa * lax.bitcast_convert_type(exponent, jnp.float32)


def _by_platform(
    plain: Callable[..., Any], on_cpu: Callable[..., Any], *operands: Any, softmax: Softmax
) -> Any:
    def tuned(logits: Array, labels: Array, weights: Any, inverse: Any, *rest: Any) -> Any:
        weights = None if weights is None else jnp.atleast_2d(weights)
        return on_cpu(logits, labels, weights, *rest, softmax=softmax.tempered(inverse))

    plain = functools.partial(plain, softmax=softmax)
    if operands[0].shape[1] < MIN_VOCAB:
        return plain(*operands)
    return lax.platform_dependent(*operands, cpu=tuned, default=plain)


def _backward(
    logits: Array, labels: Array, class_weights: Any, cotangent: Cotangent, *, softmax: Softmax
) -> Array:
    # Patching the label's element afterwards is faster, but XLA then keeps a second buffer.
    is_label = jnp.arange(logits.shape[1], dtype=jnp.int32)[None] == labels[:, None]
    scores = softmax.score(widen(logits))
    weights = None if class_weights is None else widen(class_weights, scores.dtype)
    gradient = softmax.gradient(Elementwise(), scores, weights, cotangent, is_label)
    return narrow(jnp.where(labels[:, None] == DROPPED, 0, gradient), logits.dtype)


def _forward(logits: Array, labels: Array, class_weights: Any, *, softmax: Softmax) -> RowStats:
    """Any score within some 40 of the largest serves as the max, which saves a pass.

    The label's is tried, or a sampled one that is larger. Only if the sum shows that a row has a
    far larger one is the true max found.
    """

    def measure(max_logit: Array) -> RowStats:
        max_score = jnp.maximum(softmax.score(max_logit), jnp.finfo(max_logit.dtype).min)
        return _measure(softmax, logits, class_weights, max_score, max_logit)

    def exactly() -> RowStats:
        return measure(widen(logits.max(axis=1)))

    def chosen() -> Array:
        return widen(_take(logits, jnp.maximum(labels, 0)))

    def labelled(stats: RowStats) -> RowStats:
        return stats._replace(label_score=jnp.where(labels >= 0, softmax.score(chosen()), 0))

    if softmax.argmax or softmax.entropy:  # They need the true max.
        # The branch also ends every read of the logits, so the gradient can have their buffer.
        like = softmax.stats_like(labels.shape, logits.dtype, class_weights is not None)
        unread = vary_over(varying_axes(logits), jax.tree.map(jnp.ones_like, like))
        return lax.cond((labels != DROPPED).any(), lambda: labelled(exactly()), lambda: unread)
    guessed = measure(jnp.maximum(chosen(), widen(logits[:, :SAMPLED_COLUMNS]).max(axis=1)))
    close_enough = (guessed.sum_exp <= MAX_SUM_EXP) | (labels == DROPPED)
    return labelled(lax.cond(close_enough.all(), lambda: guessed, exactly))


# As in `statistics`, except that a dropped row's are arbitrary.
forward = functools.partial(_by_platform, statistics.forward, _forward)
backward = functools.partial(_by_platform, statistics.backward, _backward)


def _take(logits: Array, columns: Array) -> Array:
    return jnp.take_along_axis(logits, columns[:, None], axis=1, mode="clip")[:, 0]


def _measure(
    softmax: Softmax, logits: Array, class_weights: Array | None, max_score: Array, max_logit: Array
) -> RowStats:
    vocab = logits.shape[1]
    width = vocab // STRIPS

    def strip(start: int, stop: int) -> RowStats:
        weights = jax.tree.map(lambda x: widen(x[:, start:stop], max_score.dtype), class_weights)
        columns = jnp.arange(start, stop, dtype=jnp.int32)[None]
        values = widen(logits[:, start:stop])
        return softmax.measure(Elementwise(), values, columns, weights, max_score, max_logit)

    groups = [[strip(i * width, (i + 1) * width) for i in range(STRIPS)]]
    if vocab % STRIPS:
        groups.append([strip(STRIPS * width, vocab)])
    return statistics.add_up([_reduce(statistics.add_up(group)) for group in groups])


def add_columns(values: Array) -> Array:
    # Dropping a bit keeps XLA from pulling the strips into the reduction, which stores them.
    info = jnp.finfo(values.dtype)
    return lax.reduce_precision(values, info.nexp, info.nmant - 1).sum(axis=1)


def _reduce(part: RowStats) -> RowStats:
    part = part._replace(**{name: add_columns(x) for name, x in part.sums().items()})
    return part if part.argmax is None else part._replace(argmax=part.argmax.min(axis=1))


def widen(values: Array, dtype: DTypeLike | None = None) -> Array:
    """`statistics.widen`, which for bfloat16 costs nothing when it is spelled out."""
    if values.dtype == jnp.bfloat16:
        bits = lax.bitcast_convert_type(values, jnp.uint16).astype(jnp.uint32)
        values = lax.bitcast_convert_type(bits << 16, jnp.float32)
    return statistics.widen(values, dtype)


def narrow(values: Array, dtype: jnp.dtype) -> Array:
    """`astype`, which for bfloat16 is faster when it is spelled out."""
    if dtype != jnp.bfloat16:
        return values.astype(dtype)
    # Rounding would carry out of some NaNs. Mended afterwards, they make LLVM emit scalar stores.
    bits = lax.bitcast_convert_type(jnp.where(jnp.isnan(values), jnp.nan, values), jnp.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return lax.bitcast_convert_type(nearest_even.astype(jnp.uint16), dtype)
