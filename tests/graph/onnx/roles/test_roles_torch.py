"""A model that PyTorch exported trains as its module does."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from graph import load_onnx, save_onnx, tensor_roles
from tests.support import torch_models
from tests.support.onnx_models import assert_same, run_onnxruntime
from tests.support.tiers import sweep

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),  # The exporters', about tracing and themselves.
    pytest.mark.usefixtures("unoptimised"),
]

RATE = DECAY = 0.1
ARCHITECTURES = ["gpt2", "llama", "t5", "bert", "vit", "swin", "mixtral", "unet", "scaled"]
ADVISED = {"unfolded": {"training": torch.onnx.TrainingMode.TRAINING}, "unoptimised": {}}


def train_module(module, inputs):
    optimiser = torch.optim.SGD(module.parameters(), RATE, weight_decay=DECAY)
    for _ in range(5):
        optimiser.zero_grad()
        module(*inputs).sin().mean().backward()
        optimiser.step()


def train_model(model, inputs, **options):
    """The weights after five steps, and the outputs with them."""

    def loss(params, state):
        y, state = model.apply(params, state, *inputs, **options)
        return jnp.sin(y).mean(), (y, state)

    @jax.jit
    def step(params, state):
        gradients, (y, state) = jax.grad(loss, has_aux=True)(params, state)
        return jax.tree.map(lambda w, g: w - RATE * (g + DECAY * w), params, gradients), state, y

    params, state = model.init()
    for _ in range(5):
        params, state, _ = step(params, state)
    return params, state, step(params, state)[2]


@sweep(architecture=ARCHITECTURES, exporter=list(torch_models.EXPORTERS), quick="architecture")
def test_five_steps_of_sgd_match_or_the_table_warns(tmp_path, architecture, exporter):
    module = torch_models.build(architecture)
    path = torch_models.export(module, exporter, tmp_path / "model.onnx")
    warnings = tensor_roles(path).warnings
    if architecture == "swin" and exporter in ("torchscript", "dynamo"):
        # The exporter looked up each block's table of position biases, and stored the result.
        assert len(warnings) == 2 and all("was computed from" in x for x in warnings)
        return
    assert not warnings
    inputs = module.inputs(3, 7)
    arrays = [x.numpy() for x in inputs]
    params, state, y = train_model(load_onnx(path).compile(), arrays)
    train_module(module, inputs)
    assert_same(y, module(*inputs).detach(), rtol=0, atol=1e-4)
    save_onnx(path, params, state, path)
    assert_same([y], run_onnxruntime(path, *arrays), rtol=0, atol=1e-4)


class Residual(torch_models.Image):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3, momentum=0.3))
        self.norms = nn.Sequential(nn.LayerNorm(16), nn.Tanh(), nn.LayerNorm(16))
        self.log_gain = nn.Parameter(torch.tensor(0.3))

    def forward(self, image):
        return self.norms(image + self.block(image)) * self.log_gain.exp()


@pytest.mark.parametrize(
    ("exporter", "expected"),
    [
        ("torchscript", ["norms.0.weight also stands for norms.2.weight", "block.0, is a kernel"]),
        ("dynamo", ["batch norms were folded", "dropped: norms.2.weight", "from log_gain"]),
    ],
)
def test_the_table_warns_of_merged_and_folded_weights(tmp_path, exporter, expected):
    table = tensor_roles(torch_models.export(Residual().eval(), exporter, tmp_path / "model.onnx"))
    assert [text for text in expected if text not in str(table)] == [], table


@pytest.mark.full
@pytest.mark.parametrize("exporter", ADVISED)
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "bart", "detr", "clip", "vq_vae"])
def test_no_false_alarm_for_a_fresh_model_exported_as_advised(tmp_path, architecture, exporter):
    module, path = torch_models.MODELS[architecture]().eval(), tmp_path / "model.onnx"
    torch_models.export(module, exporter, path, **ADVISED[exporter])
    assert not load_onnx(path).policy.caveats


class Rounded(torch_models.Image):
    def __init__(self):
        super().__init__()
        self.embed, self.channels = nn.Embedding(3, 1, padding_idx=0), nn.Dropout2d()
        self.norm, self.frozen = nn.BatchNorm2d(3), nn.BatchNorm2d(3).eval()

    def forward(self, z):
        rows, y = self.embed(torch.arange(2)), self.norm(self.frozen(z))
        return z + (z.round() - z).detach(), rows, self.channels(self.norm(y))


def test_what_dynamo_records_of_detach_padding_and_modes(tmp_path):
    module, z = Rounded(), Rounded.inputs(4, 0)[0]
    model = load_onnx(torch_models.export(module, "unoptimised", tmp_path / "m.onnx")).compile()
    params, state = model.init()
    outputs, pull_back = jax.vjp(lambda *xs: model.apply(xs[0], state, xs[1])[0], params, z.numpy())
    d_params, d_z = pull_back((*map(jnp.ones_like, outputs[:2]), 0 * outputs[2]))
    assert_same([d_z, d_params["embed.weight"]], [torch.ones_like(z), np.float32([[0], [1], [0]])])
    (*_, y), after = model.apply(params, state, z.numpy(), training=True, key=jax.random.key(0))
    assert (y == 0).all((2, 3)).any()
    moved = {name for name in state if not np.array_equal(after[name], state[name])}
    assert moved == {"norm.running_mean", "norm.running_var"}
    assert_same(outputs[2], copy.deepcopy(module).eval()(z)[2].detach(), atol=1e-5)
    optimised = torch_models.export(module, "dynamo", tmp_path / "m.onnx")
    assert "detach() was removed" in str(tensor_roles(optimised))


@pytest.mark.parametrize(("exporter", "options"), ADVISED.items())
def test_the_manuals_way_to_export_loses_nothing(tmp_path, exporter, options):
    torch.manual_seed(0)
    module, path = Residual().eval(), tmp_path / "model.onnx"
    torch_models.export(module, exporter, path, **options)
    assert not tensor_roles(path).warnings
    model, inputs = load_onnx(path).compile(), module.inputs(3, 7)
    module.block[1].load_state_dict(
        {
            k: torch.tensor(np.asarray(model.init()[1][f"block.1.{k}"]))
            for k in ("running_mean", "running_var")
        },
        strict=False,
    )  # Tracing in training mode moves the statistics.
    params, state, _ = train_model(model, [inputs[0].numpy()], training=True)
    train_module(module.train(), inputs)
    y, _ = model.apply(params, state, inputs[0].numpy())
    assert_same(y, module.eval()(*inputs).detach(), rtol=0, atol=1e-4)
