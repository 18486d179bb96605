"""Every elementwise op, with its value and slopes in NumPy, and the error that it is allowed."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, log_ndtr, ndtr

import pallas_ops

ULPS = 4
SIZE = 2048  # One whole tile, or two: a single block and code path keep each check quick.
FLOATS = ["float32", "bfloat16", "float16", "float64"]
INTEGERS = ["int32", "int64", "int8", "int16", "uint8", "uint16", "uint32", "uint64"]


@dataclasses.dataclass(eq=False)
class Case:
    """`value(*xs)` and `slopes(*xs)` are exact, given float64.

    The result is within `ULPS` of `value`, in ulps of the result or of `value_scale(*xs)`,
    whichever is larger. `slope_scales` do the same for the gradients. A step that underflows loses
    bits, and later steps multiply that loss by `magnifies(*xs)`. These are the bounds in
    docs/kernels.md.
    """

    name: str
    value: Callable
    slopes: Callable | None = None
    options: dict = dataclasses.field(default_factory=dict)
    value_scale: Callable = lambda *xs: 0
    slope_scales: Callable = lambda *xs: [0] * len(xs)
    magnifies: Callable = lambda *xs: 1
    keeps_integers: bool = False

    @property
    def arity(self):
        return self.value.__code__.co_argcount

    def __call__(self, *xs, implementation=None):
        return getattr(pallas_ops, self.name)(*xs, **self.options, implementation=implementation)

    def __str__(self):
        return "-".join([self.name, *map(str, self.options.values())])


def with_gradients(function):
    """The value, and the gradients for a cotangent of ones."""

    def both(*xs, **options):
        value, pullback = jax.vjp(functools.partial(function, **options), *xs)
        return value, pullback(jnp.ones_like(value))

    return both


@contextlib.contextmanager
def x64_for(dtype):
    """Sets the global flag, which the interpreter's threads see too, if `dtype` needs it."""
    jax.config.update("jax_enable_x64", jnp.dtype(dtype).itemsize == 8)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)


def samples(dtype, arity, subnormals=True):
    """Every combination of special values, then moderate values, then every magnitude."""
    rng, dtype = np.random.default_rng(arity), jnp.dtype(dtype)
    if dtype == jnp.bool:
        return list(rng.random((arity, SIZE)) < 0.5)
    if jnp.issubdtype(dtype, jnp.integer):
        info = np.iinfo(dtype)
        special = np.array([0, 1, 2, 6, 7, -1, -2, -7]).astype(dtype)
        special = np.append(special, np.array([info.min, info.max], dtype))
        xs = rng.integers(info.min, info.max, (arity, SIZE), dtype, endpoint=True)
        xs[:, : SIZE // 2] >>= info.bits - 5
    else:
        info = jnp.finfo(dtype)
        positive = [0, 1, 3, np.inf, info.max, 0.5, 2, 6, info.tiny, info.smallest_subnormal]
        positive = np.array(positive[: 5 if arity > 2 else None], float)
        special = np.concatenate([positive, -positive, [np.nan]])
        xs = rng.normal(size=(arity, SIZE)) * rng.choice([1, 3, 30], (arity, SIZE))
        wide = xs[:, -SIZE // 4 :]
        wide[:] = np.sign(wide) * 2 ** rng.uniform(info.minexp - 8, info.maxexp - 1, wide.shape)
        if not subnormals:  # Nor values so small that a remainder of them could be.
            limits = jnp.finfo(np.promote_types(dtype, np.float32))
            xs[abs(xs) < limits.tiny / limits.eps] *= 0
            special[abs(special) < limits.tiny] *= 0
    combinations = np.array(list(itertools.product(special, repeat=arity))).T
    xs[:, : combinations.shape[1]] = combinations
    return list(xs.astype(dtype))


def _takes_first(test):
    return lambda a, b: (test(a, b), ~test(a, b))


def _clip_slopes(x, low, high):
    capped = np.maximum(x, low) > high
    return (x >= low) & ~capped, (x < low) & ~capped, capped


def _pow_slopes(a, b):
    return np.where(b == 0, 0, b * a ** (b - 1)), np.where(a == 0, 0, np.log(a)) * a**b


def _pow_base_scale(a, b):
    """The slope rounds `b - 1`, and its power can overflow before `b` multiplies it."""
    power = abs(a) ** (b - 1)
    scale = abs(b) * power * (1 + abs((b - 1) * np.log(abs(a))))
    return np.where(power > np.finfo(np.float32).max, np.inf, scale)


def _total(*xs):
    return sum(np.where(np.isfinite(x), abs(x), 0) for x in xs)


ARITHMETIC = [
    Case("add", lambda a, b: a + b, lambda a, b: (1, 1), keeps_integers=True),
    Case("sub", lambda a, b: a - b, lambda a, b: (1, -1), keeps_integers=True),
    Case("mul", lambda a, b: a * b, lambda a, b: (b, a), keeps_integers=True),
    Case("div", lambda a, b: a / b, lambda a, b: (1 / b, -a / b / b)),
    Case(
        "pow",
        lambda a, b: a**b,
        _pow_slopes,
        slope_scales=lambda a, b: (_pow_base_scale(a, b), 0),
        magnifies=lambda a, b: 128 + abs(b),
        keeps_integers=True,
    ),
    Case("pow", lambda a: a**3, lambda a: [3 * a**2], {"b": 3}, keeps_integers=True),
    Case("mod", lambda a, b: a % b, lambda a, b: (1, -(a // b)), keeps_integers=True),
    Case(
        "fmod",
        lambda a, b: np.fmod(a, b),
        lambda a, b: (1, -np.sign(a * np.sign(b)) * (abs(a) // abs(b))),
        keeps_integers=True,
    ),
    Case(
        "minimum", lambda a, b: np.minimum(a, b), _takes_first(np.less_equal), keeps_integers=True
    ),
    Case(
        "maximum",
        lambda a, b: np.maximum(a, b),
        _takes_first(np.greater_equal),
        keeps_integers=True,
    ),
    Case("clip", lambda x, low, high: np.clip(x, low, high), _clip_slopes, keeps_integers=True),
    Case(
        "elem_sum",
        lambda a, b, c: a + b + c,
        lambda *xs: (1, 1, 1),
        value_scale=_total,
        keeps_integers=True,
    ),
    Case("elem_mean", lambda a, b, c: (a + b + c) / 3, lambda *xs: [1 / 3] * 3, value_scale=_total),
]
COMPARISONS = [
    Case("equal", lambda a, b: a == b),
    Case("not_equal", lambda a, b: a != b),
    Case("greater", lambda a, b: a > b),
    Case("greater_equal", lambda a, b: a >= b),
    Case("less", lambda a, b: a < b),
    Case("less_equal", lambda a, b: a <= b),
]


def _activation(name, value, slope, options=None, **fields):
    return Case(name, lambda x: value(x), lambda x: [slope(x)], options or {}, **fields)


def _exponential(name, scale, alpha, width=1, options=None):
    return _activation(
        name,
        lambda x: scale * np.where(x > 0, x, alpha * np.expm1(x / width)),
        lambda x: scale * np.where(x > 0, 1, alpha / width * np.exp(x / width)),
        options,
    )


def _gated(name, gate, gate_slope, options=None, sensitivity=lambda x: 1):
    """`x * gate(x)`. Its slope is a sum that passes through zero, so the terms set its scale."""
    return _activation(
        name,
        lambda x: x * gate(x),
        lambda x: gate(x) + x * gate_slope(x),
        options,
        value_scale=lambda x: abs(x) * gate(x) * sensitivity(x),
        magnifies=lambda x: 128,
        slope_scales=lambda x: [(gate(x) + abs(x * gate_slope(x))) * sensitivity(x)],
    )


def _sigmoid_slope(x):
    return expit(x) * expit(-x)


def _softplus(x):
    return np.logaddexp(x, 0)


def _gelu_logit(x):
    return np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)


def _gelu_gate_slope(x):
    x = np.clip(x, -1e3, 1e3)
    return _sigmoid_slope(_gelu_logit(x)) * np.sqrt(8 / np.pi) * (1 + 3 * 0.044715 * x**2)


def _hardsigmoid(x):
    return np.clip(x + 3, 0, 6) / 6


_SILU = _gated("silu", expit, _sigmoid_slope)
ACTIVATIONS = [
    _activation("relu", lambda x: np.maximum(x, 0), lambda x: x > 0, keeps_integers=True),
    _activation(
        "relu6", lambda x: np.clip(x, 0, 6), lambda x: (x > 0) & (x < 6), keeps_integers=True
    ),
    _activation(
        "leaky_relu", lambda x: np.where(x > 0, x, 0.01 * x), lambda x: np.where(x > 0, 1, 0.01)
    ),
    _activation(
        "threshold",
        lambda x: np.where(x <= 2, 7, x),
        lambda x: x > 2,
        {"threshold": 2, "value": 7},
        keeps_integers=True,
    ),
    _activation(
        "hardtanh",
        lambda x: np.clip(x, 1, 6),
        lambda x: (x > 1) & (x < 6),
        {"min_val": 1, "max_val": 6},
        keeps_integers=True,
    ),
    _activation("hardsigmoid", _hardsigmoid, lambda x: (abs(x) < 3) / 6),
    _activation(
        "hardswish",
        lambda x: x * _hardsigmoid(x),
        lambda x: np.where(abs(x) < 3, (2 * x + 3) / 6, x > 0),
    ),
    _activation("hardshrink", lambda x: np.where(abs(x) <= 0.5, 0, x), lambda x: abs(x) > 0.5),
    _activation("softshrink", lambda x: x - np.clip(x, -0.5, 0.5), lambda x: abs(x) > 0.5),
    _exponential("elu", 1, 1.5, options={"alpha": 1.5}),
    _exponential("selu", 1.0507009873554805, 1.6732632423543772),
    _exponential("celu", 1, 2, width=2, options={"alpha": 2}),
    _activation("sigmoid", expit, _sigmoid_slope),
    _activation("logsigmoid", lambda x: -_softplus(-x), lambda x: expit(-x)),
    _activation("tanh", np.tanh, lambda x: np.cosh(x) ** -2),
    _activation(
        "tanhshrink",
        lambda x: x - np.tanh(x),
        lambda x: np.tanh(x) ** 2,
        value_scale=abs,
        slope_scales=lambda x: [2 * np.tanh(x) ** 2],
    ),
    _activation("softsign", lambda x: x / (1 + abs(x)), lambda x: (1 + abs(x)) ** -2),
    _activation(
        "softplus",
        lambda x: np.where(x > 20, x, _softplus(x)),
        lambda x: np.where(x > 20, 1, expit(x)),
    ),
    _SILU,
    _gated(
        "mish", lambda x: np.tanh(_softplus(x)), lambda x: expit(x) / np.cosh(_softplus(x)) ** 2
    ),
    _gated(
        "gelu",
        lambda x: np.where(x < -37, np.exp(log_ndtr(x)), ndtr(x)),  # `ndtr` has no subnormals.
        lambda x: np.exp(-x * x / 2) / np.sqrt(2 * np.pi),
        sensitivity=lambda x: 1 + np.clip(x, -40, 0) ** 2,
    ),
    _gated(
        "gelu",
        lambda x: expit(_gelu_logit(x)),
        _gelu_gate_slope,
        {"approximate": "tanh"},
        sensitivity=lambda x: 1 - _gelu_logit(np.clip(x, -40, 0)),
    ),
]
SILU_GATE = Case(
    "silu_gate",
    lambda a, b: _SILU.value(a) * b,
    lambda a, b: (_SILU.slopes(a)[0] * b, _SILU.value(a)),
    slope_scales=lambda a, b: (_SILU.slope_scales(a)[0] * abs(b), 0),
    magnifies=lambda a, b: 128 * (1 + abs(b)),
)
DIFFERENTIABLE = [*ARITHMETIC, *ACTIVATIONS, SILU_GATE]
CASES = [*DIFFERENTIABLE, *COMPARISONS]
