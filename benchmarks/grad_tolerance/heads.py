"""The head's errors and times on real hidden states. Random ones have no tail."""

import functools

import jax
import numpy as np

from benchmarks import rivals, timing
from pallas_ops import linear_cross_entropy, log_kept_share

from . import states

MULTILINGUAL = "FacebookAI/xlm-roberta-base"
MODELS = [states.SMOLLM2, "openai-community/gpt2", MULTILINGUAL]


def load(name: str) -> states.States:
    """2048 tokens."""
    if name == MULTILINGUAL:
        return states.masked_tokens(name, [*map(states.translations, states.LANGUAGES)], 8)
    return states.next_tokens(name, states.mixed(), 1)


def report(name: str, tolerances: list[float], rounds: int) -> None:
    hidden, weight, bias, labels = jax.device_put(load(name))
    ours, operands = functools.partial(linear_cross_entropy, bias=bias), (hidden, weight, labels)
    losses = {"exact": ours}
    losses |= {f"{x:g}": functools.partial(ours, grad_tolerance=x) for x in tolerances}
    if bias is None:
        losses["custom_vjp"] = rivals.three_matmul_cross_entropy
    exact = jax.jit(jax.grad(ours, (0, 1)))(*operands)

    print(f"\n{name}: {len(labels)} tokens, H = {hidden.shape[1]}, V = {len(weight)}")
    print("| loss | kept | error of hidden's gradient | of the weight's |")
    rounded = {"bfloat16 logits": functools.partial(ours, logits_dtype="bfloat16")}
    for title, loss in (rounded | losses).items():
        shares: list[float] = []
        with log_kept_share(lambda x, shares=shares: shares.append(x)):
            found = jax.jit(jax.grad(loss, (0, 1)))(*operands)
        pairs = zip(found, exact, strict=True)
        errors = " | ".join(f"{np.linalg.norm(x - y) / np.linalg.norm(y):.3%}" for x, y in pairs)
        jax.effects_barrier()
        print(f"| {title} | {np.mean(shares or 1):.0%} | {errors} |", flush=True)

    for title, argnums in ("both gradients", (0, 1)), ("a frozen head", 0):
        steps = {key: jax.jit(jax.value_and_grad(loss, argnums)) for key, loss in losses.items()}
        seconds = timing.compare(steps, lambda: operands, rounds=rounds)
        print(timing.table(title, seconds, "exact"), flush=True)
