"""`grad_tolerance`, against NumPy in float64.

With the identity as `hidden`, the weight is the logits and its gradient is theirs, so a test sees
what the backward matmuls were given.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.special import softmax

import pallas_ops
from pallas_ops import LazyLogits, cross_entropy, linear_cross_entropy, log_kept_share
from pallas_ops.skipping import chunks
from tests.support.closeness import assert_close
from tests.support.losses import every_option, expected_head, expected_rows
from tests.support.tiers import sweep

pytestmark = pytest.mark.usefixtures("unoptimised")
F32, norm = np.float32, np.linalg.norm
ROWS, VOCAB, CHUNK, TOLERANCE = 24, 640, 8, 4e-3
shares = []


def logged(function, *args):
    """The result, and the share that was reported."""
    with log_kept_share(shares.append):
        result = jax.block_until_ready(function(*args))
    jax.effects_barrier()
    [share], shares[:] = shares, []
    return result, share


def peaked(seed=0, slope=2.5, rows=ROWS, vocab=VOCAB):
    """Logits whose classes fall off by a power law, in no order, and labels that may be rare."""
    rng = np.random.default_rng(seed)
    prior = -slope * np.log(1 + rng.permutation(vocab))
    return (prior + rng.normal(size=(rows, vocab))).astype(F32), rng.integers(vocab, size=rows)


def expected_share(gradient, labels, tolerance):
    energies = np.square(gradient).sum(axis=0)
    order = np.argsort(-np.where(np.isin(np.arange(VOCAB), labels), np.inf, energies))
    for blocks in range(4, 25):
        tail = order[blocks * VOCAB // 32 :]
        if energies[tail].sum() <= tolerance**2 * energies.sum():
            return blocks / 32
    return 1


def assert_within(found, wanted, tolerance=TOLERANCE):
    """Close, and not so close that the approximation was left out."""
    assert 1e-6 < norm(found - wanted) / norm(wanted) <= tolerance


@functools.partial(jax.jit, static_argnums=0)
def _pullback(reduction, logits, labels, cotangents):
    def loss(hidden, weight):
        options = {"reduction": reduction, "chunk_size": CHUNK, "grad_tolerance": TOLERANCE}
        if reduction == "sum":
            return linear_cross_entropy(hidden, weight, labels, token_weights=cotangents, **options)
        return linear_cross_entropy(hidden, weight, labels, **options) @ cotangents

    return jax.value_and_grad(loss, (0, 1))(jnp.eye(len(logits)), logits.T)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_bound_holds_in_each_chunk(reduction):
    seen = set()
    for seed in range(60):
        rng = np.random.default_rng(seed)
        logits, labels = peaked(seed, slope=rng.choice([0, 0.5, 1, 1.3, 1.6, 2, 4]))
        logits *= rng.choice([0.3, 1, 1, 3])
        labels[rng.random(ROWS) < rng.choice([0, 0.3])] = -100
        cotangents = rng.normal(loc=rng.choice([0, 5]), size=ROWS).astype(F32)
        cotangents *= 10.0 ** rng.integers(-6, 6)
        rows = expected_rows(logits, labels)
        wanted = rows.gradient * cotangents[:, None]
        results, share = logged(_pullback, reduction, logits, labels, cotangents)
        value, (d_hidden, d_weight) = results

        found, kept, by_row = np.float64(d_weight.T), np.flatnonzero(labels != -100), []
        for chunk in np.split(kept, range(CHUNK, len(kept), CHUNK)):
            error, size = found[chunk] - wanted[chunk], norm(wanted[chunk])
            assert norm(error) <= TOLERANCE * size
            assert norm(error[:, labels[chunk]]) <= 2e-6 * size
            by_row += [expected_share(wanted[chunk], labels[chunk], TOLERANCE)] * len(chunk)
        assert share == pytest.approx(np.mean(by_row))
        assert not found[labels == -100].any()
        assert norm(d_hidden - found @ logits.T) <= 1e-6 * norm(found) * norm(logits)
        assert abs(value - rows.losses @ cotangents) <= 1e-5 * rows.losses @ abs(cotangents)
        seen |= set(by_row)
    assert {1 / 8, 1} < seen and len(seen) > 8


@pytest.mark.parametrize("signs", [1, np.resize([1, -1], CHUNK)], ids=["one sign", "cancelling"])
def test_the_tail_keeps_its_sums_and_so_rare_classes_learn(signs):
    (logits, labels), cotangents = peaked(rows=CHUNK), np.ones(CHUNK, F32) * signs
    wanted = expected_rows(logits, labels).gradient * cotangents[:, None]
    found = np.float64(_pullback("sum", logits, labels, cotangents.astype(F32))[1][1].T)
    assert_within(found, wanted)
    assert (abs((found - wanted).sum(axis=0)) <= 1e-4 * abs(wanted).sum(axis=0)).all()
    assert abs(found.sum(axis=1)).max() < 1e-6


def test_a_tail_of_rank_one_is_exact():
    logits, labels = peaked()
    logits[:] = logits[0]
    cotangents = np.linspace(-1, 2, ROWS, dtype=F32)
    (_, (_, found)), share = logged(_pullback, "none", logits, labels, cotangents)
    wanted = expected_rows(logits, labels).gradient * cotangents[:, None]
    assert share == 1 / 8
    np.testing.assert_allclose(found.T, wanted, rtol=2e-4, atol=1e-14)


@pytest.mark.parametrize("scale", [0, 1e-25, 1e25])
def test_squares_that_leave_the_range_fall_back_to_every_class(scale):
    logits, labels = peaked()
    (_, (_, found)), share = logged(_pullback, "sum", logits, labels, np.full(ROWS, scale, F32))
    assert share == (1 if scale else 0)
    wanted = expected_rows(logits, labels).gradient * scale
    np.testing.assert_allclose(found.T, wanted, rtol=1e-4, atol=1e-35)


def test_a_bad_row_spoils_no_other_row():
    logits, labels = peaked()
    labels[3] = VOCAB
    _, (d_hidden, _) = _pullback("sum", logits, labels, np.ones(ROWS, F32))
    assert np.isnan(d_hidden).any(axis=1).tolist() == [i == 3 for i in range(ROWS)]


def trained_head(rows=(4, 6), vocab=VOCAB):
    rng = np.random.default_rng(1)
    hidden, weight = rng.normal(size=(*rows, 16)), rng.normal(size=(vocab, 16)) / 4
    logits, labels = peaked(rows=np.prod(rows), vocab=vocab)
    labels[1] = -100
    return (hidden.astype(F32), weight.astype(F32), logits.mean(axis=0)), labels.reshape(rows)


def head_gradients(labels, **options):
    def loss(hidden, weight, bias):
        tolerance = {"grad_tolerance": TOLERANCE}
        return linear_cross_entropy(hidden, weight, labels, bias=bias, **tolerance | options)

    return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))


@sweep(
    implementation=["interpret", "xla"],
    chunk_size=[None, 10],
    vocab=[301, VOCAB],  # The first takes a GPU's plan.
    quick="implementation",
)
def test_every_option(implementation, chunk_size, vocab):
    head, labels = trained_head(vocab=vocab)
    options = every_option(labels.shape, vocab) | {"softcap": 40.0, "label_smoothing": 0.01}
    head[2][np.setdiff1d(np.arange(vocab), labels)[:5]] = -np.inf
    wanted, gradients = expected_head(head, labels, **options)
    head[0][labels == -100] = np.nan
    function = head_gradients(
        labels, implementation=implementation, chunk_size=chunk_size, **options
    )
    (value, found), share = logged(function, *head)
    assert_close(value, wanted)
    assert not np.asarray(found[1])[head[2] == -np.inf].any()
    assert_close(found[2], gradients[2])
    assert share < 0.5
    assert_within(found[0], gradients[0], 2 * TOLERANCE)  # The error lines up with the weight.
    assert_within(found[1], gradients[1])


@pytest.mark.slow
def test_partly_filled_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CPU", chunks.CPU._replace(branch_seconds=0))
    head, labels = trained_head(rows=(1024,))
    function = jax.jit(lambda labels: head_gradients(labels, chunk_size=512)(*head))
    for count in 100, 512 + 384, 1024:
        kept = np.where(np.arange(1024) < count, labels % 50, -100)
        (_, found), share = logged(function, kept)
        assert share < 0.75
        for x, wanted in zip(found[:2], expected_head(head, kept)[1], strict=False):
            assert_within(x, wanted, 2 * TOLERANCE)


def test_the_reference_is_exact():
    head, labels = trained_head()
    assert_close(
        head_gradients(labels, implementation="reference")(*head), expected_head(head, labels)
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types(dtype):
    head, labels = trained_head()
    head = [jnp.asarray(x, dtype) for x in head]
    function = head_gradients(labels, chunk_size=CHUNK, logits_dtype=F32)
    (_, found), share = logged(function, *head)
    assert share < 0.5
    for x, wanted in zip(found, expected_head(head, labels)[1], strict=True):
        assert x.dtype == dtype and norm(F32(x) - wanted) <= 8e-3 * norm(wanted)


@pytest.mark.parametrize("vocab", [1, 2, 7, 33])
def test_a_tiny_vocabulary(vocab):
    head, labels = trained_head(vocab=vocab)
    found = head_gradients(labels)(*head)[1]
    for x, wanted in zip(found, expected_head(head, labels)[1], strict=True):
        assert norm(x - wanted) <= TOLERANCE * norm(wanted)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_frozen_head(reduction):
    (hidden, weight, bias), labels = trained_head()
    signs = np.resize(F32([1, -2, 0.5]), labels.shape) if reduction == "none" else F32(1)

    def loss(hidden):
        options = {"bias": bias, "reduction": reduction, "grad_tolerance": TOLERANCE}
        return (signs * linear_cross_entropy(hidden, weight, labels, **options)).sum()

    found, share = logged(jax.jit(jax.grad(loss)), hidden)
    assert share < 0.5
    assert_within(found, expected_head((hidden, weight, bias), labels, reduction, signs)[1][0])


@pytest.mark.parametrize("layout", ["vh", "hv"])
def test_lazy_logits_with_an_adapter_and_scales(layout):
    (hidden, weight, bias), labels = trained_head()
    rng = np.random.default_rng(3)
    operands = hidden, weight, rng.uniform(0.5, 1, VOCAB), hidden[..., :2], weight[:, 2:4]
    operands = [F32(x) for x in operands]

    def lazy(hidden, weight, scale, a, b):
        weight, b = (weight, b) if layout == "vh" else (weight.T, b.T)
        head = {"bias": bias, "weight_scale": scale, "low_rank": [(a, b)], "chunk_size": CHUNK}
        logits = LazyLogits(hidden, weight, layout=layout, **head)
        return cross_entropy(logits, labels, grad_tolerance=TOLERANCE)

    found = jax.jit(jax.grad(lazy, range(5)))(*operands)
    hidden, weight, scale, a, b = (np.float64(x).reshape(-1, x.shape[-1]) for x in operands)
    rows = expected_rows(hidden @ weight.T * scale + a @ b.T + bias, labels.ravel())
    d = rows.gradient / rows.denominator
    wanted = d * scale @ weight, (d * scale).T @ hidden, (d * (hidden @ weight.T)).sum(0), d @ b
    for x, y in zip(found, (*wanted, d.T @ a), strict=True):
        assert_within(np.reshape(x, y.shape), y)


def reinforce(token, advantages):
    return (advantages * token.log_prob).sum()


@pytest.mark.parametrize("is_lazy", [False, True], ids=["linear", "lazy"])
@pytest.mark.parametrize("name", ["log_probs", "token_loss", "distillation_loss"])
def test_the_other_losses(name, is_lazy):
    (logits, _), (teacher, _), rng = (
        peaked(rows=CHUNK),
        peaked(rows=CHUNK),
        np.random.default_rng(1),
    )
    teacher += rng.normal(size=teacher.shape)
    labels, signs = rng.integers(VOCAB, size=(CHUNK, 3)), rng.normal(size=(CHUNK, 3)).astype(F32)

    def loss(weight):
        function = getattr(pallas_ops, name if is_lazy else f"linear_{name}")
        function = functools.partial(function, grad_tolerance=TOLERANCE)
        ours, theirs = ((jnp.eye(CHUNK), w) for w in (weight, teacher.T))
        if is_lazy:
            ours, theirs = [LazyLogits(*ours)], [LazyLogits(*theirs)]
        if name == "log_probs":
            return (signs * function(*ours, labels)).sum()
        if name == "token_loss":
            return function(reinforce, *ours, labels, signs)
        return function(*ours, *theirs, reduction="sum")

    found, p = jax.jit(jax.grad(loss))(logits.T).T, softmax(np.float64(logits), axis=1)
    if name == "distillation_loss":
        assert_within(found, p - softmax(np.float64(teacher), axis=1))
        return
    wanted = np.einsum("nk,nkv->nv", signs, np.eye(VOCAB)[labels] - p[:, None])
    assert_within(found, wanted)
    np.testing.assert_allclose(found[:, labels], wanted[:, labels], rtol=1e-4, atol=1e-12)


@sweep(axes=["Auto", "Explicit", "Manual"], reduction=["sum", "none"], quick="axes")
def test_a_split_vocabulary(axes, reduction):
    logits, labels = peaked()
    logits = -np.sort(-logits)  # So that the last devices have only rare classes.
    labels[: ROWS // 2], signs = -100, np.resize(F32([1, -2, 0.5]), ROWS)
    kind = AxisType.Auto if axes == "Manual" else AxisType[axes]
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "vocab"), axis_types=(kind,) * 2)
    specs = P("data"), P("vocab"), P("data"), P("data")

    def loss(hidden, weight, labels, signs, **options):
        options |= {"reduction": reduction, "grad_tolerance": TOLERANCE, "chunk_size": CHUNK}
        if reduction == "sum":
            return linear_cross_entropy(hidden, weight, labels, token_weights=signs, **options)
        return (signs * linear_cross_entropy(hidden, weight, labels, **options)).sum()

    @jax.shard_map(in_specs=specs, out_specs=P())
    def manual(*operands):
        return jax.lax.psum(loss(*operands, vocab_axis_name="vocab"), "data")

    operands = np.eye(ROWS, dtype=F32), logits.T, labels, signs
    operands = jax.device_put(operands, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        function = jax.jit(jax.grad(manual if axes == "Manual" else loss, (0, 1)))
        if axes == "Manual":
            d_hidden, d_weight = function(*operands)
        else:
            (d_hidden, d_weight), share = logged(function, *operands)
            assert share < 0.75
    found, wanted = np.float64(d_weight).T, expected_rows(logits, labels).gradient * signs[:, None]
    assert_within(found, wanted)
    np.testing.assert_allclose(found[-4:, labels[-4:]], wanted[-4:, labels[-4:]], rtol=1e-4)
    assert norm(np.asarray(d_hidden) - found @ logits.T) <= 1e-6 * norm(found) * norm(logits)


def test_vmap_and_checkpoint():
    (hidden, weight, bias), labels = trained_head()

    @jax.checkpoint
    def loss(weight, hidden, labels):
        return linear_cross_entropy(hidden, weight, labels, bias=bias, grad_tolerance=TOLERANCE)

    found = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(weight, hidden, labels)
    for x, rows, own in zip(found, hidden, labels, strict=True):
        assert_within(x, expected_head((rows, weight, bias), own)[1][1])


def test_zero_is_the_exact_program_and_no_gradient_reports_nothing():
    (hidden, weight, _), labels = trained_head()

    def program(tolerance, transform=jax.grad):
        loss = functools.partial(linear_cross_entropy, grad_tolerance=tolerance)
        with log_kept_share(shares.append):
            return jax.jit(transform(loss)).lower(hidden, weight, labels).as_text()

    assert program(0) == program(None) != program(1e-3)
    assert program(None, lambda f: f) == program(1e-3, lambda f: f)


@pytest.mark.parametrize("value", [1e-2, -1e-3, np.nan, True, [1e-3]])
def test_a_tolerance_past_the_cliff_is_refused(value):
    with pytest.raises(ValueError, match=r"grad_tolerance is .*0 to 0\.005.*rare tokens"):
        linear_cross_entropy(np.ones((1, 2)), np.ones((3, 2)), [0], grad_tolerance=value)


def test_other_errors():
    logits = jnp.ones((1, 2))
    with pytest.raises(TypeError, match=r"grad_tolerance .* logits is an array.*lazy_logits"):
        cross_entropy(logits, [0], grad_tolerance=1e-3)
    with pytest.raises(TypeError, match="grad_tolerance must be a constant"):
        jax.jit(lambda x: linear_cross_entropy(logits, logits, [0], grad_tolerance=x))(1e-3)
    with pytest.raises(TypeError, match="callback must be a function"):
        log_kept_share([])
