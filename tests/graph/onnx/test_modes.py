"""`follow_training` puts a loaded `Dropout` and `BatchNormalization` under `training=`."""

import jax
import numpy as np
import pytest

from graph import OnnxError, load_onnx
from tests.support.onnx_models import assert_same, parse

pytestmark = pytest.mark.usefixtures("unoptimised")

X = np.float32([[1, 2], [4, 8], [7, -1]])
WEIGHTS = {name: np.float32([1, 2]) + i for i, name in enumerate(("gamma", "beta", "mean", "var"))}


@pytest.mark.parametrize(
    ("opset", "node"),
    [(10, "Dropout<ratio = 0.25>(x)"), (13, "Dropout(x, p, on)"), (13, "Dropout(x, p, off)")],
)
def test_dropout(opset, node):
    constants = {"p": np.float32(0.25), "on": True, "off": False}
    source = parse(f"g (float[N] x) => (y) {{ y = {node} }}", opset, **constants)
    model, x = load_onnx(source, follow_training=True).compile(), np.ones(2000, np.float32)
    assert_same(model.apply({}, {}, x)[0], x)
    y = np.asarray(model.apply({}, {}, x, training=True, key=jax.random.key(0))[0])
    assert_same(np.unique(y), np.float32([0, 4 / 3]))
    assert 0.2 < (y == 0).mean() < 0.3


@pytest.mark.parametrize(
    ("node", "producer", "ddof"),
    [
        ("y = BatchNormalization", "", 0),
        ("y, m, v = BatchNormalization<training_mode = 1>", "pytorch", 1),
    ],
)
def test_batch_norm(node, producer, ddof):
    source = parse(f"g (float[N, 2] x) => (y) {{ {node}(x, gamma, beta, mean, var) }}", **WEIGHTS)
    source.producer_name = producer
    model = load_onnx(source, follow_training=True).compile()
    gamma, beta, mean, var = WEIGHTS.values()

    y, state = model.apply(*model.init(), X)
    assert_same(
        [y, state["mean"], state["var"]],
        [gamma * (X - mean) / np.sqrt(var + 1e-5) + beta, mean, var],
    )
    y, state = model.apply(*model.init(), X, training=True)
    assert_same(y, gamma * (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5) + beta)
    assert_same(state["mean"], 0.9 * mean + 0.1 * X.mean(0))
    assert_same(state["var"], 0.9 * var + 0.1 * X.var(0, ddof=ddof))


def test_a_norm_that_is_called_twice_updates_its_statistics_twice():
    norm = "BatchNormalization({}, gamma, beta, mean, var)".format
    text = f"g (float[N, 2] a, float[N, 2] b) => (y, z) {{ y = {norm('a')} z = {norm('b')} }}"
    model = load_onnx(parse(text, **WEIGHTS), follow_training=True).compile()
    _, state = model.apply(*model.init(), X, -2 * X, training=True)
    assert_same(state["mean"], 0.9 * (0.9 * WEIGHTS["mean"] + 0.1 * X.mean(0)) - 0.2 * X.mean(0))


@pytest.mark.parametrize(
    ("before", "statistic"),
    [
        ("alias = Identity(mean)", "alias"),
        ("", "beta"),
        ("z = BatchNormalization(x, beta, gamma, mean, var)", "mean"),
    ],
)
def test_a_merged_statistic_is_refused(before, statistic):
    text = f"{before} [norm] y = BatchNormalization(x, gamma, beta, {statistic}, var)"
    with pytest.raises(OnnxError, match=f"'norm' can't follow training=.*'{statistic}' is merged"):
        load_onnx(parse(f"g (float[N, 2] x) => (y) {{ {text} }}", **WEIGHTS), follow_training=True)
