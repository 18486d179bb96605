"""Generating tokens from a decoder that takes past keys and values, with a cache of fixed size."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import ops
from .compiler import Model
from .op.sources import Input
from .op.values import narrow

Cache = dict[str, Array]

_PAST = re.compile(r"^past(_key_values)?")
_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")


def generate(
    model: Model,
    params: Mapping[str, Array],
    state: Mapping[str, Array],
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    cache_length: int | None = None,
    stop: int | Collection[int] = (),
    temperature: float = 0.0,
    top_k: int | None = None,
    key: Array | None = None,
) -> list[list[int]]:
    """The tokens that follow each prompt. All steps after the prompts run one compiled program.

    Args:
        model: A decoder as Optimum and onnxruntime-genai export them. It takes `input_ids`,
            `attention_mask`, `position_ids` unless it has `GroupQueryAttention`, and inputs named
            `past_key_values*` or `past*`. It gives `logits`, and outputs named `present*`.
        params: As for `model.apply`.
        state: As for `model.apply`.
        prompts: Lists of token ids, which may differ in length.
        max_new_tokens: The most tokens to add to a prompt.
        cache_length: The most tokens that the cache holds; by default just enough. Calls with the
            same length and number of prompts share their steps' program.
        stop: The tokens that end a row. One that does is part of the result.
        temperature: 0 takes the likeliest token. Anything more samples, and needs `key`.
        top_k: Samples among only this many of the likeliest tokens.
        key: A JAX random key.
    """
    if not isinstance(model, Model):
        raise TypeError(f"generate: expected the result of g.compile(), got {model!r}.")
    decoder = _Decoder(model, params, state)
    rows = [np.asarray(prompt) for prompt in prompts]
    if not rows or any(x.ndim != 1 or not x.size or x.dtype.kind not in "iu" for x in rows):
        raise ValueError("generate: prompts must be a list of non-empty lists of token ids.")
    if temperature < 0 or max_new_tokens < 0 or (top_k is not None and top_k < 1):
        raise ValueError("generate: temperature and max_new_tokens can't be negative, nor top_k 0.")
    if temperature and key is None:
        raise ValueError("generate: sampling at a temperature needs key=.")
    lengths = np.array([len(row) for row in rows])
    needed = int(lengths.max()) + max_new_tokens
    if (capacity := needed if cache_length is None else cache_length) < needed:
        raise ValueError(f"generate: cache_length is {capacity}, but {needed} tokens need room.")

    stops = set(stop) if isinstance(stop, Collection) else {stop}
    results = [list[int]() for _ in rows]
    for step in range(max_new_tokens):
        if step == 0:
            logits, cache = decoder.start(rows, capacity)
        else:
            tokens = np.array([result[-1] for result in results])
            logits, cache = decoder.step(tokens, lengths + step, cache, capacity)
        chosen = _choose(logits, key if temperature else None, step, temperature, top_k).tolist()
        for result, token in zip(results, chosen, strict=True):
            if not result or result[-1] not in stops:
                if token < 0:
                    raise ValueError(
                        f"generate: the logits of new token {step} are NaN. Is a token outside the "
                        "vocabulary, or the text longer than the model's context?"
                    )
                result.append(token)
        if all(result[-1] in stops for result in results):
            break
    return results


@functools.partial(jax.jit, static_argnames="top_k")
def _choose(
    logits: Array, key: Array | None, step: int, temperature: float, top_k: int | None
) -> Array:
    """A token for each row of `[batch, 1, vocabulary]`, or -1 if it has a NaN."""
    logits = logits[:, 0].astype(np.float32)
    if key is None:
        tokens = logits.argmax(-1)
    else:
        least = jax.lax.top_k(logits, min(top_k, logits.shape[1]))[0][:, -1:] if top_k else -np.inf
        scores = jnp.where(logits >= least, logits / temperature, -np.inf)
        tokens = jax.random.categorical(jax.random.fold_in(key, step), scores)
    return jnp.where(jnp.isnan(logits).any(-1), -1, tokens)


class _Decoder:
    """Runs a model on a cache whose shape never changes.

    `GroupQueryAttention` writes each row's new keys in place, so rows are padded on the right.
    Other attention appends to its past. There rows are padded on the left, and each step drops a
    column of padding: the tokens stay next to each other, as windows and relative positions need.

    The model is called outside `jit`, which would copy its packed weights into the program.
    """

    def __init__(self, model: Model, params: Mapping[str, Array], state: Mapping[str, Array]):
        self.model, self.weights = model, (params, state)
        self.in_place = any(isinstance(n.op, ops.GroupQueryAttention) for n in model.graph.nodes)
        self.past: dict[str, Input] = {
            node.name: node.op
            for node in model.graph.inputs
            if _PAST.match(node.name) and isinstance(node.op, Input)
        }
        needed = _TOKEN_INPUTS[: 2 if self.in_place else 3]
        problems = [f"has no input {name!r}" for name in needed if name not in model.input_names]
        problems += [
            f"has the unknown input {name!r}"
            for name in model.input_names
            if name not in (*_TOKEN_INPUTS, *self.past)
        ]
        problems += [
            f"has no output {name!r}"
            for name in ("logits", *map(_present, self.past))
            if name not in model.output_names
        ]
        problems += [f"declares no shape for {n!r}" for n, x in self.past.items() if not x.shape]
        if problems or not self.past:
            raise ValueError(f"generate: the model {'; '.join(problems) or 'takes no past'}.")

    def start(self, prompts: list[np.ndarray], capacity: int) -> tuple[Array, Cache]:
        """The logits after each prompt, and the cache."""
        lengths = np.array([len(prompt) for prompt in prompts])
        mask = self._mask(lengths, lengths.max())
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(prompts)
        empty = {name: _empty(declared, len(prompts)) for name, declared in self.past.items()}
        logits, cache = self._run(ids, mask, np.maximum(mask.cumsum(1) - 1, 0), empty)
        if self.in_place and logits.shape[1] != mask.shape[1] and not mask.all():
            raise ValueError(
                "generate: the model gives only its last logits; prompts must be as long."
            )
        last = lengths - mask.shape[1] - 1 if self.in_place else np.full(len(prompts), -1)
        room = capacity - mask.shape[1]
        cache = _padded(cache, (0, room) if self.in_place else (room - 1, 0))
        return jnp.take_along_axis(logits, last[:, None, None], axis=1), cache

    def step(
        self, tokens: np.ndarray, lengths: np.ndarray, cache: Cache, capacity: int
    ) -> tuple[Array, Cache]:
        """`lengths` count `tokens` too."""
        mask = self._mask(lengths, capacity)
        logits, cache = self._run(tokens[:, None], mask, lengths[:, None] - 1, cache)
        return logits, cache if self.in_place else _padded(cache, (-1, 0))

    def _mask(self, lengths: np.ndarray, width: int) -> np.ndarray:
        mask = np.arange(width) < lengths[:, None]
        return mask if self.in_place else mask[:, ::-1]

    def _run(
        self, ids: np.ndarray, mask: np.ndarray, positions: np.ndarray, cache: Cache
    ) -> tuple[Array, Cache]:
        declared: dict[str, Any] = {node.name: node.op for node in self.model.graph.inputs}
        feeds = {
            name: jax.device_put(narrow(value.astype(declared[name].dtype)))
            for name, value in zip(_TOKEN_INPUTS, (ids, mask, positions), strict=True)
            if name in declared
        }
        results, _ = self.model.apply(*self.weights, feeds | cache)
        outputs = dict(zip(self.model.output_names, results, strict=True))
        return outputs["logits"], {name: outputs[_present(name)] for name in cache}


def _present(past: str) -> str:
    return _PAST.sub("present", past)


def _empty(declared: Input, batch: int) -> Any:
    """A past of no tokens. Its first unknown size is the batch, and its length is next to last."""
    unknown = iter([batch])
    shape = [n if isinstance(n, int) else next(unknown, 0) for n in declared.shape or ()]
    return np.zeros((*shape[:-2], 0, shape[-1]), declared.dtype)


@functools.partial(jax.jit, static_argnums=1)
def _padded(cache: Cache, widths: tuple[int, int]) -> Cache:
    """Pads the axis of tokens with zeros. A negative width crops."""
    return {
        name: jax.lax.pad(
            x, x.dtype.type(0), [(0, 0, 0)] * (x.ndim - 2) + [(*widths, 0), (0, 0, 0)]
        )
        for name, x in cache.items()
    }
