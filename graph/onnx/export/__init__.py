"""Writing any graph as ONNX. Each module of rules registers them when it is imported."""

from . import attention, indexing, layers, losses  # noqa: F401
from .graphs import export_onnx

__all__ = ["export_onnx"]
