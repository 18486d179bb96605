"""A PyTorch module as a graph, and its weights as a `state_dict` again.

Only this package imports PyTorch, and `graph` imports it on first use.
"""

try:
    import onnxscript  # noqa: F401
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError('from_torch needs an extra: pip install "pallas-ops[torch]"') from error

from .load import from_torch
from .state_dict import to_state_dict

__all__ = ["from_torch", "to_state_dict"]
