"""`grad_tolerance` reaches the head from each way that a graph can spell it."""

import pickle

import jax
import numpy as np
import pytest

import graph
from graph import Graph, ops
from pallas_ops import log_kept_share
from tests.support.losses import expected_head

VOCAB, TOLERANCE = 320, 2e-3


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("spelling", ["one op", "layer", "adapted layer", "unfused"])
def test_the_tolerance_reaches_the_head(spelling):
    rng, g = np.random.default_rng(0), Graph()
    head = rng.normal(size=(6, 8)), rng.normal(size=(VOCAB, 8)) / 4, -3 * np.log1p(np.arange(VOCAB))
    hidden, weight, bias = head = [np.float32(x) for x in head]
    x, labels = g.input("float32", (6, 8)), g.input("int32", (6,))
    if spelling == "one op":
        w, b = g.parameter("head.weight", weight.shape), g.parameter("head.bias", bias.shape)
        g.output(ops.LinearCrossEntropy(grad_tolerance=TOLERANCE)(x, w, labels, b))
    else:
        logits = ops.Linear(8, VOCAB)(x, name="head")
        logits = ops.LeakyRelu(1.0)(logits) if spelling == "unfused" else logits
        g.output(ops.CrossEntropy(grad_tolerance=TOLERANCE)(logits, labels))
    g = graph.lora(g, "head", rank=2) if spelling == "adapted layer" else g
    model, labels, shares = pickle.loads(pickle.dumps(g)).compile(), np.arange(6, dtype="i4"), []
    params, state = model.init(jax.random.key(0))
    for tree in params, state:
        tree |= {k: v for k, v in {"head.weight": weight, "head.bias": bias}.items() if k in tree}

    with log_kept_share(shares.append):
        found = jax.grad(lambda x: model.apply(params, state, x, labels)[0])(hidden)
    jax.effects_barrier()
    assert shares == ([] if spelling == "unfused" else [1 / 8])
    wanted = expected_head(head, labels)[1][0]
    assert np.linalg.norm(found - wanted) <= TOLERANCE * np.linalg.norm(wanted)
