"""The options that PyTorch also has mean the same here."""

import functools

import jax
import numpy as np
import pytest
import torch

from pallas_ops import cross_entropy, linear_log_probs, linear_token_loss, log_probs
from tests.support.closeness import assert_close, one_rounding
from tests.support.losses import random_batch, random_head
from tests.support.tiers import full, implementations

pytestmark = pytest.mark.slow

close = functools.partial(assert_close, tolerance=one_rounding())


@implementations("xla", "mosaic_gpu", full("interpret"), full("reference"))
@pytest.mark.parametrize("reduction", ["mean", full("sum")])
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
    close(value, want.item())
    close(gradient, leaf.grad.numpy())


@implementations("xla", "mosaic_gpu", full("interpret"), full("reference"))
def test_soft_labels(implementation):
    logits, _ = random_batch((9, 301), np.float32)
    rng = np.random.default_rng(0)
    soft, weights = rng.dirichlet(np.ones(301), 9).astype(np.float32), rng.uniform(0.2, 3, 301)
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (logits, soft)]
    want = torch.nn.functional.cross_entropy(*leaves, torch.tensor(weights), label_smoothing=0.2)
    want.backward()
    loss = functools.partial(cross_entropy, class_weights=weights, label_smoothing=0.2)
    got = jax.jit(jax.value_and_grad(loss, (0, 1)))(logits, soft)
    close(got, (want.item(), [x.grad.numpy() for x in leaves]))


@implementations("xla", "mosaic_gpu", full("interpret"), full("reference"))
@pytest.mark.usefixtures("unoptimised")
def test_log_probs_entropy_and_an_objective(implementation):
    head, labels = random_head((9,), vocab=301)
    temperature = np.linspace(0.5, 2, 9, dtype=np.float32)
    arguments = *head, temperature
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arguments]
    capped = 9 * torch.tanh(torch.nn.functional.linear(*leaves[:3]) / 9)
    policy = torch.distributions.Categorical(logits=capped / leaves[3][:, None])
    chosen = policy.log_prob(torch.tensor(labels.clip(0)))
    want = (torch.sin(chosen) + policy.entropy())[labels >= 0].sum()
    want.backward()

    def three_ways(hidden, weight, bias, temperature):
        options = {"temperature": temperature, "softcap": 9.0}
        logits = hidden @ weight.T + bias[None]
        pairs = [log_probs(logits, labels, return_entropy=True, **options)]
        options |= {"bias": bias, "chunk_size": 5}
        pairs.append(linear_log_probs(hidden, weight, labels, return_entropy=True, **options))
        total = linear_token_loss(lambda x: objective(*x[:2]), hidden, weight, labels, **options)
        return (total + sum(objective(*pair).sum() for pair in pairs)) / 3

    def objective(log_prob, entropy):
        return jax.numpy.sin(log_prob) + entropy

    got = jax.jit(jax.value_and_grad(three_ways, (0, 1, 2, 3)))(*arguments)
    assert_close(got, (want.item(), [x.grad.numpy() for x in leaves]), 2e-5)
