"""A ResNet-18 built from the IR, with timm's weights as they are stored."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.graph.helpers import normal
from tests.support.layers import resnet18
from tests.support.resnet import checkpoint_path, pretrained_resnet18

pytestmark = pytest.mark.slow


def test_resnet18_gives_pytorchs_logits():
    model, reference = resnet18().compile(), pretrained_resnet18()
    params, state = model.load(load_file(checkpoint_path()))
    for images in (normal(2, 3, 224, 224), normal(1, 3, 97, 130)):
        logits, _ = model.apply(params, state, images)
        with torch.no_grad():
            expected = reference(torch.tensor(images)).numpy()
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
