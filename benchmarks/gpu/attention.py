"""Attention's output and gradients, through cuDNN and blockwise in XLA."""

import functools

import jax
from jax import Array

from benchmarks import cases
from graph.ops.attention.dispatch import attention
from graph.ops.attention.scores import Scoring
from pallas_ops import Implementation
from pallas_ops.core.dispatch import default_choice

HEADS, KEY_HEADS, SIZE = 32, 8, 64  # Llama-3.2-1B's.


def _step(
    scoring: Scoring, cudnn: bool, *inputs: Array, implementation: Implementation | None = None
) -> list[Array]:
    """Under the reference implementation, this is the plain formula in float32."""
    dtype = inputs[0].dtype
    if default_choice()[0] == "reference":
        cudnn, implementation = False, "reference"
        inputs = tuple(x.astype("float32") for x in inputs)
    *operands, cotangent = (x.swapaxes(1, 2) for x in inputs)
    y, pull_back = jax.vjp(lambda *xs: attention(*xs, scoring, cudnn, implementation), *operands)
    # Four tokens a row: the tolerance scales with a row's mean, and query 0's gradient is 0.
    results = (x.swapaxes(1, 2).astype(dtype) for x in (y, *pull_back(cotangent)))
    return [x.reshape(x.shape[1] // 4, -1) for x in results]


def case(tokens: int, with_cudnn: bool, window: int | None = None, shrink: int = 1) -> cases.Case:
    """cuDNN is required, so that there is no silent fallback to XLA. `shrink` divides the heads."""
    scoring = Scoring(is_causal=True, left_window=window)
    heads = [n // shrink for n in (HEADS, KEY_HEADS, KEY_HEADS, HEADS)]

    def inputs() -> tuple[Array, ...]:
        return tuple(cases.normal((1, tokens, n, SIZE), "bfloat16", i) for i, n in enumerate(heads))

    forms = {"cuDNN": True, "blockwise": False} if with_cudnn else {"blockwise": False}
    return cases.Case(
        f"causal attention and its gradients, bfloat16, {tokens} tokens, {window=}",
        inputs,
        {name: functools.partial(_step, scoring, cudnn) for name, cudnn in forms.items()},
        {"all scores": functools.partial(_step, scoring, False, implementation="reference")},
        memory_bound=False,
        tolerance_factor=8,  # The probabilities and the scores' gradients are rounded too.
    )
