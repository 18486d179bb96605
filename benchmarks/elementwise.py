"""Times each elementwise op against its usual `jax.numpy` spelling, both jitted, on this device.

python -m benchmarks.elementwise [--size N] [--dtype bfloat16] [--gradient] [op ...]
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, nn

import pallas_ops as ops

from .cases import Function, half_true, normal, positive, with_gradients
from .timing import compare

COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")

# For each op: its operands, as "x" for a value, "p" for a positive value and "m" for a mask, and
# the spelling that it replaces.
SPELLINGS: dict[str, tuple[str, Function]] = {
    "add": ("xx", jnp.add),
    "sub": ("xx", jnp.subtract),
    "mul": ("xx", jnp.multiply),
    "div": ("xx", jnp.divide),
    "pow": ("px", jnp.power),
    **{name: ("xx", getattr(jnp, name)) for name in ("mod", "fmod", "minimum", "maximum")},
    **{name: ("xx", getattr(jnp, name)) for name in COMPARISONS},
    "elem_sum": ("xxx", lambda a, b, c: a + b + c),
    "elem_mean": ("xxx", lambda a, b, c: (a + b + c) / 3),
    "clip": ("xxx", jnp.clip),
    "silu_gate": ("xx", lambda a, b: nn.silu(a) * b),
    **{name: ("x", getattr(nn, name)) for name in ("relu", "relu6", "leaky_relu", "elu", "selu")},
    **{name: ("x", getattr(nn, name)) for name in ("celu", "mish", "silu", "sigmoid", "softplus")},
    "gelu": ("x", functools.partial(nn.gelu, approximate=False)),
    "gelu_tanh": ("x", nn.gelu),
    "logsigmoid": ("x", nn.log_sigmoid),
    "tanh": ("x", jnp.tanh),
    "tanhshrink": ("x", lambda x: x - jnp.tanh(x)),
    "hardtanh": ("x", nn.hard_tanh),
    "hardsigmoid": ("x", nn.hard_sigmoid),
    "hardswish": ("x", nn.hard_swish),
    "hardshrink": ("x", lambda x: jnp.where(abs(x) > 0.5, x, 0)),
    "softshrink": ("x", lambda x: x - jnp.clip(x, -0.5, 0.5)),
    "softsign": ("x", nn.soft_sign),
    "threshold": ("x", lambda x: jnp.where(x > 0.5, x, 2.0)),
    "where": ("mxx", jnp.where),
    "masked_fill": ("xm", lambda x, mask: jnp.where(mask, -1e4, x)),
}
WITH_OPTIONS: dict[str, Function] = {
    "gelu_tanh": functools.partial(ops.gelu, approximate="tanh"),
    "threshold": functools.partial(ops.threshold, threshold=0.5, value=2.0),
    "masked_fill": functools.partial(ops.masked_fill, value=-1e4),
}


def make_operands(codes: str, size: int, dtype: str) -> tuple[Array, ...]:
    make = {"x": normal, "p": positive, "m": lambda shape, *_: half_true(shape)}
    return tuple(make[code]((size,), dtype, seed) for seed, code in enumerate(codes))


def time_ratio(name: str, options: argparse.Namespace) -> float:
    """The op's time over that of its spelling."""
    codes, spelling = SPELLINGS[name]
    functions = {"op": WITH_OPTIONS.get(name) or getattr(ops, name), "jnp": spelling}
    if options.gradient and name not in COMPARISONS:
        functions = {key: with_gradients(function) for key, function in functions.items()}
    operands = make_operands(codes, options.size, options.dtype)
    jitted = {key: jax.jit(function) for key, function in functions.items()}
    seconds = compare(jitted, lambda: operands, rounds=options.rounds)
    return seconds["op"] / seconds["jnp"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="op", help="by default, all of them")
    parser.add_argument("--size", type=int, default=2**22)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--gradient", action="store_true", help="time the backward pass as well")
    parser.add_argument("--rounds", type=int, default=201)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in SPELLINGS]:
        parser.error(f"no op is called {', '.join(unknown)}; choose from {', '.join(SPELLINGS)}")

    print(f"{options.dtype} [{options.size}] on {jax.devices()[0].device_kind}: op time / jnp time")
    ratios = {}
    for name in options.names or SPELLINGS:
        ratios[name] = time_ratio(name, options)
        print(f"  {name:<14}{ratios[name]:5.2f}", flush=True)
    slowest = max(ratios, key=ratios.__getitem__)
    print(f"median {np.median(list(ratios.values())):.2f}, worst {ratios[slowest]:.2f} ({slowest})")


if __name__ == "__main__":
    main()
