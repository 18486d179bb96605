"""Weights that the second release trained, while it tied equal matrices, still mean the same."""

import pickle
from pathlib import Path

import pytest

from graph import export_onnx, load_onnx, lora, merge_lora, save_onnx
from tests.support.onnx_models import assert_same, run_onnxruntime

pytestmark = pytest.mark.usefixtures("unoptimised")

RUNS = pickle.loads((Path(__file__).with_name("6385afe") / "tied_weights.pickle").read_bytes())
SMALL = ["own_export", "adapted_copy"]
LARGE = [pytest.param(name, marks=pytest.mark.slow) for name in RUNS if name not in SMALL]


def test_the_layers_of_a_fresh_encoder_are_apart_now():
    run = RUNS["encoder"]
    params, _ = load_onnx(run["source"]).compile().init()
    assert (len(run["params"]), len(params)) == (28, 36)


@pytest.mark.parametrize("name", SMALL + LARGE)
def test_a_checkpoint_gives_the_outputs_that_it_gave(name, tmp_path):
    run, path = RUNS[name], tmp_path / "saved.onnx"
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


@pytest.mark.parametrize("name", SMALL)
def test_a_pickled_graph_and_model_keep_their_ties(name):
    run = RUNS[name]
    for model in (run["model"], run["graph"].compile()):
        y, _ = model.apply(run["params"], run["state"], run["x"], training=True)
        assert_same(y, run["y"], atol=1e-5)
        assert set(model.load(run["params"] | run["state"])[0]) == set(run["params"])
