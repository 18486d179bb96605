"""The row traversal, through kernels other than the loss's: each is only its body."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from pallas_ops import Tuning
from pallas_ops.kernels.lib import rows
from tests import support
from tests.support.closeness import assert_close, one_rounding
from tests.support.tiers import implementations, sweep

pytestmark = pytest.mark.every_jax
BF16 = jnp.bfloat16
# A length, and a tuning that takes it through each part of the traversal.
LAYOUTS = {
    "one thread": (5, Tuning()),
    "eight threads": (200, Tuning()),
    "held": (2600, Tuning(row_loads_per_thread=1)),
    "partly held": (6403, Tuning(row_loads_per_thread=1, row_warpgroups=3, row_held_bytes=13000)),
    "read again": (2307, Tuning(row_loads_per_thread=1, row_held_bytes=0)),
}


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def launcher(body, outputs, implementation, tuning, **options):
    options |= {"interpret": implementation == "interpret", "tuning": tuning}
    return jax.jit(lambda *inputs: rows.launch(body, inputs, outputs, **options))


def divergence(row, q, p, bias, scale, outputs):
    """KL(p‖q) of two rows of logits, in five passes, and a gradient over `q` in a sixth."""

    def log_probabilities(logits):
        top = row.max(logits)
        total = row.sum(lambda tile: tile.exp(logits(tile) - tile.broadcast(top)))
        return lambda tile: logits(tile) - tile.broadcast(top + jnp.log(total))

    log_q = log_probabilities(lambda tile: tile.load(q) + tile.load(bias))
    log_p = log_probabilities(lambda tile: tile.load(p))
    row.store(outputs[0], row.sum(lambda t: t.exp(log_p(t)) * (log_p(t) - log_q(t))))
    factor = row.load(scale)
    row.map(outputs[1], lambda t: t.broadcast(factor) * (t.exp(log_q(t)) - t.exp(log_p(t))))


@sweep(
    layout=LAYOUTS,
    implementation=["mosaic_gpu", "interpret"],
    quick={"layout": "partly held", "implementation": "mosaic_gpu"},
    slow="layout",
)
def test_several_operands_in_several_passes(layout, implementation):
    """A row past its end reads as 0, which every sum here would notice."""
    length, tuning = layout
    q, p = normal((3, length), BF16), normal((3, length), np.float32, 1) - 9
    bias, scale = normal(length, np.float32, 2), np.float32([1, 2, 3])
    run = launcher(
        divergence, (like(scale), like(q)), implementation, tuning, hold=2, in_place=True
    )
    kl, gradient = run(q, p, bias, scale)
    log_q, log_p = log_softmax(np.float64(q) + bias, axis=1), log_softmax(np.float64(p), axis=1)
    assert_close(kl, (np.exp(log_p) * (log_p - log_q)).sum(axis=1))
    assert_close(gradient, scale[:, None] * (np.exp(log_q) - np.exp(log_p)), one_rounding())


@pytest.mark.parametrize(("held_bytes", "held"), [(0, 0), (9000, 2048), (None, 4096)])
def test_what_is_held_is_read_once(held_bytes, held):
    def centre(row, x, out):
        mean = row.sum(lambda tile: tile.load(x)) / row.length
        row.map(out, lambda tile: tile.load(x) - tile.broadcast(mean))

    x = normal((1, 4096), np.float32)
    with support.executing_ptx() as runs:
        centred = launcher(
            centre, like(x), "mosaic_gpu", Tuning(row_held_bytes=held_bytes), hold=1
        )(x)
        assert_close(centred, x - x.mean(dtype=float))
    assert runs[0].counts.bytes("load") == 4 * (2 * x.size - held)


@implementations("mosaic_gpu")
@pytest.mark.parametrize("length", [24, 2100])
def test_picked_elements_and_conditional_rows_in_place(length, implementation):
    """The first pass is conditional, so the second can't take the row from it."""

    def subtract(row, x, columns, outputs):
        column = row.load(columns)
        row.store(outputs[0], row.full(0))
        row.when(column > 0, lambda row: row.store(outputs[0], row.sum(lambda t: t.load(x))))
        picked = row.pick(x, column)
        row.map(outputs[1], lambda tile: tile.load(x) - tile.broadcast(picked))

    x, columns = normal((3, length), np.float32), np.int32([length - 1, 0, -1])
    outputs = like(x[:, 0]), like(x)
    run = launcher(subtract, outputs, implementation, Tuning(), hold=1, in_place=True)
    sums, differences = run(x, columns)
    assert_close(sums, np.array([x[0].sum(dtype=float), 0, 0]), 1e-4)
    np.testing.assert_array_equal(differences, x - np.float32([[x[0, -1]], [x[1, 0]], [0]]))


@sweep(
    length=[7, 200, 2100],
    dtype=[BF16, np.float32],
    implementation=["mosaic_gpu", "interpret"],
    quick={"length": 200, "dtype": BF16, "implementation": "mosaic_gpu"},
    slow="length",
)
def test_rows_that_are_left_out_can_be_zeroed(length, dtype, implementation):
    """Under two conditions, and in a last block that has rows to spare."""

    def increment(row, x, flags, out):
        def inner(row):
            row.when(flag > 1, lambda row: row.map(out, lambda tile: tile.load(x) + 1), zeroed=out)

        flag = row.load(flags)
        row.when(flag > 0, inner, zeroed=out)

    x, flags = normal((4, length), dtype), np.int32([2, 1, 0, 2])
    got = launcher(increment, like(x), implementation, Tuning())(x, flags)
    assert_close(got, np.where(flags[:, None] > 1, np.float64(x) + 1, 0), one_rounding())


@pytest.mark.slow
@implementations("mosaic_gpu")
def test_more_reductions_than_scratch_slots(implementation):
    """In the second row, no other reduction's barrier comes between two uses of one slot."""

    def multiples(row, x, flags, outputs):
        def store(row, *factors):
            for k in factors:
                row.store(outputs[k - 1], row.sum(lambda tile, k=k: tile.load(x) * k))

        store(row, 1)
        row.when(row.load(flags) > 0, lambda row: store(row, *factors[1:-1]))
        store(row, factors[-1])

    x, factors = normal((2, 1536), np.float32) + 1, range(1, rows.REDUCTION_SLOTS + 2)
    run = launcher(multiples, [like(x[:, 0]) for _ in factors], implementation, Tuning())
    got, want = np.stack(run(x, np.int32([1, 0]))), np.outer(factors, x.sum(axis=1, dtype=float))
    assert_close(got[:, 0], want[:, 0])
    assert_close(got[[0, -1], 1], want[[0, -1], 1])


def test_an_operand_of_another_shape_is_refused():
    x = normal((3, 8), np.float32)
    with pytest.raises(ValueError, match=r"divergence: shape \(7,\) doesn't go with \(3, 8\)"):
        launcher(divergence, x, "interpret", Tuning())(x, x[0, :7])


@sweep(
    length=[96, 4099],
    implementation=["mosaic_gpu", "interpret"],
    quick="length",
    slow="length implementation",
)
def test_the_op_in_the_manual(length, implementation):
    page = Path(__file__).parents[3].joinpath("docs", "adding-an-op.md").read_text()
    code = re.search(r"## A row-wise kernel\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    exec(code, manual := {"jax": jax, "jnp": jnp})
    x, gain = normal((2, 2, length), BF16), normal(length, np.float32, 1)
    want = np.float64(x) * gain / np.sqrt((np.float64(x) ** 2).mean(axis=2, keepdims=True) + 1e-6)
    assert_close(jax.vmap(manual["rms_norm"], (0, None))(x, gain), want, one_rounding())
