from examples.train_cnn import train


def test_lenet5_learns_held_out_digits():
    assert train() >= 0.97
