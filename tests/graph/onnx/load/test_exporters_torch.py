"""What PyTorch's two exporters write."""

import jax
import numpy as np
import pytest
import torch

from graph import load_onnx, save_onnx
from tests.support.onnx_models import assert_matches_onnxruntime, assert_same, run_onnxruntime
from tests.support.resnet import pretrained_resnet18

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo with external data"])
def test_resnet18(tmp_path, dynamo):
    path = tmp_path / "resnet18.onnx"
    images = np.random.default_rng(0).normal(size=(3, 3, 224, 224)).astype(np.float32)
    if dynamo:
        options = {"dynamic_shapes": ({0: "batch"},), "external_data": True}
    else:
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    example = (torch.from_numpy(images[:2]),)
    torch.onnx.export(pretrained_resnet18(), example, path, dynamo=dynamo, **options)
    assert (tmp_path / "resnet18.onnx.data").exists() == dynamo

    model = load_onnx(path).compile()
    params, state = model.init()
    logits, _ = jax.jit(model.apply)(params, state, images)
    assert_same([logits], run_onnxruntime(path, images), rtol=0, atol=1e-4)

    save_onnx(path, {"fc.bias": params["fc.bias"] + 1}, state, path)
    assert_same([logits + 1], run_onnxruntime(path, images), rtol=0, atol=1e-4)


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(4, 4)

    def forward(self, x):
        state, states = x[0], []
        for step in range(x.size(0)):
            state = torch.tanh(self.cell(state)) + x[step]
            if bool(state.sum() > 0):
                state = -state
            states.append(state)
        while bool(state.abs().sum() < 50):
            state = state * 2
        return torch.stack(states), state


def test_scripted_control_flow_is_one_program(tmp_path):
    torch.manual_seed(0)
    path, x = tmp_path / "scripted.onnx", torch.randn(5, 4)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "time"}}}
    torch.onnx.export(torch.jit.script(Scripted()), (x,), path, dynamo=False, **options)
    assert_matches_onnxruntime(path, x[:3].numpy(), jit=True)
