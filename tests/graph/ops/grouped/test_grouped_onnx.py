"""Routed experts against onnxruntime, and their export."""

import numpy as np
import onnx.reference
import pytest

from graph import Graph, export_onnx, ops
from tests.graph.helpers import normal
from tests.graph.ops.grouped.test_grouped import GROUPS, W, X, gathered, routings
from tests.support.closeness import assert_close
from tests.support.onnx_models import as_function, one_node, run_onnxruntime
from tests.support.tiers import full, slow


@pytest.mark.parametrize("tokens", [slow(256), full(1), full(100), full(1000)])
def test_8_of_128_experts_match_onnxruntime(tokens):
    weights = normal(128, 8, 16) / 4, normal(128, 8), normal(128, 16, 8), normal(128, 16)
    x, (even, skewed, _) = normal(tokens, 16), routings(tokens, 128).values()
    model, _ = one_node("MoE", [x, even, *weights], 1, domain="com.microsoft", k=8)
    function = as_function(model)
    for logits in even, skewed, even + 20 * (np.arange(128) < 8).astype(np.float32):
        assert_close(function(x, logits, *weights), run_onnxruntime(model, x, logits, *weights))


def test_shapes_are_inferred_and_it_is_exported(tmp_path):
    g = Graph()
    x, groups = g.input("float32", ("M", 6), name="x"), g.input("int64", ("M", 2), name="groups")
    g.output(y := ops.GroupedMatMul()(x, g.parameter("w", W.shape), groups))
    assert y.shape == ("M", 2, 8)
    export_onnx(g, {"w": W}, {}, path := tmp_path / "model.onnx")
    feeds = {"x": X, "groups": np.int64(GROUPS)}
    assert_close(onnx.reference.ReferenceEvaluator(str(path)).run(None, feeds), [gathered(X, W)])
