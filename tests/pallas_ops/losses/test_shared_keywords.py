"""`mask`, `ignore_index` and `temperature` mean the same in every loss, as NumPy computes them."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_ops
from pallas_ops import (
    cross_entropy,
    cross_entropy_and_grad,
    linear_cross_entropy,
    linear_log_probs,
    linear_token_loss,
    log_probs,
)
from pallas_ops.core.dispatch import IMPLEMENTATIONS
from tests.support.closeness import assert_close
from tests.support.losses import every_option, expected_head, expected_rows, random_batch
from tests.support.tiers import sweep
from tests.support.tokens import expected_tokens

pytestmark = pytest.mark.usefixtures("unoptimised")
F32 = np.float32
LOSSES = [
    name for name in pallas_ops.__all__ if name.endswith(("entropy", "grad", "loss", "probs"))
]
ROWS = (2, 4)
MASK = np.array([[1, 1, 1, 0], [0, 0.5, 1, 1]], F32)
TEMPERATURE = np.array([[0.5, -1, 2, np.nan], [0, 1, 0.7, 3]], F32)  # Bad in the dropped rows.
IGNORED = 5
SHARED = {"mask": MASK, "temperature": TEMPERATURE, "ignore_index": IGNORED}


def batch(vocab):
    """The last class is absent, but for the first row, and the masked rows hold NaN."""
    logits, labels = random_batch((*ROWS, vocab), F32)
    labels = np.where(labels == -100, IGNORED, labels % IGNORED)
    logits[1:, :, -1] = -np.inf
    return np.where(MASK[..., None] != 0, logits, np.nan), labels


@pytest.mark.parametrize("name", LOSSES)
def test_a_keyword_has_one_type_and_default(name):
    assert len(LOSSES) == 9
    own = inspect.signature(getattr(pallas_ops, name)).parameters
    assert own.keys() >= SHARED.keys()
    assert not any(x.kind is x.VAR_KEYWORD for x in own.values())
    for key, x in inspect.signature(linear_cross_entropy).parameters.items():
        assert x.kind is not x.KEYWORD_ONLY or own.get(key, x) == x


def by_autodiff(logits, labels, **options):
    losses, pullback = jax.vjp(
        lambda x: cross_entropy(x, labels, reduction="none", **options), logits
    )
    return losses, *pullback(jnp.ones_like(losses))


@sweep(
    implementation=IMPLEMENTATIONS,
    function=[cross_entropy_and_grad, by_autodiff],
    vocab=[11, 2101],
    others=[False, True],
    quick={"implementation": "xla", "function": by_autodiff, "vocab": 11, "others": True},
    slow=["implementation function", "implementation vocab", "function vocab others"],
)
def test_cross_entropy_of_logits(implementation, function, vocab, others):
    logits, labels = batch(vocab)
    options = SHARED | (every_option(ROWS, vocab) if others else {})
    want = expected_rows(logits, labels, **options)
    assert_close(function(logits, labels, **options), (want.losses, want.gradient), 2e-5)


def head_of(vocab):
    rng = np.random.default_rng(1)
    shapes = (*ROWS, 8), (vocab, 8), (vocab,)
    return tuple(rng.normal(size=shape).astype(F32) for shape in shapes), batch(vocab)[1]


@sweep(
    implementation=IMPLEMENTATIONS,
    reduction=["mean", "none"],
    vocab=[11, 2101],
    quick={"implementation": "xla", "reduction": "mean", "vocab": 11},
    slow=["implementation", "reduction vocab"],
)
def test_cross_entropy_of_a_head(implementation, reduction, vocab):
    head, labels = head_of(vocab)
    options = {"reduction": reduction, "label_smoothing": 0.1, "z_loss": 0.01}

    def loss(head, mask, temperature):
        given = options | SHARED | {"mask": mask, "temperature": temperature}
        value = linear_cross_entropy(*head[:2], labels, bias=head[2], chunk_size=3, **given)
        return value.sum(), value

    gradients, value = jax.jit(jax.grad(loss, has_aux=True))(head, MASK, TEMPERATURE)
    assert_close((value, gradients), expected_head(head, labels, **options, **SHARED), 2e-5)


@sweep(axes=[AxisType.Auto, AxisType.Explicit], slow="axes")
def test_a_head_on_a_mesh(axes):
    head, labels = head_of(12)
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"), axis_types=(axes,) * 2)

    def loss(head, mask, temperature):
        given = SHARED | {"mask": mask, "temperature": temperature}
        return linear_cross_entropy(*head[:2], labels, bias=head[2], **given)

    specs = (P("data"), P("model"), P("model")), P("data"), P()
    operands = jax.device_put(
        (head, MASK, TEMPERATURE), jax.tree.map(functools.partial(NamedSharding, mesh), specs)
    )
    with jax.set_mesh(mesh):
        got = jax.jit(jax.value_and_grad(loss))(*operands)
    assert_close(got, expected_head(head, labels, **SHARED), 2e-5)


@sweep(implementation=IMPLEMENTATIONS, quick={"implementation": "xla"}, slow="implementation")
def test_soft_labels(implementation):
    logits, labels = batch(11)
    rows = {"mask": MASK * (labels != IGNORED), "temperature": TEMPERATURE, "label_smoothing": 0.1}
    got = cross_entropy_and_grad(logits, np.eye(11, dtype=F32)[labels], **rows)
    assert_close(got, expected_rows(logits, labels, **rows)[:2], 2e-5)


def test_a_temperature_keeps_huge_and_infinite_losses():
    logits, options = F32([[0, -1e30], [0, -np.inf]]), {"temperature": 2.0, "reduction": "none"}
    want = np.array([0.25e30, np.inf])
    assert_close(cross_entropy(logits, np.full((2, 2), 0.5, F32), **options), want)
    assert_close(cross_entropy(logits, [1, 1], **options), 2 * want)


def test_a_row_of_weight_zero_may_have_a_bad_temperature():
    logits, labels = random_batch((3, 5), F32)
    weights, temperature = F32([1, 1, 0]), F32([2, 1, -1])
    want = expected_rows(logits, labels, token_weights=weights, temperature=temperature)

    def loss(logits, weights, temperature=temperature):
        given = {"token_weights": weights, "temperature": temperature}
        return cross_entropy(logits, labels, reduction="sum", **given)

    assert_close(loss(logits, weights), want.losses.sum())
    assert_close(jax.jit(jax.grad(loss, (0, 1)))(logits, weights), (want.gradient, want.losses))
    assert np.isnan(jax.jit(loss)(logits, np.ones(3, F32), temperature))


@sweep(
    implementation=IMPLEMENTATIONS,
    several=[False, True],
    quick={"implementation": "xla", "several": True},
    slow=["implementation", "several"],
)
def test_log_probs_ignore_any_label(implementation, several):
    (hidden, weight, _), labels = head_of(11)
    labels = np.stack([labels, np.where(labels == 0, IGNORED, labels)], -1) if several else labels
    logits = np.float64(hidden) @ weight.T
    want = expected_tokens(logits, labels, **SHARED).log_probs
    assert_close(log_probs(F32(logits), labels, **SHARED), want, 2e-5)
    assert_close(linear_log_probs(hidden, weight, labels, **SHARED), want, 2e-5)
    total = linear_token_loss(lambda x: x.log_prob.sum(), hidden, weight, labels, **SHARED)
    assert_close(total, want.sum(), 2e-5)


def test_with_no_ignored_label_every_negative_one_is_out_of_range():
    with pytest.raises(ValueError, match="log_probs: labels holds -100"):
        log_probs(np.zeros((1, 4)), [-100], ignore_index=None)
