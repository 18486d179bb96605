"""Ops whose last bit decides a code or a pixel give the same on a GPU as IEEE arithmetic does."""

import re

import jax
import numpy as np
import pytest

from graph import ops
from graph.ops.maths.division import exact_quotient
from tests import support
from tests.graph.helpers import normal
from tests.graph.ops.calls import recorded, run

pytestmark = pytest.mark.every_jax


@pytest.mark.on_device
def test_codes_at_and_beside_every_tie():
    scales = np.random.default_rng(0).uniform(1e-3, 9, 64).astype(np.float32)
    ties = (np.arange(-128, 127, dtype=np.float32)[:, None] + 0.5) * scales
    x = np.concatenate([np.nextafter(ties, np.float32(end)) for end in (-1e9, 1e9)] + [ties])
    codes = run(ops.QuantizeLinear(), x, scales, np.zeros(64, np.int8))
    np.testing.assert_array_equal(codes, np.rint(x / scales))


@pytest.mark.on_device
def test_a_quotient_and_its_gradients_under_vmap():
    x, divisor = normal(3, 999), 1 + abs(normal(999, seed=1))
    y, pull_back = jax.vjp(jax.jit(jax.vmap(exact_quotient, (0, None))), x, divisor)
    np.testing.assert_array_equal(y, x / divisor)
    dx, d_divisor = pull_back(np.ones_like(x))
    np.testing.assert_allclose(dx, np.broadcast_to(1 / divisor, x.shape), rtol=1e-6)
    np.testing.assert_allclose(d_divisor, -x.sum(0) / divisor**2, atol=1e-6)


def test_a_gpu_divides_in_float64_where_a_quantiser_rounds(tmp_path):
    """In the PTX, since LLVM can undo what XLA's program says."""
    x, options = normal(4, 8), {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": ".*"}
    quantise = jax.vmap(recorded(ops.DynamicQuantizeLinear(), x))
    support.compile_for_gpu(quantise, x[None], compiler_options=options)
    ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    divisions = re.findall(r"\bdiv\.\S*f\d+", ptx)
    assert len(divisions) >= 3 and set(divisions) == {"div.rn.f64"}


def test_roi_align_does_not_interpolate_in_tf32():
    inputs = normal(1, 2, 9, 9), np.float32([[0, 1, 7, 8]]), np.int32([0])
    text = jax.jit(recorded(ops.RoiAlign(2, 2), *inputs)).lower(*inputs).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") > 0
