"""Exported architectures, scanned and split, against PyTorch and against one device."""

import functools
from unittest import mock

import jax
import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from jax.sharding import PartitionSpec as P

import graph
from tests.graph.training import AXIS_TYPES, mesh_of, results
from tests.support import torch_models
from tests.support.closeness import assert_close
from tests.support.tiers import sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised")]

LAYERS = r"(layers?|h|block)\.\d+"
IDS = np.random.default_rng(0).integers(torch_models.VOCABULARY, size=(4, 9))
MASK = (np.arange(9) < np.array([[9], [2], [5], [7]])).astype(int)
IMAGES = np.random.default_rng(0).normal(size=(4, 3, 16, 16)).astype(np.float32)
COLUMNS, ROWS = P("data", "model"), P("model", "data")
RULES = {
    "llama_loss": {r"(q|k|v|gate|up)_proj\.weight": COLUMNS, r"(o|down)_proj\.weight": ROWS},
    "bert": {r"(query|key|value)\.weight": COLUMNS, r"output\.dense\.weight": ROWS},
    "gpt2": {r"(c_attn|c_fc)\.weight": COLUMNS, r"c_proj\.weight": ROWS},
    "vit": {r"layers?\.\d+.*(dense|fc\d|proj)\.weight": COLUMNS},
}


def build(name):
    """With two layers, so that both must be in the scan."""
    gpt2 = functools.partial(torch_models._gpt2, n_layer=2)
    encoder = mock.patch.dict(torch_models.ENCODER, num_hidden_layers=2)
    with encoder, mock.patch.dict(torch_models.MODELS, gpt2=gpt2):
        return torch_models.build(name)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def load(name):
        exporter = "dynamo" if name == "llama_loss" else "torchscript"
        module, inputs = build(name), (IMAGES,) if name == "vit" else (IDS, MASK)
        path = torch_models.export(module, exporter, tmp_path_factory.mktemp(name) / "model.onnx")
        g = graph.load_onnx(path)
        params, state = g.compile().init()
        expected = results(g, params | state, inputs)
        assert_close(expected[0], module(*map(torch.tensor, inputs)).detach(), 1e-4)
        return g, params | state, inputs, expected, path

    return load


@sweep(
    quick={"name": "bert", "kind": "explicit"},
    name=list(RULES),
    kind=list(AXIS_TYPES)[:3],
)
def test_scanned_and_split_it_gives_what_one_device_gives(name, kind, exported):
    g, weights, inputs, expected, _ = exported(name)
    g = graph.checkpoint(graph.scan_layers(graph.constrain(g, LAYERS, P("data")), LAYERS))
    assert len(g.compile().stacks) >= 9
    assert_close(results(g, weights, inputs, mesh_of(kind), RULES[name]), expected, 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", ["bert", "llama_loss"])
def test_with_adapters_and_skipped_padding(name, exported):
    g, weights, inputs, _, _ = exported(name)
    g = graph.lora(g, "query|value|[qv]_proj", rank=2)
    weights = {x: np.full(w.shape, 0.1, np.float32) for x, w in g.weights().items()} | weights
    g = graph.skip_padding(g, "x1")
    got, want = (results(x, weights, inputs) for x in (graph.scan_layers(g, LAYERS), g))
    assert_close(got, want, 1e-4)


@pytest.mark.full
def test_trained_stacks_go_back_into_the_file(exported, tmp_path):
    g, _, inputs, _, path = exported("bert")
    model = graph.scan_layers(g, LAYERS).compile()
    params, state = model.init(shardings=model.shardings(mesh_of("automatic")))
    params = jax.tree.map(lambda x: 0.9 * x, params)
    graph.save_onnx(path, model.unstack(params), model.unstack(state), tmp_path / "trained.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "trained.onnx")
    [expected] = session.run(None, {"x0": IDS, "x1": MASK})
    assert_close(model.apply(params, state, *inputs)[0], expected, 1e-4)


@pytest.mark.full
def test_a_module_runs_in_both_modes_from_the_same_stacks():
    module, inputs = build("bert"), (IDS, MASK)
    g = graph.from_torch(module, tuple(map(torch.tensor, inputs)))
    scanned = graph.scan_layers(g, LAYERS)
    model = scanned.compile()
    weights = module.state_dict()
    assert_close(results(scanned, weights, inputs), results(g, weights, inputs), 1e-4)
    params, state = model.load(weights, shardings=model.shardings(mesh_of("explicit")))
    expected = module(*map(torch.tensor, inputs)).detach()
    assert_close(model.apply(params, state, *inputs)[0], expected, 1e-4)
    back = graph.to_state_dict(module, model.unstack(params), model.unstack(state))
    assert all(torch.equal(back[name], x) for name, x in weights.items())


@pytest.mark.full
def test_a_first_block_with_more_in_it_stays_outside(tmp_path):
    """T5's first layers make the position bias that the others read."""
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2}
    config = transformers.T5Config(vocab_size=48, **sizes, **torch_models.EAGER)
    module = torch_models.Translation(transformers.T5ForConditionalGeneration(config)).eval()
    g = graph.load_onnx(torch_models.export(module, "torchscript", tmp_path / "model.onnx"))
    model = graph.scan_layers(g, LAYERS).compile()
    assert {len(names) for names in model.stacks.values()} == {2}
    expected = module(torch.tensor(IDS), torch.tensor(MASK)).detach()
    assert_close(model.apply(*model.init(), IDS, MASK)[0], expected, 1e-4)
