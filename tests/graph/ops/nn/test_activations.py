"""Each activation kind reaches the right formula with its own settings."""

import math

import jax
import numpy as np
import pytest

from graph import ops
from tests import support
from tests.graph.helpers import graph_of, normal, run
from tests.support.closeness import assert_close
from tests.support.tiers import full, slow


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


FORMULAS = {
    ops.Relu(): lambda x: np.maximum(x, 0),
    ops.Relu6(): lambda x: np.clip(x, 0, 6),
    ops.LeakyRelu(0.3): lambda x: np.where(x > 0, x, 0.3 * x),
    ops.Threshold(1, -2): lambda x: np.where(x > 1, x, -2),
    ops.ThresholdedRelu(2): lambda x: np.where(x > 2, x, 0),
    ops.Hardtanh(-2, 3): lambda x: np.clip(x, -2, 3),
    ops.Hardsigmoid(): lambda x: np.clip(x / 6 + 0.5, 0, 1),
    ops.Hardsigmoid(alpha=0.2, beta=0.1): lambda x: np.clip(0.2 * x + 0.1, 0, 1),
    ops.Hardswish(): lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    ops.Hardshrink(2): lambda x: np.where(abs(x) > 2, x, 0),
    ops.Softshrink(2): lambda x: np.where(abs(x) > 2, x - 2 * np.sign(x), 0),
    ops.Shrink(2, 1): lambda x: np.where(abs(x) > 2, x - np.sign(x), 0),
    ops.Elu(2): lambda x: np.where(x > 0, x, 2 * np.expm1(x)),
    ops.Selu(): lambda x: 1.05070098736 * np.where(x > 0, x, 1.67326324235 * np.expm1(x)),
    ops.Celu(2): lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2)),
    ops.Gelu(): lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    ops.Gelu("tanh"): lambda x: x * sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
    ops.Mish(): lambda x: x * np.tanh(np.logaddexp(0, x)),
    ops.Sigmoid(): sigmoid,
    ops.Logsigmoid(): lambda x: np.log(sigmoid(x)),
    ops.Silu(): lambda x: x * sigmoid(x),
    ops.Swish(2): lambda x: x * sigmoid(2 * x),
    ops.Softplus(2, 3): lambda x: np.where(2 * x > 3, x, np.logaddexp(0, 2 * x) / 2),
    ops.Softsign(): lambda x: x / (1 + abs(x)),
    ops.Tanh(): np.tanh,
    ops.Tanhshrink(): lambda x: x - np.tanh(x),
}
X = np.linspace(-7.03, 7.01, 64, dtype=np.float32)


# A kind with a `function` runs a kernel that the tests of `pallas_ops` execute. One stands for all.
OWN_KERNELS = [ops.LeakyRelu(0.3), *(op for op in FORMULAS if type(op).function is None)]


@pytest.mark.parametrize(
    ("implementation", "kinds"),
    [
        ("reference", list(FORMULAS)),
        slow("mosaic_gpu", OWN_KERNELS),
        full("mosaic_gpu", list(FORMULAS)),
    ],
    indirect=["implementation"],
)
def test_values_and_slopes(implementation, kinds):
    inputs = [X] * len(kinds)
    g = graph_of(lambda *xs: [op(x) for op, x in zip(kinds, xs, strict=True)], *inputs)
    model = g.compile(implementation)

    @jax.jit
    def both(*inputs):
        values, pullback = jax.vjp(lambda *xs: model.apply({}, {}, *xs)[0], *inputs)
        return values, pullback(tuple(np.ones_like(X) for _ in values))

    x = X.astype(np.float64)
    for op, value, slope in zip(kinds, *both(*inputs), strict=True):
        formula = FORMULAS[op]
        expected = formula(x), (formula(x + 1e-6) - formula(x - 1e-6)) / 2e-6
        np.testing.assert_allclose((value, slope), expected, 1e-5, 1e-5, err_msg=repr(op))


def test_two_input_activations():
    x, other = normal(2, 3), normal(3, seed=1)
    results = run(lambda x, other: (ops.SiluGate()(x, other), ops.PRelu()(x, other)), x, other)
    assert_close(results, (x * sigmoid(x) * other, np.where(x > 0, x, x * other)))


@pytest.mark.parametrize(("implementation", "kernels"), [(None, 1), ("xla", 0), ("mosaic_gpu", 3)])
def test_a_lone_node_has_a_kernel_only_if_one_is_named(implementation, kernels):
    x = jax.ShapeDtypeStruct((1024,), np.float32)
    g = graph_of(lambda x: ops.Silu()(ops.Tanh()(x)) * ops.Relu()(x), x)
    program = support.compile_for_gpu(g.compile(implementation).apply, {}, {}, x)
    assert len(program.kernels) == kernels


def test_inplace_changes_nothing():
    x = np.float32([-4, -1, 0, 2, 4])
    kinds = ops.Relu, ops.Hardsigmoid, ops.Selu
    plain, inplace = (run(lambda x, f=f: [kind(f)(x) for kind in kinds], x) for f in (False, True))
    assert_close(inplace, plain, 0)
    assert_close(run(ops.Dropout(0.5, True), x), x, 0)
