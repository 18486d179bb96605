"""Each built-in elementwise op, in each type and implementation, against NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import pallas_ops
from pallas_ops.core.dispatch import IMPLEMENTATIONS
from pallas_ops.pointwise import activations, arithmetic
from tests.support.closeness import assert_close, ulps
from tests.support.tiers import full, implementations, slow, sweep

from .elementwise_cases import (
    ACTIVATIONS,
    CASES,
    COMPARISONS,
    DIFFERENTIABLE,
    FLOATS,
    INTEGERS,
    ULPS,
    samples,
    with_gradients,
    x64_for,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
BF16 = jnp.bfloat16


def test_the_table_has_every_activation():
    public = set(pallas_ops.__all__) & {*vars(activations), *vars(arithmetic)} - {"Implementation"}
    assert {case.name for case in CASES} == public
    assert len({case.name for case in ACTIVATIONS}) == 21


@sweep(
    case=DIFFERENTIABLE,
    dtype=FLOATS,
    implementation=IMPLEMENTATIONS,
    quick=["case", "dtype implementation"],
    slow=["case implementation", {"dtype": "float32", "implementation": "mosaic_gpu"}],
)
def test_values_and_gradients(case, dtype, implementation):
    flushes = implementation != "mosaic_gpu"  # On CPU, XLA takes subnormals for zero.
    xs = samples(dtype, case.arity, subnormals=not flushes)
    with x64_for(dtype):
        value, gradients = jax.device_get(jax.jit(with_gradients(case))(*xs))

    xs = [x.astype(float) for x in xs]
    limits = np.finfo(np.promote_types(dtype, np.float32))
    floor = case.magnifies(*xs) * float(limits.tiny / (limits.eps if flushes else 1))
    # In float64 the oracle rounds as often as the op does, and XLA's `tanh` is less accurate.
    count = 2 * ULPS if dtype == "float64" else ULPS
    assert value.dtype == dtype
    tolerance = ulps(count, np.fmax(case.value_scale(*xs), floor))
    assert_close(value, case.value(*xs), tolerance, inputs=xs)
    if case.name in ("add", "sub", "mul", "div", "pow", "mod", "fmod"):  # IEEE 754 signs zeros.
        zero = (value == 0) & (case.value(*xs) == 0)
        np.testing.assert_array_equal(np.signbit(value[zero]), np.signbit(case.value(*xs)[zero]))
    finite = np.isfinite(xs).all(axis=0)
    slopes = zip(gradients, case.slopes(*xs), case.slope_scales(*xs), strict=True)
    for gradient, slope, scale in slopes:
        slope = np.broadcast_to(slope, value.shape)
        defined = finite & ((abs(slope) <= limits.max) | (case in ACTIVATIONS))
        assert gradient.dtype == dtype
        assert_close(gradient, slope, ulps(count, np.fmax(scale, floor)), inputs=xs, where=defined)


@implementations("xla")
@pytest.mark.parametrize("dtype", [slow("float16"), "bfloat16"])
def test_no_activation_gives_nan_for_a_finite_input(dtype, implementation):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    x = x[np.isfinite(x)]

    @jax.jit
    def nan_counts(x):
        results = {str(case): jax.vjp(case, x) for case in ACTIVATIONS}
        return {
            name: jnp.isnan(jnp.stack([value, *pullback(jnp.full_like(x, 1024))])).sum()
            for name, (value, pullback) in results.items()
        }

    assert not [name for name, count in nan_counts(x).items() if count]


def _integer_samples(case, dtype):
    xs = samples(dtype, case.arity)
    if case.name == "pow" and case.arity == 2:
        xs[1] %= 64  # NumPy refuses a negative one.
    return xs


@sweep(
    case=[case for case in DIFFERENTIABLE if case.keeps_integers],
    dtype=INTEGERS,
    implementation=IMPLEMENTATIONS,
    quick="case",
    slow="dtype implementation",
)
def test_integers_are_exact(case, dtype, implementation):
    xs = _integer_samples(case, dtype)
    with x64_for(dtype):
        np.testing.assert_array_equal(case(*xs), case.value(*xs), strict=True)


@sweep(
    case=[case for case in DIFFERENTIABLE if not case.keeps_integers],
    dtype=["int32", "int64", "int8"],
    implementation=IMPLEMENTATIONS,
    quick="implementation",
    slow="case",
)
def test_integers_give_a_float_where_the_result_is_no_integer(case, dtype, implementation):
    xs = [x % 19 - 9 for x in samples(dtype, case.arity)]
    with x64_for(dtype):
        value = np.asarray(case(*xs))
    xs = [x.astype(float) for x in xs]
    assert value.dtype == ("float64" if dtype == "int64" else "float32")
    assert_close(value, case.value(*xs), ulps(2 * ULPS, case.value_scale(*xs)), inputs=xs)


@sweep(
    case=COMPARISONS,
    dtype=["float32", "bfloat16", "int8", "bool"],
    implementation=IMPLEMENTATIONS,
    quick="case",
)
def test_comparisons(case, dtype, implementation):
    xs = samples(dtype, 2, subnormals=implementation == "mosaic_gpu")
    np.testing.assert_array_equal(case(*xs), case.value(*xs), strict=True)


@sweep(
    dtype=[*FLOATS, *INTEGERS, "bool"],
    implementation=IMPLEMENTATIONS,
    quick="implementation",
    slow="dtype",
)
def test_all_comparisons_in_every_type(dtype, implementation):
    def packed(a, b):
        return sum(
            getattr(pallas_ops, case.name)(a, b, dtype=jnp.int32) << i
            for i, case in enumerate(COMPARISONS)
        )

    xs = samples(dtype, 2, subnormals=implementation == "mosaic_gpu")
    want = sum(case.value(*xs).astype(np.int32) << i for i, case in enumerate(COMPARISONS))
    with x64_for(dtype):
        np.testing.assert_array_equal(pallas_ops.elementwise(packed)(*xs), want, strict=True)


@implementations("xla", "reference")
def test_operands_of_different_ranks(implementation):
    x, row = np.float32([[1, 5], [4, 2]]), np.float32([3, 4])
    np.testing.assert_array_equal(pallas_ops.less(x, row), x < row)
    np.testing.assert_array_equal(pallas_ops.sub(x, row), x - row)


def test_a_comparison_as_a_float_has_no_gradient(implementation):
    x = np.array([-1, 0, 2], BF16)
    value, [gradient] = jax.jit(with_gradients(lambda x: pallas_ops.less(x, 0, dtype=BF16)))(x)
    np.testing.assert_array_equal(value, np.array([1, 0, 0], BF16), strict=True)
    assert not gradient.any()


@sweep(
    case=DIFFERENTIABLE,
    implementation=["xla", "reference"],
    quick={"case": "silu_gate", "implementation": "xla"},
    slow="case",
)
@pytest.mark.usefixtures("unoptimised")
def test_derivatives_of_the_second_order(case, implementation):
    check_second_order(case, implementation)


@sweep(case=DIFFERENTIABLE, implementation=["interpret"], slow="implementation")
def test_derivatives_of_the_second_order_through_kernels(case, implementation):
    check_second_order(case, implementation)


def check_second_order(case, implementation):
    # Away from every kink, and positive where `pow` needs it.
    xs = [[0.3, 1.2, 2.7, 4.4, 7.1], [1.7, 0.9, -2.1, 3.3, 0.8], [1.1, 2.4, -3.5, 3.9, 9.0]]
    xs = [np.array(x) for x in xs[: case.arity]]
    if case.name != "pow":
        xs[0] = xs[0] * [-1, 1, -1, -1, 1]
    modes = ["fwd", "rev"] if implementation == "reference" else ["rev"]
    with x64_for("float64"):
        check_grads(jax.jit(case), xs, order=2, modes=modes, eps=1e-5)


@implementations("xla", full("interpret"))
def test_second_derivatives_at_zero(implementation):
    """The stable formulas switch branches at 0, where the functions themselves are smooth."""
    want = {"silu": 0.5, "softplus": 0.25, "logsigmoid": -0.25, "sigmoid": 0, "mish": 0.64}
    got = jax.jit(lambda x: {k: jax.hessian(getattr(pallas_ops, k))(x) for k in want})(0.0)
    assert got == pytest.approx(want, abs=1e-6)


def test_signed_zeros_and_exact_remainders(implementation):
    a = np.array([4, -4, 4, -4, 1e30, -1e30, 1], np.float32)
    b = np.array([2, 2, -2, -2, 3, 0.1, 0.1], np.float32)
    for op, exact in (pallas_ops.mod, np.mod), (pallas_ops.fmod, np.fmod):
        assert np.asarray(op(a, b)).tobytes() == exact(a, b).tobytes()


@implementations("xla", slow("mosaic_gpu"), full("reference"), full("interpret"))
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_integer_powers_past_63_and_below_0(dtype, implementation):
    a, b = (x.ravel() for x in np.meshgrid(dtype([-3, -1, 0, 1, 2, 3]), dtype([64, 127, -1, -2])))
    fractions = np.where(abs(a) == 1, a ** (b % 2), dtype(0))  # Cut to 0, as PyTorch cuts them.
    np.testing.assert_array_equal(pallas_ops.pow(a, b), np.where(b < 0, fractions, a ** abs(b)))


def test_pow_at_zero_and_with_integer_exponents(implementation):
    gradient = jax.jit(jax.grad(lambda a, b: pallas_ops.pow(a, b).sum()))
    np.testing.assert_array_equal(gradient(np.zeros(3, np.float32), np.arange(3)), [0, 1, 0])
    assert jax.jit(pallas_ops.pow)(BF16(-1), 257) == -1  # bfloat16 has no 257.
    assert pallas_ops.pow(np.float32(0), 0) == 1
    assert pallas_ops.pow(np.float32(-2), -3) == -0.125


@implementations("xla", full("reference"), full("interpret"), full("mosaic_gpu"))
def test_clip_with_one_bound_or_none(implementation):
    x = np.array([-2, 0, 1, 3], np.float32)
    low = jax.jit(with_gradients(lambda x, low: pallas_ops.clip(x, low)))(x, 0.0)
    np.testing.assert_equal(jax.device_get(low), ([0, 0, 1, 3], ([0, 1, 1, 1], 1)))
    np.testing.assert_array_equal(pallas_ops.clip(x, max=1), [-2, 0, 1, 1])
    np.testing.assert_array_equal(pallas_ops.clip(x), x)


def test_options_may_be_arrays_with_gradients(implementation):
    x, slope = np.array([[-2, 3], [-4, -1]], BF16), np.array([0.5, 0.25], np.float32)
    value, (_, gradient) = jax.jit(with_gradients(pallas_ops.leaky_relu))(x, slope)
    np.testing.assert_array_equal(value, np.array([[-1, 3], [-2, -0.25]], BF16), strict=True)
    np.testing.assert_array_equal(gradient, np.array([-6, -1], np.float32), strict=True)


def test_integer_options_promote_and_do_not_wrap():
    got = pallas_ops.threshold(np.int8([1, 100]), np.int32([300, 0]), 7)
    np.testing.assert_array_equal(got, np.int32([7, 100]), strict=True)


def test_a_divisor_need_not_fit_the_integers_that_it_divides():
    np.testing.assert_array_equal(
        pallas_ops.div(np.uint8([64]), 256), np.float32([0.25]), strict=True
    )


def test_options_that_compare_equal_do_not_share_a_trace():
    assert [np.signbit(pallas_ops.threshold(-1.0, 0, zero)) for zero in (0.0, -0.0)] == [0, 1]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.ones(2, BF16), 0.1),
        (np.ones(2, BF16), np.float32(0.1)),
        (np.ones(2, BF16), np.ones(2, np.float16)),
        (np.ones(2, np.float16), np.arange(2)),
        (np.arange(2), 0.5),
        (np.ones(2, np.float32), np.array([True, False])),
        (2, 3),
    ],
)
@implementations("xla", slow("mosaic_gpu"))
def test_promotion_is_that_of_jax(a, b, implementation):
    with jax.numpy_dtype_promotion("standard"):
        want = jnp.multiply(a, b)
    for call in pallas_ops.mul, jax.jit(pallas_ops.mul):
        np.testing.assert_array_equal(call(a, b), want, strict=True)


X = np.ones((2, 3), np.float32)
call = functools.partial


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (call(pallas_ops.add, X, X.T), ValueError, "add: a has shape (2, 3), b has shape (3, 2)"),
        (
            call(pallas_ops.add, X, [1]),
            TypeError,
            "add: b must be an array or a number, but is [1]",
        ),
        (call(pallas_ops.sub, X, 1j), TypeError, "sub: b has dtype complex128"),
        (call(pallas_ops.sub, X > 0, True), TypeError, "sub: a with b has dtype bool"),
        (call(pallas_ops.relu, X, implementation="gpu"), ValueError, "relu: implementation is"),
        (call(pallas_ops.less, np.int8(1), 300), ValueError, "less: b is 300, which does not fit"),
        (call(pallas_ops.less, X, X, dtype="real"), TypeError, "less: dtype is 'real'"),
        (call(pallas_ops.pow, np.int32(2), -1), ValueError, "pow: b is -1, but a has dtype int32"),
        (call(pallas_ops.elem_sum), TypeError, "elem_sum: xs is empty"),
        (call(pallas_ops.gelu, X, "fast"), ValueError, "gelu: approximate is 'fast'"),
        (call(pallas_ops.celu, X, 0), ValueError, "celu: alpha is 0"),
        (call(pallas_ops.elu, X, "1"), TypeError, "elu: alpha must be an array or a number"),
        (call(pallas_ops.softplus, X, 0), ValueError, "softplus: beta is 0"),
        (call(pallas_ops.softshrink, X, -1), ValueError, "softshrink: lambd is -1"),
        (call(pallas_ops.hardtanh, X, 2, 1), ValueError, "hardtanh: min_val is 2 and max_val is 1"),
    ],
)
def test_bad_input(bad, error, message):
    with pytest.raises(error, match=re.escape(message)):
        bad()
