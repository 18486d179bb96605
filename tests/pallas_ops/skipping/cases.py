"""A gated MLP, masks of every kind, and what plain JAX gives for them."""

import jax
import jax.numpy as jnp
import numpy as np

BATCH, LENGTH, WIDTH = 4, 6, 8
_rng = np.random.default_rng(0)
X = _rng.normal(size=(BATCH, LENGTH, WIDTH)).astype("float32")
WEIGHTS = [(_rng.normal(size=s) / 3).astype("float32") for s in ((8, 12), (8, 12), (12, 8))]
_POSITIONS = np.arange(LENGTH)
MASKS = {
    "none": np.zeros((BATCH, LENGTH), bool),
    "all": np.ones((BATCH, LENGTH), bool),
    "left-padded": np.array([[0], [2], [5], [3]]) <= _POSITIONS,
    "ragged": np.array([[0], [0], [6], [3]]) > _POSITIONS,  # The first half keeps nothing.
    "scattered": _rng.random((BATCH, LENGTH)) < 0.5,
}


def mlp(weights, x, gate=lambda a, b: jax.nn.silu(a) * b):
    """With no epsilon in its norm, a row of zeros would give NaN."""
    normed = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))
    return x + gate(normed @ weights[0], normed @ weights[1]) @ weights[2]


def dense(f, x, mask):
    return jnp.where(mask[..., None], f(x), 0)


def with_gradients(function):
    """`function(weights, x, mask)`, and the gradients of a loss of it."""

    def loss(weights, x, mask):
        y = function(weights, x, mask)
        return jnp.sin(y).sum(), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


expected = with_gradients(lambda weights, x, mask: dense(lambda x: mlp(weights, x), x, mask))


def assert_same(got, want, tolerance=2e-5):
    def check(got, want):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = np.asarray(got, float), np.asarray(want, float)
        assert np.abs(got - want).max(initial=0) <= tolerance * np.abs(want).max(initial=1)

    jax.tree.map(check, got, want)
