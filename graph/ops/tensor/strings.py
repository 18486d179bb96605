"""Ops on strings, which are NumPy arrays of `str` objects and never reach the device."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import jax.numpy as jnp
import numpy as np

from ...op import STRING, OnnxOp, Op, TensorType
from ...op.limits import (
    MATCHING_BYTES_PER_SECOND,
    MATCHING_SECONDS,
    LimitError,
    current_budget,
    require_at_most,
    string_bytes,
)

if TYPE_CHECKING:
    import regex


_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": str.lower,
    "UPPER": str.upper,
}
# Compiling a pattern spells out its counted repeats.
_MAX_REPEATS = 100_000


def require_usable(pattern: str) -> None:
    try:
        if re.search(r"\[:\^?[a-z]+:\]", pattern):
            raise re.error("POSIX character classes are not supported")
        re.compile(pattern, re.ASCII)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"can't use the pattern {pattern!r}: {error}.") from None
    counts = re.findall(r"(\)\s*)?\{(\d+)", pattern)
    nested = math.prod(max(int(count), 1) for is_group, count in counts if is_group)
    single = sum(int(count) for is_group, count in counts if not is_group)
    require_at_most(_MAX_REPEATS, nested * max(single, 1), "the pattern has up to {} repeats")


def compiled(pattern: str) -> regex.Pattern[str]:
    """Unlike `re`, this library takes a timeout."""
    try:
        import regex
    except ImportError as error:
        raise ImportError('Patterns need regex: pip install "pallas-ops[onnx]"') from error
    return regex.compile(pattern, regex.ASCII)


@contextlib.contextmanager
def matching_time(texts: np.ndarray) -> Iterator[Callable[[], float]]:
    """Gives a function for the seconds that are left to match `texts` in."""
    budget, earned = current_budget(), string_bytes(texts) / MATCHING_BYTES_PER_SECOND
    deadline = time.thread_time() + budget.matching_seconds_left + earned
    try:
        yield lambda: max(deadline - time.thread_time(), 0)
    except TimeoutError:
        limit = f"{MATCHING_SECONDS + earned:.0f} seconds"
        raise LimitError(f"matching patterns takes longer than the limit of {limit}") from None
    budget.matching_seconds_left = min(deadline - time.thread_time(), MATCHING_SECONDS)


def padded(rows: Iterable[list[str]], fill: str) -> tuple[np.ndarray, list[int]]:
    """Rows of new strings, filled out to one width, and how many each had."""
    budget, kept = current_budget(), []
    for row in rows:
        budget.spend_on_strings(elements=len(row), new=len(row))
        kept.append(row)
    counts = list(map(len, kept))
    budget.spend_on_strings(elements=len(kept) * max(counts, default=0))
    table = np.full((len(kept), max(counts, default=0)), np.array(fill, STRING))
    for place, row in zip(table, kept, strict=True):
        place[: len(row)] = row
    return table, counts


def _each(function: Callable[..., Any], dtype: Any, *arrays: np.ndarray) -> np.ndarray:
    """`function` of the broadcast strings, one by one."""
    for array in arrays:
        if array.dtype.kind not in "OUT":
            raise TypeError(f"expected strings, got {array.dtype}")
    return np.vectorize(function, [dtype])(*(array.astype(STRING) for array in arrays))


class _StringOp(Op):
    host = True
    differentiable = False


class StringConcat(_StringOp, OnnxOp):
    """Joins each string of `x` to that of `y`, with broadcasting."""

    def apply(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _each(str.__add__, STRING, x, y)

    def infer(self, *inputs: TensorType) -> TensorType:
        shapes = [x.shape for x in inputs if x.shape is not None]
        return TensorType(jnp.broadcast_shapes(*shapes) if len(shapes) == 2 else None, STRING)


class RegexFullMatch(_StringOp, OnnxOp):
    """Whether each whole string matches `pattern`.

    As in RE2, `\\d`, `\\s`, `\\w` and `\\b` are ASCII. Syntax that Python's `re` lacks or reads
    otherwise (`\\p{Greek}`, `[[:alpha:]]`) is refused.
    """

    pattern: str

    def validate(self) -> None:
        require_usable(self.pattern)

    def apply(self, x: np.ndarray) -> np.ndarray:
        pattern = compiled(self.pattern)
        with matching_time(x) as left:
            return _each(lambda text: bool(pattern.fullmatch(text, timeout=left())), bool, x)

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].shape, np.dtype(bool))


class StringSplit(_StringOp, OnnxOp):
    """Splits each string at `delimiter`, or at runs of spaces if that is empty.

    Gives the parts along a new last axis, filled out with empty strings, and how many each has.
    """

    delimiter: str = ""
    maxsplit: int = -1

    def apply(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts, counts = padded(map(self._split, _each(str, STRING, x).flat), "")
        return parts.reshape(*x.shape, parts.shape[1]), np.array(counts, np.int64).reshape(x.shape)

    def _split(self, text: str) -> list[str]:
        if self.delimiter:
            return text.split(self.delimiter, self.maxsplit) if text else []
        return text.strip().split(None, self.maxsplit)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, TensorType]:
        shape = inputs[0].shape
        parts = TensorType(None if shape is None else (*shape, None), STRING)
        return parts, TensorType(shape, np.dtype(np.int64))


class StringNormalizer(_StringOp, OnnxOp):
    """Drops the `stopwords` from a `[C]` or `[1, C]` tensor, and changes the case of the rest.

    If nothing is left, the result is one empty string. Case follows Unicode in every `locale`.
    """

    case_change_action: Literal["NONE", "LOWER", "UPPER"] = "NONE"
    is_case_sensitive: bool = False
    locale: str = ""
    stopwords: tuple[str, ...] = ()

    def apply(self, x: np.ndarray) -> np.ndarray:
        if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
            raise ValueError(f"x must have shape [C] or [1, C], got {x.shape}")
        fold = str if self.is_case_sensitive else str.lower
        stopwords = set(map(fold, self.stopwords))
        kept = x[_each(lambda word: fold(word) not in stopwords, bool, x)].tolist() or [""]
        change = _CASE_CHANGES[self.case_change_action]
        return np.array([change(word) for word in kept], STRING).reshape(*x.shape[:-1], -1)

    def infer(self, *inputs: TensorType) -> TensorType:
        shape = inputs[0].shape
        return TensorType(None if shape is None else (*shape[:-1], None), STRING)
