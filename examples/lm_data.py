"""Rows of tokens for `train_lm.py`: from plain text, or from the records of a JSONL file."""

import bisect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jinja2
import lm_records
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

IGNORE = -100  # The label of a position that is left out of the loss.
Turn = tuple[
    list[int], int
]  # The tokens up to an answer's end token, and where that answer starts.


class Pair(NamedTuple):
    line: int
    prompt: str
    answer: str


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


def read_pairs(path: Path) -> list[Pair]:
    """The lines of a file that has only prompt and answer pairs."""
    records = lm_records.read(path)
    pairs = lm_records.for_each_line(path, records, lambda i, x: Pair(i, **lm_records.pair(x)))
    return list(pairs.values())


def encode_pairs(pairs: list[Pair], tokenizer: Tokenizer, end: int, limit: int) -> Batch:
    """A padded row for each pair. Only the answer, and the `end` token after it, have labels."""
    sequences = []
    for line, prompt, answer in pairs:
        sequences += _joined([_pair_turn(prompt, answer, tokenizer, end)])
        if (length := len(sequences[-1].tokens)) > limit:
            raise ValueError(f"line {line}: {length} tokens, but --length is {limit}.")
    return Batch(*to_rows(sequences, padding=end))


def encode_records(
    path: Path,
    records: dict[int, dict],
    tokenizer: "PreTrainedTokenizerFast",
    ends: list[int],
    limit: int,
) -> list[Sequence]:
    """Sequences of up to `limit` tokens, with labels for the answers and their end tokens."""
    special = {x.content: i for i, x in tokenizer.added_tokens_decoder.items() if x.special}

    def encode(number: int, record: dict) -> list[Sequence]:
        if "messages" in record:
            turns = list(_turns(record, tokenizer, ends, special))
        else:
            turns = [_pair_turn(**record, tokenizer=tokenizer.backend_tokenizer, end=ends[0])]
        fitting = [(ids, start) for ids, start in turns if len(ids) - 1 <= limit]
        if not fitting:
            least = min(len(ids) - 1 for ids, _ in turns)
            raise ValueError(f"{least} tokens to the end of an answer, but --length is {limit}")
        if len(fitting) < len(turns):
            lost = f"{len(turns) - len(fitting)} of {len(turns)} answers end past --length"
            print(f"warning: {path}, line {number}: {lost}, and are left out.", file=sys.stderr)
        return _joined(fitting)

    return [x for some in lm_records.for_each_line(path, records, encode).values() for x in some]


def _pair_turn(prompt: str, answer: str, tokenizer: Tokenizer, end: int) -> Turn:
    before = tokenizer.encode(prompt).ids or [end]
    return [*before, *tokenizer.encode(answer, add_special_tokens=False).ids, end], len(before)


def _turns(
    record: dict, tokenizer: "PreTrainedTokenizerFast", ends: list[int], special: dict[str, int]
) -> Iterator[Turn]:
    messages, tools = record["messages"], record.get("tools")
    if not tokenizer.chat_template:
        raise ValueError('the model has no chat template, which "messages" needs')
    whole = str(record)
    if token := next((x for x in special if x in whole), None):
        raise ValueError(f"a message holds {token!r}, which the model would read as a control")
    has_tools = tools or any(message.get("tool_calls") for message in messages)
    if has_tools and "tool" not in str(tokenizer.chat_template):
        raise ValueError("the model's chat template has no place for tools")

    def render(messages: list[dict], **options: bool) -> list[int]:
        try:
            text = tokenizer.apply_chat_template(messages, tools, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it: {error}") from None
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    for turn in (i for i, message in enumerate(messages) if lm_records.is_answer(message)):
        prompt = render(messages[:turn], add_generation_prompt=True)
        ids = render(messages[: turn + 1])
        # The prompt's last token may merge with the answer's first.
        start = next((i for i, x in enumerate(prompt) if ids[i : i + 1] != [x]), len(prompt))
        if start < len(prompt) and start < len(render(messages[:turn])) - 1:
            # Part of the prompt would count as the answer.
            raise ValueError(
                f"the chat template changes the prompt once message {turn + 1} follows"
            )
        # A base model's template may close a turn with a token that is not among its ends.
        for closing in ends, set(special.values()):
            if found := [i for i in range(start, len(ids)) if ids[i] in closing]:
                break
        yield ids[: found[-1] + 1] if found else ids + ends[:1], start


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
