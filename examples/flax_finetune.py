"""Fine-tunes an ordinary Flax NNX language model, with gradient accumulation.

    python examples/flax_finetune.py [--loss optax]

A small transformer learns to answer "abc=" with "cba"; only the answers count in the loss. The
model and the training loop know nothing of this library: `LOSSES` has the one line that differs.
"""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from pallas_ops import cross_entropy, lazy_logits

VOCAB, WIDTH, LAYERS, LENGTH = 4096, 64, 2, 16
LETTERS, EQUALS, IGNORE = 26, 26, -100


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.before_attention = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.RMSNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs),
            nnx.gelu,
            nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs),
        )

    def __call__(self, x: Array) -> Array:
        x += self.attention(self.before_attention(x), mask=jnp.tri(LENGTH, dtype=bool))
        return x + self.mlp(x)


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)))
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCAB, use_bias=False, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        x = self.blocks(self.tokens(tokens) + self.positions(jnp.arange(LENGTH)))
        return self.head(self.norm(x))


def optax_loss(model: Transformer, tokens: Array, labels: Array, count: Array) -> Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens), labels)
    return losses.sum(where=labels != IGNORE) / count


def our_loss(model: Transformer, tokens: Array, labels: Array, count: Array) -> Array:
    return cross_entropy(lazy_logits(model)(tokens), labels, denominator=count)


LOSSES = {"pallas_ops": our_loss, "optax": optax_loss}


@nnx.jit(static_argnums=0)
def train_step(
    loss_of: Callable[..., Array],
    model: Transformer,
    optimiser: nnx.Optimizer,
    tokens: Array,
    labels: Array,
) -> Array:
    """One update from `[micro-batches, sequences, positions]`, a micro-batch at a time."""
    structure, params = nnx.split(model)
    # Micro-batches hold different numbers of answer tokens, so a mean of their means is biased.
    count = (labels != IGNORE).sum()

    def share(params: nnx.State, tokens: Array, labels: Array) -> Array:
        return loss_of(nnx.merge(structure, params), tokens, labels, count)

    def accumulate(total: tuple, micro_batch: tuple) -> tuple:
        return optax.tree.add(total, jax.value_and_grad(share)(params, *micro_batch)), None

    zero = 0.0, optax.tree.zeros_like(params)
    (loss, gradients), _ = jax.lax.scan(accumulate, zero, (tokens, labels))
    optimiser.update(model, gradients)
    return loss


def reversals(rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and labels for words of random lengths. Prompts and padding have no label."""
    tokens, labels = (np.full((*shape, LENGTH), fill, np.int32) for fill in (EQUALS, IGNORE))
    for row in np.ndindex(shape):
        word = rng.integers(LETTERS, size=rng.integers(2, LENGTH // 2 + 1))
        tokens[row][: 2 * len(word)] = *word, EQUALS, *word[:0:-1]
        labels[row][len(word) : 2 * len(word)] = word[::-1]
    return tokens, labels


def train(
    loss: str = "pallas_ops", steps: int = 300, micro_batches: int = 4, batch_size: int = 8
) -> list[float]:
    model, rng = Transformer(nnx.Rngs(0)), np.random.default_rng(0)
    optimiser = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)
    losses = []
    for step in range(1, steps + 1):
        batch = reversals(rng, micro_batches, batch_size)
        losses.append(float(train_step(LOSSES[loss], model, optimiser, *batch)))
        if step == 1 or step % 25 == 0:
            print(f"step {step:4}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loss", choices=LOSSES, default="pallas_ops")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=8, help="sequences in a micro-batch")
    train(**vars(parser.parse_args()))
