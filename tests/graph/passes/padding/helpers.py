"""Runs a graph with and without `skip_padding`, and sees which rows its stretches were given."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops
from tests.support.closeness import assert_close

KEY = jax.random.key(0)
LENGTHS = np.array([[7], [2], [0], [4]])
RIGHT = np.arange(7) < LENGTHS
LEFT = RIGHT[:, ::-1]


@contextlib.contextmanager
def watching():
    """Yields a list that gets the mask of each stretch that runs."""
    masks, original = [], pallas_ops.masked_map

    def masked_map(f, *xs, mask, **options):
        jax.debug.callback(lambda mask: masks.append(np.asarray(mask)), mask)
        return original(f, *xs, mask=mask, chunk_size=4, **options)

    with mock.patch.object(pallas_ops, "masked_map", masked_map):
        yield masks
    jax.effects_barrier()


def weights_of(model):
    rng = np.random.default_rng(0)
    return model.load(
        {
            name: (rng.normal(size=x.shape) * 0.3 + (len(x.shape) == 1)).astype(x.dtype)
            for name, x in model.weights.items()
        }
    )


def kept_results(model, weights, inputs, kept, **options):
    """The outputs without their padded positions, the new state, and the gradients of a loss."""

    def loss(params, inputs):
        outputs, state = model.apply(params, weights[1], *inputs, key=KEY, **options)

        def only_kept(x):
            has_rows = x.shape[: kept.ndim] == kept.shape
            return (
                jnp.where(jnp.expand_dims(kept, range(kept.ndim, x.ndim)), x, 0) if has_rows else x
            )

        outputs = jax.tree.map(only_kept, outputs)
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(outputs)), (outputs, state)

    return jax.jit(jax.grad(loss, has_aux=True))(weights[0], inputs)


def compare(plain, skipping, inputs, kept, weights=None, tolerance=2e-4, **options):
    """Checks that the two graphs agree, and returns the mask of each stretch."""
    model = plain.compile()
    weights = weights or weights_of(model)
    with watching() as masks:
        got = jax.block_until_ready(
            kept_results(skipping.compile(), weights, inputs, kept, **options)
        )
    want = kept_results(model, weights, inputs, kept, **options)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(want))
    assert_close(got, want, tolerance)
    return masks
