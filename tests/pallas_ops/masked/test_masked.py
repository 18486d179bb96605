"""`where` and `masked_fill`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from pallas_ops import masked_fill, where
from pallas_ops.core.dispatch import IMPLEMENTATIONS
from tests.pallas_ops.pointwise.elementwise_cases import (
    FLOATS,
    INTEGERS,
    samples,
    with_gradients,
    x64_for,
)
from tests.support.tiers import implementations, slow, sweep

BF16 = jnp.bfloat16


def random_bits(rng, shape, dtype):
    """Any pattern at all. In a float type, a quarter of them are NaN with a payload."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    size = jnp.dtype(dtype).itemsize
    bits = rng.integers(0, 256**size, shape, f"u{size}")
    if dtype in FLOATS:
        bits[rng.random(shape) < 0.25] |= np.array(np.inf, dtype).view(bits.dtype)
        bits.flat[:2] = np.array([-0.0, 0.0], dtype).view(bits.dtype)
    return bits.view(dtype)


@sweep(
    dtype=[*FLOATS, *INTEGERS, "bool"],
    implementation=IMPLEMENTATIONS,
    quick="implementation",
    slow="dtype",
)
def test_bits_come_out_as_they_went_in(dtype, implementation):
    rng = np.random.default_rng(0)
    x, row, mask = (
        random_bits(rng, (35, 64), dtype),
        random_bits(rng, 64, dtype),
        rng.random((35, 64)) < 0.5,
    )
    with x64_for(dtype):
        results = jax.jit(lambda x, y: (where(mask, y, x), masked_fill(x, mask, y)))(x, row)
    for got in map(np.asarray, results):
        assert got.dtype == dtype
        assert got.tobytes() == np.where(mask, row, x).tobytes()


@sweep(
    dtype=["bfloat16", "float32", "int8", "uint16", "int32", "complex64"],
    implementation=["xla", "mosaic_gpu"],
    quick="dtype",
)
def test_any_nonzero_mask_is_true(dtype, implementation):
    [mask] = samples(dtype.replace("complex64", "float32"), 1, subnormals=False)
    if dtype == "complex64":  # Purely imaginary.
        mask = np.stack([np.zeros_like(mask), mask], axis=-1).view(dtype)[..., 0]
    np.testing.assert_array_equal(where(jnp.asarray(mask), 1, 2), np.where(mask != 0, 1, 2))


def test_a_numpy_mask_is_not_narrowed_to_zero():
    np.testing.assert_array_equal(where(np.array([2**32, 0]), 1, 2), [1, 2])
    np.testing.assert_array_equal(masked_fill(np.zeros(2), np.array([1e-60, 0]), 1), [1, 0])


@sweep(dtype=["float32", "bfloat16"], implementation=IMPLEMENTATIONS, quick="implementation")
def test_what_is_not_selected_reaches_neither_result_nor_gradient(dtype, implementation):
    x, y = np.array([[1, np.nan, np.inf, 4], [np.inf, 2, 3, np.nan]], dtype)
    cotangent = np.array([5, np.inf, 7, 8], dtype)

    @jax.jit
    def select(x, y):
        value, pullback = jax.vjp(lambda x, y: where(np.array([1, 0, 0, 1]), x, y), x, y)
        return jnp.stack([value, *pullback(cotangent)])

    np.testing.assert_array_equal(select(x, y), [[1, 2, 3, 4], [5, 0, 0, 8], [0, np.inf, 7, 0]])


def test_a_traced_fill_value_gets_a_gradient_summed_in_float32(implementation):
    x, mask = np.zeros((3, 1001), BF16), np.arange(1001) > 0
    fill = with_gradients(lambda x, value: masked_fill(x, mask, value))
    filled, (dx, dvalue) = jax.jit(fill)(x, np.float32(2))
    np.testing.assert_array_equal(filled, np.tile(2 * mask, (3, 1)).astype(BF16), strict=True)
    np.testing.assert_array_equal(dx, np.tile(~mask, (3, 1)).astype(BF16), strict=True)
    assert dvalue == 3000  # bfloat16 has no such number.


@implementations("xla", slow("interpret"), slow("reference"))
def test_derivatives_of_the_second_order(implementation):
    x, row = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3), np.float32([1, 2, 3])
    modes = ["fwd", "rev"] if implementation == "reference" else ["rev"]
    both = jax.jit(lambda a, b: where(x > 0, a, b) * masked_fill(a, row > 1, b[0]))
    check_grads(both, (x, row), order=2, modes=modes)


def test_result_types():
    mask = np.array([True, False])
    assert where(mask, np.ones(2, BF16), 0.5).dtype == BF16
    assert where(mask, np.ones(2, np.int8), np.float16(1)).dtype == np.float16
    assert masked_fill(np.ones(2, BF16), mask, np.float32(1)).dtype == BF16
    np.testing.assert_array_equal(masked_fill(np.float16([1, 2]), mask, -1e9), [-np.inf, 2])
    np.testing.assert_array_equal(masked_fill(~mask, mask, 1), [True, True], strict=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones(2), np.ones(3), 0), ValueError, "x has shape (2,), mask has shape (3,)"),
        ((np.ones(2), np.array(["a", "b"]), 0), TypeError, "mask has dtype <U1"),
        ((np.ones(2), True, None), TypeError, "value must be an array or a number, but is None"),
        ((np.int32(1), True, -np.inf), ValueError, "value is -inf, which does not fit in int32"),
        ((np.uint8(1), True, 256), ValueError, "value is 256, which does not fit in uint8"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=re.escape(f"masked_fill: {message}")):
        masked_fill(*arguments)
