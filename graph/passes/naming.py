"""Patterns over names, and lists of names for error messages."""

import re
from collections.abc import Iterable

#: What exporters call a tensor that they computed, such as the transpose of a weight.
MADE_UP_NAME = re.compile(
    r"\d+|onnx::.*|(val|_v|t|permute|transpose)_\d+|const_.*__\d+|.*(_output_\d+|_transposed)"
)
_MAX_LISTED = 40


def compile_pattern(argument: str, pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    if not isinstance(pattern, str | re.Pattern):
        raise TypeError(f"{argument} must be one regular expression, got {pattern!r}.")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{argument} is no regular expression: {error} in {pattern!r}.") from None


def listing(names: Iterable[str]) -> str:
    """Names on lines of their own, to follow a colon."""
    lines = list(dict.fromkeys(names))
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more"]
    return "".join(f"\n  {line}" for line in lines) or " none."
