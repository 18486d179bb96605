"""Which implementation runs."""

import subprocess
import sys
import types
import warnings

import jax
import numpy as np
import pytest

from pallas_ops import cross_entropy, default_implementation, kernel_tuning
from pallas_ops.core import device, dispatch

LOGITS, LABELS = np.zeros((2, 300), np.float32), np.zeros(2, np.int32)


def kernels_in(function, platform):
    lowered = jax.jit(lambda *xs: function(*xs)).trace(LOGITS, LABELS)
    return lowered.lower(lowering_platforms=(platform,)).as_text().count("custom_call @mosaic_gpu")


@pytest.fixture
def default_gpu(monkeypatch):
    """Pretends that the default device is an H100, or whatever the test changes it to."""
    gpu = types.SimpleNamespace(compute_capability="9.0")
    monkeypatch.setattr(device, "default_gpu", lambda: gpu)
    caches = device.import_failure, device.missing_libdevice, dispatch._warn_once
    for cached in caches:
        cached.cache_clear()
    yield gpu
    for cached in caches:
        cached.cache_clear()


@pytest.mark.parametrize(("platform", "kernels"), [("cuda", 2), ("cpu", 0), ("tpu", 0)])
def test_none_follows_the_platform_that_is_lowered_for(default_gpu, platform, kernels):
    assert kernels_in(jax.grad(cross_entropy), platform) == kernels
    assert dispatch.default_choice()[0] == "mosaic_gpu"


def test_none_assumes_no_architecture_without_a_default_gpu():
    with jax.default_device(jax.devices("cpu")[0]):
        assert kernels_in(jax.grad(cross_entropy), "cuda") == 0
        assert dispatch.default_choice() == ("xla", "the default device is not a GPU")


def test_a_jitted_function_follows_the_default(default_gpu):
    gradient = jax.jit(jax.grad(cross_entropy))
    for name, kernels in ("xla", 0), ("mosaic_gpu", 2), ("reference", 0), (None, 2):
        with default_implementation(name):
            assert kernels_in(gradient, "cuda") == kernels


def test_the_backward_pass_keeps_the_choice_of_the_forward_pass(default_gpu):
    def loss(logits, labels):
        with default_implementation("xla"):
            return cross_entropy(logits, labels)

    assert kernels_in(jax.grad(loss), "cuda") == 0


def test_the_environment_sets_the_default_and_code_overrules_it(default_gpu, monkeypatch):
    monkeypatch.setenv("PALLAS_OPS_IMPLEMENTATION", "xla")
    assert kernels_in(cross_entropy, "cuda") == 0
    assert kernels_in(lambda *xs: cross_entropy(*xs, implementation="mosaic_gpu"), "cuda") == 1
    with default_implementation("mosaic_gpu"):
        assert kernels_in(cross_entropy, "cuda") == 1
    monkeypatch.setenv("PALLAS_OPS_IMPLEMENTATION", "")
    assert kernels_in(cross_entropy, "cuda") == 1
    monkeypatch.setenv("PALLAS_OPS_IMPLEMENTATION", "triton")
    with pytest.raises(ValueError, match="PALLAS_OPS_IMPLEMENTATION is 'triton'"):
        cross_entropy(LOGITS, LABELS)


def test_kernels_never_fall_back():
    with pytest.raises(ValueError, match=r"needs an NVIDIA GPU.*compiled for cpu"):
        kernels_in(lambda *xs: cross_entropy(*xs, implementation="mosaic_gpu"), "cpu")


@pytest.mark.parametrize("capability", ["7.5", "gfx942"])
def test_an_unsupported_gpu(default_gpu, capability):
    default_gpu.compute_capability = capability
    assert kernels_in(cross_entropy, "cuda") == 0
    with pytest.raises(ValueError, match=r"cross_entropy: .* needs an NVIDIA GPU of sm_[89]0"):
        cross_entropy(LOGITS, LABELS, implementation="mosaic_gpu")


@pytest.mark.parametrize("cause", ["libdevice", "can't be imported"])
def test_kernels_that_cannot_be_used_cost_one_warning(default_gpu, monkeypatch, tmp_path, cause):
    if cause == "libdevice":
        monkeypatch.setattr(device, "cuda_roots", lambda: [tmp_path])
    else:
        monkeypatch.setitem(sys.modules, "pallas_ops.kernels.elementwise", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert kernels_in(cross_entropy, "cuda") == kernels_in(jax.grad(cross_entropy), "cuda") == 0
    [warning] = caught
    assert cause in str(warning.message) and cause in dispatch.default_choice()[1]
    with pytest.raises(ValueError, match=f'"mosaic_gpu" can\'t be used: .*{cause}'):
        cross_entropy(LOGITS, LABELS, implementation="mosaic_gpu")


@pytest.mark.slow
def test_a_cpu_needs_nothing_of_pallas():
    program = """
import sys
sys.modules["jax.experimental.pallas"] = sys.modules["jax._src.pallas"] = None
import jax, numpy as np, pallas_ops as ops

def loss(x):
    chosen = ops.masked_select(ops.gelu(x), x > 0, size=6).reshape(2, 3)
    return ops.linear_cross_entropy(chosen, x, [0, 1]) + ops.count_true(x)

assert np.isfinite(jax.jit(jax.grad(loss))(np.eye(3, dtype="f"))).all()
assert not any(name.startswith("pallas_ops.kernels") for name in sys.modules)
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def test_bad_defaults_are_errors():
    with pytest.raises(ValueError, match="default_implementation: implementation is 'cuda'"):
        default_implementation("cuda")
    with pytest.raises(TypeError, match="kernel_tuning: tuning is 4"):
        kernel_tuning(4)
