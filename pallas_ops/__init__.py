"""Pallas GPU kernels for JAX, with forward and backward passes."""

import sys

from .core.dispatch import (
    Implementation,
    default_implementation,
    get_default_implementation,
    kernel_tuning,
)
from .core.tuning import Tuning
from .losses.arguments import LossOptions
from .losses.cross_entropy import cross_entropy, cross_entropy_and_grad
from .losses.distillation import DistillationOptions, distillation_loss, linear_distillation_loss
from .losses.linear_cross_entropy import linear_cross_entropy
from .losses.log_probs import linear_log_probs, linear_token_loss, log_probs
from .losses.objectives.interface import CrossEntropyStats
from .losses.objectives.tokens import Token
from .masked import count_true, masked_fill, masked_scatter, masked_select, where
from .pointwise.activations import (
    celu,
    elu,
    gelu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    silu_gate,
    softplus,
    softshrink,
    softsign,
    tanh,
    tanhshrink,
    threshold,
)
from .pointwise.arithmetic import (
    add,
    clip,
    div,
    elem_mean,
    elem_sum,
    equal,
    fmod,
    greater,
    greater_equal,
    less,
    less_equal,
    maximum,
    minimum,
    mod,
    mul,
    not_equal,
    pow,
    sub,
)
from .pointwise.elementwise import elementwise

__all__ = [
    "CrossEntropyStats",
    "DistillationOptions",
    "Implementation",
    "LossOptions",
    "Token",
    "Tuning",
    "add",
    "celu",
    "clip",
    "count_true",
    "cross_entropy",
    "cross_entropy_and_grad",
    "default_implementation",
    "distillation_loss",
    "div",
    "elem_mean",
    "elem_sum",
    "elementwise",
    "elu",
    "equal",
    "fmod",
    "gelu",
    "get_default_implementation",
    "greater",
    "greater_equal",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "kernel_tuning",
    "leaky_relu",
    "less",
    "less_equal",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_token_loss",
    "log_probs",
    "logsigmoid",
    "masked_fill",
    "masked_scatter",
    "masked_select",
    "maximum",
    "minimum",
    "mish",
    "mod",
    "mul",
    "not_equal",
    "pow",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "silu_gate",
    "softplus",
    "softshrink",
    "softsign",
    "sub",
    "tanh",
    "tanhshrink",
    "threshold",
    "where",
]

# A pickle names the module that defined a function. Those of release 0.1 lead here.
_MOVED = (
    "activations arithmetic compaction cross_entropy dispatch elementwise linear_cross_entropy "
    "loss_options loss_rows"
)
sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in _MOVED.split()})
