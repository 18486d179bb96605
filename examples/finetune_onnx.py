"""Fine-tunes an ONNX sentence encoder with optax, and saves the result as ONNX.

    python examples/finetune_onnx.py classifier.onnx --classify
    python examples/finetune_onnx.py encoder.onnx

The model is all-MiniLM-L6-v2, downloaded from Hugging Face. With `--classify` it is cut after its
fourth layer and gets a classifier, which trains with LoRA adapters; onnxruntime then runs the
exported file. Without, all its weights learn to embed the two texts of a pair close together.

The built-in texts are the first lines of docstrings in Python's standard library. The classifier
learns each function's module, and the encoder its name. `--pairs` gives your own.
"""

import argparse
import importlib
import inspect
import json
import math
import os
import re
import sys
import unicodedata
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tqdm import tqdm

from graph import Graph, Model, cut, export_onnx, load_onnx, lora, ops, save_onnx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODULES = "base64 calendar cmath codecs heapq inspect locale math operator os shutil time zlib"
MAX_TOKENS = 512  # The model has no more positions.
MIN_STEPS = 60
CHUNK = 32  # Texts that are evaluated at once.
TEMPERATURE = 0.05
COLUMNS = "text|sentence|query|question|answer|label|class|category"
# The node that ends the fourth of six layers. `summary(nodes=True)` lists them all.
FEATURES = "/encoder/layer.3/output/LayerNorm/Add_1"

Weights = dict[str, jax.Array]
Tokens = dict[str, np.ndarray | jax.Array]
Pairs = list[tuple[str, str]]


def standard_library_pairs() -> Pairs:
    pairs = {}
    for module in MODULES.split():
        for name, function in inspect.getmembers(
            importlib.import_module(module), inspect.isroutine
        ):
            summary = (inspect.getdoc(function) or name).splitlines()[0]
            if not name.startswith("_") and name not in summary:
                pairs[summary] = f"{module} {name}"
    return list(pairs.items())


def read_pairs(path: Path) -> Pairs:
    """Two texts a line, with a tab between them, under an optional header."""
    try:
        raw = path.read_bytes()
        content = unicodedata.normalize("NFC", raw.decode(json.detect_encoding(raw)))
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"{path} can't be read as UTF-8 or UTF-16 text: {error}") from None
    pairs = []
    # `splitlines` also splits inside a text.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", content), 1):
        texts = [_cell(text) for text in line.removeprefix("\ufeff").rstrip().split("\t")]
        if len(texts) == 2 and all(texts):
            pairs.append((texts[0], texts[1]))
        elif any(texts):
            problem = f"expected two texts with a tab between them, got {line[:60]!r}"
            raise SystemExit(f"{path}, line {number}: {problem}.")
    if pairs and all(re.fullmatch(COLUMNS, name, re.IGNORECASE) for name in pairs[0]):
        first, _ = (name.lower() for name in pairs.pop(0))
        if first in ("answer", "label", "class", "category"):
            return [(text, label) for label, text in pairs]
    return pairs


def check_classes(pairs: Pairs) -> None:
    spellings = dict[str, str]()
    for _, label in pairs:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (first := spellings.setdefault(plain, label)) != label:
            raise SystemExit(f"the classes {first!r} and {label!r} look alike; rename one.")


def _cell(text: str) -> str:
    """Without a spreadsheet's quotes, and with plain spaces, or "a " would be another class."""
    text = text.replace("\u00a0", " ").strip()
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', text)
    return quoted[1].replace('""', '"').strip() if quoted else text


def tokenize(texts: list[str], length: int | None = None) -> Tokens:
    """The model's inputs, by name. One length for all texts means one compiled program.

    They are cut only if a `length` is given.
    """
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(length or MAX_TOKENS)
    tokenizer.enable_padding(length=length)
    encodings = tokenizer.encode_batch(texts)
    cut = [text for text, encoding in zip(texts, encodings, strict=True) if encoding.overflowing]
    if cut and not length:
        raise SystemExit(
            f"{len(cut)} of {len(texts)} texts pass the model's {MAX_TOKENS} tokens, such as "
            f"{cut[0][:40]!a}. Shorten them, or pass --length {MAX_TOKENS} to cut them."
        )
    if cut:
        print(f"{len(cut)} of {len(texts)} texts are cut at --length, {length} tokens")
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
    }


def in_chunks(function: Callable[[Tokens], jax.Array], tokens: Tokens) -> jax.Array:
    """`function(tokens)`. With long texts, all the held-out ones at once would take gigabytes."""
    count = len(tokens["input_ids"])
    if count <= CHUNK:
        return function(tokens)
    rows = np.resize(np.arange(count), (math.ceil(count / CHUNK), CHUNK))
    results = jax.lax.map(function, rows_of(tokens, rows))
    return results.reshape(-1, *results.shape[2:])[:count]


def similarities(model: Model, params: Weights, state: Weights, tokens: Tokens) -> jax.Array:
    """The cosine between each query and each answer, which are alternate rows of `tokens`."""

    def pool(tokens: Tokens) -> jax.Array:
        hidden, _ = model.apply(params, state, tokens)
        return (hidden * tokens["attention_mask"][..., None]).sum(axis=1)

    pooled = in_chunks(pool, tokens)
    unit = pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)
    return unit[0::2] @ unit[1::2].T


def classifier(encoder: Graph, classes: int) -> Graph:
    """The encoder's first layers with adapters, a mean over the tokens, and a new linear head."""
    g = cut(lora(encoder, "query|value", rank=8, alpha=16), FEATURES)
    hidden = g.pop_outputs()
    mask = g.tensor("attention_mask").astype("float32")[..., None]
    over_tokens = ops.ReduceSum(axes=1, keepdims=False)
    pooled = over_tokens(hidden * mask) / over_tokens(mask)
    g.output(ops.Linear(hidden.shape[-1], classes)(pooled, name="classifier"), names=["logits"])
    return g


def split(count: int) -> list[np.ndarray]:
    """The indices of the held-out pairs, and of those to train on."""
    return np.split(np.random.default_rng(0).permutation(count), [min(count // 5, 256)])


def batches(indices: np.ndarray, size: int, steps: int) -> np.ndarray:
    """Whole passes, each in a new order. Its last batch is filled from its first."""
    rng, count = np.random.default_rng(0), math.ceil(len(indices) / size)
    passes = range(math.ceil(steps / count))
    return np.vstack([np.resize(rng.permutation(indices), (count, size)) for _ in passes])[:steps]


def train(
    predict: Callable[[Weights, Weights, jax.Array], tuple[jax.Array, jax.Array]],
    params: Weights,
    state: Weights,
    count: int,
    options: argparse.Namespace,
) -> Weights:
    """`predict` gives the logits and the labels for some indices, which are below `count`."""
    held_out, training = split(count)
    optimiser = optax.adamw(options.learning_rate)
    moments = optimiser.init(params)

    @jax.jit
    def loss(params: Weights, state: Weights, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, labels = predict(params, state, indices)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), (logits.argmax(axis=1) == labels).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Weights, moments: optax.OptState, state: Weights, indices: jax.Array) -> tuple:
        gradients, _ = jax.grad(loss, has_aux=True)(params, state, indices)
        updates, moments = optimiser.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments

    def report(when: str) -> None:
        value, accuracy = loss(params, state, held_out)
        print(
            f"{when}: loss {value:.3f}, accuracy {accuracy:.1%} on {len(held_out)} held-out pairs"
        )

    report("before")
    for indices in tqdm(batches(training, options.batch_size, options.steps), disable=None):
        params, moments = jax.block_until_ready(step(params, moments, state, indices))
    report("after")
    return params


def rows_of(tokens: Tokens, rows: jax.Array) -> Tokens:
    return {name: jnp.asarray(array)[rows] for name, array in tokens.items()}


def tune_classifier(
    source: str, pairs: Pairs, options: argparse.Namespace
) -> tuple[Weights, Weights]:
    import onnxruntime

    tokens = tokenize([text for text, _ in pairs], options.length)
    classes, labels = np.unique([label for _, label in pairs], return_inverse=True)
    g = classifier(load_onnx(source), len(classes))
    model = g.compile()
    params, state = model.init(jax.random.key(0))  # Only the adapters and the head are in params.

    def predict(params: Weights, state: Weights, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = in_chunks(lambda x: model.apply(params, state, x)[0], rows_of(tokens, rows))
        return logits, jnp.asarray(labels)[rows]

    params = train(predict, params, state, len(pairs), options)
    export_onnx(g, params, state, options.output)
    print(f"the logits stand for {classes.tolist()}")

    held_out, _ = split(len(pairs))
    session = onnxruntime.InferenceSession(options.output)
    feeds = ({name: array[[row]] for name, array in tokens.items()} for row in held_out)
    logits = np.concatenate([session.run(None, feed)[0] for feed in feeds])
    print(f"onnxruntime: accuracy {np.mean(logits.argmax(axis=1) == labels[held_out]):.1%}")
    return params, state


def tune_encoder(source: str, pairs: Pairs, options: argparse.Namespace) -> tuple[Weights, Weights]:
    tokens = tokenize([text for pair in pairs for text in pair], options.length)
    model = load_onnx(source).compile()
    params, state = model.init()

    def predict(params: Weights, state: Weights, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each query should pick its own answer from those of the batch."""
        batch = rows_of(tokens, (2 * indices[:, None] + jnp.arange(2)).ravel())
        return similarities(model, params, state, batch) / TEMPERATURE, jnp.arange(len(indices))

    params = train(predict, params, state, len(pairs), options)
    save_onnx(source, params, state, options.output)
    return params, state


def main(arguments: list[str] | None = None) -> tuple[Weights, Weights]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("output", type=Path, help="where to write the tuned model")
    add("--classify", action="store_true", help="train a classifier, and not the encoder")
    add("--pairs", type=Path, help="a file of lines `query<TAB>answer`, or `text<TAB>class`")
    add("--overwrite", action="store_true", help="replace the output file if it exists")
    add("--length", type=int, help="cut each text at this many tokens (default: keep them whole)")
    add("--steps", type=int, help=f"default: one pass over the pairs, and at least {MIN_STEPS}")
    add("--batch-size", type=int, default=16)
    add("--learning-rate", type=float, help="default: 5e-5, or 3e-3 with --classify")
    options = parser.parse_args(arguments)
    if options.learning_rate is None:
        options.learning_rate = 3e-3 if options.classify else 5e-5
    if options.length is not None and not 3 <= options.length <= MAX_TOKENS:
        parser.error(f"--length is {options.length}, but this model takes 3 to {MAX_TOKENS} tokens")
    if options.batch_size < 1 or (options.steps is not None and options.steps < 1):
        parser.error("--batch-size and --steps must be positive")
    if options.output.is_dir():
        parser.error(f"{options.output} is a folder; name the file to write")
    if os.path.lexists(options.output) and not options.overwrite:
        parser.error(f"{options.output} exists; choose another name, or pass --overwrite")
    if not options.output.parent.is_dir():
        parser.error(f"the folder {options.output.parent} does not exist")

    pairs = read_pairs(options.pairs) if options.pairs else standard_library_pairs()
    if options.classify and not options.pairs:
        pairs = [(summary, name.split()[0]) for summary, name in pairs]
    if options.classify:
        check_classes(pairs)
    held_out, training = split(len(pairs))
    if len(training) < options.batch_size or not len(held_out):
        parser.error(f"{len(pairs)} pairs are too few for batches of {options.batch_size}")
    options.steps = options.steps or max(MIN_STEPS, math.ceil(len(training) / options.batch_size))
    passes = options.steps * options.batch_size / len(training)
    print(f"{options.steps} steps: {passes:.2f} passes over {len(training):,} pairs")

    tune = tune_classifier if options.classify else tune_encoder
    weights = tune(hf_hub_download(REPOSITORY, "onnx/model.onnx"), pairs, options)
    print(f"saved {options.output}")
    return weights


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A class can hold any character.
    main()
