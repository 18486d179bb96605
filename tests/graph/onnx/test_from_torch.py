"""`from_torch`: the graph trains as its module does, and the result goes back into the module."""

import copy
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

import graph
from graph import cut, export_onnx, from_torch, load_onnx, lora, merge_lora, to_state_dict
from tests.graph.onnx.roles.test_roles_torch import train_model, train_module
from tests.support import torch_models
from tests.support.onnx_models import assert_same, run_onnxruntime
from tests.support.tiers import full

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised")]

KEY = jax.random.key(0)
# Those with random numbers in training can be compared only in evaluation.
ARCHITECTURES = [
    ("vq_vae_ema", True),
    *(full(name, True) for name in ("bart", "marian", "detr", "clip", "vq_vae", "llama")),
    *(full(name, True) for name in ("swin", "wav2vec2_without_noise")),
    *(full(name, False) for name in ("wav2vec2", "bert", "t5", "scaled")),
]


def check_training(module, g, inputs, training):
    """Five steps of SGD with weight decay, with no warning, and the way back."""
    model, arrays, tuned = g.compile(), [x.numpy() for x in inputs], copy.deepcopy(module)
    with warnings.catch_warnings(action="error", category=UserWarning):
        params, state, _ = train_model(model, arrays, training=training)
    train_module(module if training else module.eval(), inputs)
    tuned.load_state_dict(to_state_dict(tuned, params, state))
    torch.testing.assert_close(tuned.state_dict(), module.state_dict(), rtol=0, atol=1e-4)
    expected = module.eval()(*inputs).detach()
    for weights in ((params, state), model.load(module.state_dict())):
        assert_same(model.apply(*weights, *arrays)[0], expected, rtol=0, atol=1e-4)
    assert_same(tuned.eval()(*inputs).detach(), expected, rtol=0, atol=1e-4)
    return params, state


@pytest.mark.parametrize(("architecture", "training"), ARCHITECTURES)
def test_five_steps_of_sgd_match(architecture, training):
    module = torch_models.build(architecture)
    example = module.inputs(2, 6)
    g = from_torch(module, example, (dict.fromkeys(module.dynamic, "size"),) * len(example))
    check_training(module.train(), g, module.inputs(3, 7), training)


class Everything(nn.Module):
    """Each thing that an exported file would lose, or leave to a guess."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4, padding_idx=1), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.policy = nn.Linear(4, 4)
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)
        self.teacher, self.unused = nn.Linear(4, 4), nn.Linear(1, 1)
        self.norm, self.frozen = nn.BatchNorm1d(4, momentum=0.3), nn.BatchNorm1d(4).eval()
        self.plain = nn.BatchNorm1d(4, track_running_stats=False)
        self.mean, self.log_gain = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.tensor(0.3))
        self.register_buffer("weight", torch.randn(4, 4))
        self.register_buffer("order", torch.tensor([3, 0, 1, 2]))
        self.register_buffer("cache", torch.randn(4), persistent=False)

    def forward(self, ids):
        x = self.embed(ids)
        with torch.no_grad():
            target = self.teacher(x)
        x = self.policy(x) * self.reference(x) + target * x.data
        x = x + (x.round() - x).detach() + self.norm(x) + self.frozen(x) + self.plain(x * x)
        x = (x @ self.weight)[:, self.order].tanh() * self.cache - self.mean
        return self.head(self.norm(x) * self.log_gain.exp())


def test_names_ties_buffers_and_gradients_come_from_the_module(tmp_path):
    torch.manual_seed(0)
    module, ids = Everything(), torch.tensor([0, 1, 4, 2, 1, 3])
    before, modes = copy.deepcopy(module.state_dict()), [x.training for x in module.modules()]
    with torch.no_grad():
        g = from_torch(module, ids[:3], ({0: "batch"},))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert [x.training for x in module.modules()] == modes
    assert (g.input_names, g.output_names) == (["ids"], ["output"])

    params, state = check_training(module, g, [ids], training=True)
    assert set(params) == {name for name, x in module.named_parameters() if x.grad is not None}
    assert {*params, *state} == set(before) - {"head.weight"}
    assert_same(g.compile().init()[0]["embed.weight"], before["embed.weight"], rtol=0, atol=0)

    export_onnx(g, params, state, tmp_path / "m.onnx")
    assert_same(
        run_onnxruntime(tmp_path / "m.onnx", ids.numpy()), [module(ids).detach()], atol=1e-4
    )
    assert set(load_onnx(tmp_path / "m.onnx").compile().init()[0]) == set(params)

    adapted = lora(g, "policy", rank=1)
    adapters, frozen = adapted.compile().load(module.state_dict(), KEY)
    adapters = jax.tree.map(lambda x: x + 0.1, adapters)
    with pytest.raises(ValueError, match=r"(?s)policy\.lora_A\.weight.*merge_lora"):
        to_state_dict(module, adapters, frozen)
    module.load_state_dict(to_state_dict(module, *merge_lora(adapted, adapters, frozen)))
    y, _ = adapted.compile().apply(adapters, frozen, ids.numpy())
    assert_same(y, module(ids).detach(), atol=1e-4)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.channels = nn.Dropout(0.5), nn.Dropout1d(0.5)

    def forward(self, x, scale=1.0):
        ones = torch.ones(1, 1, 1, 1)
        if self.training and (torch.rand([]) < 0.0 or not torch.isfinite(x).all()):
            x = -x
        return {
            "dropout": self.dropout(x) * scale,
            "channels": self.channels(x),
            "attention": functional.scaled_dot_product_attention(
                x[None, None, :, :1], ones, ones, dropout_p=0.5 * self.training
            ),
            "depth": x * (0.5 + torch.rand(x.shape[0], 1)).floor() * 2 if self.training else x,
            "nothing": None,
        }


@pytest.mark.parametrize("is_training", [True, full(False)])
def test_both_modes_are_kept_whatever_the_mode_of_the_module(is_training):
    x = np.ones((400, 2), np.float32)
    g = from_torch(Noisy().train(is_training), {"x": x, "scale": 1.0})
    assert g.output_names == ["dropout", "channels", "attention", "depth"]
    model = g.compile()
    assert all((y == 1).all() for y in model.apply({}, {}, x)[0])
    part = cut(g, next(x.name for x in g.nodes if x.module == "dropout" and x.inputs)).compile()
    trained = [
        *model.apply({}, {}, x, training=True, key=KEY)[0],
        part.apply({}, {}, x, training=True, key=KEY)[0],
        *graph.nnx.Module(model, rngs=nnx.Rngs(0))(x),
    ]
    for y in trained:
        assert set(np.unique(y)) == {0, 2} and 0.4 < (y == 0).mean() < 0.6


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Augmented(nn.Module):
    def forward(self, x):
        return x * float(np.random.rand()) if self.training else x


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.augment, self.dropout = Augmented(), nn.Dropout()

    def forward(self, x):
        is_skipped = self.training and torch.rand([]) < 0.1
        return x if is_skipped else self.dropout(Reversed.apply(self.augment(x) * self.gain))


def test_what_can_not_be_traced_is_named_when_it_matters():
    module, x = Untraceable(), np.ones(50, np.float32)
    module.gain = nn.Parameter(torch.ones(()))
    model = from_torch(module, x).compile()
    params, _ = model.init()

    def warning(**options):
        with pytest.warns(UserWarning) as caught:
            jax.grad(lambda params: model.apply(params, {}, x, **options)[0].sum())(params)
        return str(caught[0].message)

    text = warning()
    assert "Reversed gets the gradient of its forward" in text and "Augmented" not in text
    text = warning(training=True, key=KEY)
    assert "Augmented's own code runs as in evaluation" in text and "LayerDrop" in text
    assert set(np.unique(model.apply(params, {}, x, training=True, key=KEY)[0])) == {0, 2}


class Stateful(nn.Module):
    """What the exporter drops, or fails on, and changes in place that lose nothing."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(2, 2, 1)
        self.instance = nn.InstanceNorm1d(2, affine=True, track_running_stats=True)
        self.left = self.right = nn.BatchNorm1d(2)
        self.register_buffer("centre", torch.zeros(5))
        self.register_buffer("scale", torch.ones(5))

    def forward(self, x):
        y = self.right(self.left(self.instance(self.convolution(x))).tanh()) * 0.5
        if self.training:
            self.centre.data = 0.9 * self.centre.data + 0.1 * y.mean((0, 1)).data
            self.scale = 0.9 * self.scale + 0.1 * y.std((0, 1)).detach()
        gate = y.sigmoid()
        gate.detach_()
        y[:, 0] += y.detach().clone().mul_(2)[:, 1]
        return (y - self.centre) * self.scale * gate


def test_buffers_and_changes_in_place():
    torch.manual_seed(0)
    module, x = Stateful(), torch.randn(3, 2, 5)
    g = from_torch(module, x)
    params, state = check_training(module, g, [x], training=True)
    step = jax.jit(lambda *xs: g.compile().apply(*xs, training=True))
    assert "callback" not in step.lower(params, state, x.numpy()).as_text(), "no overflow check"


class Rounding(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: gradient)


class Lossy(nn.Linear):
    def forward(self, x):
        y = super().forward(x) * 2
        changed = self.change(self, y)
        return changed if self.change is LOSSES["function"][0] else y


LOSSES = {
    "function": (lambda module, y: Rounding.apply(y), "Rounding gets the gradient of its forward"),
    "hook": (lambda module, y: y.register_hook(torch.neg), "backward hooks don't run"),
    "data": (lambda module, y: y.data[0].round_(), "changed in place"),
    "set_data": (lambda module, y: setattr(y, "data", y.round()), "changed in place"),
    "no_grad": (torch.no_grad()(lambda module, y: y.round_()), "changed in place"),
    "weight": (lambda module, y: module.bias.data.zero_(), "bias trains, and the module also"),
}


@pytest.mark.parametrize(("change", "message"), LOSSES.values(), ids=LOSSES)
def test_a_gradient_that_a_trace_loses_is_named(change, message):
    module, x = Lossy(2, 2), np.ones((1, 2), np.float32)
    module.change = change
    model = from_torch(module, x).compile()
    with pytest.warns(UserWarning, match=message):
        jax.grad(lambda params: model.apply(params, {}, x)[0].sum())(model.init()[0])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(2, 3, batch_first=True), nn.GRU(3, 2, batch_first=True)

    def forward(self, a, b):
        return self.gru(self.lstm(a - 2 * b)[0])[0]


@pytest.mark.full
def test_recurrent_layers_at_another_length_from_one_example_given_twice():
    module, x = Recurrent(), torch.randn(1, 3, 2)
    g = from_torch(module, (x, x), ({0: "batch", 1: "length"},) * 2)
    check_training(module, g, list(torch.randn(2, 2, 5, 2)), training=True)


@pytest.mark.full
def test_the_layers_of_a_fresh_encoder_train_apart():
    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), 3)
    x = torch.randn(2, 3, 4)
    params, _ = check_training(module, from_torch(module, x), [x], training=True)
    assert len(params) == 36


def test_bfloat16_goes_there_and_back():
    module = nn.Linear(2, 3, dtype=torch.bfloat16)
    params, state = from_torch(module, torch.ones(1, 2, dtype=torch.bfloat16)).compile().init()
    assert params["weight"].dtype == jnp.bfloat16
    torch.testing.assert_close(to_state_dict(module, params, state), module.state_dict())
    with pytest.raises(ValueError, match=r"bias has shape \(2,\), but must be \(3,\)"):
        to_state_dict(module, {"bias": np.ones(2)}, {})


def test_a_failure_leaves_the_module_as_it_was():
    module = nn.Sequential(nn.Linear(2, 3), nn.Dropout().eval())
    with pytest.raises(RuntimeError, match="same reduction dim"):
        from_torch(module, torch.ones(5))
    assert [x.training for x in module.modules()] == [True, True, False]
    assert module(torch.ones(2)).shape == (3,)
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        from_torch(module.state_dict(), torch.ones(2))
