import pytest

from examples.train_grpo import train


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_a_reward_alone_teaches_the_task():
    before, after = train(steps=45)
    assert before < 0.15 and after > 0.8
