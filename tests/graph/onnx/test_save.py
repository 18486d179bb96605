import os
import shutil

import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from graph import OnnxError, load_onnx, save_onnx
from tests.support.onnx_models import (
    assert_matches_onnxruntime,
    assert_same,
    parse,
    run_onnxruntime,
)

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


def saved_with_data(folder):
    """A model whose data we wrote, and a function that saves it over itself."""
    onnx.save(source_model(), folder / "in.onnx", save_as_external_data=True, size_threshold=100)
    path = folder / "out/model.onnx"
    path.parent.mkdir()
    save_onnx(folder / "in.onnx", {}, {}, path)
    return path, lambda: save_onnx(path, {"bias": np.full(100, 7, "f")}, {}, path)


def test_saving_again_leaves_one_data_file(tmp_path):
    path, save = saved_with_data(tmp_path)
    for _ in range(10):
        save()
        assert len(contents(path.parent)) == 2
    onnx.checker.check_model(path)
    assert_same(run_onnxruntime(path, X), [(X - 1) / np.float32(1 + 1e-5) ** 0.5 * 2 + 14], 1e-4)
    save_onnx(source_model(), {}, {}, path)
    assert list(contents(path.parent)) == ["model.onnx"]


@pytest.mark.parametrize("keep", [shutil.copy, os.link])
def test_data_that_another_model_reads_stays(tmp_path, keep):
    path, save = saved_with_data(tmp_path)
    expected = run_onnxruntime(path, X)
    keep(path, backup := path.with_name("backup"))
    save(), save(), save()
    assert_same(run_onnxruntime(backup, X), expected)
    assert len(contents(path.parent)) == 4


def test_data_behind_a_link_stays(tmp_path):
    path, _ = saved_with_data(tmp_path)
    before, link = contents(path.parent), path.with_name("latest.onnx")
    link.symlink_to(path)
    save_onnx(link, {"bias": np.zeros(100, "f")}, {}, link)
    assert before.items() <= contents(path.parent).items()


def test_data_that_others_wrote_stays_whatever_its_name(tmp_path):
    path, options = tmp_path / "model.onnx", {"location": "model.onnx.data", "size_threshold": 100}
    onnx.save(source_model(), path, save_as_external_data=True, **options)
    theirs = contents(tmp_path)["model.onnx.data"]
    for _ in range(3):
        save_onnx(path, {}, {}, path)
    assert contents(tmp_path)["model.onnx.data"] == theirs
    assert len(contents(tmp_path)) == 3


def test_an_interrupt_after_the_model_has_moved_leaves_it_whole(tmp_path, monkeypatch):
    path, save = saved_with_data(tmp_path)
    real = os.replace

    def interrupted(source, target):
        real(source, target)
        if target == path:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save()
    assert load_onnx(path).compile().init()[0]["bias"][0] == 7


@pytest.mark.parametrize(
    ("imports", "node"),
    [
        ('"": 21', "com.microsoft.Gelu"),
        ('"": 21', "ai.onnx.ml.Binarizer"),
        ('"com.microsoft": 1', "Softmax"),
        ('"ai.onnx": 11', "Softmax"),
        ('"": 13, "ai.onnx": 11', "Softmax"),
    ],
)
def test_opsets_are_read_as_onnxruntime_reads_them(tmp_path, imports, node):
    header, x = f"<ir_version: 10, opset_import: [{imports}]>", X.reshape(2, 4, 25)
    source = parse(f"{header} g (float[2, 4, 25] x) => (float[2, 4, 25] y) {{ y = {node}(x) }}")
    assert_matches_onnxruntime(source, x)
    save_onnx(source, {}, {}, tmp_path / "model.onnx")
    assert_same(run_onnxruntime(tmp_path / "model.onnx", x), run_onnxruntime(source, x))
