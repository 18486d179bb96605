"""Quantisers pass gradients as if they didn't round."""

import jax
import numpy as np
import pytest

from tests.support.onnx_models import as_function, assert_same, parse, run_onnxruntime

pytestmark = pytest.mark.usefixtures("unoptimised")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 4)).astype(np.float32)
CODES = RNG.integers(-20, 20, (4, 4)).astype(np.int8)
W = np.float32(0.05) * (CODES - np.float32(2))
CONSTANTS = {
    "w": CODES,
    "kernel": CODES.T.reshape(4, 4, 1),
    "ws": np.float32(0.05),
    "wz": np.int8(2),
    "s": np.float32(0.01),
    "z": np.uint8(100),
    "wide": np.float32(0.1),
    "last": [2],
}
# With `s` and `z`, codes stand for -1 to 1.55.
INSIDE = (X > -1.005) & (X < 1.555)
COTANGENT = RNG.normal(size=(3, 4)).astype(np.float32)
CASES = {
    "pair": ("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", INSIDE * COTANGENT),
    "moved codes": (
        """t = Transpose(x) q = QuantizeLinear(t, s, z)
        r = Transpose(q) y = DequantizeLinear(r, s, z)""",
        INSIDE * COTANGENT,
    ),
    "dynamic pair": ("q, a, b = DynamicQuantizeLinear(x) y = DequantizeLinear(q, a, b)", COTANGENT),
    "dynamic product": (
        """q, a, b = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, b, wz)
        f = Cast<to = 1>(i) both = Mul(a, ws) y = Mul(f, both)""",
        COTANGENT @ W.T,
    ),
    "static product": (
        """q = QuantizeLinear(x, s, z) r = QLinearMatMul(q, s, z, w, ws, wz, wide, z)
        y = DequantizeLinear(r, wide, z)""",
        INSIDE * (COTANGENT @ W.T),
    ),
    "static convolution": (
        """u = Unsqueeze(x, last) q = QuantizeLinear(u, s, z)
        r = QLinearConv(q, s, z, kernel, ws, wz, wide, z) f = Flatten(r)
        y = DequantizeLinear(f, wide, z)""",
        INSIDE * (COTANGENT @ W.T),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_values_are_rounded_and_gradients_are_not(case):
    nodes, expected = CASES[case]
    source = parse(f"g (float[3, 4] x) => (float[3, 4] y) {{ {nodes} }}", **CONSTANTS)
    function = as_function(source)

    def loss(x):
        (y,) = function(x)
        return (y * COTANGENT).sum(), y

    gradient, y = jax.jit(jax.grad(loss, has_aux=True))(X)
    assert 0 < INSIDE.sum() < INSIDE.size
    assert_same([y], run_onnxruntime(source, X))
    assert_same(gradient, expected, atol=1e-5)


def test_inference_does_not_run_the_float_product():
    source = parse(f"g (float[3, 4] x) => (y) {{ {CASES['dynamic product'][0]} }}", **CONSTANTS)
    hlo = jax.jit(as_function(source)).lower(X).compile().as_text()
    products = [line for line in hlo.splitlines() if " dot(" in line]
    assert len(products) == 1 and "= s32" in products[0]
