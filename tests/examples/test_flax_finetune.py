import pytest

from examples import flax_finetune
from examples.flax_finetune import train


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_accumulating_our_loss_takes_the_steps_of_optax_on_whole_batches(monkeypatch):
    monkeypatch.setattr(flax_finetune, "LAYERS", 1)
    ours = train("pallas_ops", steps=5, micro_batches=4, batch_size=2)
    assert ours == pytest.approx(train("optax", steps=5, micro_batches=1, batch_size=8), rel=1e-4)
    assert ours[-1] < ours[0]
