"""Half types in the losses: which logits are rounded, and that every pass sees the same ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import (
    cross_entropy,
    distillation_loss,
    linear_cross_entropy,
    linear_distillation_loss,
    log_probs,
)
from tests.support.closeness import assert_close
from tests.support.covering import covering, only_on, slow
from tests.support.distillation import expected_distillation_of_heads
from tests.support.losses import expected_rows

pytestmark = pytest.mark.usefixtures("unoptimised")
BF16, F16, F32, F64 = jnp.bfloat16, np.float16, np.float32, np.float64
ROWS, WIDTH = 72, 32  # More rows than a CPU and an accelerator have the same plan for.
LABELS = np.arange(ROWS)


def heads(vocab, dtype):
    """Hidden states, and the weights of two models whose logits have deviation 10."""
    rng = np.random.default_rng(0)
    weights = rng.normal(scale=10 / WIDTH**0.5, size=(2, vocab, WIDTH))
    return rng.normal(size=(ROWS, WIDTH)).astype(dtype), *weights.astype(dtype)


OF_LOGITS = {
    "cross_entropy": lambda x, _: cross_entropy(x, LABELS, reduction="sum"),
    "soft labels": lambda x, y: cross_entropy(x, jax.nn.softmax(y), reduction="sum"),
    "log_probs": lambda x, _: log_probs(x, LABELS).sum(),
    "K labels": lambda x, y: log_probs(x, jnp.stack([LABELS, x.argmax(1)], 1)).sum() / 2,
    "distillation": functools.partial(distillation_loss, reduction="sum"),
    "reverse KL": functools.partial(distillation_loss, reduction="sum", beta=1),
}


@pytest.mark.every_jax
@covering(
    loss=OF_LOGITS,
    vocab=[100, 301],
    dtype={"bfloat16": BF16, "float16": F16},
    implementation=["xla", "reference"],
    always={"loss": "cross_entropy", "vocab": 301, "dtype": "bfloat16", "implementation": "xla"},
    always_slow={"loss": "distillation", "dtype": "bfloat16", "implementation": "xla"},
    quick=[],
    slow=["loss", "vocab", "dtype", "implementation"],
)
def test_logits_give_the_same_results_fresh_from_a_product(implementation, loss, vocab, dtype):
    """There XLA has them unrounded too, and may use either."""
    hidden, *weights = heads(vocab, dtype)
    step = jax.value_and_grad(loss)

    @jax.jit
    def fresh(hidden, weights):
        logits = [
            jnp.matmul(hidden, x.T, preferred_element_type=F32).astype(dtype) for x in weights
        ]
        return logits, step(*logits)

    logits, (value, gradient) = fresh(hidden, weights)
    want, want_gradient = jax.jit(step)(*logits)
    assert_close(value, want, 1e-5)
    assert_close(F64(gradient), F64(want_gradient), 2 * float(jnp.finfo(dtype).eps))


@pytest.mark.every_jax
@pytest.mark.parametrize("loss", ["distillation", slow("sum"), slow("none")])
def test_the_gradient_of_a_heads_rounded_logits_adds_up_to_zero(loss):
    hidden, weight, teacher = heads(301, BF16)
    weight[:, 0] = 1  # So this feature's gradient is the sum of the logits'.
    options = {"bias": weight[:, 1], "logits_dtype": BF16, "reduction": loss}

    def total(hidden, weight, teacher):
        if loss != "distillation":
            return linear_cross_entropy(hidden, weight, LABELS, **options).sum()
        summed = options | {"reduction": "sum"}
        return linear_distillation_loss(hidden, weight, hidden, teacher, **summed)

    gradient, _ = jax.jit(jax.grad(total, (0, 1)))(hidden, weight, teacher)
    assert abs(F64(gradient[:, 0])).max() < 2**-7


def offset_head(dtype=BF16):
    """As in GPT-2, all of a row's logits are near -80, where bfloat16 has steps of 0.5."""
    hidden, weight, _ = heads(101, F32)
    weight /= 4
    hidden[:, 0], weight[:, 0] = 8, -10
    return hidden.astype(dtype), weight.astype(dtype)


@only_on("xla", slow("mosaic_gpu"))
def test_distillation_holds_its_logits_in_float32(implementation):
    hidden, teacher = offset_head()
    student = teacher.copy()
    student[:, 1:] *= np.random.default_rng(1).normal(1, 0.03, (101, WIDTH - 1)).astype(BF16)
    step = jax.jit(jax.value_and_grad(linear_distillation_loss, 1))
    loss, gradient = step(hidden, student, hidden, teacher)
    want, (_, wanted, _) = expected_distillation_of_heads(
        (hidden, student, 0), (hidden, teacher, 0)
    )
    assert float(loss) == pytest.approx(want, rel=1e-3)
    assert np.linalg.norm(F64(gradient) - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.parametrize("dtype", [BF16, slow(F16)])
def test_results_for_each_row_come_from_float32_logits(dtype):
    hidden, weight = offset_head(dtype)
    want = expected_rows(F64(hidden) @ F64(weight).T, LABELS)
    assert_close(linear_cross_entropy(hidden, weight, LABELS, reduction="none"), want.losses, 1e-4)
    _, stats = linear_cross_entropy(hidden, weight, LABELS, return_stats=True)
    assert_close(stats[:2], (want.lse, want.entropy), 1e-4)
    np.testing.assert_array_equal(stats.argmax, want.argmax)
