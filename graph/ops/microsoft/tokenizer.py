"""The tokenizer that exports of scikit-learn's text vectorisers start with."""

from collections.abc import Callable

import numpy as np

from ...op import STRING, TensorType
from ..tensor.strings import compiled, matching_time, padded, require_usable
from .base import MicrosoftOp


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
            require_usable(pattern)

    def apply(self, x: np.ndarray) -> np.ndarray:
        if x.dtype != STRING:
            raise TypeError(f"expected strings, got {x.dtype}")
        with matching_time(x) as left:
            rows = (self._tokens(text, left) for text in x.flat)
            marked = (["\x02", *row, "\x03"] if self.mark else row for row in rows)
            table, _ = padded(marked, self.pad_value)
        width = 0 if self.mark and table.shape[1] == 2 else table.shape[1]
        return table[:, :width].reshape(*x.shape, width)

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(None if x.shape is None else (*x.shape, None), STRING)

    def _tokens(self, text: str, seconds_left: Callable[[], float]) -> list[str]:
        tokens = [text]
        if self.tokenexp:
            matches = compiled(self.tokenexp).finditer(text, timeout=seconds_left())
            tokens = [match[0] for match in matches]
        for separator in self.separators:
            pattern = compiled(separator)
            splits = (pattern.split(x, timeout=seconds_left()) for x in tokens)
            tokens = [part for parts in splits for part in parts[:: pattern.groups + 1] if part]
        return [token for token in tokens if len(token) >= max(self.mincharnum, 1)]
