"""The passes on a published model."""

import pytest
from huggingface_hub import hf_hub_download

from graph import checkpoint, cut, load_onnx, mixed_precision
from tests.graph.onnx.load.test_models_hub import MINILM, tokens
from tests.graph.passes.models import equations, kept_bytes, operand_types, product_types, step
from tests.support.closeness import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def minilm():
    return load_onnx(hf_hub_download(MINILM, "onnx/model.onnx"))


def weights_of(g):
    params, state = g.compile().init()
    return params | state


def test_checkpoint_changes_no_value_or_gradient(minilm):
    g = cut(minilm, "/encoder/layer.1/output/LayerNorm/Add_1")  # Each layer is seconds to compile.
    inputs, weights = tokens(2, 8), weights_of(g)
    assert_close(step(checkpoint(g), inputs, weights), step(g, inputs, weights), 1e-3)


def test_checkpoint_keeps_little(minilm):
    inputs, weights = tokens(8, 128), weights_of(minilm)
    whole = kept_bytes(minilm, inputs, weights)
    for blocks in (None, r"layer\.\d+"):
        assert kept_bytes(checkpoint(minilm, blocks), inputs, weights) < whole / 4


def test_every_product_is_narrow_and_the_spelled_out_norms_are_not(minilm):
    found = equations(mixed_precision(minilm, "bfloat16"), tokens(2, 8), weights_of(minilm))
    assert product_types(found) == {"bfloat16"}
    assert operand_types(found, "sqrt", "exp") == {"float32"}
