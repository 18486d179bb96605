"""MiniLM as onnxruntime's tools rewrite it."""

import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

from graph import load_onnx
from tests.graph.onnx.load.test_models_hub import MINILM, tokens
from tests.support.onnx_models import assert_same, run_onnxruntime

pytestmark = pytest.mark.slow


def by_transformer_optimiser(source, path):
    from onnxruntime.transformers import optimizer

    model = optimizer.optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0)
    model.save_model_to_file(str(path))


def by_extended_optimisation(source, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def in_4_bits(source, path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


@pytest.mark.parametrize(
    ("rewrite", "operators"),
    [
        (by_transformer_optimiser, {"Attention", "EmbedLayerNormalization", "BiasGelu"}),
        (by_extended_optimisation, {"FusedMatMul", "LayerNormalization", "BiasGelu"}),
        (in_4_bits, {"MatMulNBits"}),
    ],
)
def test_minilm(tmp_path, rewrite, operators):
    path, inputs = tmp_path / "model.onnx", tokens(3, 17)
    rewrite(hf_hub_download(MINILM, "onnx/model.onnx"), path)
    graph = load_onnx(path)
    assert operators <= {node.op.onnx_name for node in graph.nodes}
    model = graph.compile()
    hidden, _ = model.apply(*model.init(), *inputs)
    assert_same([hidden], run_onnxruntime(path, *inputs), rtol=0, atol=1e-4)
