"""The one place where the IR reaches the layers above it.

Convenience methods such as `g.compile()`, `x + y` and `op(x)` call code that is built on the IR.
They name it as `upward.compiler`, which is imported on first use. Nothing else may.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import compiler, display, ir, ops, passes

__all__ = ["compiler", "display", "ir", "ops", "passes"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", __package__)
