"""`linear_cross_entropy` on every implementation, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from pallas_ops import linear_cross_entropy
from pallas_ops.losses.objectives.cross_entropy import CrossEntropy
from pallas_ops.skipping import chunks
from tests import support
from tests.support.closeness import assert_close, one_rounding
from tests.support.losses import every_option, expected_head, random_head
from tests.support.tiers import full, implementations, slow, sweep

pytestmark = pytest.mark.usefixtures("unoptimised")
close = functools.partial(assert_close, tolerance=one_rounding())
BF16, F32 = jnp.bfloat16, np.float32
in_tiers = implementations("xla", slow("reference"), slow("mosaic_gpu"), full("interpret"))


def loss_of(head, labels, **options):
    hidden, weight, bias = head
    return linear_cross_entropy(hidden, weight, labels, bias=bias, **options)


def pull_back(head, labels, cotangent, **options):
    @jax.jit
    def run(head, labels):
        loss, backward = jax.vjp(lambda head: loss_of(head, labels, **options), head)
        return loss, *backward(jnp.asarray(cotangent, loss.dtype))

    return run(head, labels)


def check(head, labels, reduction="mean", chunk_size=4, **options):
    rng = np.random.default_rng(0)
    cotangent = rng.normal(size=labels.shape if reduction == "none" else ())
    chosen = {"reduction": reduction, "chunk_size": chunk_size}
    loss, gradients = pull_back(head, labels, cotangent, **chosen, **options)
    want, want_gradients = expected_head(head, labels, reduction, cotangent, **options)
    close(loss, want)
    for gradient, wanted in zip(gradients, want_gradients, strict=True):
        close(gradient, wanted, tolerance=one_rounding(5e-6))


@in_tiers
@pytest.mark.parametrize(
    ("reduction", "vocab"),
    [("mean", 41), ("none", 41), full("sum", 1031), full("none", 1031)],
)
def test_every_option_at_once(implementation, reduction, vocab):
    head, labels = random_head((2, 7), vocab)
    head[2][np.setdiff1d(range(vocab), labels)[:9]] = -np.inf  # Absent classes.
    check(head, labels, reduction, **every_option(labels.shape, vocab))


@sweep(option=list(every_option((2, 2), 1)), reduction=["sum", "mean", "none"], slow="reduction")
def test_each_option_alone(option, reduction):
    head, labels = random_head((2, 7), vocab=11)
    check(head, labels, reduction, **{option: every_option(labels.shape, 11)[option]})


@in_tiers
def test_any_number_of_kept_rows(implementation):
    head, labels = random_head((9,), vocab=11)
    labels[1] = 3

    @jax.jit
    def run(hidden, end):
        loss = functools.partial(loss_of, labels=labels, loss_end=end, chunk_size=4)
        return jax.value_and_grad(loss)((hidden, *head[1:]))

    for end in 0, 1, 4, 5, 9:
        dropped_are_nan = np.where(np.arange(9)[:, None] < end, head[0], np.nan)
        want = expected_head(head, labels, loss_end=end)
        close(run(dropped_are_nan, end), want)


@pytest.mark.parametrize("shape", [(), (0,), (600,)])
def test_the_default_chunk_size(shape):
    check(*random_head(shape, vocab=11), chunk_size=None)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_a_cpu_sums_the_weight_gradient_in_blocks_of_classes(transposed):
    (hidden, weight, _), labels = random_head(
        (9,), vocab=2 * chunks.CPU.class_block + 5
    )  # They overlap.

    def loss(stored):
        weight = stored.T if transposed else stored
        return linear_cross_entropy(hidden, weight, labels, chunk_size=4)

    gradient = jax.jit(jax.grad(loss))(weight.T if transposed else weight)
    want = expected_head((hidden, weight, 0), labels)[1][1]
    close(gradient.T if transposed else gradient, want)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width", "most"),
    [(F32, 64, 1.3 * 512), (BF16, 576, 1.5 * 512 + 2 * 576)],
    ids=["one chunk of logits", "with a widened weight and its gradient's sum"],
)
def test_what_a_cpu_holds(dtype, width, most):
    shapes = ((1024, width), dtype), ((49152, width), dtype), ((1024,), np.int32)
    step = jax.jit(jax.grad(functools.partial(linear_cross_entropy, chunk_size=512), (0, 1)))
    memory = step.lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).compile().memory_analysis()
    assert memory.temp_size_in_bytes / 4 / 49152 < most  # Floats for each class.


@implementations("reference", "xla", slow("interpret"), slow("mosaic_gpu"))
def test_the_bias_counts_when_hidden_is_zero(implementation):
    loss = linear_cross_entropy(
        np.zeros((1, 4), F32), np.ones((3, 4), F32), [2], bias=F32([0, 1, 2])
    )
    assert float(loss) == pytest.approx(0.4076, abs=1e-4)


@implementations("xla", slow("reference"), full("interpret"), full("mosaic_gpu"))
def test_the_weight_gradient_is_summed_in_float32(implementation):
    # The executors of kernels are slow, and a sum in bfloat16 stalls at 256 chunks.
    chunks = 300 if implementation == "mosaic_gpu" else 1024
    head = np.ones((chunks, 1), BF16), np.zeros((2, 1), BF16), np.zeros(2, BF16)
    _, gradients = pull_back(head, np.zeros(chunks, int), 1, reduction="sum", chunk_size=1)
    for gradient in gradients[1:]:
        assert gradient.dtype == BF16
        assert gradient.ravel().tolist() == [-chunks / 2, chunks / 2]


@in_tiers
def test_mixed_precision(implementation):
    (hidden, weight, bias), labels = random_head((9,), vocab=141)
    head = hidden.astype(BF16), weight, bias
    rounded = hidden.astype(BF16), weight.astype(BF16), bias
    want, want_gradients = expected_head(rounded, labels)
    for logits_dtype, tolerance in (None, 5e-3), (F32, 1e-6):
        loss, gradients = pull_back(head, labels, 1, logits_dtype=logits_dtype)
        assert [x.dtype for x in (loss, *gradients)] == [F32, BF16, F32, F32]
        assert float(loss) == pytest.approx(want, rel=tolerance)
        for gradient, wanted in zip(gradients, want_gradients, strict=True):
            assert np.linalg.norm(F32(gradient) - wanted) < 0.02 * np.linalg.norm(wanted)


@in_tiers
def test_loss_scaling_rescues_float16_gradients(implementation):
    head, labels = random_head((5,), vocab=11)
    head = tuple(x.astype(np.float16) for x in head)
    _, gradients = pull_back(head, labels, 2.0**30, denominator=2.0**30)
    for gradient, wanted in zip(gradients, expected_head(head, labels, "sum")[1], strict=True):
        np.testing.assert_allclose(gradient, wanted, atol=0.02)


@pytest.mark.slow
@in_tiers
def test_stats(implementation):
    head, labels = random_head((2, 5), vocab=11)
    with_stats = functools.partial(loss_of, return_stats=True, chunk_size=4)
    gradients, stats = jax.jit(jax.grad(with_stats, has_aux=True))(head, labels)
    want = support.losses.expected_rows(np.float64(head[0]) @ head[1].T + head[2], labels)
    close(gradients, expected_head(head, labels)[1])
    close(stats.lse, want.lse)
    close(stats.entropy, want.entropy)
    np.testing.assert_array_equal(stats.argmax, want.argmax)


@implementations("xla", full("reference"), full("interpret"))
@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives(x64, implementation, reduction):
    head, labels = random_head((2, 3), vocab=5)
    options = every_option(labels.shape, 5) | {"reduction": reduction, "chunk_size": 2}
    modes = ["fwd", "rev"] if implementation == "reference" else ["rev"]
    loss = jax.jit(lambda *head: loss_of(head, labels, **options))
    check_grads(loss, tuple(map(np.float64, head)), order=2, modes=modes)


def test_hessian():
    (hidden, weight, bias), labels = random_head((), vocab=5)
    hessian = jax.jit(jax.hessian(lambda x: loss_of((x, weight, bias), labels)))(hidden)
    p = np.exp(np.float64(weight) @ hidden + bias)
    p /= p.sum()
    close(hessian, weight.T @ (np.diag(p) - np.outer(p, p)) @ weight)


@implementations("xla", full("mosaic_gpu"))
@pytest.mark.slow
@pytest.mark.parametrize("transform", ["vmap", "scan"])
def test_transforms(implementation, transform):
    head, labels = random_head((3, 5), vocab=11)

    def total(head):
        @jax.checkpoint
        def one(hidden, labels):
            return loss_of((hidden, *head[1:]), labels, reduction="sum", chunk_size=2)

        if transform == "vmap":
            return jax.vmap(one, in_axes=(1, 1))(head[0], labels).sum()
        return jax.lax.map(lambda xs: one(*xs), (head[0], labels)).sum()

    got = jax.jit(jax.value_and_grad(total))(head)
    close(got, expected_head(head, labels, "sum"), tolerance=one_rounding(5e-6))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weight": np.ones((4, 5))}, ValueError, r"weight has shape \(4, 5\).*kernel\.T"),
        ({"bias": np.ones(4)}, ValueError, r"bias has shape \(4,\)"),
        ({"hidden": 1.0}, ValueError, r"hidden has shape \(\)"),
        ({"chunk_size": 0}, ValueError, "chunk_size is 0"),
        ({"compute_dtype": "int8"}, TypeError, "compute_dtype is 'int8'"),
        ({"logits_dtype": "half-ish"}, TypeError, "logits_dtype is 'half-ish'"),
        ({"precision": "best"}, ValueError, "precision is 'best'"),
    ],
)
def test_bad_input_names_its_cause(options, error, message):
    arguments = {"hidden": np.ones((2, 4)), "weight": np.ones((5, 4)), "labels": [0, 1]}
    with pytest.raises(error, match=f"linear_cross_entropy: {message}"):
        linear_cross_entropy(**arguments | options)


@pytest.mark.slow
def test_a_flax_kernel():
    def loss(hidden, kernel, labels):
        return linear_cross_entropy(hidden, kernel.T, labels, chunk_size=4, reduction="none").sum()

    (hidden, weight, _), labels = random_head((9,), vocab=11)
    _, gradients = expected_head((hidden, weight, 0), labels, "sum")
    got = jax.jit(jax.grad(loss, (0, 1)))(hidden, weight.T, labels)
    close(got, (gradients[0], gradients[1].T), tolerance=one_rounding(5e-6))


@pytest.mark.slow
@pytest.mark.parametrize(("reduction", "wanted"), [("sum", 3), ("none", 3), ("none", 1)])
@pytest.mark.parametrize("chunk_size", [512, full(None)])
def test_dropped_rows_are_skipped_in_steps(monkeypatch, reduction, wanted, chunk_size):
    """A CPU on which any skipping pays, so that every size of a partly filled chunk runs."""
    monkeypatch.setattr(chunks, "CPU", chunks.CPU._replace(branch_seconds=0))
    head, labels = random_head((701,), vocab=13 + wanted)  # A trace of its own, to record.
    order, seen = np.random.default_rng(0).permutation(701), []

    def recording(objective, backend, logits, *arguments):
        rows = len(logits[0])
        jax.debug.callback(lambda: seen.append(rows))
        return original(objective, backend, logits, *arguments)

    name = "backward" if (reduction, wanted) == ("none", 3) else "fused"
    original = getattr(CrossEntropy, name)
    monkeypatch.setattr(CrossEntropy, name, recording)

    @jax.jit
    def gradients(head, kept):
        def total(*head):
            options = {"token_weights": kept, "chunk_size": chunk_size, "reduction": reduction}
            return loss_of(head, labels, **options).sum()

        return jax.grad(total, tuple(range(wanted)))(*head)

    for count in 0, 129, 300, 520, 701:
        kept = order < count
        want = expected_head(head, labels, "sum", token_weights=kept)[1][:wanted]
        seen.clear()
        got = gradients((np.where(kept[:, None], head[0], np.nan), *head[1:]), kept)
        assert_close(got, want, 1e-4)
        jax.effects_barrier()
        assert count - 1 <= (max(seen) if name == "backward" else sum(seen)) <= count + 256
