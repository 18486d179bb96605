"""Linear maps, embeddings, flattening, dropout and softmax."""

import jax
import numpy as np
import pytest

from graph import ops
from tests.graph.helpers import KEY, graph_of, normal, run
from tests.support.closeness import assert_close
from tests.support.onnx_models import assert_node_matches_onnxruntime


def test_initial_distributions_are_pytorchs():
    def build(ids):
        return ops.Linear(64, 64)(ops.Embedding(64, 64, padding_idx=-1)(ids, name="e"), name="l")

    params, _ = graph_of(build, np.int32([0])).compile().init(KEY)
    table, weight = np.asarray(params["e.weight"]), np.asarray(params["l.weight"])
    assert not table[-1].any()
    assert table[:-1].std() == pytest.approx(1, rel=0.05)
    assert (weight.min(), weight.max()) == pytest.approx((-1 / 8, 1 / 8), rel=0.01)


def test_embedding_skips_padding_and_never_reads_another_row():
    table, ids = normal(200, 2), np.int8([1, 0, 1, -1])
    model = graph_of(lambda ids: ops.Embedding(200, 2, 0)(ids, name="e"), ids).compile()
    rows, pullback = jax.vjp(lambda table: model.apply({"e.weight": table}, {}, ids)[0], table)
    assert_close(rows, np.stack([table[1], table[0], table[1], [np.nan, np.nan]]))
    assert pullback(np.ones_like(rows))[0][:, 0].tolist() == [0, 2] + [0] * 198


def test_an_embedding_keeps_explicitly_sharded_indices_sharded():
    table, ids = normal(5, 2), np.int32([4, 0, 1, 1])
    model = graph_of(lambda ids: ops.Embedding(5, 2)(ids, name="e"), ids).compile()
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        rows, _ = model.apply({"e.weight": table}, {}, jax.device_put(ids, jax.P("data")))
    assert rows.sharding.shard_shape(rows.shape) == (1, 2)
    assert_close(rows, table[ids], 0)


def test_log_softmax_keeps_a_result_near_zero():
    result = run(ops.LogSoftmax(), np.float32([0, -30]))
    np.testing.assert_allclose(result, [-np.exp(-30), -30], rtol=1e-5)


def test_flatten():
    x = normal(2, 3, 4, 5)
    flattens = [ops.Flatten(), ops.Flatten(1, 2), ops.OnnxFlatten(0), ops.OnnxFlatten(-1)]
    expected = [x.reshape(shape) for shape in ((2, 60), (2, 12, 5), (1, 120), (24, 5))]
    assert_close(run(lambda x: [op(x) for op in flattens], x), expected)


def test_dropout_follows_training_and_its_key():
    x, dropout = np.ones(4000, np.float32), ops.Dropout(0.25)
    model = graph_of(lambda x: [dropout(x, name="drop") for _ in range(2)], x).compile()

    def masks(seed):
        return np.array(model.apply({}, {}, x, training=True, key=jax.random.key(seed))[0])

    assert_close(model.apply({}, {}, x)[0], (x, x), 0)
    first, second = masks(0)
    assert_close(np.unique(first), np.array([0, 4 / 3]))
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.02)
    assert np.array_equal(masks(0)[0], first)
    assert not np.array_equal(masks(1)[0], first)
    with pytest.raises(ValueError, match=r"drop: Dropout\(p=0.25\).*needs key="):
        model.apply({}, {}, x, training=True)


def test_dropout_at_its_extremes_and_with_its_own_mode():
    x = normal(64).astype(np.float16)

    def build(x, mode):
        return ops.Dropout(1)(x), ops.Dropout(0)(x), ops.Dropout()(x, training_mode=mode)

    results = run(build, x, np.bool_(False), training=True, key=KEY)
    assert_close(results, (0 * x, x, x), 0)
    assert {result.dtype for result in results} == {x.dtype}


def test_softmax_kinds_along_an_axis():
    x = normal(2, 3, 4) + 1000
    shifted = np.exp(x.astype(np.float64) - 1000)
    softmax = shifted / shifted.sum(1, keepdims=True)
    results = run(lambda x: [kind(1)(x) for kind in (ops.Softmax, ops.LogSoftmax, ops.Hardmax)], x)
    assert_close(results, (softmax, np.log(softmax), x == x.max(1, keepdims=True)))


@pytest.mark.parametrize(
    ("kind", "opset", "attributes"),
    [
        ("Softmax", 11, {}),
        ("LogSoftmax", 7, {"axis": 0}),
        ("Hardmax", 11, {"axis": -2}),
        ("HardSigmoid", 7, {}),
        ("Dropout", 10, {"ratio": 0.3}),
    ],
)
def test_old_opsets_match_onnxruntime(kind, opset, attributes):
    assert_node_matches_onnxruntime(kind, [normal(2, 3, 4)], opset=opset, **attributes)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Linear(0, 2), "Linear: in_features must be positive, got 0"),
        (lambda: ops.Embedding(3, 2, padding_idx=3), "Embedding: padding_idx 3 is outside"),
        (lambda: ops.Dropout(1.5), "Dropout: p must be between 0 and 1, got 1.5"),
        (lambda: graph_of(ops.Embedding(3, 2), normal(2)), "embedding_0: .*integer indices"),
        (lambda: graph_of(ops.Linear(1, 1), np.int32([1])), "linear_0: .*floating-point"),
        (lambda: graph_of(ops.Flatten(1, 0), normal(2, 2)), "start_dim comes after end_dim"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()
