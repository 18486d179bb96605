"""Each layer against PyTorch's: output, gradients and running statistics, training and not."""

import dataclasses
import inspect
import math

import jax
import numpy as np
import pytest
import torch
from torch import nn

from graph import ops
from tests.graph.helpers import normal
from tests.support.closeness import assert_close, within
from tests.support.layers import layer_graph, random_checkpoint

pytestmark = pytest.mark.slow

LINE, IMAGE, VOLUME = (3, 4, 11), (3, 4, 9, 12), (2, 4, 5, 6, 7)
TORCH_NAMES = {
    "RmsNorm": "RMSNorm",
    "UpsampleNearest2d": "UpsamplingNearest2d",
    "ConvTranspose": "ConvTranspose2d",
    **{f"LpPool{rank}d": f"LPPool{rank}d" for rank in (1, 2, 3)},
}


def case(kind, shape, *args, **kwargs):
    return pytest.param(kind, shape, args, kwargs, id=f"{kind}{args}{kwargs or ''}")


CASES = [
    case("Conv1d", LINE, 4, 6, 3, 2, 2, 2, 2),
    case("Conv1d", LINE, 4, 3, 4, padding="same", padding_mode="circular"),
    case("Conv2d", IMAGE, 4, 6, (3, 2), (2, 1), (1, 2), (1, 3), 2),
    case("Conv2d", IMAGE, 4, 8, 3, groups=4, bias=False, padding="valid"),
    case("Conv2d", IMAGE, 4, 5, (2, 4), padding="same", dilation=(3, 1)),
    case("Conv2d", IMAGE, 4, 5, 3, 2, (2, 1), padding_mode="reflect"),
    case("Conv3d", VOLUME, 4, 6, (2, 3, 1), (1, 2, 3), (1, 0, 1), (2, 1, 1), 2),
    case("Conv3d", VOLUME, 4, 2, 3, padding=1, padding_mode="replicate"),
    case("ConvTranspose", IMAGE, 4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, True, (1, 2)),
    case("ConvTranspose1d", LINE, 4, 3, 3, 2, 4, bias=False),
    case("ConvTranspose2d", IMAGE, 4, 4, 2, 2, groups=4),
    case("ConvTranspose3d", VOLUME, 4, 2, (1, 2, 3), (2, 1, 2), (0, 1, 1), (1, 0, 0)),
    case("BatchNorm1d", (5, 4), 4),
    case("BatchNorm1d", LINE, 4, momentum=None),
    case("BatchNorm2d", IMAGE, 4, 1e-2, 0.3),
    case("BatchNorm2d", IMAGE, 4, track_running_stats=False, bias=False),
    case("BatchNorm3d", VOLUME, 4, affine=False),
    case("InstanceNorm1d", LINE, 4),
    case("InstanceNorm2d", IMAGE, 4, 1e-2, 0.3, True, True),
    case("InstanceNorm3d", VOLUME, 4, track_running_stats=True),
    case("GroupNorm", IMAGE, 2, 4, 1e-2),
    case("GroupNorm", (5, 6), 2, 6, affine=False),
    case("LayerNorm", IMAGE, (9, 12), 1e-2),
    case("LayerNorm", LINE, 11, bias=False),
    case("LayerNorm", LINE, [11], elementwise_affine=False),
    case("RmsNorm", IMAGE, (9, 12), 1e-2),
    case("RmsNorm", LINE, 11, 1e-5, False),
    case("MaxPool1d", LINE, 2, ceil_mode=True),
    case("MaxPool1d", LINE, 2, 2, 1, ceil_mode=True),
    case("MaxPool2d", IMAGE, (3, 2), (2, 1), (1, 0)),
    case("MaxPool2d", IMAGE, (3, 2), (2, 3), 1, (2, 3), ceil_mode=True),
    case("MaxPool3d", VOLUME, (2, 3, 2), (1, 2, 3), (1, 1, 0), (2, 1, 1)),
    case("AvgPool1d", LINE, 4, 3, 1, True),
    case("AvgPool2d", IMAGE, (3, 2)),
    case("AvgPool2d", IMAGE, (3, 4), (2, 3), (1, 2), True),
    case("AvgPool2d", IMAGE, (3, 4), (2, 3), (1, 2), True, False),
    case("AvgPool3d", VOLUME, (2, 3, 2), (1, 2, 3), 1, True, divisor_override=5),
    case("LpPool1d", LINE, 1, 3, 2),
    case("LpPool1d", LINE, math.inf, 3),
    case("LpPool2d", IMAGE, 2, (2, 3), (2, 2), True),
    case("LpPool3d", VOLUME, 4, (2, 3, 2), (1, 2, 3)),
    case("AdaptiveAvgPool1d", LINE, 4),
    case("AdaptiveAvgPool2d", IMAGE, (3, 17)),
    case("AdaptiveAvgPool3d", VOLUME, (None, 4, 1)),
    case("UpsampleNearest2d", IMAGE, scale_factor=(2, 3)),
    case("UpsampleNearest2d", IMAGE, scale_factor=(1.7, 0.6)),
    case("UpsampleNearest2d", IMAGE, (14, 5)),
    case("ConstantPad1d", LINE, (2, -1), 1.5),
    case("ConstantPad2d", IMAGE, (1, 2, 3, 0), -2.0),
    case("ConstantPad3d", VOLUME, 1, 0.5),
    *(
        case(f"{mode}Pad{len(shape) - 2}d", shape, padding)
        for mode in ("Reflection", "Replication", "Circular")
        for shape, padding in ((LINE, (3, -2)), (IMAGE, (1, 2, 8, 0)), (VOLUME, (1, 2, 0, 3, 4, 1)))
    ),
]


def torch_kind(kind):
    return getattr(nn, TORCH_NAMES.get(kind, kind))


def assert_like(actual, tensor, what):
    expected = tensor.detach().numpy()
    assert_close(actual, expected, within(1e-5, 1e-5 * max(abs(expected).max(), 1)), what=what)


def assert_matches(layer, module, x):
    """From one model that knows only the channels. PyTorch computes in float64."""
    g = layer_graph(layer, (None, x.shape[1], *[None] * (x.ndim - 2)))
    model = g.compile()
    checkpoint = random_checkpoint(model)
    tensors = {name.removeprefix("layer."): torch.tensor(v) for name, v in checkpoint.items()}
    module.double().load_state_dict(tensors)
    params, state = model.load({f"layer.{k}": v.numpy() for k, v in module.state_dict().items()})
    params, state = jax.tree.map(np.array, (params, state))
    assert set(params) == {f"layer.{name}" for name, _ in module.named_parameters()}

    shape = module.eval()(torch.tensor(x).double()).shape
    assert layer_graph(layer, x.shape).nodes[-1].shape == shape
    assert all(a in (None, b) for a, b in zip(g.nodes[-1].shape, shape, strict=True))
    cotangent = normal(*shape, seed=1)

    def run(params, x, training):
        y, pull_back, new_state = jax.vjp(
            lambda params, x: model.apply(params, state, x, training=training),
            params,
            x,
            has_aux=True,
        )
        return y, new_state, *pull_back(cotangent)

    modes = (False, True) if "Norm" in repr(module) else (True,)  # Only a norm reads the mode.
    results = jax.jit(lambda *inputs: [run(*inputs, mode) for mode in modes])(params, x)
    for training, (y, new_state, gradients, x_gradient) in zip(modes, results, strict=True):
        module.train(training).zero_grad()
        leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
        expected = module(leaf)
        expected.backward(torch.tensor(cotangent))
        assert_like(y, expected, "output")
        assert_like(x_gradient, leaf.grad, "gradient of the input")
        for name, weight in module.named_parameters():
            assert_like(gradients[f"layer.{name}"], weight.grad, f"gradient of {name}")
        for name, value in new_state.items():
            assert_like(value, module.get_buffer(name.removeprefix("layer.")), name)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("kind", "shape", "args", "kwargs"), CASES)
def test_layer_matches_pytorch(kind, shape, args, kwargs):
    layer, module = getattr(ops, kind)(*args, **kwargs), torch_kind(kind)(*args, **kwargs)
    assert_matches(layer, module, 2 * normal(*shape) + 1)


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_tied_maximum_goes_to_the_first(dilation):
    x = np.round(normal(*IMAGE))
    assert_matches(ops.MaxPool2d(3, 2, 1, dilation), nn.MaxPool2d(3, 2, 1, dilation), x)
    model = layer_graph(ops.MaxPool2d(3, 2, 1, dilation, return_indices=True), IMAGE).compile()
    (_, indices), _ = model.apply({}, {}, x)
    _, expected = nn.MaxPool2d(3, 2, 1, dilation, return_indices=True)(torch.tensor(x))
    np.testing.assert_array_equal(indices, expected)


class ConvNorm(nn.Sequential):
    def __init__(self, *args, **kwargs):
        super().__init__()
        self.conv = nn.Conv2d(*args, **kwargs, bias=False)
        self.bn = nn.BatchNorm2d(self.conv.out_channels, eps=1e-3)


class Attention(nn.Module):
    def __init__(self, c, heads, key_dim):
        super().__init__()
        self.heads, self.widths = heads, [key_dim, key_dim, c // heads]
        self.qkv = ConvNorm(c, heads * sum(self.widths), 1)
        self.pe = ConvNorm(c, c, 3, padding=1, groups=c)
        self.proj = ConvNorm(c, c, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).flatten(2).unflatten(1, (self.heads, -1)).split(self.widths, 2)
        mixed = nn.functional.scaled_dot_product_attention(q.mT, k.mT, v.mT).mT
        return x + self.proj(mixed.reshape(x.shape) + self.pe(v.reshape(x.shape)))


def test_attention_matches_pytorch():
    assert_matches(ops.Attention(12, 3, 2), Attention(12, 3, 2), normal(2, 12, 3, 5))


@pytest.mark.parametrize("kind", sorted({case.values[0] for case in CASES}))
def test_constructor_takes_pytorchs_arguments(kind):
    ours = {field.name: field.default for field in dataclasses.fields(getattr(ops, kind))}
    theirs = dict(inspect.signature(torch_kind(kind)).parameters)
    theirs = {name: p.default for name, p in theirs.items() if name not in ("device", "dtype")}
    assert list(ours)[: len(theirs)] == list(theirs)
    defaults = {name: value for name, value in theirs.items() if value is not inspect._empty}
    defaults |= {"eps": 1e-5} if kind == "RmsNorm" else {}
    assert {name: ours[name] for name in defaults} == defaults


@pytest.mark.parametrize(
    ("kind", "shape", "args", "kwargs"),
    [
        case("Conv2d", (1, 64, 5, 5), 64, 512, (3, 2), groups=2),
        case("ConvTranspose1d", (1, 64, 5), 64, 512, 3, groups=4),
        case("BatchNorm2d", IMAGE, 4),
        case("GroupNorm", IMAGE, 2, 4),
        case("LayerNorm", IMAGE, (9, 12)),
        case("RmsNorm", IMAGE, 12),
    ],
)
def test_initial_values_have_pytorchs_distribution(kind, shape, args, kwargs):
    torch.manual_seed(0)
    expected = torch_kind(kind)(*args, **kwargs).state_dict()
    model = layer_graph(getattr(ops, kind)(*args, **kwargs), shape).compile()
    params, state = model.init(jax.random.key(0))
    for name, values in (params | state).items():
        ours, theirs = (
            np.quantile(v, [0, 0.25, 0.5, 0.75, 1])
            for v in (np.asarray(values), expected[name.removeprefix("layer.")].numpy())
        )
        np.testing.assert_allclose(ours, theirs, atol=0.15 * np.ptp(theirs) / 2, err_msg=name)
        np.testing.assert_allclose(ours[[0, -1]], theirs[[0, -1]], rtol=0.03, err_msg=name)
