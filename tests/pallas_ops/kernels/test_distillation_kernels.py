"""What distillation costs on an H100, by its compiled programs and their executed PTX."""

import functools

import jax
import jax.numpy as jnp
import pytest

from pallas_ops import Tuning, distillation_loss, kernel_tuning, linear_distillation_loss
from tests import support
from tests.support.closeness import assert_close, one_rounding
from tests.support.cost_model import costs
from tests.support.distillation import every_option, expected_distillation, random_logits
from tests.support.tiers import full, slow

BF16 = jnp.bfloat16
WIDE = Tuning(row_warpgroups=4)


def moved(runs, **which):
    return sum(run.counts.bytes(kind, **which) for run in runs for kind in ("load", "store"))


def through_a_head(student, teacher, **options):
    """The same loss from the head's kernel: with these hidden states, a weight is its logits."""
    hidden = jnp.eye(len(student), dtype=student.dtype)
    return linear_distillation_loss(hidden, student.T, hidden, teacher.T, **options)


def in_bfloat16(student, teacher, **options):
    return through_a_head(student, teacher, logits_dtype=BF16, **options)


def execute(function, student, teacher, **options):
    """Checks the loss and its gradient, and returns the launches."""
    options |= {"reduction": "sum"}
    loss = functools.partial(function, implementation="mosaic_gpu", **options)
    with support.executing_ptx() as runs:
        got = jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(student, teacher))
    assert_close(got, expected_distillation(student, teacher, **options), one_rounding(1e-7))
    assert not any(run.kernel.spill_bytes for run in runs)
    return runs


@pytest.mark.parametrize(
    ("function", "beta", "vocab", "bytes_a_pair"),
    [
        full(distillation_loss, 0.0, 128256, 10),
        slow(distillation_loss, 0.5, 50257, 14),
        slow(distillation_loss, 1.0, 50257, 10),
        full(distillation_loss, 0.5, 128256, 14),
        slow(through_a_head, 0.5, 128256, 24.42),
        full(through_a_head, 0.0, 128256, 18.21),
        full(in_bfloat16, 0.5, 128256, 10.42),
        full(in_bfloat16, 1.0, 128256, 8.21),
        full(in_bfloat16, 0.0, 128256, 8.21),
        full(in_bfloat16, 0.5, 50257, 6),
    ],
)
def test_bytes_moved(function, beta, vocab, bytes_a_pair):
    runs = execute(function, *random_logits((2, vocab), BF16), beta=beta)
    assert moved(runs) / (2 * vocab) == pytest.approx(bytes_a_pair, abs=0.01)
    assert moved(runs, width=16) > 0.999 * moved(runs)
    for kernel, counts in runs:
        assert counts.bytes_in_flight * kernel.threads * kernel.resident_blocks >= 16 << 10


@pytest.mark.every_architecture
@pytest.mark.parametrize(
    ("function", "beta", "vocab"),
    [
        slow(through_a_head, 0.5, 16411),
        full(through_a_head, 0.5, 511),
        full(through_a_head, 1.0, 16411),
        full(distillation_loss, 0.5, 16411),
        full(distillation_loss, 0.0, 16411),
    ],
)
def test_every_option_executes_without_spills(function, beta, vocab):
    with kernel_tuning(WIDE):
        execute(function, *random_logits((4, vocab), BF16), beta=beta, **every_option((4,), vocab))


@pytest.mark.parametrize("vocab", [slow(10), full(2101)])
def test_a_dropped_row_is_not_read(vocab):
    runs = execute(distillation_loss, *random_logits((3, vocab), BF16), mask=False)
    assert runs and not any(run.counts.bytes("load", buffer=i) for run in runs for i in (0, 1))


@pytest.mark.slow
def test_the_gradient_is_written_over_the_students_logits():
    logits = jax.ShapeDtypeStruct((4096, 128256), BF16)
    step = jax.value_and_grad(distillation_loss)
    memory = support.compile_for_gpu(step, logits, logits, donate_argnums=0).memory
    assert memory.alias_size_in_bytes == 2 * logits.size and memory.temp_size_in_bytes < 1 << 20


def compile_heads(tokens, **options):
    def loss(*operands):
        return linear_distillation_loss(*operands[:4], mask=operands[4], **options)

    shapes = [jax.ShapeDtypeStruct((rows, 4096), BF16) for rows in (tokens, 128256) * 2]
    mask = jax.ShapeDtypeStruct((tokens,), bool)
    return support.compile_for_gpu(jax.value_and_grad(loss, (0, 1)), *shapes, mask)


@pytest.mark.parametrize(("tokens", "beta"), [slow(16384, 0.0), full(16384, 0.5), full(65536, 0.0)])
def test_two_heads_take_four_products_and_little_memory(tokens, beta):
    program = compile_heads(tokens, beta=beta)
    assert program.memory.temp_size_in_bytes <= 3e9
    assert costs(program, tokens).flops == pytest.approx(4 * 2 * tokens * 4096 * 128256, rel=0.01)
    assert {(x.name, x.spill_bytes) for x in program.kernels} == {("distillation_and_grad", 0)}
