"""Training data for `train_lm.py`: plain text, or prompt and answer pairs from a JSONL file."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

IGNORE = -100  # The label of a position that is left out of the loss.


class Pair(NamedTuple):
    line: int
    prompt: str
    answer: str


class Batch(NamedTuple):
    """Each label is the token after its position, or `IGNORE`."""

    tokens: np.ndarray
    labels: np.ndarray


def byte_tokenizer() -> Tokenizer:
    """A token for each of the 256 bytes, and one for the end of a text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def python_manual() -> str:
    """Real text that comes with every Python."""
    from pydoc_data.topics import topics

    return re.sub(r" {2,}", " ", "\n".join(topics.values()))


def read_pairs(path: Path) -> list[Pair]:
    """The lines `{"prompt": ..., "answer": ...}` of a file. An error gives its line's number."""
    raw = path.read_bytes()
    encoding = "utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_lines(raw[: error.start].decode(encoding)))
        raise ValueError(f"{path}, line {number}: not valid {encoding.upper()}.") from None
    pairs = []
    for number, line in enumerate(_lines(text), 1):
        if line := line.removeprefix("\ufeff").strip():  # Joined files have a mark at each join.
            try:
                pairs.append(Pair(number, *_parse(line)))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}.") from None
    if not pairs:
        raise ValueError(f"{path} has no prompt and answer pairs.")
    return pairs


def _lines(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text)  # `splitlines` also splits inside JSON strings.


def _parse(line: str) -> tuple[str, str]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg}: column {error.colno}"
        raise ValueError(f"not JSON ({problem}); each line must be one whole object") from None
    if not isinstance(record, dict):
        raise ValueError('expected an object with a "prompt" and an "answer"')
    for key in ("prompt", "answer"):
        if key not in record:
            raise ValueError(f'"{key}" is missing; the keys are {list(record)}')
        if not isinstance(record[key], str):
            raise ValueError(f'"{key}" must be a string, got {json.dumps(record[key])[:40]}')
        record[key].encode()  # JSON can spell half of a surrogate pair, which is no text.
    return record["prompt"], record["answer"]


def encode_text(text: str, tokenizer: Tokenizer, length: int) -> Batch:
    """Every window of `length` tokens, as views of one array."""
    ids = np.array(tokenizer.encode(text).ids, np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(ids, length + 1)
    return Batch(windows[:, :-1], windows[:, 1:])


def encode_pairs(pairs: list[Pair], tokenizer: Tokenizer, end: int, limit: int) -> Batch:
    """A padded row for each pair. Only the answer, and the `end` token after it, have labels."""
    rows = []
    for pair in pairs:
        prompt = tokenizer.encode(pair.prompt).ids or [end]
        answer = tokenizer.encode(pair.answer, add_special_tokens=False).ids
        if (length := len(prompt) + len(answer)) > limit:
            raise ValueError(f"line {pair.line}: {length} tokens, but --length is {limit}.")
        rows.append((prompt + answer, [IGNORE] * (len(prompt) - 1) + answer + [end]))
    shape = len(rows), max(len(tokens) for tokens, _ in rows)
    data = Batch(np.full(shape, end, np.int32), np.full(shape, IGNORE, np.int32))
    for row, (tokens, labels) in enumerate(rows):
        data.tokens[row, : len(tokens)], data.labels[row, : len(labels)] = tokens, labels
    return data


def shuffled_batches(data: Batch, size: int, seed: int) -> Iterator[Batch]:
    """Batches without end. Each row comes once before any comes again."""
    rng, queue = np.random.default_rng(seed), np.empty(0, int)
    while True:
        while len(queue) < size:
            queue = np.concatenate([queue, rng.permutation(len(data.tokens))])
        rows, queue = queue[:size], queue[size:]
        yield Batch(data.tokens[rows], data.labels[rows])
