"""Functions from graph to graph, each built on `rewrite`.

Each leaves its input alone, renames no weight, and takes time linear in the graph's size.
"""

from ..op.pickling import publish
from .adapters import lora, merge_lora
from .checkpointing import checkpoint
from .constraints import constrain
from .conv_bn_silu import fuse_conv_bn_silu
from .cutting import cut
from .elementwise_chains import fuse_elementwise_chains
from .padding import skip_padding
from .patterns import prepare_for_compiling
from .precision import mixed_precision
from .rewriter import Rewriter, rewrite
from .scanning import scan_layers

__all__ = [
    "Rewriter",
    "checkpoint",
    "constrain",
    "cut",
    "fuse_conv_bn_silu",
    "fuse_elementwise_chains",
    "lora",
    "merge_lora",
    "mixed_precision",
    "prepare_for_compiling",
    "rewrite",
    "scan_layers",
    "skip_padding",
]
publish(globals())
