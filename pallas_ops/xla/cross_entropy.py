"""Cross-entropy in plain XLA. On a CPU it goes a few rows at a time, which stay in the cache."""

from jax import Array

from .. import softmax_rows
from ..softmax_rows import Formula, Pullback, Seed, Summary

BLOCK_ELEMENTS = 1 << 18


def sweep(
    formula: Formula,
    logits: Array,
    labels: Array,
    class_weights: Array | None,
    steer: Pullback | Seed | None,
) -> tuple[Summary | None, Array | None]:
    operands = logits, labels, class_weights, steer
    return softmax_rows.sweep(formula, *operands)
