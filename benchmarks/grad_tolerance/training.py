"""Trains under AdamW with and without a tolerance. A seed sets the weights and the batches."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import optax
import tokenizers
from jax import Array

from examples.lm import llama
from graph import Graph
from pallas_ops import linear_cross_entropy, log_kept_share
from pallas_ops.losses import arguments
from pallas_ops.losses.head import sparse

from . import states

TOKENS = 512  # In a step.
RARE_SHARE = 0.1  # Of the held-out tokens: those that training sees least.


class Task(NamedTuple):
    init: Callable[[Array], optax.Params]
    head: Callable[[optax.Params, Array], tuple[Array, Array]]  # The hidden states and the weight.
    inputs: np.ndarray  # A row for each sequence. Every eighth is held out.
    labels: np.ndarray
    learning_rate: float
    steps: int


def from_scratch(vocab: int = 16384, length: int = 64) -> Task:
    """The example's decoder at H = 64, on Python's library and reference, with its own BPE."""
    texts, tokenizer = states.code() + states.prose(), tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab, show_progress=False)
    ids = np.int32([x for text in tokenizer.encode_batch(texts) for x in text.ids])
    ids = ids[: len(ids) - len(ids) % (length + 1)].reshape(-1, length + 1)
    g, config = Graph(), llama.Config(vocab, 64, 128, 2, 2, 2, 32)
    g.output(*llama.decoder(config, g.input("int32", ("batch", length))))
    model = g.compile()

    def init(key: Array) -> optax.Params:
        params, name = model.init(key)[0], "model.embed_tokens.weight"
        return params | {name: 0.02 * jax.random.normal(key, params[name].shape)}

    return Task(init, lambda p, x: model.apply(p, {}, x)[0], ids[:, :-1], ids[:, 1:], 5e-3, 600)


def fine_tuning(length: int = 64) -> Task:
    """SmolLM2's head, under a new residual layer, on its body's states for Python's reference."""
    hidden, weight, _, labels = states.next_tokens(states.SMOLLM2, states.prose(), 4)
    width = hidden.shape[1]

    def init(key: Array) -> optax.Params:
        up = jax.random.normal(key, (width, width)) * width**-0.5
        return {"up": up, "down": 0 * up, "head": jax.numpy.array(weight)}

    def head(params: optax.Params, x: Array) -> tuple[Array, Array]:
        return x + jax.nn.silu(x @ params["up"]) @ params["down"], params["head"]

    return Task(init, head, hidden.reshape(-1, length, width), labels.reshape(-1, length), 3e-4, 40)


@contextlib.contextmanager
def _unguarded() -> Iterator[None]:
    with (
        mock.patch.object(arguments, "MAX_TOLERANCE", 1),
        mock.patch.object(sparse, "MIN_SHARE", 0),
    ):
        yield


def _held_out_losses(task: Task, tolerance: float | None, seeds: int) -> np.ndarray:
    """For each seed, the mean over all tokens and over the rare ones."""
    rows, is_held_out = TOKENS // task.labels.shape[1], np.arange(len(task.labels)) % 8 == 0
    seen, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    held_out = held_out[:: -(-len(held_out) // 1024)]
    counts = np.bincount(task.labels[seen].ravel(), minlength=task.labels.max() + 1)
    counts = counts[task.labels[held_out]]
    is_rare = counts <= np.quantile(counts, RARE_SHARE)
    schedule = optax.warmup_cosine_decay_schedule(
        0, task.learning_rate, task.steps // 10, task.steps
    )
    optimiser = optax.adamw(schedule, weight_decay=0.01)

    def loss(params: optax.Params, inputs: Array, labels: Array, reduction: str = "mean") -> Array:
        options = {"reduction": reduction, "grad_tolerance": tolerance}
        return linear_cross_entropy(*task.head(params, inputs), labels, **options)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: optax.Params, state: optax.OptState, *batch: Array) -> tuple:
        updates, state = optimiser.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    evaluate, results = jax.jit(functools.partial(loss, reduction="none")), []
    for seed in range(seeds):
        state = optimiser.init(params := task.init(jax.random.key(seed)))
        order = np.resize(np.random.default_rng(seed).permutation(seen), (task.steps, rows))
        for batch in order:
            params, state = step(params, state, task.inputs[batch], task.labels[batch])
        losses = np.asarray(evaluate(params, task.inputs[held_out], task.labels[held_out]))
        results.append((losses.mean(), losses[is_rare].mean()))
    return np.array(results)


def report(task: Task, tolerances: list[float], seeds: int, unguarded: bool = False) -> None:
    print(f"{task.steps} steps of {TOKENS} tokens; the mean and the range over {seeds} seeds")
    print("| tolerance | kept | held-out loss | on rare tokens |")
    for tolerance in None, *tolerances:
        shares: list[float] = []
        with (
            _unguarded() if unguarded else contextlib.nullcontext(),
            log_kept_share(lambda x, shares=shares: shares.append(x)),
        ):
            losses = _held_out_losses(task, tolerance, seeds)
        jax.effects_barrier()
        cells = " | ".join(f"{x.mean():.3f} ({x.min():.3f} to {x.max():.3f})" for x in losses.T)
        print(f"| {tolerance} | {np.mean(shares or 1):.0%} | {cells} |", flush=True)
