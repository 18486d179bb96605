"""Sampling with a cache of keys and values, in one compiled program."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from . import llama

TEMPERATURE = 0.6


class Sampler:
    """Continues prompts, up to `size` tokens in all, with a cache."""

    def __init__(
        self,
        config: llama.Config,
        size: int,
        dtype: str = "float32",
        implementation: str | None = None,
    ) -> None:
        model = llama.cached_graph(config, dtype).compile(implementation)
        shape = 1, size, config.num_key_value_heads * config.head_dim
        self.size = size
        self.empty = lambda: [jnp.zeros(shape, dtype) for _ in range(2 * config.num_hidden_layers)]

        @functools.partial(jax.jit, donate_argnames="cache")
        def step(weights: dict, cache: list, token: int, position: int) -> tuple[jax.Array, list]:
            inputs = jnp.full((1, 1), token, "int32"), jnp.full(1, position, "int32")
            (logits, *cache), _ = model.apply(weights, {}, *inputs, *cache)
            return logits[0].astype("float32"), cache

        self.step = step

    def __call__(
        self, weights: dict, prompt: list[int], ends: Collection[int], temperature: float = 0.0
    ) -> list[int]:
        """`prompt`, and what follows it up to one of `ends`. A temperature of 0 is greedy."""
        rng, tokens, cache = np.random.default_rng(0), list(prompt), self.empty()
        for position in range(self.size - 1):
            logits, cache = self.step(weights, cache, tokens[position], position)
            if position + 1 == len(tokens):
                tokens.append(_draw(logits, temperature, rng))
                if tokens[-1] in ends:
                    break
        return tokens


def _draw(logits: jax.Array, temperature: float, rng: np.random.Generator) -> int:
    """The Gumbel-max trick, on one row."""
    is_local = logits.is_fully_addressable  # Or else every host is sampling, from split weights.
    scores = np.asarray(logits if is_local else process_allgather(logits, tiled=True), np.float32)
    return int(np.argmax(scores + temperature * rng.gumbel(size=scores.shape)))
