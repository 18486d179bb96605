"""What a bad model raises, and the limits past which a model is bad."""

from collections import Counter
from collections.abc import Iterable

OLDEST_OPSET = 7
# Exporters nest `If` and `Loop` a few deep, and their functions as deep as the model's modules.
MAX_SUBGRAPH_DEPTH = 16
MAX_FUNCTION_DEPTH = 64
# An exported transformer has a few hundred nodes a layer.
MAX_EXPANDED_NODES = 500_000
# Each call copies a function's attributes, and puts its own name before those of the nodes.
MAX_EXPANDED_BYTES = 2**30
# The most that a tensor stored in an ONNX file can hold.
MAX_CONSTANT_BYTES = 2**31

_MAX_LISTED = 100


class Unsupported(ValueError):
    """A problem of the whole model, which is listed once however many nodes meet it."""


class OnnxError(ValueError):
    """A model that can't be loaded or saved. `problems` holds every reason."""

    def __init__(self, action: str, problems: Iterable[str]) -> None:
        counts = Counter(problems)
        self.action = action
        self.problems = tuple(counts)
        lines = [text if n == 1 else f"{text} ({n} times)" for text, n in counts.items()]
        if len(lines) > _MAX_LISTED:
            lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more, in this error's problems"]
        separator = " " if len(lines) == 1 else "\n  - "
        super().__init__(separator.join([f"{action}:", *lines]))

    def __reduce__(self) -> tuple[type, tuple[str, tuple[str, ...]]]:
        return type(self), (self.action, self.problems)
