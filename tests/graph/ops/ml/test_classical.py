import itertools

import numpy as np
import pytest
from onnx import numpy_helper

from graph import OnnxError, load_onnx
from tests.support.onnx_models import (
    as_function,
    assert_node_matches_onnxruntime,
    assert_same,
    one_node,
    run_onnxruntime,
)

ML = "ai.onnx.ml"
WORDS = np.array(["b", "z", "a"], object)


@pytest.mark.parametrize(
    ("opset", "x", "attributes"),
    [
        (1, WORDS, {"classes_strings": ["a", "b"], "default_int64": 7}),
        (1, np.int64([1, 5, 0]), {"classes_strings": ["a", "b"], "default_string": "?"}),
        (2, WORDS, {"keys_strings": ["a", "b"], "values_floats": [0.5, 1.5]}),
        (2, np.int64([[3, -9, 1]]), {"keys_int64s": [3, 1], "values_strings": ["x", "y"]}),
        (2, np.int64([3, -9, 2, 4]), {"keys_int64s": [3, 1], "values_int64s": [5, 6]}),
        (4, np.float32([np.nan, 2, 9]), {"keys_floats": [np.nan, 2.0], "values_int64s": [5, 6]}),
    ],
)
def test_label_encoder(opset, x, attributes):
    assert_node_matches_onnxruntime("LabelEncoder", [x], opset, domain=ML, **attributes)


@pytest.mark.parametrize("x", [WORDS, np.float32([4, 5, 6]), np.arange(12).reshape(2, 2, 3)])
def test_array_feature_extractor(x):
    assert_node_matches_onnxruntime("ArrayFeatureExtractor", [x, np.int64([2, 0])], 1, domain=ML)


@pytest.mark.parametrize(
    ("mode", "lengths", "skip", "strings"),
    [("TF", (1, 3), 2, False), ("IDF", (2, 3), 0, False), ("TFIDF", (1, 2), 30, True)],
)
@pytest.mark.slow
def test_tfidf(mode, lengths, skip, strings):
    rng = np.random.default_rng(0)
    grams = [rng.permutation([*itertools.product(range(3), repeat=n)])[: 2 * n] for n in (1, 2, 3)]
    pool, x = np.concatenate([part.ravel() for part in grams]), rng.integers(4, size=(3, 12))
    assert_node_matches_onnxruntime(
        "TfIdfVectorizer",
        [x.astype(str).astype(object) if strings else x],
        9,
        mode=mode,
        min_gram_length=lengths[0],
        max_gram_length=lengths[1],
        max_skip_count=skip,
        ngram_counts=[0, 2, 10],
        ngram_indexes=rng.permutation(12).tolist(),
        weights=rng.uniform(size=12).tolist(),
        **{"pool_strings": pool.astype(str).tolist()}
        if strings
        else {"pool_int64s": pool.tolist()},
    )


def forest(**changes):
    """Three trees of three nodes and four leaves, which use every comparison."""
    rng = np.random.default_rng(0)
    return {
        "n_targets": 3,
        "tree_roots": [0, 3, 6],
        "nodes_featureids": [0, 1, 2] * 3,
        "nodes_modes": numpy_helper.from_array(np.uint8([0, 1, 2, 3, 4, 6, 6, 5, 0])),
        "nodes_splits": numpy_helper.from_array(np.ones(9, np.float32)),
        "membership_values": numpy_helper.from_array(np.float32([0, 2, np.nan, 1, np.nan])),
        "nodes_missing_value_tracks_true": [1, 0, 1, 0, 1, 0, 1, 1, 0],
        "nodes_truenodeids": [1, 0, 2, 4, 4, 6, 7, 8, 10],
        "nodes_falsenodeids": [2, 1, 3, 5, 5, 7, 8, 9, 11],
        "nodes_trueleafs": [0, 1, 1] * 3,
        "nodes_falseleafs": [0, 1, 1] * 3,
        "leaf_targetids": rng.integers(3, size=12).tolist(),
        "leaf_weights": numpy_helper.from_array(rng.uniform(0.05, 0.3, 12).astype(np.float32)),
        **changes,
    }


ROWS = np.float32([*itertools.product([0, 1, 2, np.nan], repeat=3)])


@pytest.mark.parametrize(("aggregate", "transform"), [(0, 0), (1, 0), (2, 0), (3, 3)])
def test_tree_ensemble(aggregate, transform):
    attributes = forest(aggregate_function=aggregate, post_transform=transform)
    assert_node_matches_onnxruntime("TreeEnsemble", [ROWS], 5, domain=ML, **attributes)


def test_tree_ensemble_softmax_and_logistic():
    """onnxruntime has these two the other way round from the specification."""
    models = [
        one_node("TreeEnsemble", [ROWS], 5, domain=ML, **forest(post_transform=n))[0]
        for n in range(3)
    ]
    odds = np.exp(run_onnxruntime(models[0], ROWS)[0])
    assert_same(as_function(models[1])(ROWS), [odds / odds.sum(1, keepdims=True)])
    assert_same(as_function(models[2])(ROWS), [odds / (1 + odds)])


@pytest.mark.parametrize(("dtype", "result"), [(np.int32, np.float32), (np.float16, np.float16)])
def test_tree_ensemble_scores_other_types_in_float32(dtype, result):
    rows = np.nan_to_num(ROWS)
    model, feeds = one_node("TreeEnsemble", [rows.astype(dtype)], 5, domain=ML, **forest())
    in_floats, _ = one_node("TreeEnsemble", [rows], 5, domain=ML, **forest())
    (expected,) = run_onnxruntime(in_floats, rows)
    assert_same(as_function(model)(*feeds), [expected.astype(result)])


def test_tree_ensemble_probit():
    attributes = forest(post_transform=4, n_targets=1, leaf_targetids=[0] * 12)
    # onnxruntime's inverse error function is good to about three digits.
    assert_node_matches_onnxruntime("TreeEnsemble", [ROWS], 5, domain=ML, atol=2e-3, **attributes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_trueleafs": [0, 0, 1] * 3}, "form a cycle"),
        ({"tree_roots": [9]}, "tree_roots has an entry that is out of range"),
        ({"nodes_featureids": [0]}, r"nodes_featureids has shape \(1,\), but needs \(9,\)"),
    ],
)
def test_a_malformed_forest_is_refused_at_load(changes, message):
    with pytest.raises(OnnxError, match=message):
        load_onnx(one_node("TreeEnsemble", [ROWS], 5, domain=ML, **forest(**changes))[0])
