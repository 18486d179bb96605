"""Which implementation runs."""

import types

import jax
import numpy as np
import pytest

from pallas_ops import cross_entropy, default_implementation
from pallas_ops.kernels import mosaic

LOGITS, LABELS = np.zeros((2, 300), np.float32), np.zeros(2, np.int32)


def kernels_in(function, platform):
    lowered = jax.jit(function).trace(LOGITS, LABELS).lower(lowering_platforms=(platform,))
    return lowered.as_text().count("custom_call @mosaic_gpu")


@pytest.mark.parametrize(("platform", "kernels"), [("cuda", 2), ("cpu", 0), ("tpu", 0)])
def test_none_follows_the_platform_that_is_lowered_for(platform, kernels):
    assert kernels_in(jax.grad(cross_entropy), platform) == kernels


def test_a_jitted_function_follows_the_default():
    gradient = jax.jit(jax.grad(cross_entropy))
    for name, kernels in ("xla", 0), ("mosaic_gpu", 2), ("reference", 0), (None, 2):
        with default_implementation(name):
            assert kernels_in(gradient, "cuda") == kernels


def test_the_backward_pass_keeps_the_choice_of_the_forward_pass():
    def loss(logits, labels):
        with default_implementation("xla"):
            return cross_entropy(logits, labels)

    assert kernels_in(jax.grad(loss), "cuda") == 0


def test_kernels_never_fall_back():
    with pytest.raises(ValueError, match=r"needs an NVIDIA GPU.*compiled for cpu"):
        kernels_in(lambda *xs: cross_entropy(*xs, implementation="mosaic_gpu"), "cpu")


@pytest.mark.parametrize("capability", ["7.5", "gfx942"])
def test_an_unsupported_gpu(monkeypatch, capability):
    gpu = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(mosaic, "default_gpu", lambda: gpu)
    assert kernels_in(lambda *xs: cross_entropy(*xs), "cuda") == 0
    with pytest.raises(ValueError, match=r"cross_entropy: .* needs an NVIDIA GPU of sm_[89]0"):
        cross_entropy(LOGITS, LABELS, implementation="mosaic_gpu")


def test_an_unknown_default_is_an_error():
    with pytest.raises(ValueError, match="default_implementation: implementation is 'cuda'"):
        default_implementation("cuda")
