"""Each place where a kernel forms an offset, past 2**32. Only the last blocks are executed."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops
from pallas_ops.kernels import compaction
from pallas_ops.kernels.lib import rows
from tests import support
from tests.pallas_ops.pointwise.elementwise_cases import SILU_GATE, ULPS
from tests.support.closeness import assert_close, one_rounding, ulps
from tests.support.losses import expected_rows, random_batch
from tests.support.tiers import slow

BF16 = jnp.bfloat16
OPTIONS = {"interpret": False, "tuning": pallas_ops.Tuning()}
TILE = OPTIONS["tuning"].compaction_tile


@pytest.fixture
def zeros(tmp_path):
    """Makes arrays in sparse files, which take memory only where they are touched."""
    paths = (tmp_path / str(i) for i in itertools.count())

    def make(shape, dtype):
        array = np.asarray(np.memmap(path := next(paths), dtype, "w+", shape=shape))
        path.unlink()
        return array

    return make


def compiled(function, *arrays):
    with pallas_ops.default_implementation("mosaic_gpu"):
        return {x.name: x for x in support.compile_for_gpu(function, *arrays).kernels}


@pytest.mark.parametrize(
    "shape", [(40000, 128256), (2**26 + 128, 64), slow((90000, 50257))], ids=str
)
def test_the_last_rows_of_the_logits(shape, zeros):
    logits, labels = zeros(shape, BF16), zeros(shape[:1], np.int32)
    [kernel] = compiled(pallas_ops.cross_entropy_and_grad, logits, labels).values()
    count = shape[0] // kernel.blocks
    sample, _ = random_batch((count, shape[1]), BF16)
    logits[-count:], labels[-count:] = sample, np.arange(7, 7 + count) % 64
    weights, *stats = zeros((4, shape[0]), np.float32)
    weights[-count:] = 1
    support.execute(kernel, logits, labels, weights, *stats, logits, blocks=[-1])
    top, sum_exp, label_logit = (x[-count:] for x in stats)
    want = expected_rows(sample, labels[-count:])
    assert_close(np.log(sum_exp) + top - label_logit, want.losses, one_rounding(1e-5))
    assert_close(logits[-count:], want.gradient, one_rounding())


def test_the_numbers_of_the_last_rows(zeros):
    def total(row, x, out):
        row.store(out, row.sum(lambda tile: tile.load(x)))

    x, out = zeros((2**32 + 3, 2), BF16), zeros((2**32 + 3,), BF16)
    x[-3:] = np.arange(6).reshape(3, 2)
    like = jax.ShapeDtypeStruct(out.shape, out.dtype)
    [kernel] = compiled(lambda x: rows.launch(total, [x], like, **OPTIONS), x).values()
    support.execute(kernel, x, out, blocks=[-1])
    assert out[-3:].tolist() == [1, 5, 9]


@pytest.mark.parametrize("shape", [(140001, 32771), slow((70000, 32768))], ids=str)
def test_the_last_row_of_an_elementwise_op(shape, zeros):
    """The first shape has a tail, and gathers an element at a time. The second is below 2**32."""
    a, out = zeros((2, *shape), BF16)
    a[-1], b = np.random.default_rng(0).normal(size=(2, shape[1])).astype(BF16)
    [kernel] = compiled(SILU_GATE, a, b).values()
    support.execute(kernel, a, b, out, blocks=range(kernel.blocks - 34, kernel.blocks))
    assert_close(out[-1], SILU_GATE.value(a[-1].astype(float), b.astype(float)), ulps(ULPS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "index_type"),
    [((4, 2**31 - 2**17), np.int32), ((1, 2**32 + TILE), np.int64)],
    ids=str,
)
def test_the_last_tile_of_a_compaction(shape, index_type, zeros):
    """Every element before that tile counts as selected."""
    rng, fill = np.random.default_rng(0), np.full((shape[0], 1), -1, np.int8)
    (x, source, selected, scattered), mask = zeros((4, *shape), np.int8), zeros(shape, bool)
    counts, starts = (zeros((shape[0], shape[1] // TILE), t) for t in (np.int32, index_type))
    last = np.s_[-1, -TILE:]
    x[last], source[last] = rng.integers(1, 100, (2, TILE))
    mask[last], starts[-1, -1] = rng.random(TILE) < 0.5, shape[1] - TILE
    options = OPTIONS | {"index_type": index_type}
    with jax.enable_x64(index_type == np.int64):
        select = functools.partial(compaction.select, size=shape[1], **options)
        kernels = compiled(select, x, mask, fill)
        kernels |= compiled(functools.partial(compaction.scatter, **options), x, mask, source)

    support.execute(kernels["count_mask"], mask, counts, blocks=[-1])
    support.execute(kernels["select_tile"], mask, x, fill, counts, starts, selected, blocks=[-1])
    support.execute(kernels["scatter_tile"], mask, x, source, starts, scattered, blocks=[-1])
    count, want = mask[last].sum(), x[last].copy()
    want[mask[last]] = source[last][:count]
    assert counts[-1, -1] == count
    assert selected[last].tolist() == x[last][mask[last]].tolist() + [-1] * (TILE - count)
    np.testing.assert_array_equal(scattered[last], want)
