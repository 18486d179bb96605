"""Published models, unmodified, with x64 off."""

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from graph import NodeError, load_onnx
from tests.support.onnx_models import as_function, assert_same, run_onnxruntime

pytestmark = pytest.mark.slow

MINILM = "Xenova/all-MiniLM-L6-v2"


def tokens(batch, length):
    """Random words, with each row padded a little more than the one before."""
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
    return ids, mask, np.zeros_like(ids)


def test_minilm_at_three_sizes_from_one_load():
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    model = load_onnx(path).compile()
    params, state = model.init()
    assert len(params) == 101 and not state
    for inputs in (tokens(1, 5), tokens(3, 17), tokens(8, 128)):
        hidden, _ = jax.jit(model.apply)(params, state, *inputs)
        assert_same([hidden], run_onnxruntime(path, *inputs), rtol=0, atol=1e-4)


def test_quantised_minilm():
    path = hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    model = load_onnx(path).compile()
    params, state = model.init()
    assert not [name for name in params if name.endswith("scale")]
    inputs = tokens(2, 16)
    hidden, _ = jax.jit(model.apply)(params, state, *inputs)
    (expected,) = run_onnxruntime(path, *inputs)
    (unquantised,) = run_onnxruntime(hf_hub_download(MINILM, "onnx/model.onnx"), *inputs)
    # A last-bit difference can move an activation to the next of its 256 levels, and later layers
    # spread that. So the bound is relative to what quantisation itself changes.
    assert np.abs(hidden - expected).mean() < 0.5 * np.abs(unquantised - expected).mean()


def test_piper_voice_whose_length_depends_on_its_data():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = hf_hub_download("rhasspy/piper-voices", voice)
    speak, key = as_function(path), jax.random.key(0)
    lengths = set()
    for seed in range(2):
        phonemes = np.random.default_rng(seed).integers(14, 60, (1, 12))
        inputs = phonemes, np.array([12]), np.float32([0, 1, 0])  # Noise, length and noise scales.
        (audio,) = speak(*inputs, key=key)
        assert_same([audio], run_onnxruntime(path, *inputs), rtol=0, atol=1e-4)
        lengths.add(audio.size)
    assert len(lengths) == 2
    with pytest.raises(NodeError, match="NonZero"):
        jax.jit(speak)(*inputs, key=key)
