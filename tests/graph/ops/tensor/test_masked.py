"""The graph's ops over the masked kernels and the fused losses."""

import jax
import numpy as np
import pytest

from graph import ops
from tests.graph.helpers import graph_of, normal, run
from tests.support.closeness import assert_close

X = normal(3, 4)
MASK = X > 0


@pytest.mark.parametrize("implementation", ["xla", "mosaic_gpu"], indirect=True)
def test_fill_select_and_scatter(implementation):
    def build(x, mask):
        selected = ops.MaskedSelect(size=10, fill_value=-1)(x, mask)
        return ops.MaskedFill(-np.inf)(x, mask), selected, ops.MaskedScatter()(x, mask, -selected)

    padded = np.concatenate([X[MASK], np.full(10 - MASK.sum(), -1)])
    expected = np.where(MASK, -np.inf, X), padded, np.where(MASK, -X, X)
    assert_close(run(build, X, MASK, implementation=implementation), expected, 0)


def test_a_fill_value_can_be_trained():
    def build(x):
        return ops.MaskedFill()(x, MASK, x.graph.parameter("value", ()))

    model = graph_of(build, X).compile()
    gradient = jax.grad(lambda params: model.apply(params, {}, X)[0].sum())({"value": 0.0})
    assert gradient == {"value": MASK.sum()}


def test_select_without_a_size_has_a_gradient_outside_jit():
    model = graph_of(lambda x: ops.MaskedSelect()(x, x > 0, name="pick") * 2, X).compile()
    selected, pullback = jax.vjp(lambda x: model.apply({}, {}, x)[0], X)
    assert_close((selected, pullback(np.ones_like(selected))), (2 * X[MASK], 2 * MASK))
    with pytest.raises(ValueError, match=r"pick: MaskedSelect.*give it a size"):
        jax.jit(model.apply)({}, {}, X)


def test_a_constant_mask_gives_a_known_size():
    g = graph_of(lambda x: ops.MaskedSelect()(x, MASK[0]), X)
    assert g.nodes[-1].shape == (3 * MASK[0].sum(),)
    assert_close(jax.jit(g.compile().apply)({}, {}, X)[0], X[:, MASK[0]].ravel(), 0)


def test_both_losses_pass_on_their_fields_and_inputs():
    weight, bias, labels = normal(5, 4), normal(5), np.int32([4, 0, 7])
    options = {"token_weights": [2.0, 3.0, 4.0], "loss_start": 1, "denominator": 0.5}

    def build(hidden, labels):
        settings = {"ignore_index": 7, "logit_scale": 2}
        fused = ops.LinearCrossEntropy(**settings)(hidden, weight, labels, bias, **options)
        return fused, ops.CrossEntropy(**settings)(hidden @ weight.T + bias, labels, **options)

    logits = 2 * (X[1] @ weight.T + bias).astype(np.float64)
    expected = 3 * (np.log(np.exp(logits).sum()) - logits[0]) / 0.5
    assert_close(run(build, X, labels), (expected, expected))
    with pytest.raises(ValueError, match=r"crossentropy_0: .*labels has shape \(2,\)"):
        graph_of(ops.CrossEntropy(), X, labels[:2])
