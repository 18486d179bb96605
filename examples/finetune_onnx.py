"""Fine-tunes an ONNX sentence encoder with optax, and saves it as ONNX again.

    python examples/finetune_onnx.py tuned.onnx

The model is all-MiniLM-L6-v2, downloaded from Hugging Face. It learns to match what a function of
Python's standard library does (the first line of its docstring) to the function's name. `--pairs`
trains on your own pairs of texts instead.
"""

import argparse
import importlib
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tqdm import trange

from graph import Model, load_onnx, save_onnx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODULES = "base64 calendar cmath codecs heapq inspect locale math operator os shutil time zlib"
MAX_TOKENS = 24
TEMPERATURE = 0.05

Weights = dict[str, jax.Array]
Tokens = dict[str, np.ndarray]


def standard_library_pairs() -> list[tuple[str, str]]:
    pairs = {}
    for module in MODULES.split():
        for name, function in inspect.getmembers(
            importlib.import_module(module), inspect.isroutine
        ):
            summary = (inspect.getdoc(function) or name).splitlines()[0]
            if not name.startswith("_") and name not in summary:
                pairs[summary] = f"{module} {name}"
    return list(pairs.items())


def read_pairs(path: Path) -> list[tuple[str, str]]:
    pairs = []
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        if line.count("\t") == 1:
            query, answer = line.split("\t")
            pairs.append((query, answer))
        elif line.strip():
            raise SystemExit(f"{path}, line {number}: expected two texts with a tab between them.")
    return pairs


def tokenize(texts: list[str]) -> Tokens:
    """The model's inputs, by name. One length for all texts means one compiled program."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding(length=MAX_TOKENS)
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
    }


def similarities(model: Model, params: Weights, state: Weights, tokens: Tokens) -> jax.Array:
    """The cosine between each query and each answer, which are alternate rows of `tokens`."""
    hidden, _ = model.apply(params, state, tokens)
    pooled = (hidden * tokens["attention_mask"][..., None]).sum(axis=1)
    unit = pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)
    return unit[0::2] @ unit[1::2].T


def main(arguments: list[str] | None = None) -> tuple[Weights, Weights]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="where to write the tuned model")
    parser.add_argument("--pairs", type=Path, help="a file of lines `query<TAB>answer`")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    options = parser.parse_args(arguments)
    if not options.output.parent.is_dir():
        parser.error(f"the folder {options.output.parent} does not exist")

    pairs = read_pairs(options.pairs) if options.pairs else standard_library_pairs()
    rng = np.random.default_rng(0)
    held_out, training = np.split(rng.permutation(len(pairs)), [min(len(pairs) // 5, 256)])
    if len(training) < options.batch_size or not len(held_out):
        parser.error(f"{len(pairs)} pairs are too few for batches of {options.batch_size}")
    tokens = tokenize([text for pair in pairs for text in pair])

    def batch(indices: np.ndarray) -> Tokens:
        rows = (2 * indices[:, None] + [0, 1]).ravel()
        return {name: array[rows] for name, array in tokens.items()}

    source = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    model = load_onnx(source).compile()
    params, state = model.init()
    optimiser = optax.adamw(options.learning_rate)
    moments = optimiser.init(params)

    def loss(params: Weights, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        """Each query should pick its own answer from those of the batch. Also how often it does."""
        logits = similarities(model, params, state, tokens) / TEMPERATURE
        labels = jnp.arange(len(logits))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), (logits.argmax(axis=1) == labels).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Weights, moments: optax.OptState, tokens: Tokens) -> tuple:
        gradients, _ = jax.grad(loss, has_aux=True)(params, tokens)
        updates, moments = optimiser.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments

    def report(when: str) -> None:
        value, accuracy = loss(params, batch(held_out))
        print(
            f"{when}: loss {value:.3f}, accuracy {accuracy:.1%} on {len(held_out)} held-out pairs"
        )

    report("before")
    for _ in trange(options.steps, disable=None):
        indices = rng.choice(training, options.batch_size, replace=False)
        params, moments = jax.block_until_ready(step(params, moments, batch(indices)))
    report("after")

    save_onnx(source, params, state, options.output)
    print(f"saved {options.output}")
    return params, state


if __name__ == "__main__":
    main()
