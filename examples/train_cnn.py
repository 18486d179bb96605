"""Trains LeNet-5, built from the IR, on handwritten digits.

    python examples/train_cnn.py
    python examples/train_cnn.py --tune

The default settings are those that `--tune` chooses, on a validation split of the training images.
The held-out images play no part in that choice.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository): 1,797 images of 8 × 8 pixels, enlarged to 28 × 28.
"""

import argparse
import itertools
from collections.abc import Callable

import jax
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from graph import Graph, Sequential, ops

CANDIDATES = {"epochs": (6, 12), "learning_rate": (1e-3, 3e-3, 1e-2), "smoothing": (0.0, 0.1)}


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


def fit(
    images: np.ndarray,
    labels: np.ndarray,
    *,
    epochs: int,
    learning_rate: float,
    smoothing: float,
    batch_size: int,
    seed: int,
    log: Callable[[str], None] = print,
) -> Callable[[np.ndarray], Array]:
    """Trains a model, and returns it as a function from images to log-probabilities."""
    model = lenet5().compile()
    params, state = model.init(jax.random.key(seed))
    steps = len(images) // batch_size
    optimiser = optax.adamw(optax.cosine_onecycle_schedule(epochs * steps, learning_rate))
    moments = optimiser.init(params)

    @jax.jit
    def step(params: dict, moments: optax.OptState, images: Array, labels: Array) -> tuple:
        def loss(params: dict) -> Array:
            log_probabilities, _ = model.apply(params, state, images, training=True)
            targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), smoothing)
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
        log(f"epoch {epoch:2}: loss {np.mean(losses):.4f}")
    return lambda images: model.apply(params, state, images)[0]


def tune(batch_size: int = 32, seed: int = 0) -> dict[str, float]:
    """The candidate settings with the best validation accuracy, and among those the least loss."""
    images, _, labels, _ = digits()
    images, validation_images, labels, validation_labels = train_test_split(
        images, labels, test_size=0.25, stratify=labels, random_state=0
    )

    def score(settings: dict[str, float]) -> tuple[float, float]:
        predict = fit(images, labels, **settings, batch_size=batch_size, seed=seed, log=lambda _: 0)
        log_probabilities = np.asarray(predict(validation_images))
        accuracy = np.mean(log_probabilities.argmax(1) == validation_labels)
        loss = -np.take_along_axis(log_probabilities, validation_labels[:, None], 1).mean()
        print(f"{settings}: validation accuracy {accuracy:.1%}, loss {loss:.3f}")
        return accuracy, -loss

    grid = itertools.product(*CANDIDATES.values())
    best = max((dict(zip(CANDIDATES, values, strict=True)) for values in grid), key=score)
    print(f"best: {best}")
    return best


def train(
    epochs: int = 12,
    batch_size: int = 32,
    seed: int = 0,
    learning_rate: float = 1e-2,
    smoothing: float = 0.1,
) -> float:
    """Trains on all the training images, and returns the accuracy on the held-out ones."""
    images, test_images, labels, test_labels = digits()
    print(lenet5().summary())
    settings = {"epochs": epochs, "learning_rate": learning_rate, "smoothing": smoothing}
    predict = fit(images, labels, **settings, batch_size=batch_size, seed=seed)
    accuracy = float(np.mean(predict(test_images).argmax(1) == test_labels))
    print(f"held-out accuracy: {accuracy:.1%} of {len(test_labels)} images")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tune", action="store_true", help="choose the settings, then train")
    options = vars(parser.parse_args())
    if options.pop("tune"):
        options |= tune(options["batch_size"], options["seed"])
    train(**options)
