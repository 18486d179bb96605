"""Cross-entropy in plain XLA, shaped on a CPU into two parallel passes with small temporaries.

XLA's CPU backend stores the whole input of a reduction, and runs a loop over blocks of rows on one
thread. So the first pass adds up a few strips of columns elementwise, in one fusion, and reduces
only their sum. The second is one fusion in place.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ..core.partition import Tree, vary_over, varying_axes
from ..core.reducer import Reducer
from ..losses.objectives import softmax as reference
from ..losses.objectives.softmax import Cotangent, RowStats, Softmax, add_up
from ..losses.objectives.targets import DROPPED, Targets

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

    def exp(self, values: Array, scale: float = 1.0) -> Array:
        if values.dtype != jnp.float32:
            return super().exp(values, scale)
        return _exp2(values * (scale * math.log2(math.e)))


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


def by_platform(
    default: Callable[..., Tree], on_cpu: Callable[..., Tree], *operands: object, **static: object
) -> Tree:
    """`on_cpu` where the call is lowered for a CPU and its rows of logits are long enough."""
    default, on_cpu = functools.partial(default, **static), functools.partial(on_cpu, **static)
    if jax.tree.leaves(operands)[0].shape[1] < MIN_VOCAB:
        return default(*operands)
    return lax.platform_dependent(*operands, cpu=on_cpu, default=default)


def _backward(logits: Array, targets: Targets, d: Cotangent, *, softmax: Softmax) -> Array:
    softmax, labels = softmax.tempered(targets.inverse_temperature), targets.labels
    capped = softmax.cap(widen(logits))
    weights = jax.tree.map(lambda x: widen(jnp.atleast_2d(x), capped.dtype), targets.class_weights)
    # Patching the label's element afterwards is faster, but XLA then keeps a second buffer.
    gradient = softmax.gradient(Elementwise(), capped, weights, d, is_label(logits, labels))
    return narrow(jnp.where(labels[:, None] == DROPPED, 0, gradient), logits.dtype)


def _forward(logits: Array, targets: Targets, *, softmax: Softmax) -> RowStats:
    """Estimates the max from the label's logit and the first columns, which saves a pass.

    Any logit within some 40 of the largest will do. Only if a row's sum shows that it has a far
    larger one is the true max found.
    """
    softmax, labels = softmax.tempered(targets.inverse_temperature), targets.labels
    class_weights = jax.tree.map(jnp.atleast_2d, targets.class_weights)

    def measure(max_logit: Array) -> RowStats:
        return _measure(softmax, logits, class_weights, max_logit)

    def exactly() -> RowStats:
        return measure(widen(logits.max(axis=1)))

    def chosen() -> Array:
        return widen(take(logits, jnp.maximum(labels, 0)))

    def labelled(stats: RowStats) -> RowStats:
        return stats._replace(label_logit=jnp.where(labels >= 0, softmax.cap(chosen()), 0))

    if softmax.argmax or softmax.entropy:  # They need the true max.
        # The branch also ends every read of the logits, so the gradient can have their buffer.
        unread = vary_over(varying_axes(logits), softmax.stats_like(logits, targets))
        return lax.cond((labels != DROPPED).any(), lambda: labelled(exactly()), lambda: unread)
    estimate = measure(jnp.maximum(chosen(), widen(logits[:, :SAMPLED_COLUMNS]).max(axis=1)))
    close_enough = (estimate.sum_exp <= MAX_SUM_EXP) | (labels == DROPPED)
    return labelled(lax.cond(close_enough.all(), lambda: estimate, exactly))


# As the reference, except that a dropped row's statistics are arbitrary.
forward = functools.partial(by_platform, reference.forward, _forward)
backward = functools.partial(by_platform, reference.backward, _backward)


def is_label(logits: Array, labels: Array) -> Array:
    return jnp.arange(logits.shape[1], dtype=jnp.int32)[None] == labels[:, None]


def take(logits: Array, columns: Array) -> Array:
    return jnp.take_along_axis(logits, columns[:, None], axis=1, mode="clip")[:, 0]


def strips(vocab: int) -> list[list[slice]]:
    """The columns, as groups of strips that have one width."""
    width, rest = divmod(vocab, STRIPS)
    equal = [slice(i * width, (i + 1) * width) for i in range(STRIPS)]
    return [equal, [slice(vocab - rest, vocab)]] if rest else [equal]


def _measure(
    softmax: Softmax, logits: Array, class_weights: Array | None, max_logit: Array
) -> RowStats:
    dtype = max_logit.dtype
    row_max = jnp.maximum(softmax.cap(max_logit), jnp.finfo(dtype).min)

    def strip(part: slice) -> RowStats:
        weights = jax.tree.map(lambda x: widen(x[:, part], dtype), class_weights)
        columns = jnp.arange(part.start, part.stop, dtype=jnp.int32)[None]
        values = widen(logits[:, part])
        return softmax.measure(Elementwise(), values, row_max, max_logit, columns, weights)

    return add_up([_reduce(add_up([*map(strip, group)])) for group in strips(logits.shape[1])])


def add_columns(values: Array) -> Array:
    # Dropping a bit keeps XLA from pulling the strips into the reduction, which stores them.
    info = jnp.finfo(values.dtype)
    return lax.reduce_precision(values, info.nexp, info.nmant - 1).sum(axis=1)


def _reduce(part: RowStats) -> RowStats:
    part = part._replace(**{name: add_columns(x) for name, x in part.sums().items()})
    return part if part.argmax is None else part._replace(argmax=part.argmax.min(axis=1))


def widen(values: Array, dtype: DTypeLike | None = None) -> Array:
    """The reference's `widen`, which for bfloat16 costs nothing when it is spelled out."""
    if values.dtype == jnp.bfloat16:
        bits = lax.bitcast_convert_type(values, jnp.uint16).astype(jnp.uint32)
        values = lax.bitcast_convert_type(bits << 16, jnp.float32)
    return reference.widen(values, dtype)


def narrow(values: Array, dtype: jnp.dtype) -> Array:
    """`astype`, which for bfloat16 is faster when it is spelled out."""
    if dtype != jnp.bfloat16:
        return values.astype(dtype)
    # Rounding would carry out of some NaNs. Mended afterwards, they make LLVM emit scalar stores.
    bits = lax.bitcast_convert_type(jnp.where(jnp.isnan(values), jnp.nan, values), jnp.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return lax.bitcast_convert_type(nearest_even.astype(jnp.uint16), dtype)
