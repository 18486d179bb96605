"""The post-training losses as nodes, against NumPy in float64."""

import numpy as np

from graph import Graph, ops
from tests.graph.helpers import KEY, assert_close, normal, run
from tests.support.losses import expected_rows
from tests.support.tokens import expected_tokens

HIDDEN, WEIGHT, BIAS = normal(2, 3, 4), normal(7, 4, seed=1), normal(7, seed=2)
LOGITS = np.float64(HIDDEN) @ WEIGHT.T + BIAS
LABELS, MASK = np.int32([[0, 6, -100], [2, 2, 5]]), np.array([[1, 1, 1], [0, 1, 1]], bool)
WANT = expected_tokens(LOGITS, LABELS, mask=MASK, temperature=0.5, softcap=9.0)


def test_log_probs_of_logits_and_of_a_head():
    def build(hidden, labels, mask):
        settings, inputs = (
            {"softcap": 9, "return_entropy": True},
            {"mask": mask, "temperature": 0.5},
        )
        of_logits = ops.LogProbs(**settings)(hidden @ WEIGHT.T + BIAS, labels, **inputs)
        return *of_logits, *ops.LinearLogProbs(**settings)(hidden, WEIGHT, labels, BIAS, **inputs)

    assert_close(run(build, HIDDEN, LABELS, MASK), WANT[:2] * 2)


def test_an_objective_with_a_batch_of_any_size():
    def objective(token, advantage):
        return -advantage * token.log_prob, token.entropy

    g, advantages = Graph(), normal(2, 1, seed=3)
    arrays = HIDDEN, LABELS, MASK, advantages
    hidden, labels, mask, extra = (g.input(x.dtype, ("batch", *x.shape[1:])) for x in arrays)
    loss = ops.LinearTokenLoss(objective, softcap=9, has_aux=True)
    g.output(*loss(hidden, WEIGHT, labels, BIAS, mask, 0.5, extra))
    model = g.compile()
    got, _ = model.apply(*model.init(KEY), *arrays)
    assert_close(got, (-(advantages * WANT.log_probs).sum(), WANT.entropy))


def test_soft_labels_keep_their_head_unfused():
    def build(hidden, soft):
        return ops.CrossEntropy("sum")(hidden @ WEIGHT.T, soft)

    labels = abs(LABELS) % 7
    got = run(build, HIDDEN, np.eye(7, dtype=np.float32)[labels])
    assert_close(got, expected_rows(LOGITS - BIAS, labels).losses.sum())
