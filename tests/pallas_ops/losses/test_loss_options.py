"""The arguments that the losses share: reductions, windows, labels of any type, and bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import cross_entropy, cross_entropy_and_grad, linear_cross_entropy
from tests.support.closeness import assert_close, one_rounding
from tests.support.losses import expected_rows, random_batch
from tests.support.tiers import slow

pytestmark = pytest.mark.usefixtures("unoptimised")
close = functools.partial(assert_close, tolerance=one_rounding())
LOGITS, LABELS = random_batch((2, 6, 5), np.float32)


def through_identity_head(logits, labels, **options):
    return linear_cross_entropy(logits, np.eye(logits.shape[-1], dtype="f"), labels, **options)


both_losses = pytest.mark.parametrize("loss", [cross_entropy, through_identity_head])


@both_losses
def test_reductions_and_denominator(loss):
    want = expected_rows(LOGITS, LABELS)
    close(loss(LOGITS, LABELS, reduction="none"), want.losses)
    close(loss(LOGITS, LABELS, reduction="sum"), want.losses.sum())
    close(loss(LOGITS, LABELS), want.losses.sum() / 11)

    mean = jax.jit(jax.value_and_grad(lambda x, d: loss(x, LABELS, denominator=d), (0, 1)))
    value, (gradient, by_denominator) = mean(LOGITS, 40.0)
    close(value, want.losses.sum() / 40)
    close(gradient, want.gradient / 40)
    close(by_denominator, -want.losses.sum() / 1600)
    assert not any(np.any(x) for x in jax.tree.leaves(mean(LOGITS, 0.0)))


@both_losses
def test_a_new_window_compiles_nothing(loss):
    @jax.jit
    def windowed(start, end):
        return loss(LOGITS, LABELS, loss_start=start, loss_end=end, reduction="none")

    for start, end in ([0, 2], 6), ([3, 5], 99), ([4, 1], 3), ([0, 0], 0):
        want = expected_rows(LOGITS, LABELS, loss_start=start, loss_end=end)
        close(windowed(np.array(start), end), want.losses)
    assert windowed._cache_size() == 1


@both_losses
@pytest.mark.parametrize(
    "bad", [{"loss_start": [0, -1]}, slow({"loss_end": [6, -1]}), {"token_weights": [[1], [-1]]}]
)
def test_a_traced_bad_value_makes_its_rows_nan(loss, bad):
    labels = np.maximum(LABELS, 0)  # The weights then add up to 0.
    step = jax.jit(jax.value_and_grad(lambda x, options: loss(x, labels, **options)))
    value, gradient = step(LOGITS, {name: np.array(x) for name, x in bad.items()})
    assert np.isnan(value) and np.isnan(gradient[1]).all() and np.isfinite(gradient[0]).all()


@both_losses
def test_signed_weights_need_a_sum_or_a_denominator(loss):
    weights = {"token_weights": [[1.0], [-1.0]], "class_weights": [1, -2, 1, 1, 1.0]}
    want = expected_rows(LOGITS, LABELS, **weights).losses.sum()
    close(loss(LOGITS, LABELS, reduction="sum", **weights), want)
    close(loss(LOGITS, LABELS, denominator=4, **weights), want / 4)
    with pytest.raises(ValueError, match="token_weights holds -1"):  # Though the labels are traced.
        jax.jit(functools.partial(loss, **weights))(LOGITS, LABELS)


def test_a_dropped_row_may_have_a_negative_weight():
    weights = np.where(LABELS < 0, -100.0, 1)
    for loss in cross_entropy, jax.jit(cross_entropy):
        close(loss(LOGITS, LABELS, token_weights=weights), cross_entropy(LOGITS, LABELS))


def test_a_window_of_pairs_needs_both_axes():
    logits, labels = random_batch((2, 2, 3, 5), np.float32)
    with pytest.raises(ValueError, match=r"loss_start has shape \(2,\).* needs \(2, 2\)"):
        cross_entropy(logits, labels, loss_start=[1, 2])


def test_a_window_beyond_int32_is_not_wrapped():
    assert cross_entropy(LOGITS, LABELS, loss_end=2**32 + 1) == cross_entropy(LOGITS, LABELS)
    assert cross_entropy(LOGITS, LABELS, loss_start=2**32 + 1) == 0


@pytest.mark.parametrize("transform", [lambda f: f, slow(jax.jit)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int64])
def test_labels_are_compared_by_value(transform, dtype):
    logits, labels = random_batch((3, 300), np.float32)[0], np.array([156, 0, 255], dtype)
    rows_of = functools.partial(cross_entropy, reduction="none", implementation="reference")
    for ignore_index in -100, 255, 2**32, None:  # As a uint8, -100 is 156.
        options = {"ignore_index": ignore_index}
        rows = transform(lambda y, o=options: rows_of(logits, y, **o))
        close(rows(labels), expected_rows(logits, labels, **options).losses)


@both_losses
@pytest.mark.parametrize("label", [5, -1, 2**32 + 1])
def test_a_concrete_label_out_of_range_is_an_error(loss, label):
    labels = np.array([0, label])
    with pytest.raises(ValueError, match=rf"labels holds {label} at \(1,\).*\[0, 5\)"):
        jax.jit(lambda logits: loss(logits, labels))(LOGITS[0, :2])
    assert np.isfinite(loss(LOGITS[0, :2], labels, loss_end=1))
    assert np.isfinite(loss(LOGITS[0, :2], labels, token_weights=[1, 0]))
    weighted = jax.jit(lambda end: loss(LOGITS[0, :2], labels, loss_start=1, loss_end=end))
    assert np.isnan(weighted(2))


@both_losses
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"labels": LABELS[:, 1:]},
            ValueError,
            r"labels has shape \(2, 5\), but .* needs \(2, 6\)",
        ),
        ({"labels": LABELS / 2}, TypeError, "labels has dtype float64"),
        ({"labels": None}, TypeError, "labels must be an array of numbers"),
        ({"logits": np.ones((2, 6, 5), int)}, TypeError, "has dtype int64"),
        ({"logits": np.ones((2, 6, 0))}, ValueError, "there are 0 classes"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ({"reduction": "sum", "denominator": 2}, ValueError, "denominator needs reduction"),
        ({"denominator": [1, 2]}, ValueError, "denominator must be a real scalar"),
        ({"mask": np.ones(6)}, ValueError, r"mask has shape \(6,\).*size 1"),
        ({"temperature": 0}, ValueError, "temperature holds 0"),
        ({"temperature": [[1.0], [np.inf]]}, ValueError, "temperature holds inf"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"z_loss": -1}, ValueError, "z_loss is -1"),
        ({"logit_scale": np.nan}, ValueError, "logit_scale is nan"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index is 0.5"),
        ({"loss_end": -1}, ValueError, "loss_end is -1"),
        ({"loss_end": np.int64(-1)}, ValueError, "loss_end is -1"),
        ({"loss_start": -1}, ValueError, "loss_start is -1"),
        ({"loss_start": jnp.array([2, -3])}, ValueError, "loss_start holds -3"),
        ({"token_weights": [[1], [-1]]}, ValueError, "token_weights holds -1, but a mean"),
        ({"class_weights": [1, 1, -0.5, 1, 1]}, ValueError, "class_weights holds -0.5"),
        ({"token_weights": np.ones(6)}, ValueError, r"token_weights has shape \(6,\).*size 1"),
        ({"loss_start": 1.0}, TypeError, "loss_start has dtype float64"),
        ({"loss_end": [1, 2, 3]}, ValueError, r"loss_end has shape \(3,\).* needs \(2,\)"),
        ({"token_weights": np.ones(2)}, ValueError, r"token_weights has shape \(2,\)"),
        ({"class_weights": np.ones(4)}, ValueError, r"class_weights has shape \(4,\)"),
        ({"vocab_axis_name": "model"}, ValueError, "no enclosing shard_map"),
        ({"implementation": "triton"}, ValueError, "implementation is 'triton'"),
    ],
)
def test_bad_input_names_its_cause(loss, options, error, message):
    with pytest.raises(error, match=f"cross_entropy: .*{message}"):
        loss(**{"logits": LOGITS, "labels": LABELS} | options)


def test_bad_input_to_the_single_pass():
    with pytest.raises(ValueError, match="cross_entropy_and_grad: scale must be a real scalar"):
        cross_entropy_and_grad(LOGITS, LABELS, scale=jnp.ones(2))
    with pytest.raises(TypeError, match="unexpected keyword argument 'reduction'"):
        cross_entropy_and_grad(LOGITS, LABELS, reduction="sum")
    with pytest.raises(TypeError, match="z_loss must be a constant, but is traced"):
        jax.jit(cross_entropy_and_grad)(LOGITS, LABELS, z_loss=0.1)
