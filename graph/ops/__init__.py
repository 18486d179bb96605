"""Every op kind, one module a family."""

# ruff: noqa: F403
from ..sources import *
from .activations import *
from .adapters import *
from .arithmetic import *
from .attention import *
from .blocks import *
from .casts import *
from .classical import *
from .composite import *
from .control_flow import *
from .convolution import *
from .creation import *
from .cross_entropy import *
from .dense import *
from .detection import *
from .distillation import *
from .gates import *
from .gathering import *
from .gradients import *
from .images import *
from .log_probs import *
from .logic import *
from .masked import *
from .maths import *
from .matrices import *
from .microsoft import *
from .ml import *
from .normalisation import *
from .onnx_losses import *
from .packing import *
from .padding import *
from .pooling import *
from .pooling_layers import *
from .quantisation import *
from .randomness import *
from .recurrent import *
from .reductions import *
from .resizing import *
from .sampling import *
from .searching import *
from .sequences import *
from .softmax import *
from .spectral import *
from .strings import *
from .structure import *
from .training import *

__all__ = [
    name for name, kind in sorted(vars().items()) if isinstance(kind, type) and name[0] != "_"
]
