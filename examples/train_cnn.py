"""Trains LeNet-5, built from the IR, on handwritten digits.

    python examples/train_cnn.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository): 1,797 images of 8 × 8 pixels, enlarged to 28 × 28.
"""

import argparse

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from graph import Graph, Sequential, ops


def lenet5() -> Graph:
    """From images to the log-probabilities of the ten digits."""
    g = Graph()
    layers = Sequential(
        ops.Conv2d(1, 6, 5, padding=2),
        ops.Relu(),
        ops.AvgPool2d(2),
        ops.Conv2d(6, 16, 5),
        ops.Relu(),
        ops.AvgPool2d(2),
        ops.Flatten(),
        ops.Linear(400, 120),
        ops.Relu(),
        ops.Linear(120, 84),
        ops.Relu(),
        ops.Linear(84, 10),
        ops.LogSoftmax(),
    )
    g.output(layers(g.input("float32", (None, 1, 28, 28), name="images")))
    return g


def digits() -> list[np.ndarray]:
    """Training images, held-out images, training labels and held-out labels."""
    data = load_digits()
    images = jax.image.resize(data.images[:, None] / 8 - 1, (len(data.images), 1, 28, 28), "linear")
    return train_test_split(
        np.asarray(images), data.target, test_size=0.2, stratify=data.target, random_state=0
    )


def train(epochs: int = 12, batch_size: int = 32, seed: int = 0) -> float:
    """Returns the accuracy on the held-out images."""
    images, test_images, labels, test_labels = digits()
    g = lenet5()
    print(g.summary())
    model = g.compile()
    params, state = model.init(jax.random.key(seed))
    steps = len(images) // batch_size
    optimiser = optax.adamw(optax.cosine_onecycle_schedule(epochs * steps, peak_value=5e-3))
    moments = optimiser.init(params)

    @jax.jit
    def step(params, moments, images, labels):
        def loss(params):
            log_probabilities, _ = model.apply(params, state, images, training=True)
            targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
            return -(targets * log_probabilities).sum(1).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, moments = optimiser.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, value

    rng = np.random.default_rng(seed)
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in rng.choice(len(images), (steps, batch_size), replace=False):
            params, moments, loss = step(params, moments, images[batch], labels[batch])
            losses.append(loss)
        print(f"epoch {epoch:2}: loss {np.mean(losses):.4f}")

    log_probabilities, _ = model.apply(params, state, test_images)
    accuracy = float(np.mean(log_probabilities.argmax(1) == test_labels))
    print(f"held-out accuracy: {accuracy:.1%} of {len(test_labels)} images")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
