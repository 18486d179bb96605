"""Tiny models of real architectures, exported with dynamic axes: their outputs and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from graph import load_onnx
from tests.support.onnx_models import assert_same, run_onnxruntime

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),  # The exporter's, about tracing and itself.
    pytest.mark.usefixtures("unoptimised"),
]


class LeftPaddedGpt2(nn.Module):
    """A padding token attends to nothing, so its row of scores is all `-inf`."""

    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}
        self.gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))

    def forward(self, ids, mask):
        return self.gpt2(input_ids=ids, attention_mask=mask, use_cache=False).logits

    @staticmethod
    def inputs(batch, length):
        mask = torch.arange(length) >= torch.arange(batch)[:, None]
        return torch.randint(32, (batch, length)), mask.long()


class Translator(nn.Module):
    """Recurrent layers and a loss. The two inputs differ in length, under one axis name."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(8, 4), nn.Linear(3, 8)
        self.encoder, self.decoder = nn.LSTM(4, 3, batch_first=True), nn.GRU(4, 3, batch_first=True)

    def forward(self, source, target):
        _, (summary, _) = self.encoder(self.embedding(source))
        hidden, _ = self.decoder(self.embedding(target[:, :-1]), summary)
        logits, labels = self.head(hidden.flatten(0, 1)), target[:, 1:].flatten()
        return functional.cross_entropy(logits, labels, ignore_index=0)

    @staticmethod
    def inputs(batch, length):
        return torch.randint(8, (batch, length)), torch.randint(8, (batch, length + 2))


class Warp(nn.Module):
    """Resizing, sampling, and the phase of values that are often exactly 0."""

    def __init__(self):
        super().__init__()
        self.flow = nn.Conv2d(1, 2, 3, stride=2, padding=1, padding_mode="reflect")

    def forward(self, image):
        flow = functional.interpolate(self.flow(image[:, None]), image.shape[1:], mode="bilinear")
        warped = functional.grid_sample(flow, flow.permute(0, 2, 3, 1), align_corners=False)
        return torch.atan2(warped[:, 0].exp(), warped[:, 1].relu())

    @staticmethod
    def inputs(batch, length):
        return (torch.randn(batch, length, 6),)


@pytest.mark.parametrize(("kind", "opset"), [(LeftPaddedGpt2, 14), (Translator, 12), (Warp, 16)])
def test_outputs_and_gradients_at_another_size(tmp_path, kind, opset):
    torch.manual_seed(0)
    module, path = kind().eval(), tmp_path / "model.onnx"
    for weight in module.parameters():  # The exporter would merge weights that are equal.
        nn.init.normal_(weight, std=0.3)
    example, inputs = kind.inputs(2, 4), kind.inputs(3, 5)
    axes = {f"x{i}": {0: "batch", 1: "sequence"} for i in range(len(inputs))}
    options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": opset}
    torch.onnx.export(module, example, path, dynamo=False, do_constant_folding=False, **options)
    model, arrays = load_onnx(path).compile(), [x.numpy() for x in inputs]
    params, state = model.init()

    def loss(params):
        y, _ = model.apply(params, state, *arrays)
        return jnp.sin(y).sum(), y

    gradients, y = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert_same([y], run_onnxruntime(path, *arrays), atol=1e-5)
    module(*inputs).sin().sum().backward()
    assert set(gradients) == set(dict(module.named_parameters()))
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(gradients[name], weight.grad, 1e-3, 1e-4, err_msg=name)
