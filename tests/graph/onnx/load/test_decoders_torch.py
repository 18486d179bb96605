"""An exported decoder with its loss: lean attention, the fused head, and the training passes."""

import jax
import numpy as np
import pytest

import graph
from graph import load_onnx
from tests.support import torch_models
from tests.support.closeness import assert_close
from tests.support.onnx_models import assert_same, run_onnxruntime

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),  # The exporters', about tracing and themselves.
    pytest.mark.usefixtures("unoptimised"),
]


@pytest.fixture(scope="module", params=["torchscript", "dynamo"])
def exported(request, tmp_path_factory):
    module, path = torch_models.build("llama_loss"), tmp_path_factory.mktemp("llama") / "model.onnx"
    return module, torch_models.export(module, request.param, path)


def loss_and_gradients(model):
    return jax.value_and_grad(lambda params, *others: model.apply(params, *others)[0])


def run(g, inputs):
    model = g.compile()
    weights = model.init(jax.random.key(0))
    step = jax.jit(loss_and_gradients(model))
    return jax.device_get(step(*weights, *(x.numpy() for x in inputs)))


def test_a_long_sequence_has_pytorchs_loss_and_gradients(exported):
    module, path = exported
    g, inputs = load_onnx(path), module.inputs(2, 300)  # Enough for blockwise attention.
    kinds = [node.op.kind for node in g.compile().graph.nodes]
    assert (kinds.count("SpelledOutAttention"), kinds.count("HeadLoss")) == (2, 1)
    loss, gradients = run(g, inputs)
    module.zero_grad()
    (expected := module(*inputs)).backward()
    assert_same(loss, expected.detach())
    by_module = {g.modules[name]: x for name, x in gradients.items()}
    assert len(by_module) == len(list(module.parameters()))
    for name, weight in module.named_parameters():
        actual = by_module[name.removesuffix(".weight")]
        assert_same(actual.T if "proj" in name else actual, weight.grad, 1e-3, 1e-6)


def test_its_summary_fits_a_terminal(exported):
    g = load_onnx(exported[1])
    lines = g.summary().splitlines()
    assert len(lines) < 30 and max(map(len, lines)) <= 100
    rows = {line.split()[0]: line.split()[-1] for line in lines}
    layer = exported[0].model.model.layers[0]
    assert rows["0–1"] == f"{sum(x.numel() for x in layer.parameters()):,}"
    assert rows["k_proj"] == str(layer.self_attn.k_proj.weight.numel())
    assert len(g.summary(nodes=True).splitlines()) > len(g.nodes)


def test_two_rows_of_8192_tokens_need_little_memory(exported):
    model, tokens = load_onnx(exported[1]).compile(), jax.ShapeDtypeStruct((2, 8192), np.int32)
    program = jax.jit(loss_and_gradients(model)).lower(*model.init(), tokens, tokens).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1.5e9


def test_lora_and_freezing_find_layers_by_their_modules(exported, tmp_path):
    module, path = exported
    g = load_onnx(path, freeze=r"layers\.0\.|embed")
    assert {g.modules[name].split(".")[2] for name in g.compile().init()[0]} == {"layers", "norm"}
    assert not [name for name in g.compile().init()[0] if "layers.0" in g.modules[name]]

    adapted = graph.lora(load_onnx(path), "q_proj|v_proj", rank=8)
    model, inputs = adapted.compile(), [x.numpy() for x in module.inputs(2, 9)]
    params, state = model.init(jax.random.key(0))
    assert len(params) == 2 * 2 * 2
    step = jax.jit(loss_and_gradients(model))
    before, gradients = step(params, state, *inputs)
    params = jax.tree.map(lambda w, g: w - 0.1 * g, *jax.device_get((params, gradients)))
    after, _ = step(params, state, *inputs)
    assert after < before
    graph.save_onnx(path, *graph.merge_lora(adapted, params, state), tmp_path / "merged.onnx")
    assert_same([after], run_onnxruntime(tmp_path / "merged.onnx", *inputs))


@pytest.mark.full
def test_checkpoint_mixed_precision_and_a_head_with_an_adapter(exported):
    module, path = exported
    g, inputs = graph.lora(load_onnx(path), "q_proj|lm_head", rank=2), module.inputs(2, 300)
    loss, gradients = run(graph.checkpoint(g, r"layers\.\d+"), inputs)
    assert "HeadLoss" in [node.op.kind for node in g.compile().graph.nodes]
    assert_close((loss, gradients), run(g, inputs))
    assert_same(loss, module(*inputs).detach())
    narrow, _ = run(graph.mixed_precision(graph.checkpoint(g), "bfloat16"), inputs)
    assert 0 < abs(narrow - loss) < 0.02
