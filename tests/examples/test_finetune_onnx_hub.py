import re

import numpy as np
from huggingface_hub import hf_hub_download

from examples import finetune_onnx
from graph import load_onnx
from tests.support.onnx_models import run_onnxruntime


def test_it_learns_and_onnxruntime_gives_the_tuned_outputs(tmp_path, capsys):
    path = tmp_path / "tuned.onnx"
    params, state = finetune_onnx.main([str(path), "--steps", "12"])
    before, after = map(float, re.findall(r"loss (\S+),", capsys.readouterr().out))
    assert after < 0.9 * before

    source = hf_hub_download(finetune_onnx.REPOSITORY, "onnx/model.onnx")
    tokens = finetune_onnx.tokenize(["Return the square root of x.", "math sqrt"])
    tuned, _ = load_onnx(source).compile().apply(params, state, tokens)
    (saved,), (original,) = (run_onnxruntime(file, *tokens.values()) for file in (path, source))
    np.testing.assert_allclose(saved, tuned, atol=1e-4)
    assert np.abs(saved - original).max() > 0.05
