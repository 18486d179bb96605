"""Each primitive that a user's formula may hold: its executed PTX against XLA's own result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_ops import elementwise
from tests.pallas_ops.pointwise.elementwise_cases import (
    FLOATS,
    INTEGERS,
    samples,
    with_gradients,
    x64_for,
)
from tests.support.closeness import assert_close, ulps
from tests.support.tiers import implementations, slow

pytestmark = [implementations("mosaic_gpu"), pytest.mark.every_jax]

UNARY = (
    "acos acosh asin asinh atan atanh cbrt cos cosh erf erfc erf_inv exp exp2 expm1 log log1p "
    "logistic rsqrt sin sinh sqrt square tan tanh"
)
EXACT = {
    "neg": lambda x, y: -x,
    "abs": lambda x, y: lax.abs(x) if x.dtype.kind != "u" else x,
    "sign": lambda x, y: lax.sign(x),
    "max": lambda x, y: lax.max(x, y),
    "min": lambda x, y: lax.min(x, y),
    "clamp": lambda x, y: lax.clamp(jnp.ones_like(x), x, y),
    "rem": lax.rem,
    "select_n": lambda x, y: lax.select_n(jnp.int32(x > 1) + jnp.int32(y > 1), x, y, x - y),
}
EXACT_ON_FLOATS = {
    "ceil": lambda x, y: jnp.ceil(x),
    "floor": lambda x, y: jnp.floor(x),
    "round": lambda x, y: lax.round(x),
    "rint": lambda x, y: jnp.round(x),
    "copysign": jnp.copysign,
    "is_finite": lambda x, y: jnp.isfinite(x) ^ ~jnp.isnan(y),
    "nextafter": lambda x, y: jnp.where(abs(x) > 1e-30, lax.nextafter(x, y), 0),
}
EXACT_ON_INTEGERS = {
    "div": lax.div,
    "logic": lambda x, y: (~x & y) | (x ^ 5),
    "shift_left": lax.shift_left,
    "shift_right_arithmetic": lax.shift_right_arithmetic,
    "shift_right_logical": lax.shift_right_logical,
}


def switched(formulas):
    """One kernel for all of `formulas`: its first operand says which an element takes."""

    def formula(which, *xs):
        results = [function(*xs).astype(xs[0].dtype) for function in formulas]
        return lax.select_n(which, *results)

    return elementwise(formula)


@pytest.mark.parametrize(
    "dtype", ["float32", *map(slow, ["int8", "uint32", "float64", "int32", "int64", "uint16"])]
)
def test_exact_primitives(dtype, implementation):
    formulas = EXACT | (EXACT_ON_FLOATS if dtype in FLOATS else EXACT_ON_INTEGERS)
    which = np.arange(len(formulas), dtype=np.int32)[:, None]
    xs = [x[:1024] for x in samples(dtype, 2, subnormals=False)]
    op = switched(formulas.values())
    with x64_for(dtype):
        got, want = (np.asarray(op(which, *xs, implementation=x)) for x in (implementation, "xla"))
    for name, *pair in zip(formulas, got, want, strict=True):
        np.testing.assert_array_equal(*pair, err_msg=name)
        if name in ("neg", "sign", "ceil", "copysign"):
            np.testing.assert_array_equal(*(np.signbit(x[x == 0]) for x in pair), err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", slow("float64")])
def test_library_functions_and_their_derivatives(dtype, implementation):
    formulas = {name: getattr(lax, name) for name in UNARY.split()}
    formulas |= {"acosh": lambda x: lax.acosh(x + 1), "atan2": lambda x: lax.atan2(x, 1 - x)}
    formulas |= {
        "constant base": lambda x: jnp.power(3.0, x),
        "integer_pow": lambda x: (x + 1) ** -3 + x**0,
    }
    which = np.arange(len(formulas), dtype=np.int32)[:, None]
    x = np.tile(np.linspace(0.05, 0.9, 16, dtype=dtype), (len(formulas), 1))
    op = switched(formulas.values())

    def run(x, implementation):
        value, [slope] = with_gradients(lambda x: op(which, x, implementation=implementation))(x)
        return jnp.stack([value, slope], axis=1)

    with jax.enable_x64(True):
        got = np.asarray(jax.jit(run, static_argnums=1)(x, implementation))
        want = np.asarray(jax.jit(run, static_argnums=1)(x.astype(float), "reference"))
    for name, a, b in zip(formulas, got, want, strict=True):
        assert_close(a, b, ulps(16, scale=1), what=name)


@pytest.mark.parametrize(
    "dtype",
    ["float32", "int8", *map(slow, ["bfloat16", "bool", "float16", "float64", "int64", "uint32"])],
)
def test_conversions(dtype, implementation):
    targets = [*FLOATS, *INTEGERS, "bool"]
    which = np.arange(len(targets), dtype=np.int32)[:, None]
    [x] = samples(dtype, 1, subnormals=False)

    def convert(which, x):
        return lax.select_n(which, *(x.astype(target).astype(float) for target in targets))

    op = elementwise(convert)
    with jax.enable_x64(True):
        got = np.asarray(op(which, x[::2], implementation=implementation))
        with jax.default_device(jax.devices("cpu")[0]):  # On a GPU, XLA skips the rounding.
            want = np.asarray(op(which, x[::2], implementation="xla"))
        tiny = abs(np.float64(x[::2])) < np.finfo(np.float32).tiny
    for name, result, wanted in zip(targets, got, want, strict=True):
        if name in FLOATS and implementation == "mosaic_gpu":  # A CPU flushes these to zero.
            wanted = np.where(tiny, np.where(tiny, x[::2], 0).astype(name).astype(float), wanted)
        np.testing.assert_array_equal(result, wanted, err_msg=name)
