"""SmolLM2-135M, built from the IR, against figures from PyTorch and transformers in float32."""

import functools

import jax
import lm.files
import numpy as np
import pytest
from lm import llama

from graph import Graph, ops
from tests.support.tiers import full

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised")]

PROMPT = [17872, 42, 1812, 314, 260, 3575, 282, 4649, 47, 198, 21350, 42]
ANSWER = [378, 3575, 282, 4649, 314, 7042, 30]
TOKENS = np.int32([(PROMPT + ANSWER)[:-1]])
LABELS = np.int32([[-100] * (len(PROMPT) - 1) + ANSWER])


@functools.cache
def decoded():
    """The hidden states and the head's weight, and the pullback from them to the weights."""
    pretrained, checkpoint = lm.files.load("HuggingFaceTB/SmolLM2-135M")
    g = Graph()
    g.output(*llama.decoder(pretrained.config, g.input("int32", (None, None))))
    model = g.compile("xla")
    params, state = model.load(checkpoint)
    return jax.vjp(lambda params: model.apply(params, state, TOKENS)[0], params)


@pytest.mark.parametrize("implementation", ["xla", full("interpret")])
def test_loss_and_gradient_norm(implementation):
    (hidden, weight), pullback = decoded()
    g = Graph()
    g.output(
        ops.LinearCrossEntropy()(*(g.input(x.dtype, x.shape) for x in (hidden, weight, LABELS)))
    )
    head = g.compile(implementation)
    loss, cotangents = jax.value_and_grad(lambda x: head.apply({}, {}, *x, LABELS)[0])(
        (hidden, weight)
    )
    assert float(loss) == pytest.approx(0.377838, rel=1e-3)
    squares = [
        np.square(np.asarray(x)).sum(dtype=float) for x in jax.tree.leaves(pullback(cotangents))
    ]
    assert np.sqrt(sum(squares)) == pytest.approx(11.4821, rel=1e-3)
