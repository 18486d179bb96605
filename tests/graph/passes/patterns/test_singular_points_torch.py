"""Exported losses, norms and activations have PyTorch's gradients at kinks and singular points."""

import io

import jax
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

from tests.support.onnx_models import as_function

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("unoptimised"),
]

KINKS = np.float32([[-6, -3, -1, -0.5, 0], [0.5, 1, 3, 6, 20], [-90, -20, 0, 30, 90]])
# A row of zeros, a constant row, a row with zeros and ties, and an ordinary one.
ROWS = np.float32([[0, 0, 0, 0], [3, 3, 3, 3], [-1, 0, 0, 1], [0.5, -2, 1.5, 4]])
OTHER = torch.tensor([[0, 0, 0, 0], [3, 3, 3, 3], [1, 0, -1, 2], [0.5, -1, 1, 0]])
LOGITS = np.float32([[-90, -20, 0, 20], [90, 20, 0, -20], [-90, -20, 0, 20], [90, 17, 0, -17]])
PROBABILITIES = np.float32([[0, 1, 0.5, 0.25]] * 4)
TARGETS = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 1], [0, 0, 0.5, 1], [1, 1, 0, 0]])
SIGNS, CLASSES = torch.tensor([1.0, -1, -1, 1]), torch.tensor([0, 1, 2, 3])

NAMED = """
    relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign sigmoid tanh logsigmoid
    hardsigmoid hardswish hardshrink softshrink tanhshrink
"""
ACTIVATIONS = {name: getattr(F, name) for name in NAMED.split()} | {
    "abs": torch.abs,
    "prelu": lambda x: F.prelu(x, torch.tensor([0.25])),
    "threshold": lambda x: F.threshold(x, 1, 0),
    "clamp": lambda x: x.clamp(-1, 1),
    "clamp_min": lambda x: x.clamp(min=0),
    "maximum": lambda x: torch.maximum(x, 2 * x),
    "minimum": lambda x: torch.minimum(x, 2 * x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus_beta": lambda x: F.softplus(x, 2),
    "log_softmax": lambda x: F.log_softmax(x, 1),
    "log_of_softmax": lambda x: (x / 3).softmax(1).log(),
    "logsumexp": lambda x: x.logsumexp(1),
}
NORMS = {
    "std": lambda x: x.std(1),
    "var": lambda x: x.var(1),
    "amax": lambda x: x.amax(1),
    "prod": lambda x: x.prod(1),
    "frobenius": lambda x: torch.linalg.matrix_norm(x.reshape(4, 2, 2)),
    "normalize": lambda x: F.normalize(x, dim=1, eps=1e-3),
    "normalize_1": lambda x: F.normalize(x, p=1, dim=1, eps=1e-3),
    "cosine_similarity": lambda x: F.cosine_similarity(x, OTHER + 1, eps=1e-3),
    "pairwise_distance": lambda x: F.pairwise_distance(x, OTHER, eps=0.0),
    "cdist": lambda x: torch.cdist(x, OTHER),
    "layer_norm": lambda x: F.layer_norm(x, [4], eps=1e-2),
    "group_norm": lambda x: F.group_norm(x[:, :, None], 2, eps=1e-2),
} | {f"norm_{p}": lambda x, p=p: torch.linalg.vector_norm(x, p, 1) for p in (1, 2, 3, 0.5, np.inf)}
DISTANCES = {
    "l1_loss": lambda x: F.l1_loss(x, OTHER),
    "mse_loss": lambda x: F.mse_loss(x, OTHER),
    "smooth_l1_loss": lambda x: F.smooth_l1_loss(x, OTHER),
    "huber_loss": lambda x: F.huber_loss(x, OTHER),
    "hinge_embedding_loss": lambda x: F.hinge_embedding_loss(x, SIGNS.expand(4, 4)),
    "margin_ranking_loss": lambda x: F.margin_ranking_loss(x[:, 0], OTHER[:, 0], SIGNS),
    "triplet_margin_loss": lambda x: F.triplet_margin_loss(x, OTHER, OTHER.flip(0), 9, eps=0.0),
}
LOSSES = {
    "bce_with_logits": lambda x: F.binary_cross_entropy_with_logits(x, TARGETS, reduction="none"),
    "bce_with_pos_weight": lambda x: F.binary_cross_entropy_with_logits(
        x, TARGETS, pos_weight=torch.tensor([1.0, 2, 3, 4])
    ),
    "cross_entropy": lambda x: F.cross_entropy(x, CLASSES),
    "kl_div": lambda x: F.kl_div(F.log_softmax(x, 1), TARGETS, reduction="batchmean"),
    "multilabel_soft_margin_loss": lambda x: F.multilabel_soft_margin_loss(x, TARGETS),
    "soft_margin_loss": lambda x: F.soft_margin_loss(x * 0.9, SIGNS.expand(4, 4)),
}
CASES = {
    name: (function, x)
    for x, functions in (
        (KINKS, ACTIVATIONS),
        (ROWS, NORMS | DISTANCES),
        (LOGITS, LOSSES),
    )
    for name, function in functions.items()
}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export(function, x, dynamo):
    module, example = Function(function).eval(), (torch.from_numpy(x),)
    if dynamo:
        return torch.onnx.export(module, example, verbose=False).model_proto
    torch.onnx.export(module, example, file := io.BytesIO(), dynamo=False)
    return onnx.load_from_string(file.getvalue())


def value_and_gradient(function, x):
    x = torch.tensor(x, requires_grad=True)
    y = function(x)
    cotangent = torch.linspace(1, 2, y.numel()).reshape(y.shape)
    y.backward(cotangent)
    return y.detach().numpy(), x.grad.numpy(), cotangent.numpy()


def loaded_value_and_gradient(model, x, cotangent):
    function = as_function(model)

    def both(x):
        y, backward = jax.vjp(lambda x: function(x)[0], x)
        return y, backward(cotangent)[0]

    return jax.jit(both)(x)


# What TorchScript's exporter refuses. The other one takes a second for each function, so CI gives
# it only these and those that it spells in another way.
ONLY_DYNAMO = {"threshold", "soft_margin_loss", *DISTANCES} - {"mse_loss"}
SPELLED_TWO_WAYS = {"std", "norm_3", "cosine_similarity", "bce_with_logits"}


def parameters():
    for name in CASES:
        if name not in ONLY_DYNAMO:
            yield pytest.param(name, False, id=f"{name}, torchscript")
        if name != "cdist":
            is_swept = name not in SPELLED_TWO_WAYS | {"l1_loss", "soft_margin_loss"}
            marks = [pytest.mark.full] * is_swept
            yield pytest.param(name, True, id=f"{name}, dynamo", marks=marks)


@pytest.mark.parametrize(("name", "dynamo"), list(parameters()))
def test_value_and_gradient(name, dynamo):
    function, x = CASES[name]
    y, gradient, cotangent = value_and_gradient(function, x)
    actual = loaded_value_and_gradient(export(function, x, dynamo), x, cotangent)
    np.testing.assert_allclose(actual[0], y, 1e-4, 1e-5)
    if (name, dynamo) == ("cosine_similarity", False):
        # This exporter bounds the product of the norms, and PyTorch each norm.
        gradient[0] *= np.linalg.norm(OTHER[0] + 1)
    np.testing.assert_allclose(actual[1], gradient, 1e-4, 1e-5)


def test_binary_cross_entropy_has_a_finite_gradient_at_0_and_1():
    def function(x):
        return F.binary_cross_entropy(x, TARGETS, reduction="none")

    y, gradient, cotangent = value_and_gradient(function, PROBABILITIES)
    model = export(function, PROBABILITIES, dynamo=True)
    actual = loaded_value_and_gradient(model, PROBABILITIES, cotangent)
    np.testing.assert_allclose(actual[0], y, 1e-5)
    np.testing.assert_allclose(actual[1][:, 2:], gradient[:, 2:], 1e-5)
    assert np.isfinite(actual[1]).all()
