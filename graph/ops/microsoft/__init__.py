"""The operators that onnxruntime's optimiser, quantiser and model builder write.

They are in the domain `com.microsoft`, and are built on the bodies of ONNX's own operators.
"""

# ruff: noqa: F403
from .activations import *
from .attention import *
from .dynamic import *
from .experts import *
from .fused import *
from .grouped_query import *
from .low_bit import *
from .norms import *
from .qlinear import *
from .tokenizer import *
