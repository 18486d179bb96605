"""Rows of tokens for `train_lm.py`: from Python's manual, or from a data file's records."""

import bisect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from . import formats
from .chat import Chat, Turn, spells
from .formats import Place
from .records import Note, Notes, Record

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

IGNORE = -100  # The label of a position that is left out of the loss.


class Sequence(NamedTuple):
    """Each label is the token after its position, or `IGNORE`."""

    tokens: list[int]
    labels: list[int]

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: 1 + next(i for i, x in enumerate(self.labels) if x != IGNORE)]


class Batch(NamedTuple):
    """A sequence in each row."""

    tokens: np.ndarray
    labels: np.ndarray


class PackedBatch(NamedTuple):
    """Several sequences in each row, which `segments` numbers."""

    tokens: np.ndarray
    labels: np.ndarray
    segments: np.ndarray


Rows = Batch | PackedBatch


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


def encode_text(text: str, tokenizer: Tokenizer, length: int) -> Batch:
    """Every window of `length` tokens, as views of one array."""
    ids = np.array(tokenizer.encode(text).ids, np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(ids, length + 1)
    return Batch(windows[:, :-1], windows[:, 1:])


def encode_records(
    path: Path,
    records: dict[Place, Record],
    tokenizer: "PreTrainedTokenizerFast",
    ends: list[int],
    limit: int,
) -> list[Sequence]:
    """Sequences of up to `limit` tokens, with labels for the texts, the answers and their ends."""
    chat, notes, bare = Chat(tokenizer, ends), Notes(path), tokenizer.backend_tokenizer

    def encode(place: Place, record: Record) -> list[Sequence]:
        if "text" in record:
            return _text_sequences(record["text"], bare, ends[0], limit, notes.at(place))
        if "pair" in record and not tokenizer.chat_template:
            record = record["pair"]
        if "messages" in record:
            turns = list(chat.turns(record, notes.at(place)))
        else:
            turns = [_pair_turn(**record, tokenizer=bare, end=ends[0])]
        fitting = [turn for turn in turns if len(turn.ids) - 1 <= limit]
        if not fitting:
            least = min(len(turn.ids) - 1 for turn in turns)
            raise ValueError(f"{least} tokens to the end of an answer, but --length is {limit}")
        if lost := len(turns) - len(fitting):
            notes.at(place)(f"{lost} of {len(turns)} answers end past --length, and are left out")
        return _joined(fitting)

    encoded = formats.for_each(path, records, encode)
    notes.print()
    return [x for some in encoded.values() for x in some]


def _opening(text: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before a text, and the text's own tokens. Not what it puts after."""
    encoding = tokenizer.encode(text)
    ids, own = encoding.ids, [i for i, x in enumerate(encoding.sequence_ids) if x is not None]
    return (ids[: own[0]], ids[own[0] : own[-1] + 1]) if own else (ids[:1], [])


def _text_sequences(
    text: str, tokenizer: Tokenizer, end: int, limit: int, note: Note
) -> list[Sequence]:
    """As many as it takes for each of the text's tokens to be a label once."""
    added, own = _opening(text, tokenizer)
    if not spells(tokenizer.decode(own, skip_special_tokens=False), [text]):
        note("the tokenizer drops or changes some of the text's characters")
    ids = own if added and own[: len(added)] == added else [*(added or [end]), *own]
    ids = ids if ids[1:][-1:] == [end] else [*ids, end]
    pieces = (ids[i : i + limit + 1] for i in range(0, len(ids) - 1, limit))
    return [Sequence(x[:-1], x[1:]) for x in pieces]


def _pair_turn(prompt: str, answer: str, tokenizer: Tokenizer, end: int) -> Turn:
    """The prompt keeps the tokens that it has in use, and the answer's spell what follows."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    def spell(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=False)

    def candidates() -> Iterator[list[int]]:
        yield encode(answer)
        # SentencePiece starts a text with a space, unless something comes before it.
        for context in prompt, "\n":
            ids, skipped = encode(context + answer), encode(context)
            if ids[: len(skipped)] == skipped:
                yield ids[len(skipped) :]

    added, own = _opening(prompt, tokenizer)
    before, whole = [*added, *own] or [end], spell(encode(prompt + answer))
    for ids in candidates():
        if spell(own + ids) == whole and spells(spell(ids), [answer]):
            return Turn([*before, *ids, end], len(before))
    raise ValueError(f"the tokenizer can't spell the answer, only {spell(encode(answer))[:60]!r}")


def _joined(turns: list[Turn]) -> list[Sequence]:
    """One sequence for all turns, unless the template rewrites earlier ones, as Qwen3's does.

    Then a turn gets a sequence of its own, to be learnt after the very prompt that it will follow.
    """
    sequences, before = list[Sequence](), list[int]()
    for ids, start in turns:
        continues = before and ids[:start][: len(before)] == before
        labels = sequences.pop().labels if continues else []
        labels += [IGNORE] * (start - 1 - len(labels)) + ids[start:]
        sequences.append(Sequence(ids[:-1], labels))
        before = ids
    return sequences


def to_rows(sequences: list[Sequence], packed_length: int | None = None, padding: int = 0) -> Rows:
    """A padded row for each sequence, or with `packed_length` as few rows as best fit finds."""
    rows = _pack(sequences, packed_length) if packed_length else [[x] for x in sequences]
    shape = len(rows), max(sum(len(x.tokens) for x in row) for row in rows)
    tokens, labels, segments = (np.full(shape, fill, np.int32) for fill in (padding, IGNORE, -1))
    for number, row in enumerate(rows):
        end = 0
        for segment, sequence in enumerate(row):
            start, end = end, end + len(sequence.tokens)
            place = number, slice(start, end)
            tokens[place], labels[place], segments[place] = *sequence, segment
    return PackedBatch(tokens, labels, segments) if packed_length else Batch(tokens, labels)


def _pack(sequences: list[Sequence], length: int) -> list[list[Sequence]]:
    """Puts each sequence, longest first, in the fullest row that has room for it."""
    rows, rooms = list[list[Sequence]](), list[tuple[int, int]]()  # Sorted (room, row) pairs.
    for sequence in sorted(sequences, key=lambda x: -len(x.tokens)):
        if (best := bisect.bisect(rooms, (len(sequence.tokens), -1))) == len(rooms):
            rooms.append((length, len(rows)))
            rows.append([])
        room, row = rooms.pop(best)
        rows[row].append(sequence)
        bisect.insort(rooms, (room - len(sequence.tokens), row))
    return rows


def shuffled_batches(data: Rows, size: int, seed: int) -> Iterator[Rows]:
    """Batches without end. Each row comes once before any comes again."""
    rng, queue = np.random.default_rng(seed), np.empty(0, int)
    while True:
        while len(queue) < size:
            queue = np.concatenate([queue, rng.permutation(len(data.tokens))])
        rows, queue = queue[:size], queue[size:]
        yield data._make(x[rows] for x in data)
