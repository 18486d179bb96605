"""Rounding in the losses: which logits have it, that every pass agrees, and that signs survive."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from pallas_ops import (
    cross_entropy,
    distillation_loss,
    linear_cross_entropy,
    linear_distillation_loss,
    log_probs,
)
from tests.support.closeness import assert_close
from tests.support.distillation import expected_distillation, expected_distillation_of_heads
from tests.support.losses import expected_rows
from tests.support.tiers import implementations, slow, sweep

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
@sweep(
    loss=OF_LOGITS,
    vocab=[100, 301],
    dtype={"bfloat16": BF16, "float16": F16},
    implementation=["xla", "reference"],
    quick={"loss": "cross_entropy", "vocab": 301, "dtype": "bfloat16", "implementation": "xla"},
    slow=["loss", {"loss": "distillation", "dtype": "bfloat16", "implementation": "xla"}],
)
def test_logits_give_the_same_results_fresh_from_a_product(implementation, loss, vocab, dtype):
    """There XLA has them unrounded too, and may use either."""
    # Multiples of 1/16, so that float32 sums their products exactly, in any order.
    hidden, *weights = ((np.round(16 * x) / 16).astype(dtype) for x in heads(vocab, F32))
    step = jax.value_and_grad(loss)

    @jax.jit
    def fresh(hidden, weights):
        return step(*(hidden @ x.T for x in weights))

    value, gradient = fresh(hidden, weights)
    want, want_gradient = jax.jit(step)(*((F64(hidden) @ F64(x).T).astype(dtype) for x in weights))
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
    hidden, weight, _ = heads(301, F32)
    weight /= 4
    hidden[:, 0], weight[:, 0] = 8, -10
    return hidden.astype(dtype), weight.astype(dtype)


@implementations("xla", slow("mosaic_gpu"))
def test_distillation_holds_its_logits_in_float32(implementation):
    hidden, teacher = offset_head()
    student = teacher.copy()
    student[:, 1:] *= np.random.default_rng(1).normal(1, 0.03, (301, WIDTH - 1)).astype(BF16)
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


def confident(vocab):
    """Rows whose last class leads by 15 to 40, and labels for it."""
    rng = np.random.default_rng(2)
    logits = rng.normal(size=(40, vocab)).astype(F32)
    logits[:, -1] = rng.uniform(20, 40, 40)
    return logits, np.full(40, vocab - 1)


@pytest.mark.every_jax
@sweep(
    implementation=["xla", "reference", "mosaic_gpu"],
    softcap=[None, 45.0],
    quick={"implementation": "xla", "softcap": None},
    slow=["implementation", {"implementation": "xla"}],
)
def test_confident_rows_keep_their_signs_and_gradients(implementation, softcap):
    logits, labels = confident(301)

    @jax.jit
    def run(logits):
        def soft(logits):
            targets = jax.nn.one_hot(labels, 301)
            losses = cross_entropy(logits, targets, softcap=softcap, reduction="none")
            return losses.sum(), losses

        tempered = functools.partial(log_probs, logits, softcap=softcap, temperature=0.7)
        one, entropy = tempered(labels, return_entropy=True)
        hard = cross_entropy(logits, labels, softcap=softcap, reduction="none")
        gradient, losses = jax.grad(soft, has_aux=True)(logits)
        return gradient, [losses, hard, -one, entropy, -tempered(labels[:, None])[:, 0]]

    gradient, results = run(logits)
    assert all(0 <= x.min() <= x.max() < 1e-4 for x in results)
    assert_close(gradient, expected_rows(logits, labels, softcap=softcap).gradient)


@pytest.mark.parametrize("beta", [0.0, slow(0.5), slow(1.0)])
@implementations("xla", slow("reference"))
def test_a_divergence_near_zero_keeps_its_sign_and_gradient(implementation, beta):
    rng = np.random.default_rng(3)
    teacher = rng.normal(scale=3, size=(40, 11)).astype(F32)
    student = teacher + rng.normal(scale=2e-4, size=teacher.shape).astype(F32)
    rows = functools.partial(distillation_loss, teacher_logits=teacher, beta=beta, reduction="none")
    losses, pull_back = jax.vjp(rows, student)
    _, want = expected_distillation(student, teacher, beta=beta, reduction="none")
    assert losses.min() >= 0
    assert_close(pull_back(np.ones(40, F32)), want, 1e-6)


def test_negative_weights_give_negative_losses():
    logits, want = F32([[0, 1]]), -np.log1p(np.e)
    assert_close(cross_entropy(logits, F32([[-1e-6, 0]])) * 1e6, want)
    assert_close(distillation_loss(logits, logits, labels=[0], label_weight=-1), want)


def test_the_reference_rounds_a_mixtures_gradient_once():
    """Its two passes' cotangents nearly cancel."""
    logits = np.random.default_rng(0).normal(size=(2, 4, 500)).astype(jnp.bfloat16)
    loss = functools.partial(distillation_loss, beta=0.5, implementation="reference")
    q, p = softmax(np.float64(logits), axis=-1)
    log_ratio = np.log(2 * q / (p + q))
    wanted = q * (log_ratio - (q * log_ratio).sum(axis=1, keepdims=True)) / 8
    np.testing.assert_allclose(np.float64(jax.grad(loss)(*logits)), wanted, rtol=2**-8, atol=1e-9)
