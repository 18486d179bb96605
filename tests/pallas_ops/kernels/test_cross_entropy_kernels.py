"""What the compiled cross-entropy kernels cost, and their values at sizes too large to run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import Tuning, cross_entropy, cross_entropy_and_grad, kernel_tuning
from pallas_ops.kernels.lib.rows import DEFAULT_HELD_BYTES, MAX_HELD_BYTES
from pallas_ops.losses.objectives.softmax import MAX_FAST_SOFTCAP
from pallas_ops.losses.objectives.targets import DROPPED
from tests import support
from tests.support.closeness import assert_close, one_rounding
from tests.support.losses import every_option, expected_rows, random_batch
from tests.support.tiers import full, slow

BF16 = jnp.bfloat16


def compiled(function, rows, vocab):
    logits, labels = jax.ShapeDtypeStruct((rows, vocab), BF16), np.zeros(rows, np.int32)
    return support.compile_for_gpu(function, logits, labels, donate_argnums=0)


def execute_last_rows(kernel, shape, labels, **options):
    """Runs the single pass on the last rows of a huge, untouched array, and checks them."""
    (rows, vocab), count = shape, len(labels)
    sample, _ = random_batch((count, vocab), BF16)
    logits, all_labels = np.zeros(shape, BF16), np.zeros(rows, np.int32)
    logits[-count:], all_labels[-count:] = sample, np.where(labels < 0, DROPPED, labels)
    weights, top, sum_exp, label_score = np.ones((4, rows), np.float32)
    blocks = range(-count * kernel.blocks // rows, 0)
    counts = support.execute(
        kernel, logits, all_labels, weights, top, sum_exp, label_score, logits, blocks=list(blocks)
    )
    want = expected_rows(sample, labels, **options)
    losses = np.log(sum_exp) + options.get("softcap", 1) * (top - label_score)
    assert_close(losses[-count:], want.losses, one_rounding(1e-5))
    assert_close(logits[-count:], want.gradient, one_rounding())
    assert not logits[-count - 1].any()
    return counts


def moved(counts, **which):
    return counts.bytes("load", **which) + counts.bytes("store", **which)


@pytest.mark.parametrize(
    ("rows", "vocab", "bytes_an_element"),
    [
        (4096, 50257, 4),
        (8192, 128256, 4.21),
        slow(128, 151936, 4.49),
        slow(2048, 262144, 5.125),
        full(4096, 32000, 4),
        full(4096, 65536, 4),
        full(4096, 151936, 4.49),
    ],
)
def test_costs_of_the_single_pass(rows, vocab, bytes_an_element):
    program = compiled(cross_entropy_and_grad, rows, vocab)
    [kernel], elements = program.kernels, 2 * vocab
    counts = execute_last_rows(kernel, (rows, vocab), np.array([7, vocab - 1]))
    assert program.memory.temp_size_in_bytes < 0.01 * 2 * rows * vocab
    assert moved(counts) / elements == pytest.approx(bytes_an_element, abs=0.005)
    assert moved(counts, width=16) > 0.999 * moved(counts)
    assert counts.instructions / elements <= 14.5
    assert kernel.resident_blocks >= (2 if vocab <= 50257 else 1)
    assert counts.bytes_in_flight * kernel.threads * kernel.resident_blocks >= 16 << 10
    assert kernel.spill_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("vocab", [128256, 50257])
def test_the_cost_of_a_soft_cap(vocab):
    [kernel] = compiled(functools.partial(cross_entropy_and_grad, softcap=30.0), 512, vocab).kernels
    counts = execute_last_rows(kernel, (512, vocab), np.array([7]), softcap=30.0)
    assert counts.instructions / vocab <= 30
    assert kernel.spill_bytes == 0


@pytest.mark.parametrize(
    ("vocab", "softcap"),
    [(2101, MAX_FAST_SOFTCAP), slow(2101, 1e4), slow(500, MAX_FAST_SOFTCAP), full(2101, 0.5)],
)
def test_a_soft_cap_is_accurate_in_float32(vocab, softcap):
    """A large cap magnifies the error of a fast `tanh` near 0. Infinite logits saturate it."""
    logits, labels = random_batch((4, vocab), np.float32)
    logits[2] -= 20
    logits[:, 1], logits[3, 2] = -np.inf, np.inf
    with support.executing_ptx():
        options = {"softcap": softcap, "implementation": "mosaic_gpu"}
        losses, gradient = jax.block_until_ready(cross_entropy_and_grad(logits, labels, **options))
    with np.errstate(over="ignore"):
        want = expected_rows(logits, labels, softcap=softcap)
    assert_close(losses, want.losses, one_rounding())
    assert_close(gradient, want.gradient, one_rounding(1e-9))


@pytest.mark.parametrize("vocab", [slow(50257), full(151936)])
def test_costs_of_the_forward_and_backward_passes(vocab):
    program = compiled(jax.value_and_grad(cross_entropy), 4096, vocab)
    assert program.memory.temp_size_in_bytes < 0.01 * 2 * 4096 * vocab
    assert program.memory.alias_size_in_bytes == 2 * 4096 * vocab
    logits, labels = np.zeros((4096, vocab), BF16), np.ones(4096, np.int32)
    numbers, (forward, backward) = np.ones((4, 4096), np.float32), program.kernels
    runs = [
        (forward, support.execute(forward, logits, labels, *numbers[:3], blocks=[1]), 2),
        (backward, support.execute(backward, logits, labels, *numbers, logits, blocks=[1]), 4),
    ]
    for kernel, counts, bytes_an_element in runs:
        assert moved(counts) / vocab == pytest.approx(bytes_an_element, abs=0.005)
        assert moved(counts, width=16) > 0.999 * moved(counts)
        assert counts.bytes_in_flight * kernel.threads * kernel.resident_blocks >= 16 << 10
        assert kernel.spill_bytes == 0


@pytest.mark.parametrize(
    ("vocab", "rows_in_a_block", "instructions"),
    [slow(10, 128, 18.5), slow(257, 16, 18), (1000, 8, 14)],
)
def test_short_rows_share_a_block(vocab, rows_in_a_block, instructions):
    [kernel] = compiled(cross_entropy_and_grad, 65536, vocab).kernels
    counts = execute_last_rows(kernel, (65536, vocab), np.arange(rows_in_a_block) % vocab)
    assert kernel.blocks == 65536 // rows_in_a_block and kernel.spill_bytes == 0
    assert moved(counts, buffer=0) == 4 * rows_in_a_block * vocab
    assert counts.instructions <= instructions * rows_in_a_block * vocab
    assert counts.bytes_in_flight * kernel.threads * kernel.resident_blocks >= 16 << 10


@pytest.mark.slow
@pytest.mark.parametrize(("vocab", "resident"), [(100, 8), (1000, 6)])
def test_the_backward_pass_over_short_rows_takes_few_registers(vocab, resident):
    _, backward = compiled(jax.grad(cross_entropy), 65536, vocab).kernels
    assert backward.resident_blocks >= resident


@pytest.mark.parametrize("vocab", [10, 5001])
def test_a_dropped_row_is_not_read(vocab):
    logits, _ = random_batch((3, vocab), BF16)
    with support.executing_ptx() as runs:
        loss = functools.partial(cross_entropy, implementation="mosaic_gpu")
        gradient = jax.grad(loss)(logits, np.full(3, -100))
        assert not np.asarray(gradient).any()
    assert [run.counts.bytes("load", buffer=0) for run in runs] == [0, 0]


@pytest.mark.slow
def test_nested_vmap_is_one_launch():
    logits, labels = random_batch((2, 70000, 8), np.float32)
    with support.executing_ptx() as runs:
        row = functools.partial(cross_entropy, implementation="mosaic_gpu")
        losses = jax.block_until_ready(jax.jit(jax.vmap(jax.vmap(row)))(logits, labels))
    assert len(runs) == 1
    assert_close(
        losses[-1, -200:],
        expected_rows(logits[-1, -200:], labels[-1, -200:]).losses,
        one_rounding(),
    )


@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.usefixtures("unoptimised")
def test_warpgroups_do_not_race_in_the_interpreter():
    logits, labels = random_batch((1, 4231), np.float32)
    with support.interpreting(), kernel_tuning(Tuning(row_warpgroups=2, row_held_bytes=8192)):
        losses, gradient = cross_entropy_and_grad(logits, labels, implementation="interpret")
    want = expected_rows(logits, labels)
    assert_close(losses, want.losses, one_rounding())
    assert_close(gradient, want.gradient, one_rounding())


@pytest.mark.every_architecture
@pytest.mark.parametrize("vocab", [slow(1023), 50257])
def test_every_option_executes_without_spills(vocab):
    logits, labels = random_batch((2, 3, vocab), BF16)
    options = every_option(labels.shape, vocab)

    @jax.jit
    def run(logits):
        chosen = options | {"implementation": "mosaic_gpu"}
        total = functools.partial(cross_entropy, reduction="sum", return_stats=True, **chosen)
        gradient, stats = jax.grad(total, has_aux=True)(logits, labels)
        return gradient, stats, *cross_entropy_and_grad(logits, labels, **chosen)

    with support.executing_ptx() as runs:
        gradient, stats, losses, same_gradient = jax.block_until_ready(run(logits))
    want = expected_rows(logits, labels, **options)
    assert_close(losses, want.losses, one_rounding())
    assert_close(gradient, want.gradient, one_rounding(1e-9))
    assert_close(same_gradient, want.gradient, one_rounding(1e-9))
    assert_close(stats.entropy, want.entropy, one_rounding())
    np.testing.assert_array_equal(stats.argmax, want.argmax)
    assert [run.kernel.spill_bytes for run in runs] == [0, 0, 0]


@pytest.mark.every_architecture
def test_a_row_holds_as_much_as_fits_in_shared_memory():
    architecture = support.gpu_compiler.capability()
    held_bytes = MAX_HELD_BYTES.get(architecture, DEFAULT_HELD_BYTES)
    [kernel] = compiled(cross_entropy_and_grad, 512, held_bytes).kernels
    assert kernel.shared_bytes > held_bytes and kernel.resident_blocks == 1
