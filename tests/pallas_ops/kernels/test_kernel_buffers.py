"""What XLA does between a kernel and its buffers, which executing the kernel's PTX can't see."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops
from pallas_ops import check
from tests import support
from tests.support import hlo

pytestmark = pytest.mark.every_jax
IN_PLACE = "cross_entropy_backward", "cross_entropy_and_grad"


def assert_kernels_have_their_own_buffers(program):
    computations = hlo.parse(program.hlo)
    fused = {hlo.callee(node) for nodes in computations.values() for node in nodes.values()}
    calls = [
        (name, nodes, node)
        for name, nodes in computations.items()
        for node in nodes.values()
        if node.op == "custom-call" and '"mosaic_gpu' in node.attributes
    ]
    assert calls

    def buffer(nodes, name):
        return buffer(nodes, nodes[name].operands[0]) if nodes[name].op == "bitcast" else name

    for computation, nodes, call in calls:
        assert computation not in fused
        is_in_place = any(f"/{name}/" in call.attributes for name in IN_PLACE)
        assert (
            bool(re.search(r"output_to_operand_aliasing=\{.*?\(0,", call.attributes)) == is_in_place
        )
        if is_in_place:  # No other operand is what it overwrites.
            first, *others = (buffer(nodes, name) for name in call.operands)
            assert first not in others


@pytest.mark.parametrize(
    "case", [x for x in check.CASES if x.group == "buffers"], ids=lambda case: case.name
)
def test_no_kernel_of_the_self_check_is_wrapped_in_a_fusion(case):
    operands = [make(np.random.default_rng(0)) for make in case.operands]
    function = functools.partial(check._results, case, "mosaic_gpu")
    assert_kernels_have_their_own_buffers(support.compile_for_gpu(function, *operands))


def shifted(hidden, weight, labels):
    return pallas_ops.cross_entropy((hidden @ weight.T)[:, :-1], labels[:, 1:])


REAL_SIZES = {
    "shifted": (jax.grad(shifted, (0, 1)), [(1, 128, 64), (32000, 64)], (1, 128)),
    "answer": (lambda x, y: pallas_ops.log_probs(x[:, 36:-1], y), [(1, 165, 50257)], (1, 128)),
}


@pytest.mark.parametrize("name", REAL_SIZES)
def test_nor_at_a_real_vocabulary(name):
    function, shapes, rows = REAL_SIZES[name]
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    program = support.compile_for_gpu(function, *operands, jax.ShapeDtypeStruct(rows, jnp.int32))
    assert_kernels_have_their_own_buffers(program)


@pytest.mark.parametrize(
    "step", [jax.grad(pallas_ops.cross_entropy), pallas_ops.cross_entropy_and_grad]
)
def test_donated_logits_are_not_copied(step):
    logits = jax.ShapeDtypeStruct((64, 4099), jnp.bfloat16)
    labels = jax.ShapeDtypeStruct((64,), jnp.int32)
    program = support.compile_for_gpu(step, logits, labels, donate_argnums=0)
    assert program.memory.alias_size_in_bytes >= 2 * logits.size
    assert program.memory.temp_size_in_bytes < logits.size / 4
