"""Weights that an earlier release trained give the outputs that they gave."""

import pytest

from graph import export_onnx, load_onnx, lora, merge_lora, save_onnx
from tests.release import models
from tests.release.stored import STORED, migrated
from tests.support.closeness import assert_close
from tests.support.onnx_models import assert_same, run_onnxruntime
from tests.support.tiers import slow

pytestmark = pytest.mark.usefixtures("unoptimised")

FIRST, SECOND = STORED["fee170a"]["checkpoints"], STORED["6385afe"]["checkpoints"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("commit", "name"),
    [
        (commit, name)
        for commit, x in STORED.items()
        for name in x["runs"]
        if x["runs"][name]["params"]
    ],
)
def test_a_graph_built_today_takes_the_weights(commit, name):
    run, model = STORED[commit]["runs"][name], getattr(models, name)()[0].compile()
    assert_close(models.results(model, run), run["results"], models.tolerance(name))


def test_the_first_release_trained_other_tensors_than_the_loader_does_now():
    run = FIRST["default"]
    params, state = load_onnx(run["source"]).compile().init()
    assert set(run["params"]) == {"embedding", "head", "frequencies", "mask"}
    assert (set(params), set(state)) == (
        {"embedding", "inner", "logit_scale"},
        {"frequencies", "mask"},
    )
    assert abs(run["params"]["head"] - run["params"]["embedding"].T).max() > 0.01


@pytest.mark.parametrize("run", FIRST.values(), ids=FIRST)
def test_weights_of_the_first_release_apply_load_and_save(run, tmp_path):
    model, weights = load_onnx(run["source"]).compile(), (run["params"], run["state"])
    for params, state in (weights, weights[::-1], model.load(run["params"] | run["state"])):
        assert_same(model.apply(params, state, run["x"])[0], run["y"], atol=1e-5)
        save_onnx(run["source"], params, state, tmp_path / "saved.onnx")
        assert_same(run_onnxruntime(tmp_path / "saved.onnx", run["x"]), [run["y"]], atol=1e-5)


def test_the_second_release_tied_layers_that_are_apart_now():
    run = SECOND["encoder"]
    params, _ = load_onnx(run["source"]).compile().init()
    assert (len(run["params"]), len(params)) == (28, 36)


@pytest.mark.parametrize(
    "name", ["own_export", "adapted_copy", slow("encoder"), slow("frozen_encoder")]
)
def test_weights_of_the_second_release_apply_load_save_and_export(name, tmp_path):
    run, path = SECOND[name], tmp_path / "saved.onnx"
    g = load_onnx(run["source"], **run["options"])
    g = lora(g, run["targets"], rank=1) if run["targets"] else g
    model = g.compile()
    loaded = model.load(run["params"] | run["state"])
    assert {*loaded[0], *loaded[1]} == set(g.weights())
    for weights in ((run["params"], run["state"]), loaded):
        assert_same(model.apply(*weights, run["x"])[0], run["y"], atol=1e-5)
        save_onnx(run["source"], *(merge_lora(g, *weights) if run["targets"] else weights), path)
        assert_same(run_onnxruntime(path, run["x"]), [run["y"]], atol=1e-5)
        export_onnx(g, *weights, path)
        assert_same(run_onnxruntime(path, run["x"]), [run["y"]], atol=1e-5)


@pytest.mark.parametrize("name", ["default", "own_export", "adapted_copy"])
def test_a_pickled_model_and_graph_keep_the_ties_and_roles_that_they_had(name):
    run = (FIRST | SECOND)[name]
    pickled, g = migrated(run["pickle"])
    for model in (pickled, g.compile()):
        y, _ = model.apply(run["params"], run["state"], run["x"], training=True)
        assert_same(y, run["y"], atol=1e-5)
        assert set(model.load(run["params"] | run["state"])[0]) == set(run["params"])
