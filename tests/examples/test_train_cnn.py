import inspect

import numpy as np
import pytest

from examples import train_cnn
from tests.support.tiers import full, slow


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("epochs", [slow(5), full(12)])
def test_lenet5_learns_held_out_digits(epochs):
    assert train_cnn.train(epochs) >= 0.97


def test_tuning_scores_on_training_images_that_it_did_not_fit(monkeypatch):
    images, labels = np.arange(80), np.arange(80) % 2  # An image is its own number.
    best = {"epochs": 6, "learning_rate": 3e-3, "smoothing": 0.1}

    def fit(fitted, _, *, epochs, learning_rate, smoothing, **others):
        """Only one rate gives the right labels. The other settings set the confidence."""

        def predict(scored):
            assert sorted([*fitted, *scored]) == list(images) and len(scored) == 20
            guesses = (scored + (learning_rate != best["learning_rate"])) % 2
            confidence = 0.7 + smoothing + 1 / epochs
            return np.log(np.where(np.eye(2)[guesses], confidence, 1 - confidence))

        return predict

    monkeypatch.setattr(train_cnn, "digits", lambda: (images, None, labels, None))
    monkeypatch.setattr(train_cnn, "fit", fit)
    assert train_cnn.tune() == best


@pytest.mark.full
def test_the_defaults_are_what_tuning_chooses():
    defaults = inspect.signature(train_cnn.train).parameters
    assert train_cnn.tune() == {name: defaults[name].default for name in train_cnn.CANDIDATES}
