"""Distillation as PyTorch users write it, in float64, with autograd's gradients."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

from pallas_ops import distillation_loss, linear_distillation_loss
from tests.support.closeness import assert_close, within
from tests.support.distillation import every_option, random_heads
from tests.support.tiers import sweep

pytestmark = pytest.mark.slow


def in_torch(logits, teacher_logits, *, beta, softcap, teacher_softcap, **by_row):
    mask, labels, label_weight, temperature = (
        torch.tensor(by_row[name]) for name in ("mask", "labels", "label_weight", "temperature")
    )
    logits = softcap * torch.tanh(logits / softcap)
    teacher_logits = teacher_softcap * torch.tanh(teacher_logits / teacher_softcap)
    log_q, log_p = ((x / temperature[:, None]).log_softmax(1) for x in (logits, teacher_logits))

    def kl(first, second):
        return functional.kl_div(second, first, reduction="none", log_target=True).sum(1)

    if beta in (0, 1):
        losses = kl(log_q, log_p) if beta else kl(log_p, log_q)
    else:
        log_m = torch.log(beta * log_p.exp() + (1 - beta) * log_q.exp())
        losses = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    losses += label_weight * functional.cross_entropy(logits, labels.long(), reduction="none")
    return losses[mask & (labels != -100)].mean()


@sweep(
    implementation=["reference", "xla", "interpret", "mosaic_gpu"],
    beta=[0.0, 0.9, 1.0],
    source=["logits", "heads"],
    quick="implementation",
)
def test_values_and_gradients(implementation, beta, source):
    (student, teacher), options = random_heads((5,), 37), every_option((5,), 37) | {"beta": beta}

    def project(head):
        return head[0] @ head[1].T + head[2][None]

    def loss(student):
        if source == "logits":
            return distillation_loss(project(student), project(teacher), **options)
        biases = {"bias": student[2], "teacher_bias": teacher[2]}
        return linear_distillation_loss(*student[:2], *teacher[:2], **biases, **options)

    leaves = [torch.tensor(np.float64(x), requires_grad=True) for x in student]
    want = in_torch(
        project(leaves), project([torch.tensor(np.float64(x)) for x in teacher]), **options
    )
    want.backward()
    got = jax.jit(jax.value_and_grad(loss))(student)
    assert_close(got, (want.item(), [x.grad.numpy() for x in leaves]), within(1e-5, 3e-6))
