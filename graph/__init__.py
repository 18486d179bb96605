"""An Op IR that compiles to jitted, differentiable JAX functions."""

import importlib
from typing import TYPE_CHECKING, Any

from . import migrate, ops, passes
from .compiler import Model
from .generation import generate
from .ir import Edge, Graph, Node, Tensor
from .ir.tracing import Sequential
from .op import Context, Op, Static, TensorType, Weight
from .op.pickling import publish as _publish
from .op.values import NodeError
from .ops.composite import is_fusable_elementwise
from .passes import (
    checkpoint,
    constrain,
    cut,
    lora,
    merge_lora,
    mixed_precision,
    scan_layers,
    skip_padding,
)

if TYPE_CHECKING:
    from . import nnx as nnx
    from . import onnx as onnx
    from .onnx import OnnxError as OnnxError
    from .onnx import export_onnx as export_onnx
    from .onnx import load_onnx as load_onnx
    from .onnx import save_onnx as save_onnx
    from .onnx import tensor_roles as tensor_roles
    from .onnx.pytorch import from_torch as from_torch
    from .onnx.pytorch import to_state_dict as to_state_dict

# The names that need an extra are left out, so that `import *` works without it.
__all__ = [
    "Context",
    "Edge",
    "Graph",
    "Model",
    "Node",
    "NodeError",
    "Op",
    "Sequential",
    "Static",
    "Tensor",
    "TensorType",
    "Weight",
    "checkpoint",
    "constrain",
    "cut",
    "generate",
    "is_fusable_elementwise",
    "lora",
    "merge_lora",
    "migrate",
    "mixed_precision",
    "ops",
    "passes",
    "scan_layers",
    "skip_padding",
]
_publish(globals())


def __getattr__(name: str) -> Any:
    if name in ("nnx", "onnx"):
        return importlib.import_module(f".{name}", __name__)
    if name in ("OnnxError", "export_onnx", "load_onnx", "save_onnx", "tensor_roles"):
        return getattr(importlib.import_module(".onnx", __name__), name)
    if name in ("from_torch", "to_state_dict"):
        return getattr(importlib.import_module(".onnx.pytorch", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
