"""The activations against PyTorch: keyword names, defaults, and gradients at the kinks."""

import functools

import jax
import numpy as np
import pytest
import torch

import pallas_ops

from .elementwise_cases import ACTIVATIONS, with_gradients

pytestmark = pytest.mark.slow

X = np.array([-40, -6, -3, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2, 3, 6, 10, 20, 20.5, 40])
OPTIONS = [
    *((name, {}) for name in sorted({case.name for case in ACTIVATIONS} - {"threshold"})),
    ("threshold", {"threshold": 0.5, "value": -3.0}),
    ("leaky_relu", {"negative_slope": -2.0}),
    ("hardtanh", {"min_val": -3.0, "max_val": 0.5}),
    ("hardshrink", {"lambd": 1.0}),
    ("softshrink", {"lambd": 0.25}),
    ("elu", {"alpha": 0.5}),
    ("celu", {"alpha": 3.0}),
    ("softplus", {"beta": 2.0, "threshold": 4.0}),
    ("softplus", {"beta": -0.5}),
    ("gelu", {"approximate": "tanh"}),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_value_and_gradient(name, options):
    x = torch.tensor(X, requires_grad=True)
    want = getattr(torch.nn.functional, name)(x, **options)
    want.sum().backward()
    op = functools.partial(getattr(pallas_ops, name), **options, implementation="reference")
    with jax.enable_x64(True):
        value, [gradient] = jax.jit(with_gradients(op))(X)
    # PyTorch holds some constants in float32.
    np.testing.assert_allclose(value, want.detach(), rtol=1e-7, atol=1e-14)
    np.testing.assert_allclose(gradient, x.grad, rtol=1e-7, atol=1e-14)
