"""Spelled-out functions at their singular points, against values worked out on paper."""

import jax
import numpy as np
import pytest

from graph import Graph, ops
from tests.graph.ops.calls import recorded
from tests.support.onnx_models import as_function, parse

pytestmark = pytest.mark.usefixtures("unoptimised")

CENTRED = "m = ReduceMean(x) d = Sub(x, m) s = Mul(d, d) v = ReduceMean(s)"


@pytest.mark.parametrize(
    ("body", "x", "y", "gradient"),
    [
        ("y = Abs(x)", [-1, 0, 0], [1, 0, 0], [-1, 0, 0]),
        ("y = ReduceL1(x)", [-1, 0, 0], [1], [-1, 0, 0]),
        (f"{CENTRED} y = Sqrt(v)", [3, 3, 3], [0], [0, 0, 0]),
        ("a = Abs(x) y = Pow(a, half)", [0, 4], [0, 2], [0, 0.25]),
        ("y = Sqrt(x)", [0, 4], [0, 2], [np.inf, 0.25]),
        ("s = Sigmoid(x) y = Log(s)", [-90, 90], [-90, 0], [1, 0]),
        ("s = Sigmoid(x) r = Sub(one, s) y = Log(r)", [20, -90], [-20, 0], [-1, 0]),
        ("s = Sigmoid(x) n = Neg(s) r = Add(n, one) y = Log(r)", [20], [-20], [-1]),
        ("s = Sigmoid(x) r = Sub(six, s) y = Log(r)", [90], [np.log(5)], [0]),
        ("e = Exp(x) s = Add(one, e) y = Log(s)", [100, -100], [100, 0], [1, 0]),
        ("s = Softmax(x) y = Log(s)", [-200, 0], [-200, 0], [1, -1]),
        ("l = Log(x) y = Max(l, zero)", [0, 2], [0, np.log(2)], [0, 0.5]),
        ("y = Clip(x, zero, six)", [0, 3, 6], [0, 3, 6], [0, 1, 0]),
        ("y = Clip(x, zero, one)", [0, 1, 2], [0, 1, 1], [1, 1, 0]),
        ("n = Neg(x) y = Max(x, n)", [0, -2], [0, 2], [0, -1]),
    ],
)
def test_value_and_gradient(body, x, y, gradient):
    numbers = {"zero": 0, "half": 0.5, "one": 1, "six": 6}
    constants = {name: np.float32(number) for name, number in numbers.items()}
    function = as_function(parse(f"g (float[N] x) => (y) {{ {body} }}", **constants))

    def total(x):
        (y,) = function(x)
        return y.sum(), y

    actual_gradient, actual = jax.jit(jax.grad(total, has_aux=True))(np.float32(x))
    np.testing.assert_allclose(actual, y, 1e-6, 1e-7)
    np.testing.assert_allclose(actual_gradient, gradient, 1e-6, 1e-7)


@pytest.mark.parametrize(
    ("dtype", "one", "result"),
    [
        ("float16", lambda x: 1, "float16"),
        ("float16", lambda x: np.float32(1), "float32"),
        ("float16", lambda x: ops.CastLike()(np.ones(2, np.float32), x), "float16"),
        ("uint8", lambda x: 1, "float32"),
    ],
)
def test_a_stable_logarithm_keeps_the_recorded_dtype(dtype, one, result):
    x = np.array([1, 20], dtype)
    y = recorded(lambda x: ops.Log()(one(x) - ops.Sigmoid()(x)), x)(x)
    assert y.dtype == result
    np.testing.assert_allclose(y, -np.logaddexp(0, [1, 20]), 1e-3)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("origin", "gradient"), [("recorded", (1, 0)), ("onnx", (0.5, 0.5))])
def test_the_origin_alone_decides_the_gradient_at_a_tie(origin, gradient, lazy):
    g = Graph(lazy=lazy, origin=origin)
    a, b, body = g.input("float32", ()), g.input("float32", ()), g.subgraph()
    body.output(ops.ElemMax()(body.capture(a), b))
    g.output(ops.ElemMax()(a, b), ops.If(body, body)(a == b))
    model = g.optimise().compile()
    gradients = jax.jacrev(lambda x: model.apply({}, {}, *x)[0])((1.0, 1.0))
    assert gradients == (gradient, gradient)


def test_an_unknown_origin_is_refused():
    with pytest.raises(ValueError, match="origin must be 'recorded' or 'onnx', got 'torch'"):
        Graph(origin="torch")
