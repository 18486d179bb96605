"""From a graph to pure `init` and `apply` functions."""

from .model import Model

__all__ = ["Model"]
