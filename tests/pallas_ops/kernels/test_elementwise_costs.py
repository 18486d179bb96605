"""What the compiled elementwise kernels cost at real sizes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops
from tests import support
from tests.pallas_ops.pointwise.elementwise_cases import (
    CASES,
    FLOATS,
    INTEGERS,
    SILU_GATE,
    ULPS,
    x64_for,
)
from tests.support.closeness import assert_close, ulps
from tests.support.tiers import full, slow

BF16 = jnp.bfloat16
HIDDEN = (8192, 14336)
SCORES = (8, 32, 2048, 2048)
BYTES_IN_FLIGHT = 16 * 1024  # On each multiprocessor, to fill an H100's memory bus.
array = jax.ShapeDtypeStruct


def backward(function):
    """The VJP in the float operands that have the result's shape."""

    def pullback(cotangent, *xs):
        chosen = {
            i: x
            for i, x in enumerate(xs)
            if (x.shape, x.dtype) == (cotangent.shape, cotangent.dtype)
        }
        call = lambda chosen: function(*(chosen.get(i, x) for i, x in enumerate(xs)))  # noqa: E731
        return jax.vjp(call, chosen)[1](cotangent)

    return pullback


def check_streams(program, read, written, copies=0):
    """One launch, which moves these many bytes for each element of a tile, 16 at a time."""
    [kernel] = program.kernels
    assert program.memory.temp_size_in_bytes < 1024
    assert kernel.spill_bytes == 0
    assert (kernel.widths("ld").keys(), kernel.widths("st").keys()) == ({16}, {16})
    elements = np.prod(HIDDEN) // (kernel.blocks * kernel.threads)
    assert 16 * kernel.widths("ld")[16] <= read * elements
    assert 16 * kernel.widths("st")[16] <= written * elements
    assert (program.launches - copies, program.hlo.count(" copy(")) == (1, copies)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(x, marks=() if x.name in ("mul", "gelu", "less") else pytest.mark.full)
        for x in CASES
    ],
    ids=str,
)
def test_one_pass_each_way(case):
    xs = [array(HIDDEN, BF16)] * case.arity
    check_streams(support.compile_for_gpu(case, *xs), 2 * len(xs), 2 if case.slopes else 1)
    if case.slopes:
        program = support.compile_for_gpu(backward(case), xs[0], *xs)
        if case.name in ("add", "elem_sum"):
            assert not program.kernels  # The cotangent is the gradient.
        else:
            # Some gradients are the cotangent, or one array again. That costs nothing within a
            # program, but here they are its results, to which XLA gives a buffer each.
            repeats = {"sub": 1, "elem_mean": len(xs) - 1}.get(case.name, 0)
            check_streams(program, 2 + 2 * len(xs), 2 * (len(xs) - repeats), copies=repeats)


def test_where_is_one_pass_each_way():
    xs = array(HIDDEN, bool), array(HIDDEN, BF16), array(HIDDEN, BF16)
    check_streams(support.compile_for_gpu(pallas_ops.where, *xs), 5, 2)
    check_streams(support.compile_for_gpu(backward(pallas_ops.where), xs[1], *xs), 3, 4)


def fill_scores(scores, mask):
    return pallas_ops.masked_fill(scores, mask, -jnp.inf)


@pytest.mark.full
def test_masked_fill_is_one_pass_each_way():
    x, mask = array(HIDDEN, BF16), array(HIDDEN, bool)
    same_shape = support.compile_for_gpu(pallas_ops.masked_fill, x, mask, x)
    check_streams(same_shape, 5, 2)
    check_streams(support.compile_for_gpu(backward(fill_scores), x, x, mask), 3, 2)


def execute_first_block(program, *buffers):
    [kernel] = program.kernels
    counts = support.execute(kernel, *(np.zeros(x.shape, x.dtype) for x in buffers), blocks=[0])
    in_flight = counts.bytes_in_flight * kernel.threads * kernel.resident_blocks
    assert in_flight >= BYTES_IN_FLIGHT
    assert (program.launches, kernel.spill_bytes) == (1, 0)
    assert program.memory.temp_size_in_bytes < 1024
    return counts, buffers[-1].size // kernel.blocks


@pytest.mark.every_architecture
def test_silu_gate_fills_the_bus():
    x = array(HIDDEN, BF16)
    for function, inputs, outputs in (SILU_GATE, 2, 1), (backward(SILU_GATE), 3, 2):
        program = support.compile_for_gpu(function, *[x] * inputs)
        counts, tile = execute_first_block(program, *[x] * (inputs + outputs))
        assert counts.bytes("load") == counts.bytes("load", width=16) == 2 * tile * inputs
        assert counts.bytes("store") == counts.bytes("store", width=16) == 2 * tile * outputs


@pytest.mark.every_architecture
@pytest.mark.parametrize("mask_shape", [(8, 1, 1, 2048), (2048, 2048)], ids=str)
def test_masked_fill_on_attention_scores_fills_the_bus(mask_shape):
    scores, mask = array(SCORES, BF16), array(mask_shape, bool)
    forward = support.compile_for_gpu(fill_scores, scores, mask)
    reverse = support.compile_for_gpu(backward(fill_scores), scores, scores, mask)
    for program, buffers, streamed in [
        (forward, [mask, array((1,), BF16), scores, scores], 2),
        (reverse, [scores, mask, scores], 0),
    ]:
        counts, tile = execute_first_block(program, *buffers)
        assert counts.bytes(buffer=streamed) == counts.bytes(buffer=streamed, width=16) == 2 * tile
        assert counts.bytes("store") == counts.bytes("store", width=16) == 2 * tile
        assert counts.bytes("load") <= 3 * tile + 16


@pytest.mark.parametrize("shape", [HIDDEN[1:], ()], ids=["bias", "traced scalar"])
def test_a_broadcast_operand_and_its_gradient_are_never_expanded(shape):
    x, small = array(HIDDEN, BF16), array(shape, BF16)

    def step(x, small, cotangent):
        value, pullback = jax.vjp(pallas_ops.mul, x, small)
        return value, pullback(cotangent)

    program = support.compile_for_gpu(step, x, small, x)
    assert len(program.kernels) == 2
    assert program.memory.temp_size_in_bytes < 0.02 * x.size * 2


@pytest.mark.every_architecture
@pytest.mark.parametrize(
    "dtype",
    [
        *("bfloat16", "int8", "bool"),
        *map(slow, ["float32", "float16", "float64", "int32", "int64"]),
        *map(full, INTEGERS[3:]),
    ],
)
def test_every_path_of_the_kernel_compiles_in_every_type(dtype):
    """Whole tiles and a tail, each kind of gather, libdevice, and the backward kernel."""

    def formula(x, row, column, odd):
        chosen = jnp.where(x > row, column, odd)
        return pallas_ops.gelu(chosen) * x if dtype in FLOATS else chosen

    op = pallas_ops.elementwise(formula)
    xs = [array(shape, dtype) for shape in [(7, 21, 16), (16,), (21, 1), (7, 21, 16)]]
    with x64_for(dtype):
        assert len(support.compile_for_gpu(op, *xs).kernels) == 1
        if dtype in FLOATS:
            assert len(support.compile_for_gpu(backward(op), xs[0], *xs).kernels) == 1


def test_nested_vmap_is_one_launch_on_one_grid_axis():
    x = array((2, 70000, 8), BF16)
    mapped = functools.reduce(lambda f, _: jax.vmap(f), range(2), SILU_GATE)
    program = support.compile_for_gpu(mapped, x, x)
    [kernel] = program.kernels
    assert program.launches == 1
    a, b = np.random.default_rng(0).normal(size=(2, *x.shape)).astype(BF16)
    out = np.zeros_like(a)
    support.execute(kernel, a, b, out)
    assert_close(out, SILU_GATE.value(a.astype(float), b.astype(float)), ulps(ULPS))
