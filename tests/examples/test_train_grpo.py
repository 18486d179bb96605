import jax
import jax.numpy as jnp
import pytest

from examples.train_grpo import objective, train
from pallas_ops import Token


@pytest.mark.parametrize("advantage", [1.0, 0.0, -1.0])
def test_ratios_that_would_overflow_are_clipped(advantage):
    def loss(log_prob):
        token = Token(log_prob, entropy=1.0, lse=0.0)
        return objective(token, advantage, old=-190.0, reference=-1.0)[0]

    value, slope = jax.value_and_grad(loss)(-100.0)
    assert jnp.isfinite(value) and slope == 0


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_a_reward_alone_teaches_the_task():
    before, after = train(steps=45)
    assert before < 0.15 and after > 0.8
