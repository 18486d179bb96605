"""Pallas GPU kernels for JAX, with forward and backward passes."""

from .core.dispatch import (
    Implementation,
    default_implementation,
    get_default_implementation,
    kernel_tuning,
)
from .core.tuning import Tuning
from .losses.cross_entropy import cross_entropy, cross_entropy_and_grad, linear_cross_entropy
from .losses.distillation import distillation_loss, linear_distillation_loss
from .losses.head.sparse import log_kept_share
from .losses.lazy.logits import LazyLogits
from .losses.lazy.transform import lazy_logits
from .losses.log_probs import linear_log_probs, linear_token_loss, log_probs, token_loss
from .losses.objectives.cross_entropy import CrossEntropyStats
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
from .skipping.masked_map import masked_map

__all__ = [
    "CrossEntropyStats",
    "Implementation",
    "LazyLogits",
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
    "lazy_logits",
    "leaky_relu",
    "less",
    "less_equal",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_token_loss",
    "log_kept_share",
    "log_probs",
    "logsigmoid",
    "masked_fill",
    "masked_map",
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
    "token_loss",
    "where",
]

# So that neither a pickle nor a signature names a private file.
for _name in set(__all__) - {"Implementation"}:  # That one is a `Literal`, which is shared.
    globals()[_name].__module__ = __name__
