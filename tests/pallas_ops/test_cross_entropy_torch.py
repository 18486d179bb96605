"""The options that PyTorch also has mean the same here."""

import jax
import numpy as np
import pytest
import torch

from pallas_ops import cross_entropy
from tests.support.losses import assert_close, random_batch


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_class_weights_smoothing_and_ignore_index(implementation, reduction):
    logits, labels = random_batch((9, 301), np.float32)
    labels[labels < 0] = 7
    weights = np.random.default_rng(0).uniform(0.2, 3, 301)
    options = {"reduction": reduction, "label_smoothing": 0.2, "ignore_index": 7}
    leaf = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    want = torch.nn.functional.cross_entropy(
        leaf, torch.tensor(labels).long(), torch.tensor(weights), **options
    )
    want.backward()

    def loss(logits):
        return cross_entropy(logits, labels, class_weights=weights, **options)

    value, gradient = jax.jit(jax.value_and_grad(loss))(logits)
    assert_close(value, want.item())
    assert_close(gradient, leaf.grad.numpy())
