"""Teaches a tiny transformer to reverse digits by GRPO, from a reward alone.

    python examples/train_grpo.py

The model samples several answers to each prompt. An answer's reward is its share of right digits,
and its advantage is how far that is above the others'. No answer is ever shown to the model.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from jax import Array

from graph import Graph, Sequential, ops
from pallas_ops import Token, linear_log_probs, linear_token_loss

DIGITS, LENGTH, WIDTH = 10, 4, 64  # A prompt and an answer each have LENGTH digits.
PROMPTS, ANSWERS = 32, 8  # In a batch, and to each prompt.
CLIP, KL_WEIGHT, ENTROPY_BONUS = 0.2, 0.01, 0.01
MAX_LOG_RATIO = 20  # `exp` overflows at 89, and even a clipped token's gradient is then NaN.
UPDATES = 2  # On each batch. From the second on, the policy is no longer the one that sampled.
IS_ANSWER = jnp.arange(2 * LENGTH - 1)[None] >= LENGTH - 1  # Which positions predict a digit of it.

Params = dict[str, Array]


def decoder() -> Graph:
    """From tokens to hidden states."""
    g = Graph()
    g.parameter("head", (DIGITS, WIDTH), init=0.0)
    tokens = g.input("int32", (None, 2 * LENGTH - 1))
    positions = g.parameter(
        "positions", (2 * LENGTH - 1, WIDTH), init=jax.nn.initializers.normal(1)
    )
    x = ops.Embedding(DIGITS, WIDTH)(tokens) + positions
    query, key, value = (ops.Linear(WIDTH, WIDTH)(x) for _ in range(3))
    x += ops.MultiHeadAttention(4, 4, is_causal=True)(query, key, value)
    x += Sequential(ops.Linear(WIDTH, 2 * WIDTH), ops.Gelu(), ops.Linear(2 * WIDTH, WIDTH))(x)
    g.output(ops.LayerNorm(WIDTH)(x))
    return g


def rewards(tokens: Array) -> Array:
    return (tokens[:, LENGTH:] == tokens[:, LENGTH - 1 :: -1]).mean(axis=1)


def objective(token: Token, advantage: Array, old: Array, reference: Array) -> tuple[Array, Array]:
    """One token's loss, and its entropy to log. `old` and `reference` are log-probabilities."""
    ratio = jnp.exp(jnp.minimum(token.log_prob - old, MAX_LOG_RATIO))
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    log_ratio = jnp.minimum(reference - token.log_prob, MAX_LOG_RATIO)
    kl = jnp.expm1(log_ratio) - log_ratio
    loss = KL_WEIGHT * kl - gain - ENTROPY_BONUS * token.entropy
    return loss / (PROMPTS * ANSWERS * LENGTH), token.entropy


def train(steps: int = 200, seed: int = 0) -> tuple[float, float]:
    """Returns the mean reward on new prompts, before and after."""
    model, optimizer = decoder().compile(), optax.adam(2e-3)
    key = jax.random.key(seed)
    start, state = model.init(key)

    def hidden(params: Params, tokens: Array) -> Array:
        return model.apply(params, state, tokens[:, :-1])[0]

    @jax.jit
    def sample(params: Params, key: Array) -> Array:
        prompts = jax.random.randint(key, (PROMPTS, LENGTH), 0, DIGITS)

        def extend(i: Array, tokens: Array) -> Array:
            logits = hidden(params, tokens)[:, i - 1] @ params["head"].T
            return tokens.at[:, i].set(jax.random.categorical(jax.random.fold_in(key, i), logits))

        tokens = jnp.pad(prompts.repeat(ANSWERS, axis=0), ((0, 0), (0, LENGTH)))
        return jax.lax.fori_loop(LENGTH, 2 * LENGTH, extend, tokens)

    @jax.jit
    def learn(params: Params, moments: optax.OptState, tokens: Array) -> tuple:
        groups = rewards(tokens).reshape(PROMPTS, ANSWERS)
        advantages = jax.nn.standardize(groups, axis=1).reshape(-1, 1)

        def head(params: Params) -> tuple[Array, Array, Array]:
            return hidden(params, tokens), params["head"], tokens[:, 1:]

        extras = advantages, *(linear_log_probs(*head(p), mask=IS_ANSWER) for p in (params, start))

        def loss(params: Params) -> tuple[Array, Array]:
            return linear_token_loss(
                objective, *head(params), *extras, mask=IS_ANSWER, has_aux=True
            )

        def update(carry: tuple, _: None) -> tuple:
            params, moments = carry
            gradients, entropy = jax.grad(loss, has_aux=True)(params)
            updates, moments = optimizer.update(gradients, moments)
            return (optax.apply_updates(params, updates), moments), entropy.mean(where=IS_ANSWER)

        (params, moments), entropies = jax.lax.scan(update, (params, moments), length=UPDATES)
        return params, moments, entropies[-1]

    params, moments = start, optimizer.init(start)
    for step in range(steps):
        tokens = sample(params, jax.random.fold_in(key, step))
        params, moments, entropy = learn(params, moments, tokens)
        if step % 20 == 0:
            print(f"step {step:4}  reward {rewards(tokens).mean():.2f}  entropy {entropy:.2f}")
    before, after = (sample(p, jax.random.fold_in(key, steps)) for p in (start, params))
    for row in after[:: PROMPTS * ANSWERS // 4].tolist():
        print(*row[:LENGTH], "->", *row[LENGTH:])
    return float(rewards(before).mean()), float(rewards(after).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    before, after = train(**vars(parser.parse_args()))
    print(f"Reward on new prompts: {before:.2f} before, {after:.2f} after.")
