"""Every op class, in a folder for each family.

A class that any module here defines is `graph.ops.X`, unless it is private or `abstract`.
"""

# ruff: noqa: F403, F405
# mypy: disable-error-code="assignment"
import importlib
import pkgutil
from typing import TYPE_CHECKING

from ..op import Op, pickling, sources

if TYPE_CHECKING:  # The same, for editors and type checkers.
    from ..op.sources import *
    from .attention.linear import *
    from .attention.multi_head import *
    from .attention.rotary import *
    from .composite import *
    from .control_flow import *
    from .losses.fused import *
    from .losses.likelihood import *
    from .maths.arithmetic import *
    from .maths.functions import *
    from .maths.logic import *
    from .maths.matrices import *
    from .maths.reductions import *
    from .maths.spectral import *
    from .microsoft.activations import *
    from .microsoft.attention import *
    from .microsoft.dynamic import *
    from .microsoft.experts import *
    from .microsoft.fused import *
    from .microsoft.grouped_query import *
    from .microsoft.low_bit import *
    from .microsoft.norms import *
    from .microsoft.qlinear import *
    from .microsoft.tokenizer import *
    from .ml.classical import *
    from .ml.features import *
    from .ml.linear import *
    from .ml.maps import *
    from .ml.support_vectors import *
    from .ml.trees import *
    from .nn.activations import *
    from .nn.blocks import *
    from .nn.dense import *
    from .nn.normalisation import *
    from .nn.recurrent import *
    from .nn.softmax import *
    from .quantised.linear import *
    from .quantised.packing import *
    from .spatial.convolution import *
    from .spatial.detection import *
    from .spatial.images import *
    from .spatial.low_rank import *
    from .spatial.padding import *
    from .spatial.pooling import *
    from .spatial.pooling_layers import *
    from .spatial.resizing import *
    from .spatial.sampling import *
    from .tensor.casts import *
    from .tensor.creation import *
    from .tensor.gathering import *
    from .tensor.masked import *
    from .tensor.randomness import *
    from .tensor.searching import *
    from .tensor.sequences import *
    from .tensor.sharding import *
    from .tensor.strings import *
    from .tensor.structure import *
    from .training import *


def _op_classes() -> dict[str, type[Op]]:
    found = pkgutil.walk_packages(__path__, f"{__name__}.")
    return {
        name: cls
        for module in [sources, *(importlib.import_module(x.name) for x in found)]
        for name, cls in vars(module).items()
        if isinstance(cls, type) and issubclass(cls, Op) and cls.__module__ == module.__name__
        if not (name.startswith("_") or vars(cls).get("abstract"))
    }


_CLASSES = _op_classes()
globals().update(_CLASSES)
__all__ = sorted(_CLASSES)
pickling.publish(globals())
