"""A loaded `Dropout` and `BatchNormalization` follow `training=`."""

import jax
import numpy as np
import pytest

from graph import export_onnx, load_onnx
from graph.onnx import backend
from tests.support.onnx_models import assert_same, parse, run_onnxruntime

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
    model, x = load_onnx(source).compile(), np.ones(2000, np.float32)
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
    model = load_onnx(source).compile()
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
    model = load_onnx(parse(text, **WEIGHTS)).compile()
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
def test_a_merged_statistic_is_refused_in_training(before, statistic):
    text = f"{before} [norm] y = BatchNormalization(x, gamma, beta, {statistic}, var)"
    outputs = "y, z" if "z =" in before else "y"
    source = parse(f"g (float[N, 2] x) => ({outputs}) {{ {text} }}", **WEIGHTS)
    model = load_onnx(source).compile()
    assert_same(jax.tree.leaves(model.apply(*model.init(), X)[0]), run_onnxruntime(source, X))
    with pytest.raises(ValueError, match=f"'{statistic}' of 'norm' is merged"):
        model.apply(*model.init(), X, training=True)


def test_a_norm_in_a_subgraph_is_refused_in_training():
    text = """g (float[N, 2] x, bool c) => (y) { y = If(c) <
        then_branch = t () => (a) { [norm] a = BatchNormalization(x, gamma, beta, mean, var) },
        else_branch = e () => (b) { b = Neg(x) }> }"""
    source, inputs = parse(text, **WEIGHTS), (X, np.True_)
    model = load_onnx(source).compile()
    y, _ = model.apply(*model.init(), *inputs)
    with pytest.raises(ValueError, match="'norm' is in a subgraph"):
        model.apply(*model.init(), *inputs, training=True)
    frozen = load_onnx(source, follow_training=False).compile()
    assert_same(frozen.apply(*frozen.init(), *inputs, training=True)[0], y)


def test_statistics_of_the_batch_itself_need_no_update():
    text = """g (float[N, 2] x) => (y) {
        m = ReduceMean<keepdims = 0>(x, zero) d = Sub(x, m) s = Mul(d, d)
        v = ReduceMean<keepdims = 0>(s, zero) y = BatchNormalization(x, gamma, beta, m, v) }"""
    source = parse(text, zero=[0], gamma=WEIGHTS["gamma"], beta=WEIGHTS["beta"])
    model = load_onnx(source).compile()
    assert_same([model.apply(*model.init(), X, training=True)[0]], run_onnxruntime(source, X))


IN_TRAINING = parse(
    """g (float[N, 2] x) => (float[N, 2] y, float[2] m) {
        h, m, v = BatchNormalization<training_mode = 1>(x, gamma, beta, mean, var)
        y = Dropout(h, p, on) }""",
    **WEIGHTS,
    p=np.float32(0.5),
    on=True,
)


def test_a_file_in_training_mode_evaluates_and_is_exported_for_evaluation(tmp_path):
    g = load_onnx(IN_TRAINING)
    params, state = g.compile().init()
    gamma, beta, mean, var = WEIGHTS.values()
    expected = [gamma * (X - mean) / np.sqrt(var + 1e-5) + beta, mean]
    outputs, after = g.compile().apply(params, state, X)
    assert_same([*outputs, after["mean"], after["var"]], [*expected, mean, var])
    export_onnx(g, params, state, tmp_path / "m.onnx")
    assert_same(run_onnxruntime(tmp_path / "m.onnx", X), expected)


def test_the_backend_keeps_the_files_mode():
    x = np.tile(X, (50, 1))
    y, mean = backend.prepare(IN_TRAINING).run([x])
    assert 0.35 < (y == 0).mean() < 0.65
    assert_same(mean, 0.9 * WEIGHTS["mean"] + 0.1 * x.mean(0))


@pytest.mark.parametrize(("ratio", "training"), [(0.5, False), (0.5, True), (0, True)])
def test_attention_is_fused_unless_its_dropout_is_active(ratio, training):
    text = """g (float[2048, 2] x, float[2, 2048] k) => (y) {
        s = MatMul(x, k) p = Softmax(s) d = Dropout(p, ratio, on) y = MatMul(d, x) }"""
    model = load_onnx(parse(text, ratio=np.float32(ratio), on=True)).compile()
    weights, x = model.init(), np.ones((2048, 2), np.float32)
    program = jax.make_jaxpr(
        lambda x: model.apply(*weights, x, x.T, training=training, key=jax.random.key(0))
    )(x)
    assert ("2048,2048]" in str(program)) == (training and ratio > 0)
