"""What the LM-head loss costs beside plain JAX, counted from code that is compiled for H100s."""

import functools
import math

import jax
import numpy as np
import pytest

from benchmarks import rivals
from benchmarks.head_costs import AXIS_TYPES, HEADS, Case, approximate, by_row, of_logits, quarter
from pallas_ops import linear_cross_entropy
from tests import support
from tests.support.cost_model import costs
from tests.support.tiers import full, slow, sweep

PRODUCT = 2 * 16384 * 4096 * 128256  # Flops, at the headline's size.


@functools.cache
def plain(case):
    return case.rival(rivals.plain_linear_cross_entropy)


def test_the_cost_model_counts_a_product():
    left, right = (jax.ShapeDtypeStruct(x, "bfloat16") for x in ((4096, 2048), (2048, 8192)))
    got = costs(support.compile_for_gpu(jax.numpy.matmul, left, right))
    flops, moved = 2 * 4096 * 2048 * 8192, 2 * (left.size + right.size + 4096 * 8192)
    assert got[:4] == pytest.approx((flops, moved, 0, flops / 750e12), rel=0.05)


@sweep(
    head={str(width): (width, vocab) for width, vocab in HEADS},
    tokens=[2**power for power in range(8, 17)],
    quick={"head": 4096, "tokens": 16384},
)
@pytest.mark.slow
def test_one_device(head, tokens):
    case = Case(tokens, *head)
    program = case.compile(linear_cross_entropy)
    whole, half, a_few_more = (costs(program, math.ceil(x * tokens)) for x in (1, 0.5, 0.51))
    assert len(program.kernels) == 1
    assert whole.flops == plain(case).flops
    assert whole.temporaries <= 1.1 * plain(case).temporaries + 50e6
    assert whole.seconds <= 1.03 * plain(case).seconds
    if tokens >= 16384:
        assert half.seconds <= a_few_more.seconds <= 0.6 * plain(case).seconds
        assert head != (4096, 128256) or whole.temporaries <= 2.2e9


@pytest.mark.slow
def test_rows_that_fit_one_chunk_take_no_loop_and_no_wide_sum():
    program = Case(1024).compile(linear_cross_entropy)
    assert costs(program, 1024).seconds <= 1.03 * plain(Case(1024)).seconds
    assert " while(" not in program.hlo and "f32[128256,4096]" not in program.hlo
    assert program.memory.temp_size_in_bytes <= 0.3e9


@sweep(
    mesh={"8x1": (8, 1), "2x4": (2, 4), "1x8": (1, 8)},
    axes=list(AXIS_TYPES),
    flax=[False, True],
    slow="mesh",
)
def test_eight_devices(mesh, axes, flax):
    case = Case(16384, fsdp=mesh[0], tp=mesh[1], axes=axes, flax=flax)
    [ours], rival = case.costs(linear_cross_entropy), plain(case._replace(axes="automatic"))
    assert ours.flops == pytest.approx(3 * PRODUCT / 8) and ours.flops <= 1.05 * rival.flops
    assert ours.temporaries <= 1.15 * rival.temporaries
    assert 0 < ours.exchanged <= 1.1 * rival.exchanged


@sweep(
    mesh={"2x4": (2, 4), "4x2": (4, 2), "8x1": (8, 1), "1x8": (1, 8)},
    head={str(width): (width, vocab) for width, vocab in HEADS},
    tokens=[4096, 8192, 16384],
    slow={"mesh": "2x4", "head": 4096, "tokens": 4096},
)
def test_temporaries_on_a_mesh(mesh, head, tokens):
    case = Case(tokens, *head, *mesh)
    (whole, half), rival = case.costs(linear_cross_entropy, 1, 0.5), plain(case)
    assert whole.temporaries <= max(1.15 * rival.temporaries, rival.temporaries + 0.1e9)
    assert tokens < 16384 or half.flops <= 0.7 * whole.flops


@pytest.mark.slow
def test_logits_that_the_compiler_splits_are_not_gathered():
    case = Case(16384, fsdp=2, tp=4)
    [ours] = case.costs(of_logits)
    assert ours.temporaries <= 1.15 * plain(case).temporaries
    assert ours.exchanged <= 1.1 * plain(case).exchanged


@pytest.mark.slow
def test_a_cotangent_for_each_row():
    whole, half = Case(16384).costs(by_row, 1, 0.5)
    assert (whole.flops, half.flops) == (4 * PRODUCT, 2 * PRODUCT) and whole.temporaries <= 0.8e9


@pytest.mark.slow
def test_a_tolerance_beats_three_matmuls():
    case = Case(16384)
    program = case.compile(approximate)
    few, every = (costs(program, 16384, kept_classes=n) for n in (quarter(case.vocab), None))
    assert few.flops == pytest.approx(1.5 * PRODUCT, rel=0.01) and few.temporaries <= 2.17e9
    assert few.seconds <= 0.6 * plain(case).seconds < every.seconds <= 1.1 * plain(case).seconds
    assert len(program.kernels) == 1


@pytest.mark.slow
def test_a_flax_kernel_is_not_copied():
    assert Case(16384, flax=True).costs(linear_cross_entropy)[0].temporaries <= 2.2e9


@pytest.mark.parametrize(
    ("function", "products"),
    [full(linear_cross_entropy, 1), slow(jax.value_and_grad(by_row), 2)],
    ids=["the loss alone", "a frozen head"],
)
def test_a_weight_with_no_gradient_costs_no_product_and_no_buffer(function, products):
    shapes = ((8, 2048, 4096), "bfloat16"), ((128256, 4096), "bfloat16"), ((8, 2048), np.int32)
    got = costs(
        support.compile_for_gpu(function, *(jax.ShapeDtypeStruct(*x) for x in shapes)), 16384
    )
    assert got.flops == products * PRODUCT and got.temporaries < 0.8e9
