"""A tiny model's operands, and the comparison of its lazy logits with plain JAX."""

import types

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops import LazyLogits, cross_entropy, lazy_logits
from tests.support.closeness import assert_close

B, T, H, V, R = 2, 4, 8, 12, 2
SHAPES = {
    "h": (B, T, H),
    "w": (V, H),
    "kernel": (H, V),
    "bias": (V,),
    "a": (H, R),
    "b": (R, V),
    "s": (),
    "by_row": (B, T),
    "by_class": (V,),
}
QUANTISED = np.random.default_rng(1).integers(-127, 128, (V, H)).astype(np.int8)


def operands(seed=0):
    rng = np.random.default_rng(seed)
    found = {name: np.float32(0.5 * rng.normal(size=shape)) for name, shape in SHAPES.items()}
    # These divide, and take both signs.
    return found | {x: found[x] + np.sign(found[x]) for x in ("s", "by_row", "by_class")}


def labels_for(logits):
    *rows, vocab = logits.shape
    return np.random.default_rng(2).integers(vocab, size=rows)


def plain_log_probs(logits, labels):
    logits = jax.nn.log_softmax(logits.astype(jnp.float32))
    return jnp.take_along_axis(logits, jnp.asarray(labels)[..., None], axis=-1)[..., 0]


def plain_loss(logits, labels):
    return -plain_log_probs(logits, labels).mean()


def of_namespace(model):
    return as_users_write(lambda params: model(types.SimpleNamespace(**params)))


def compare(model, params=None, tolerance=2e-5):
    """`model(p)` gives logits. Its lazy ones have their values, loss and gradients."""
    model = of_namespace(model)

    def ours(params):
        logits = lazy_logits(model)(params)
        assert isinstance(logits, LazyLogits)
        array = logits.to_array()
        assert (logits.shape, logits.dtype) == (array.shape, array.dtype)
        return cross_entropy(logits, labels_for(logits)), array

    def plain(params):
        logits = model(params)
        return plain_loss(logits, labels_for(logits)), logits

    def both(params):
        return [jax.value_and_grad(f, has_aux=True)(params) for f in (ours, plain)]

    got, want = jax.jit(both)(operands() if params is None else params)
    assert got[0][1].dtype == want[0][1].dtype
    assert_close(got, want, tolerance)


def as_users_write(function):
    """The suite forbids implicit promotion, which the library must do without, but models use."""

    def wrapped(*args):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args)

    return wrapped
