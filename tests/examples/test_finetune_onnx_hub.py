import re

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from examples import finetune_onnx
from graph import load_onnx
from tests.support.onnx_models import run_onnxruntime

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised")]


def test_it_learns_and_onnxruntime_gives_the_tuned_outputs(tmp_path, capsys):
    path, pairs = tmp_path / "tuned.onnx", tmp_path / "pairs.tsv"
    pairs.write_text(
        "\n".join(map("\t".join, finetune_onnx.standard_library_pairs()[::3])), "utf-8"
    )
    params, state = finetune_onnx.main([str(path), f"--pairs={pairs}", "--steps=4", "--length=12"])
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"loss (\S+),", printed))
    assert after < 0.9 * before
    assert "texts are cut at --length, 12 tokens" in printed

    source = hf_hub_download(finetune_onnx.REPOSITORY, "onnx/model.onnx")
    tokens = finetune_onnx.tokenize(["Return the square root of x.", "math sqrt"])
    tuned, _ = load_onnx(source).compile().apply(params, state, tokens)
    (saved,), (original,) = (run_onnxruntime(file, *tokens.values()) for file in (path, source))
    np.testing.assert_allclose(saved, tuned, atol=1e-4)
    assert np.abs(saved - original).max() > 0.05


def test_no_text_is_cut_unless_asked():
    assert finetune_onnx.tokenize(["a", "word " * 300])["attention_mask"].sum(1).tolist() == [
        3,
        302,
    ]
    with pytest.raises(SystemExit, match="1 of 2 texts pass the model's 512 tokens"):
        finetune_onnx.tokenize(["a", "word " * 600])


def test_a_classifier_learns_and_onnxruntime_gives_its_logits(tmp_path, capsys):
    path = tmp_path / "classifier.onnx"
    params, state = finetune_onnx.main([str(path), "--classify", "--steps=20", "--length=10"])
    before, after, exported = map(float, re.findall(r"accuracy (\S+)%", capsys.readouterr().out))
    assert exported == after > before + 30
    assert len(params) == 4 * 2 * 2 + 2  # Layers, maps and factors; and the head.

    onnx.checker.check_model(path, full_check=True)
    source = load_onnx(hf_hub_download(finetune_onnx.REPOSITORY, "onnx/model.onnx"))
    model = finetune_onnx.classifier(source, len(params["classifier.bias"])).compile()
    tokens = finetune_onnx.tokenize(["A sine.", "Copy it."], 9)
    (logits,) = run_onnxruntime(path, *tokens.values())
    np.testing.assert_allclose(logits, model.apply(params, state, tokens)[0], atol=1e-4)
