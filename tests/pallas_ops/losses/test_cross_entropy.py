"""`cross_entropy` and `cross_entropy_and_grad` on every implementation, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from pallas_ops import cross_entropy, cross_entropy_and_grad
from pallas_ops.core.dispatch import IMPLEMENTATIONS
from tests import support
from tests.support.closeness import assert_close, one_rounding
from tests.support.losses import every_option, expected_rows, random_batch
from tests.support.tiers import full, implementations, slow, sweep

close = functools.partial(assert_close, tolerance=one_rounding())
BF16, F16, F32, F64 = jnp.bfloat16, np.float16, np.float32, np.float64
INF, NAN, LN2 = np.inf, np.nan, np.log(2)
# A few threads take a short row and a block a long one, so each property is tested on both.
short_and_long = pytest.mark.parametrize("vocab", [70, 2051])
in_tiers = implementations("xla", slow("mosaic_gpu"), full("interpret"), full("reference"))


def _both_ways(logits, labels, cotangent, **options):
    rows = functools.partial(cross_entropy, labels=labels, reduction="none", **options)
    losses, pull_back = jax.vjp(rows, logits)
    [gradient] = pull_back(cotangent.astype(losses.dtype))
    return (losses, gradient), cross_entropy_and_grad(logits, labels, **options)


def both_ways(logits, labels, cotangent=1, **options):
    """Row losses and gradient from the backward pass, and from the single pass, all traced.

    Calls with no option share a compiled program, so tests prefer five rows.
    """
    run = jax.jit(functools.partial(_both_ways, **options) if options else _both_ways)
    return jax.device_get(run(logits, labels, np.full(logits.shape[:-1], cotangent, F32)))


def check(logits, labels, **options):
    want = expected_rows(logits, labels, **options)
    for losses, gradient in both_ways(logits, labels, **options):
        assert losses.dtype == (F64 if logits.dtype == F64 else F32)
        assert gradient.dtype == logits.dtype
        close(losses, want.losses)
        close(gradient, want.gradient, tolerance=one_rounding(5e-7))
        assert not gradient[want.argmax < 0].any()


def padded(rows, vocab, dtype=F32):
    """`rows`, followed by absent classes."""
    rows = np.array(rows, dtype)
    return np.pad(rows, [(0, 0), (0, vocab - rows.shape[1])], constant_values=-INF)


@implementations("reference", "xla", "mosaic_gpu", slow("interpret"))
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        slow((3, 1), F32),
        ((133, 10), BF16),  # A thread a row: a whole block, and part of one.
        ((9, 1000), F16),  # Several threads a row, whose last vecs don't all exist.
        ((9, 9001), BF16),  # Whole tiles, a partial one, and both edges, at every alignment.
        slow((3, 4096), F32),  # Whole tiles and nothing else.
        full((256, 32), F32),
        full((5, 2048), BF16),  # The longest short row,
        full((9, 2049), F16),  # and the shortest long one.
        full((33, 257), F32),
        full((5, 2050), BF16),
        full((3, 50257), F32),
        full((3, 262147), BF16),  # Too long to hold between the passes.
    ],
)
def test_any_vocabulary(implementation, shape, dtype):
    check(*random_batch(shape, dtype))


@implementations("reference", "xla", slow("interpret"), slow("mosaic_gpu"))
@pytest.mark.parametrize(("vocab", "dtype"), [(72, BF16), slow(2311, F32), full(4100, BF16)])
def test_every_option_at_once(implementation, vocab, dtype):
    logits, labels = random_batch((2, 4, vocab), dtype)
    absent = np.arange(vocab) % 5 == 1
    logits[..., absent] = -INF
    labels[absent[labels % vocab] & (labels > 0)] -= 1
    check(logits, labels, **every_option(labels.shape, vocab))


@pytest.mark.slow
@implementations("xla", full("mosaic_gpu"))
@pytest.mark.parametrize("seed", [0, 1, 2, *map(full, range(3, 8))])
def test_random_shapes_and_options(implementation, seed):
    rng = np.random.default_rng(seed)
    vocab, dtype = int(2 ** rng.uniform(0, 14)), [BF16, F16, F32][seed % 3]
    logits, labels = random_batch((rng.integers(1, 4), rng.integers(2, 9), vocab), dtype, seed)
    options = every_option(labels.shape, vocab, seed)
    check(logits, labels, **{name: x for name, x in options.items() if rng.random() < 0.4})


@sweep(
    implementation=IMPLEMENTATIONS,
    vocab=[70, 2051],
    quick={"implementation": "xla", "vocab": 70},
    slow={"implementation": "mosaic_gpu", "vocab": 2051},
)
def test_float64(x64, implementation, vocab):
    logits, labels = random_batch((2, 3, vocab), F64)
    check(logits, labels.astype(np.int64), **every_option(labels.shape, vocab))


@implementations(full("xla"), slow("mosaic_gpu"))
@pytest.mark.parametrize("vocab", [full(70), 2051])
def test_x64_leaves_narrow_types_narrow(x64, implementation, vocab):
    logits, labels = random_batch((2, 3, vocab), BF16)
    check(logits, labels.astype(np.int64), **every_option(labels.shape, vocab))


@in_tiers
@short_and_long
def test_each_row_has_its_own_cotangent(implementation, vocab):
    logits, cotangent = padded(np.zeros((5, 3)), vocab), F32([0, 2, 7, 0, -3])
    (_, gradient), _ = both_ways(logits, np.array([-100, 1, -100, 0, 2]), cotangent)
    close(gradient[[1, 4], :3], np.array([[2, -4, 2], [-3, -3, 6]]) / 3)
    assert not gradient[[0, 2, 3]].any()


@in_tiers
@short_and_long
def test_a_confident_label_keeps_its_gradient_in_bfloat16(implementation, vocab):
    for _, gradient in both_ways(padded([[0, 10]] * 5, vocab, BF16), np.ones(5, int)):
        np.testing.assert_allclose(F32(gradient[0, :2]), [4.54e-5, -4.54e-5], rtol=0.01)


@in_tiers
@short_and_long
@pytest.mark.parametrize("options", [{}, slow({"label_smoothing": 0.1})], ids=["plain", "smooth"])
def test_huge_and_absent_logits_lose_nothing(implementation, vocab, options):
    huge, smoothing = float(np.finfo(F32).max), options.get("label_smoothing", 0)
    logits = padded([[x, -INF, x] for x in (0, 1e8, -1e8, huge, -huge)], vocab)
    for losses, gradient in both_ways(logits, np.zeros(5, int), **options):
        close(losses, np.full(5, LN2))
        close(gradient[:, :3], np.tile([-0.5, 0, 0.5], (5, 1)) * (1 - smoothing))
        assert not gradient[:, 3:].any()


@in_tiers
@pytest.mark.parametrize("vocab", [70, slow(2051)])
def test_the_logits_survive_the_write_in_place(implementation, vocab):
    def total(logits):
        return cross_entropy(logits, np.array([0])) + jnp.square(logits[:, :2]).sum()

    logits = jnp.asarray(padded([[1, 1]], vocab))
    close(jax.jit(jax.grad(total))(logits)[0, :2], np.array([1.5, 2.5]))
    cross_entropy_and_grad(logits, [0])
    np.testing.assert_array_equal(logits, padded([[1, 1]], vocab))


@in_tiers
def test_smoothing_leaves_out_ignored_rows(implementation):
    loss = cross_entropy([[0.0, 2], [5, -5]], [0, -100], label_smoothing=0.1)
    assert float(loss) == pytest.approx(2.0269, abs=1e-4)


@sweep(
    implementation=IMPLEMENTATIONS,
    vocab=[70, 2051],
    quick={"implementation": "xla"},
    slow="implementation vocab",
)
def test_dropped_rows_may_hold_anything(implementation, vocab):
    logits = np.full((4, vocab), NAN, F32)
    logits[1], labels = INF, np.array([-100, 1, 2, 2**31 - 1])
    options = {"token_weights": F32([1, 0, 1, 1]), "loss_end": 2, "softcap": 5.0, "z_loss": 0.1}
    mean = functools.partial(cross_entropy, **options)
    loss, gradient = jax.jit(jax.value_and_grad(mean))(logits, labels)
    assert loss == 0 and not np.asarray(gradient).any()


@pytest.mark.parametrize(("gap", "dtype"), [(30, F32), (45, BF16), (200, F32), (1e30, F32)])
@implementations("xla")
def test_one_logit_far_above_the_label_and_the_first_columns(implementation, dtype, gap):
    """On a CPU the max is guessed from those, and found exactly only if that overflows."""
    logits, labels = random_batch((5, 2051), dtype)
    logits[2, 200] = gap
    check(logits, labels)


def test_probabilities_on_cpu_are_accurate_over_the_whole_range():
    logits = np.linspace(-87, 0, 20001, dtype=F32)[None]
    _, gradient = cross_entropy_and_grad(logits, [20000], scale=2.0**20, implementation="xla")
    want = 2.0**20 * expected_rows(logits, [20000]).gradient
    np.testing.assert_allclose(gradient, want, rtol=1e-5)


@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF])
def test_rounding_on_cpu_keeps_a_nan_with_any_payload(bits):
    logits, scale = np.zeros((1, 300), BF16), np.uint32(bits).view(F32)
    _, gradient = cross_entropy_and_grad(logits, [0], scale=scale, implementation="xla")
    assert np.isnan(gradient).all()


def temporaries_on_cpu(loss, operand, **jit_options):
    step = jax.jit(jax.value_and_grad(loss), **jit_options)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = step.lower(operand, np.zeros(len(operand), np.int32)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_gradient_overwrites_donated_logits_on_cpu(dtype):
    logits = np.zeros((256, 50257), dtype)
    assert temporaries_on_cpu(cross_entropy, logits, donate_argnums=0) < logits.nbytes / 4


@pytest.mark.slow
def test_stats_keep_no_second_buffer_of_donated_logits():
    logits, labels = jax.ShapeDtypeStruct((256, 50257), F32), np.zeros(256, np.int32)
    step = jax.value_and_grad(functools.partial(cross_entropy, return_stats=True), has_aux=True)
    on_cpu = jax.jit(step, donate_argnums=0).lower(logits, labels).compile().memory_analysis()
    on_gpu = support.compile_for_gpu(step, logits, labels, donate_argnums=0).memory
    assert max(on_cpu.temp_size_in_bytes, on_gpu.temp_size_in_bytes) < 4 * logits.size / 3


@pytest.mark.slow
def test_the_gradient_overwrites_a_product_on_cpu():
    def loss(hidden, labels):
        return cross_entropy(hidden @ hidden.T, labels)

    rows = 2048
    assert temporaries_on_cpu(loss, np.zeros((rows, 8), F32)) < 1.25 * 4 * rows * rows


@in_tiers
@short_and_long
def test_a_bad_row_is_nan_and_spoils_no_other(implementation, vocab):
    logits, _ = random_batch((5, vocab), F32)
    logits[3, 1] = NAN
    labels = np.array([vocab, -1, -(2**31), 0, 1], np.int32)
    want = expected_rows(logits[4:], labels[4:])
    for losses, gradient in both_ways(logits, labels):
        assert np.isnan(losses[:4]).all() and np.isnan(gradient[:4]).all()
        close(losses[4:], want.losses)
        close(gradient[4:], want.gradient)


@implementations("xla", slow("reference"), slow("mosaic_gpu"), full("interpret"))
@pytest.mark.parametrize("vocab", [71, slow(2311)])
def test_stats(implementation, vocab):
    logits, labels = random_batch((2, 4, vocab), F32)
    logits[1, 1, [vocab // 2, vocab - 1]] = 50  # The first of a tie wins.
    logits[1, 3, [0, vocab - 2]] = 500, 600  # The cap rounds these to a tie.
    options = every_option(labels.shape, vocab)

    def total(logits):
        loss, stats = cross_entropy(logits, labels, return_stats=True, **options)
        return loss, (loss, stats)

    gradient, (loss, stats) = jax.jit(jax.grad(total, has_aux=True))(logits)
    want = expected_rows(logits, labels, **options)
    close(loss, want.losses.sum() / want.denominator)
    close(gradient, want.gradient / want.denominator)
    close(stats.lse, want.lse)
    close(stats.entropy, want.entropy)
    np.testing.assert_array_equal(stats.argmax, want.argmax)


@in_tiers
def test_traced_scale_applies_to_the_gradient_alone(implementation):
    logits, labels = random_batch((3, 301), F32)
    losses, gradient = jax.jit(cross_entropy_and_grad)(logits, labels, scale=-0.25)
    want = expected_rows(logits, labels)
    close(losses, want.losses)
    close(gradient, -0.25 * want.gradient)


@in_tiers
@pytest.mark.parametrize("shape", [(5,), (0, 5), (2, 0, 5)])
def test_one_row_or_none(implementation, shape):
    logits, labels = random_batch(shape, F32)
    check(logits, labels)
    close(cross_entropy(logits, labels), expected_rows(logits, labels).losses.sum())


@pytest.mark.slow
@in_tiers
@pytest.mark.parametrize("vocab", [40, full(1027)])
@pytest.mark.usefixtures("unoptimised")
def test_nested_vmap_over_any_operand(implementation, vocab):
    logits, labels = random_batch((2, 3, 4, vocab), F32)
    weights = np.random.default_rng(0).uniform(0.5, 2, (3, vocab)).astype(F32)

    def total(logits, labels, weights):
        options = {"class_weights": weights, "label_smoothing": 0.2}
        return cross_entropy(logits, labels, reduction="sum", **options)

    inner = jax.vmap(jax.value_and_grad(total), in_axes=(None, 0, 0))
    outer = jax.vmap(inner, in_axes=(2, 0, None))
    losses, gradients = jax.jit(outer)(np.moveaxis(logits[:, 0], 0, 2), labels, weights)
    for i, j in np.ndindex(2, 3):
        options = {"class_weights": weights[j], "label_smoothing": 0.2}
        want = expected_rows(logits[i, 0], labels[i, j], **options)
        close(losses[i, j], want.losses.sum())
        close(gradients[i, j], want.gradient)


@in_tiers
def test_scan_and_checkpoint(implementation):
    logits, labels = random_batch((2, 3, 40), F32)
    loss = functools.partial(cross_entropy, reduction="sum")
    if implementation != "interpret":  # The interpreter has effects, which `checkpoint` refuses.
        loss = jax.checkpoint(loss)

    def total(logits):
        return jax.lax.scan(lambda sum, xs: (sum + loss(*xs), None), 0.0, (logits, labels))[0]

    close(jax.jit(jax.grad(total))(logits), expected_rows(logits, labels).gradient)


@implementations(slow("xla"), full("reference"), full("interpret"))
@pytest.mark.usefixtures("unoptimised")
def test_second_derivatives(x64, implementation):
    logits, labels = random_batch((2, 3, 5), F64)
    modes = ["fwd", "rev"] if implementation == "reference" else ["rev"]
    loss = jax.jit(functools.partial(cross_entropy, labels=labels, **every_option((2, 3), 5)))
    check_grads(loss, (logits,), order=2, modes=modes)
    hessian = jax.jit(jax.hessian(cross_entropy))(logits[0, 0], 1)
    p = np.exp(logits[0, 0] - np.logaddexp.reduce(logits[0, 0]))
    close(hessian, np.diag(p) - np.outer(p, p))


@sweep(
    implementation=IMPLEMENTATIONS,
    vocab=[7, 2051],
    dtype=[F32, BF16],
    options=["none", "all"],
    quick={"implementation": "xla", "vocab": 7, "dtype": F32, "options": "all"},
    slow=["implementation", {"implementation": "mosaic_gpu", "dtype": F32, "options": "none"}],
)
def test_soft_labels_are_a_mixture_of_hard_ones(implementation, vocab, dtype, options):
    logits, _ = random_batch((2, 3, vocab), dtype)
    logits[..., 1] = -INF
    options = every_option((2, 3), vocab) if options == "all" else {}
    classes, shares = [0, 3, vocab - 1], np.random.default_rng(0).dirichlet([1] * 3, (2, 3))
    soft = np.zeros(logits.shape, F32)
    soft[..., classes] = shares
    parts = [expected_rows(logits, np.full((2, 3), label), **options) for label in classes]
    losses = sum(shares[..., i] * x.losses for i, x in enumerate(parts))
    gradient = sum(shares[..., i, None] * x.gradient for i, x in enumerate(parts))
    soft[parts[0].argmax < 0] = NAN
    for got in both_ways(logits, soft, **options):
        close(got, (losses, gradient), tolerance=one_rounding(3e-6))


@implementations("xla", "reference")
def test_soft_labels_get_their_gradient(implementation):
    logits, soft = F32([[0, 1, 3], [2, 2, -INF]]), F32([[0.5, 0.5, 0], [0, 1, 0]])
    loss, gradient = jax.value_and_grad(cross_entropy, 1)(logits, soft)
    surprisal = np.nan_to_num(np.logaddexp.reduce(F64(logits), 1, keepdims=True) - logits, posinf=0)
    close((loss, gradient), ((soft * surprisal).sum() / 2, surprisal / 2))
    assert cross_entropy(logits, soft[::-1, ::-1]) == INF  # As a hard label on an absent class.
    with pytest.raises(ValueError, match="ignore_index needs integer labels"):
        cross_entropy(logits, soft, ignore_index=0)
