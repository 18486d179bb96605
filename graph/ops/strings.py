"""Ops on strings, which are NumPy arrays of `str` objects and never reach the device."""

import re
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from ..op import STRING, OnnxOp, Op, TensorType

__all__ = ["RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"]

_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": str.lower,
    "UPPER": str.upper,
}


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
        try:
            if re.search(r"\[:\^?[a-z]+:\]", self.pattern):
                raise re.error("POSIX character classes are not supported")
            re.compile(self.pattern, re.ASCII)
        except re.error as error:
            raise ValueError(f"can't use the pattern {self.pattern!r}: {error}.") from None

    def apply(self, x: np.ndarray) -> np.ndarray:
        return _each(lambda text: bool(re.fullmatch(self.pattern, text, re.ASCII)), bool, x)

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].shape, np.dtype(bool))


class StringSplit(_StringOp, OnnxOp):
    """Splits each string at `delimiter`, or at runs of spaces if that is empty.

    Gives the parts along a new last axis, filled out with empty strings, and how many each has.
    """

    delimiter: str = ""
    maxsplit: int = -1

    def apply(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = [self._split(text) for text in _each(str, STRING, x).flat]
        counts = np.array([len(row) for row in rows], np.int64).reshape(x.shape)
        width = counts.max(initial=0)
        parts = np.array([row + [""] * (width - len(row)) for row in rows], STRING)
        return parts.reshape(*x.shape, width), counts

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
