"""A PyTorch network's `state_dict` loads as it is, and gives PyTorch's results and gradients."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from graph import Sequential, ops
from tests.graph.helpers import graph_of
from tests.support.closeness import assert_close

pytestmark = pytest.mark.slow

ACTIVATIONS = {
    ops.Relu: nn.ReLU,
    ops.Relu6: nn.ReLU6,
    ops.LeakyRelu: nn.LeakyReLU,
    ops.Elu: nn.ELU,
    ops.Selu: nn.SELU,
    ops.Celu: nn.CELU,
    ops.Gelu: nn.GELU,
    ops.Silu: nn.SiLU,
    ops.Logsigmoid: nn.LogSigmoid,
} | {
    getattr(ops, name): getattr(nn, name)
    for name in (
        *("Mish", "Hardtanh", "Hardsigmoid", "Hardswish", "Hardshrink", "Softshrink"),
        *("Softsign", "Softplus", "Sigmoid", "Tanh", "Tanhshrink"),
    )
}


def test_default_activations_match_at_their_kinks_too():
    x = np.float32([-25, -6, -3, -1, -0.5, -0.2, 0, 0.2, 0.5, 1, 3, 6, 25])
    g = graph_of(lambda x: [kind()(x) for kind in ACTIVATIONS], x)
    model = g.compile()

    def forward(x):
        return model.apply({}, {}, x)[0]

    values, jacobians = forward(x), jax.jit(jax.jacrev(forward))(x)
    for twin, value, jacobian in zip(ACTIVATIONS.values(), values, jacobians, strict=True):
        tensor = torch.tensor(x, requires_grad=True)
        (expected := twin()(tensor)).sum().backward()
        got, wanted = (value, np.diag(jacobian)), (expected.detach().numpy(), tensor.grad.numpy())
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-6, err_msg=twin.__name__)


def test_a_network_matches_from_its_state_dict():
    def layers(kinds):
        return (
            kinds.Embedding(7, 4, padding_idx=2),
            kinds.Linear(4, 5, bias=False),
            kinds.Flatten(),
            kinds.Dropout(0.3),
            kinds.Linear(15, 3),
            kinds.Softmax(dim=0),
        )

    torch.manual_seed(0)
    twin, ids = nn.Sequential(*layers(nn)).eval(), np.array([[1, 2, 6], [0, 1, 1]])
    model = graph_of(Sequential(*layers(ops)), ids).compile()
    params, state = model.load(twin.state_dict())
    (expected := twin(torch.tensor(ids)).square().sum()).backward()
    loss, gradients = jax.value_and_grad(lambda p: (model.apply(p, state, ids)[0] ** 2).sum())(
        params
    )
    assert_close(loss, expected.item())
    assert_close(gradients, {name: p.grad.numpy() for name, p in twin.named_parameters()})

    before = np.array(params["4.bias"])
    nn.init.zeros_(twin[4].bias)
    assert_close(params["4.bias"], before, 0)
    assert model.load(twin.bfloat16().state_dict())[0]["4.bias"].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("kind", "twin"),
    [*ACTIVATIONS.items(), (ops.Threshold, nn.Threshold), (ops.Dropout, nn.Dropout)],
)
def test_constructors_take_pytorchs_arguments_in_its_order(kind, twin):
    def positional(constructor):
        parameters = inspect.signature(constructor).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    deprecated = [("min_value", None), ("max_value", None)]
    assert positional(kind) == [x for x in positional(twin) if x not in deprecated]
