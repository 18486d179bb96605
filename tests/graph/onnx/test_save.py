import os

import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from graph import OnnxError, load_onnx, save_onnx
from tests.support.onnx_models import assert_same, parse, run_onnxruntime

X = np.random.default_rng(0).normal(size=(2, 100)).astype(np.float32)


def source_model():
    ones = np.ones(100, np.float32)
    return parse(
        """g (float[N, 100] x) => (float[N, 100] y) {
            a = BatchNormalization(x, scale, bias, mean, var)
            c = Constant<value = bool {1}>()
            y = If(c) <then_branch = t () => (float[N, 100] p) <float[1] w = {2}> { p = Mul(a, w) },
                       else_branch = e () => (float[N, 100] q) <float[1] w = {3}> { q = Add(a, w) }>
        }""",
        **dict.fromkeys(("scale", "bias", "mean", "var"), ones),
    )


def trained(source):
    """New weights for the model, and its output with them."""
    model = load_onnx(source).compile()
    params, state = ({name: 1.5 * w + 1 for name, w in tree.items()} for tree in model.init())
    return params, state, model.apply(params, state, X)[0]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(params=[False, True], ids=["one file", "external data"])
def source(request, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(source_model(), path, save_as_external_data=request.param, size_threshold=100)
    return path


def test_a_weight_in_both_dicts_comes_from_params_as_in_apply(tmp_path):
    source, ones = parse("g (float[2] x) => (y) { y = Mul(x, w) }", w=X[0, :2]), np.ones(2, "f")
    save_onnx(source, {"w": 2 * ones}, {"w": ones}, tmp_path / "model.onnx")
    assert_same(run_onnxruntime(tmp_path / "model.onnx", ones), [2 * ones])


def test_onnxruntime_gives_the_trained_outputs(source, tmp_path):
    params, state, expected = trained(source)
    assert set(params) == {"scale", "bias", "w", "w#2"}
    (tmp_path / "out").mkdir()
    for path in (tmp_path / "out/tuned.onnx", tmp_path / "out/tuned.onnx", source):
        save_onnx(source, params, state, path)
        onnx.checker.check_model(path)
        assert_same(run_onnxruntime(path, X), [expected])


def test_a_proto_is_left_as_it_is_and_weights_keep_its_types(tmp_path):
    proto = source_model()
    save_onnx(proto, {"scale": jnp.full(100, 3, jnp.bfloat16)}, {}, tmp_path / "tuned.onnx")
    assert proto == source_model()
    params, _ = load_onnx(tmp_path / "tuned.onnx").compile().init()
    assert_same([params["scale"], params["bias"]], [np.full(100, n, np.float32) for n in (3, 1)])


def test_wrong_weights_are_all_listed_and_nothing_is_written(source):
    before = contents(source.parent)
    params = {"scale": np.ones(3), "other": np.ones(3), "bias": np.ones(100, int)}
    with pytest.raises(OnnxError) as caught:
        save_onnx(source, params, {"mean": np.full(100, 1e100)}, source)
    assert caught.value.problems == (
        "'mean' has values too large for the model's float32",
        "'scale' has shape (3,), but the model's has (100,)",
        "the model has no initializer 'other'",
        "'bias' is int64, but the model's is float32",
    )
    assert contents(source.parent) == before


@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_a_failed_write_leaves_the_folder_untouched(source, monkeypatch, failing):
    params, state, _ = trained(source)
    save_onnx(source, params, state, source)
    before = contents(source.parent)
    real = getattr(os, failing)

    def fail_last(*arguments):
        if failing == "fsync" or arguments[1] == source:
            raise OSError("No space left on device")
        real(*arguments)

    monkeypatch.setattr(os, failing, fail_last)
    with pytest.raises(OSError, match="No space"):
        save_onnx(source, {"bias": params["bias"] + 1}, {}, source)
    assert contents(source.parent) == before
