"""The tokenizer that exports of scikit-learn's text vectorisers start with."""

import re

import numpy as np

from ...op import STRING, TensorType
from ..strings import RegexFullMatch
from .base import MicrosoftOp

__all__ = ["Tokenizer"]


class Tokenizer(MicrosoftOp, host=True, differentiable=False):
    """Each string's tokens along a new last axis, filled out with `pad_value`.

    Tokens are the matches of `tokenexp`, or what lies between those of `separators`; one empty
    separator gives characters. Those shorter than `mincharnum` are dropped. `mark` puts the
    characters 2 and 3 around each string's tokens, unless no string has any. Patterns are read as
    `RegexFullMatch` reads them.
    """

    mark: bool
    mincharnum: int
    pad_value: str
    separators: tuple[str, ...] = ()
    tokenexp: str = ""

    def validate(self) -> None:
        if bool(self.separators) == bool(self.tokenexp):
            raise ValueError("exactly one of separators and tokenexp must be set.")
        for pattern in (*self.separators, self.tokenexp):
            RegexFullMatch(pattern)

    def apply(self, x: np.ndarray) -> np.ndarray:
        if x.dtype != STRING:
            raise TypeError(f"expected strings, got {x.dtype}")
        rows = [self._tokens(text) for text in x.flat]
        if self.mark and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        width = max(map(len, rows), default=0)
        padded = [row + [self.pad_value] * (width - len(row)) for row in rows]
        return np.array(padded, STRING).reshape(*x.shape, width)

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(None if x.shape is None else (*x.shape, None), STRING)

    def _tokens(self, text: str) -> list[str]:
        tokens = [text]
        if self.tokenexp:
            tokens = [match[0] for match in re.finditer(self.tokenexp, text, re.ASCII)]
        for separator in self.separators:
            pattern = re.compile(separator, re.ASCII)
            tokens = [part for x in tokens for part in pattern.split(x)[:: pattern.groups + 1]]
        return [token for token in tokens if len(token) >= max(self.mincharnum, 1)]
