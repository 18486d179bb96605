"""Convolutions that a CPU runs as shifted slices."""

import jax
import numpy as np
import pytest

from tests.graph.ops.calls import check_gradient
from tests.support.onnx_models import as_function, assert_matches_onnxruntime, one_node

rng = np.random.default_rng(0)
ODD = {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 2, 1]}
CASES = {
    "depthwise": ((2, 3, 7, 8), (3, 1, 3, 2), ODD | {"group": 3}),
    "multiplied": ((2, 3, 9), (6, 1, 3), {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2]}),
    "pointwise": ((2, 3, 7, 8), (4, 3, 1, 1), ODD),
    "plain": ((2, 3, 7, 8), (4, 3, 3, 2), ODD),
}


def convolution(name):
    *shapes, attributes = CASES[name]
    return one_node("Conv", [rng.normal(size=s).astype("f") for s in shapes], 21, **attributes)


@pytest.mark.parametrize("name", ["depthwise", "multiplied", "pointwise"])
def test_values_and_only_a_cpu_does_without_xlas_convolution(name):
    model, feeds = convolution(name)
    assert_matches_onnxruntime(model, *feeds, jit=True, atol=1e-5)
    function = as_function(model)
    traced = jax.jit(jax.grad(lambda *xs: function(*xs)[0].sum(), (0, 1))).trace(*feeds)
    for platform, count in ("cpu", 0), ("cuda", 2):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert text.count("stablehlo.convolution") == count


@pytest.mark.slow
@pytest.mark.parametrize("name", ["depthwise", "pointwise"])
def test_gradients(name):
    model, feeds = convolution(name)
    function = as_function(model)
    check_gradient(lambda inputs: function(*inputs), feeds, step=0.1, tolerance=2e-3)


@pytest.mark.parametrize("name", CASES)
def test_integers_are_exact_with_zero_points_in_the_padding(name):
    *shapes, attributes = CASES[name]
    operands = [rng.integers(0, 256, shape, np.uint8) for shape in shapes]
    model, feeds = one_node(
        "ConvInteger", [*operands, np.uint8(201), np.uint8(7)], 21, **attributes
    )
    assert_matches_onnxruntime(model, *feeds, jit=True)
