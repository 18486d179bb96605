"""Each operator of `ai.onnx.ml` against onnxruntime, over its attributes."""

import itertools
import pickle
import statistics

import jax
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from graph import NodeError, OnnxError, load_onnx, save_onnx
from graph.onnx.load.registry import op_classes
from graph.ops.ml import forest
from tests.graph.ops.calls import check_gradient
from tests.support.onnx_models import (
    as_function,
    assert_matches_onnxruntime,
    assert_same,
    one_node,
    run_onnxruntime,
)

ML = "ai.onnx.ml"
rng = np.random.default_rng(0)
X = rng.normal(size=(6, 3)).astype(np.float32)
WITH_ZEROS = np.vstack([X, np.zeros(3, "f")])
GRID = np.float32([*itertools.product([0, 1, 2, np.nan], repeat=3)])
WORDS = np.array([["b", "z", "a"]], object)


def floats(count):
    return rng.normal(size=count).tolist()


def node(op_type, *inputs, **attributes):
    outputs = 2 if op_type.endswith("Classifier") else 1
    return one_node(op_type, inputs, 3, domain=ML, num_outputs=outputs, **attributes)


def trees(prefix, ids, weights=None, **attributes):
    """Three trees of two tests and three leaves, with odd numbers and every comparison."""
    modes = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
    return {
        "nodes_treeids": [4] * 5 + [0] * 5 + [9] * 5,
        "nodes_nodeids": [0, 1, 2, 5, 7] * 3,
        "nodes_featureids": [0, 0, 1, 0, 0, 2, 0, 0, 0, 0, 1, 0, 2, 0, 0],
        "nodes_modes": [
            x for i in (0, 2, 4) for x in (modes[i], "LEAF", modes[i + 1], "LEAF", "LEAF")
        ],
        "nodes_values": [1.0] * 15,
        "nodes_truenodeids": [1, 0, 5, 0, 0] * 3,
        "nodes_falsenodeids": [2, 0, 7, 0, 0] * 3,
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0] + [0, 0, 1, 0, 0] * 2,
        f"{prefix}_treeids": [4, 4, 4, 0, 0, 0, 9, 9, 9] * (len(ids) // 9),
        f"{prefix}_nodeids": [1, 5, 7] * (len(ids) // 3),
        f"{prefix}_ids": ids,
        f"{prefix}_weights": weights or floats(len(ids)),
    } | attributes


def svm(classes, **attributes):
    return {
        "classlabels_ints": [7, 3, 5][:classes],
        "vectors_per_class": [2, 1, 3][:classes],
        "support_vectors": floats(9 * (classes - 1)),
        "coefficients": floats(3 * (classes - 1) ** 2),
        "rho": floats(2 * classes - 3),
        "kernel_params": [0.3, 0.5, 2.0],
    } | attributes


SPARSE, DENSE = [0, 1, 1, 0, 0, 1, 1, 1, 0], [0] * 9 + [1] * 9 + [2] * 9
SHARES, TWO, THREE = rng.uniform(0, 0.33, 9).tolist(), [4, 8], ["x", "y", "z"]
LINEAR = {"coefficients": floats(9), "intercepts": floats(3)}
SVR = {"n_supports": 4, "support_vectors": floats(12), "coefficients": floats(4), "rho": [0.1]}
SVR |= {"kernel_params": [0.3, 0.5, 3.0]}
PLATT = {"prob_a": [-1.5, -2.0, -0.7], "prob_b": floats(3)}

SMOOTH = [
    node("Scaler", X, offset=floats(3), scale=floats(3)),
    *(node("Normalizer", X, norm=norm) for norm in ("MAX", "L1", "L2")),
    node("Imputer", X, imputed_value_floats=[2.0]),
    node("FeatureVectorizer", X, X[:, :1], inputdimensions=[2, 3]),
    node("LinearRegressor", X, targets=3, post_transform="SOFTMAX", **LINEAR),
    node("LinearClassifier", X, classlabels_ints=[5, 1, 3], post_transform="LOGISTIC", **LINEAR),
    node("SVMRegressor", X, kernel_type="RBF", **SVR),
    node("SVMClassifier", X, **svm(3, kernel_type="RBF", **PLATT)),
]
OTHERS = [
    node("Scaler", np.int64([[1, 2]]), offset=[0.5], scale=[2.0]),
    *(node("Normalizer", WITH_ZEROS, norm=norm) for norm in ("MAX", "L2")),
    node("Imputer", GRID, imputed_value_floats=floats(3), replaced_value_float=np.nan),
    node("Imputer", np.int64([[1, -1]]), imputed_value_int64s=[7], replaced_value_int64=-1),
    node("OneHotEncoder", np.float32([[3, 1.5, 9, -0.5, np.nan]]), cats_int64s=[3, 0, 1]),
    node("OneHotEncoder", WORDS, cats_strings=["a", "b"]),
    node("CategoryMapper", WORDS, cats_strings=["a", "b"], cats_int64s=TWO, default_int64=3),
    node("CategoryMapper", np.int64([8, 1]), cats_strings=["a", "b"], cats_int64s=TWO),
    node("LinearRegressor", X[0], coefficients=floats(3)),
    node("LinearClassifier", X, classlabels_strings=THREE, multi_class=1, **LINEAR),
    node("LinearClassifier", X, classlabels_ints=TWO, coefficients=floats(3), intercepts=[0.1]),
    *(node("SVMRegressor", X, kernel_type=kernel, **SVR) for kernel in ("POLY", "SIGMOID")),
    node("SVMRegressor", X, kernel_type="LINEAR", one_class=1, **SVR),
    node("SVMRegressor", X, coefficients=floats(3), rho=[0.1], kernel_params=[0.0] * 3),
    node("SVMClassifier", X, **svm(2, kernel_type="POLY")),
    node("SVMClassifier", X, **svm(2, prob_a=[-2.0], prob_b=[0.1])),
    node("SVMClassifier", X, **svm(3, kernel_type="SIGMOID", post_transform="SOFTMAX")),
    node(
        "SVMClassifier",
        X,
        classlabels_strings=THREE,
        coefficients=floats(9),
        rho=[0.1],
        kernel_params=[0.0] * 3,
    ),
    *(
        node("TreeEnsembleRegressor", GRID, **trees("target", SPARSE, n_targets=2, **attributes))
        for attributes in (
            {"aggregate_function": "AVERAGE"},
            {"aggregate_function": "MIN"},
            {"aggregate_function": "MAX", "post_transform": "SOFTMAX_ZERO"},
            {"post_transform": "LOGISTIC"},
        )
    ),
    *(
        node("TreeEnsembleClassifier", GRID, **attributes)
        for attributes in (
            trees("class", DENSE, classlabels_strings=THREE, base_values=floats(3)),
            trees("class", DENSE, classlabels_int64s=[5, 1, 3], post_transform="SOFTMAX"),
            trees("class", [0] * 9, SHARES, classlabels_int64s=TWO),
            trees("class", [0] * 9, classlabels_int64s=TWO),
            trees(
                "class",
                [0] * 9,
                classlabels_int64s=TWO,
                post_transform="LOGISTIC",
                base_values=[0.3],
            ),
        )
    ),
]


def named(cases):
    return [pytest.param(*case, id=case[0].graph.name) for case in cases]


def test_every_operator_has_a_kind():
    operators = {(x.domain, x.name) for x in onnx.defs.get_all_schemas() if x.domain == ML}
    assert operators <= op_classes().keys()


@pytest.mark.parametrize(("model", "feeds"), named(SMOOTH + OTHERS))
def test_matches_onnxruntime(model, feeds):
    has_strings = any("strings" in x.name for x in model.graph.node[0].attribute)
    assert_matches_onnxruntime(model, *feeds, jit=not has_strings, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "feeds"), named(SMOOTH))
def test_check_grads(model, feeds):
    function = as_function(model)
    check_gradient(lambda inputs: function(*inputs)[-1:], feeds, step=1e-3, tolerance=1e-2)


def test_the_probit_of_one_score_gives_both_classes():
    """onnxruntime leaves the second column unset, so the expected values are the formula's."""
    attributes = trees("class", [0] * 9, SHARES, classlabels_int64s=TWO)
    labels, shares = run_onnxruntime(node("TreeEnsembleClassifier", GRID, **attributes)[0], GRID)
    model, _ = node("TreeEnsembleClassifier", GRID, post_transform="PROBIT", **attributes)
    probits = np.vectorize(statistics.NormalDist().inv_cdf)(shares)
    assert_same(as_function(model)(GRID), [labels, np.float32(probits)], atol=1e-5)


def test_trees_in_uneven_batches_and_tables_as_tensors(monkeypatch):
    monkeypatch.setattr(forest, "_CPU_WALKS", 2 * len(GRID))
    attributes = trees("target", DENSE, n_targets=3, base_values=floats(3))
    expected = run_onnxruntime(node("TreeEnsembleRegressor", GRID, **attributes)[0], GRID)
    for name in ("nodes_values", "target_weights", "base_values"):
        attributes[f"{name}_as_tensor"] = numpy_helper.from_array(np.float64(attributes.pop(name)))
    model = load_onnx(node("TreeEnsembleRegressor", GRID, **attributes)[0]).compile()
    assert_same([model.apply({}, {}, GRID)[0]], expected)
    assert_same([pickle.loads(pickle.dumps(model)).apply({}, {}, GRID)[0]], expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes_truenodeids": [1, 0, 0, 0, 0] * 3}, "form a cycle"),
        ({"nodes_truenodeids": [1, 0, 6, 0, 0] * 3}, "tree 4 has no node 6"),
        ({"nodes_featureids": [0]}, r"nodes_featureids has shape \(1,\)"),
        ({"nodes_modes": ["BRANCH_MEMBER"] * 15}, "'BRANCH_MEMBER' is not supported"),
        ({"n_targets": 1}, "out of range"),
    ],
)
def test_a_malformed_forest_is_refused_at_load(changes, cause):
    model, _ = node("TreeEnsembleRegressor", X, **trees("target", SPARSE, n_targets=2) | changes)
    with pytest.raises(OnnxError, match=cause):
        load_onnx(model)


def test_an_unknown_category_is_not_silent_without_zeros():
    with pytest.raises(NodeError, match="'z' is unknown"):
        as_function(node("OneHotEncoder", WORDS, cats_strings=["a", "b"], zeros=0)[0])(WORDS)
    model, feeds = node("OneHotEncoder", np.int64([3, 2]), cats_int64s=[3, 1], zeros=0)
    np.testing.assert_array_equal(as_function(model)(*feeds)[0], [[1, 0], [np.nan, np.nan]])


def map_type(key, value):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))


@pytest.mark.parametrize(
    "labels", [{"classlabels_strings": THREE}, {"classlabels_int64s": [5, 1, 3]}]
)
def test_zip_map_passes_through_jit_and_is_saved_with_its_type(tmp_path, labels):
    model, _ = node("ZipMap", X, **labels)
    key = TensorProto.STRING if "classlabels_strings" in labels else TensorProto.INT64
    declared = helper.make_sequence_type_proto(map_type(key, TensorProto.FLOAT))
    model.graph.output[0].type.CopyFrom(declared)
    (maps,), (expected,) = jax.jit(as_function(model))(X), run_onnxruntime(model, X)
    assert (list(maps), maps[-1], list(maps[1:3])) == (expected, expected[-1], expected[1:3])
    save_onnx(model, {}, {}, tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx").graph.output == model.graph.output


@pytest.mark.parametrize(
    ("op_type", "given", "attributes"),
    [
        ("DictVectorizer", {"c": 4.0, "a": 8.5, "z": 1.0}, {"string_vocabulary": ["a", "b", "c"]}),
        ("DictVectorizer", {7: 0.5}, {"int64_vocabulary": [3, 7]}),
        ("CastMap", {5: 1.5, 2: -2.5}, {"cast_to": "TO_INT64"}),
        ("CastMap", {3: 1.5, 1: 2.0}, {"map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_a_map_as_an_input(op_type, given, attributes):
    model, _ = node(op_type, X, **attributes)
    codes = {str: TensorProto.STRING, int: TensorProto.INT64, float: TensorProto.FLOAT}
    model.graph.input[0].type.CopyFrom(map_type(*(codes[type(x)] for x in min(given.items()))))
    assert_same(as_function(model)({"x0": given}), run_onnxruntime(model, given))


def test_a_map_of_strings():
    """onnxruntime's Python package can't be given one."""
    for op_type, attributes, expected in (
        ("DictVectorizer", {"int64_vocabulary": [3, 7]}, np.array([["", "2"]], object)),
        ("CastMap", {}, np.float32([[1.5, 2]])),
    ):
        model, _ = node(op_type, X, **attributes)
        model.graph.input[0].type.CopyFrom(map_type(TensorProto.INT64, TensorProto.STRING))
        assert_same(as_function(model)({"x0": {7: "2", 1: "1.5"}}), [expected])
