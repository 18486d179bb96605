"""The gradients that come through a loss's statistics, aux and weights, against NumPy's slopes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_ops import cross_entropy, linear_cross_entropy, linear_token_loss
from pallas_ops.core.dispatch import IMPLEMENTATIONS
from tests import support
from tests.support.closeness import assert_close
from tests.support.cost_model import costs
from tests.support.losses import expected_rows, random_batch, random_head
from tests.support.tiers import full, implementations, slow, sweep
from tests.support.tokens import expected_tokens

pytestmark = pytest.mark.usefixtures("unoptimised")
F32, F64 = np.float32, np.float64
ROWS = (4, 3)
RNG = np.random.default_rng(5)
WEIGHTS, D_LOSS, D_LSE, D_ENTROPY = RNG.uniform(0.5, 2, (4, *ROWS)).astype(F32)
WEIGHTS[2, 1] = 0
MASK = np.arange(12).reshape(ROWS) > 6  # Half of a batch has no kept row.


def assert_slopes(gradients, function, *operands):
    """Compares each array's gradient with a central difference in a random direction."""
    leaves, tree = jax.tree.flatten(jax.tree.map(F64, operands))
    for i, gradient in enumerate(jax.tree.leaves(gradients)):
        step = 1e-6 * np.random.default_rng(i).normal(size=leaves[i].shape)
        ends = [[*leaves[:i], leaves[i] + x, *leaves[i + 1 :]] for x in (step, -step)]
        after, before = (function(*tree.unflatten(x)) for x in ends)
        got = 1e6 * (F64(gradient) * step).sum()
        assert_close(got, 1e6 * (after - before) / 2, 2e-4, what=f"the slope of operand {i}")


def logits_of(head):
    return head[0] @ head[1].T + head[2][None, None]


def of_logits(head, labels, **options):
    return cross_entropy(logits_of(head), labels, **options)


def of_head(head, labels, **options):
    return linear_cross_entropy(*head[:2], labels, bias=head[2], chunk_size=5, **options)


def reduced(rows, reduction):
    if reduction == "none":
        return (rows.losses * D_LOSS).sum()
    return rows.losses.sum() / (rows.denominator if reduction == "mean" else 1)


@sweep(
    implementation=IMPLEMENTATIONS,
    loss=[of_logits, of_head],
    vocab=[11, 2101],
    options={"plain": {}, "options": {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 9.0}},
    quick={"implementation": "xla", "loss": of_head, "vocab": 11, "options": "options"},
    slow=[
        "implementation",
        {"implementation": "mosaic_gpu", "loss": of_logits, "options": "options"},
    ],
)
def test_stats_have_gradients(implementation, loss, vocab, options):
    head, labels = random_head(ROWS, vocab)

    def total(head):
        value, stats = loss(head, labels, return_stats=True, **options)
        return value + (D_LSE * stats.lse + D_ENTROPY * stats.entropy).sum()

    def want(head):
        rows = expected_rows(logits_of(head), labels, **options)
        return reduced(rows, "mean") + (D_LSE * rows.lse + D_ENTROPY * rows.entropy).sum()

    assert_slopes(jax.jit(jax.grad(total))(head), want, head)


@sweep(
    implementation=IMPLEMENTATIONS,
    loss=[of_logits, of_head],
    reduction=["mean", "none"],
    vocab=[11, 2101],
    quick={"implementation": "xla", "loss": of_head, "reduction": "mean", "vocab": 11},
    slow=["implementation", "loss reduction vocab"],
)
def test_the_temperature_has_a_gradient(implementation, loss, reduction, vocab):
    head, labels = random_head(ROWS, vocab)
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 9.0, "mask": WEIGHTS > 0}
    stats = reduction == "none"

    def total(head, temperature):
        given = options | {"temperature": temperature, "reduction": reduction}
        if not stats:
            return loss(head, labels, **given)
        rows, found = loss(head, labels, return_stats=True, **given)
        return (D_LOSS * rows + D_LSE * found.lse + D_ENTROPY * found.entropy).sum()

    def want(head, temperature):
        rows = expected_rows(logits_of(head), labels, temperature=temperature, **options)
        return (
            reduced(rows, reduction) + stats * (D_LSE * rows.lse + D_ENTROPY * rows.entropy).sum()
        )

    # The masked row's temperature is 0.
    assert_slopes(jax.jit(jax.grad(total, (0, 1)))(head, WEIGHTS), want, head, WEIGHTS)


def weighted(loss, labels, reduction, head, token_weights, class_weights, **options):
    options |= {"token_weights": token_weights, "class_weights": class_weights, "z_loss": 0.01}
    value = loss(head, labels, reduction=reduction, **options)
    return (value * D_LOSS).sum() if reduction == "none" else value


def expected_weighted(labels, reduction, head, token_weights, class_weights):
    options = {"token_weights": token_weights, "class_weights": class_weights, "z_loss": 0.01}
    return reduced(expected_rows(logits_of(head), labels, **options), reduction)


@pytest.mark.every_jax
@sweep(
    implementation=IMPLEMENTATIONS,
    loss=[of_logits, of_head],
    reduction=["mean", "sum", "none"],
    quick={"implementation": "xla", "loss": of_head, "reduction": "mean"},
    slow="loss reduction",
)
def test_weights_have_gradients_even_at_zero(implementation, loss, reduction):
    head, labels = random_head(ROWS, vocab=11)
    operands = head, WEIGHTS, np.linspace(0.5, 2, 11, dtype=F32)
    total = functools.partial(weighted, loss, labels, reduction)
    gradients = jax.jit(jax.grad(total, (0, 1, 2)))(*operands)
    assert_slopes(gradients, functools.partial(expected_weighted, labels, reduction), *operands)


@pytest.mark.parametrize("is_head", [False, slow(True)])
def test_a_row_of_weight_zero_spoils_no_gradient(is_head):
    x, labels = random_batch((5, 5), F32)[0], np.array([0, 0, 0, 9, 0])
    weights, bias = F32([2, 0, 0, 0, 0]), F32([0, 0, 0, 0, -np.inf])
    want = expected_rows(x[:2] + bias[None], labels[:2])
    x[2], labels[4] = np.nan, 4  # NaN, a label out of range, and a label on an absent class.

    def total(x, weights):
        options = {"token_weights": weights, "reduction": "sum", "return_stats": True}
        if is_head:
            return linear_cross_entropy(x, np.eye(5, dtype=F32), labels, bias=bias, **options)
        return cross_entropy(x + bias[None], labels, **options)

    (loss, stats), (d_x, d_weights) = jax.jit(jax.value_and_grad(total, (0, 1), True))(x, weights)
    assert_close((loss, d_x[0]), (2 * want.losses[0], 2 * want.gradient[0]))
    assert_close(d_weights, np.array([*want.losses, 0, 0, 0]))
    assert not d_x[1:].any() and not stats.lse[1:].any() and (stats.argmax[1:] == -1).all()


@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.parametrize("loss", [of_logits, of_head])
def test_weights_can_be_learned_through_a_step_from_zero(loss):
    head, labels = random_head(ROWS, vocab=11)
    direction = RNG.normal(size=11).astype(F32)

    def moved(weights):
        gradients = jax.grad(loss)(head, labels, token_weights=weights, reduction="sum")
        return gradients[2] @ direction

    want = expected_rows(logits_of(head), labels).gradient @ direction
    assert_close(jax.jit(jax.grad(moved))(np.zeros(ROWS, F32)), want)


@pytest.mark.slow
def test_the_weights_of_soft_labels_have_gradients():
    logits, soft = random_batch((*ROWS, 5), F32)[0], RNG.dirichlet([1] * 5, ROWS).astype(F32)

    def total(u, w):
        return cross_entropy(logits, soft, token_weights=u, class_weights=w, label_smoothing=0.1)

    def want(u, w):
        surprisal = np.logaddexp.reduce(F64(logits), -1, keepdims=True) - logits
        return (u[..., None] * w * (0.9 * F64(soft) + 0.02) * surprisal).sum() / u.sum()

    operands = WEIGHTS, np.linspace(0.5, 2, 5, dtype=F32)
    assert_slopes(jax.jit(jax.grad(total, (0, 1)))(*operands), want, *operands)


@pytest.mark.parametrize("loss", [of_logits, of_head])
def test_differentiating_smoothed_class_weights_is_an_error(loss):
    head, labels = random_head(ROWS, vocab=11)
    with pytest.raises(TypeError, match="class_weights is being differentiated"):
        jax.grad(lambda w: loss(head, labels, class_weights=w, label_smoothing=0.1))(jnp.ones(11))


LOW, HIGH, REWARDS = np.zeros(ROWS, F32), 1 + WEIGHTS, D_LOSS


def rescaled(head, scale, labels, mask, *extras, **options):
    """An objective that is singular wherever its extras are equal, with an aux that is used."""

    def objective(token, reward, low, high):
        aux = {"bonus": scale * token.entropy, "logged": jnp.sqrt(0 * token.lse)}
        return -scale * token.log_prob * (reward - low) / (high - low), aux

    options |= {"bias": head[2], "mask": mask, "chunk_size": 5, "has_aux": True}
    loss, aux = linear_token_loss(objective, *head[:2], labels, *extras, **options)
    return loss + jnp.square(aux["bonus"]).sum()


def expected_rescaled(labels, head, scale):
    tokens = expected_tokens(logits_of(head), labels, mask=MASK)
    return (np.square(scale * tokens.entropy) - scale * tokens.log_probs * REWARDS / HIGH).sum()


@implementations("xla", slow("reference"), full("interpret"), full("mosaic_gpu"))
def test_aux_and_closed_over_values_have_gradients_whatever_is_dropped(implementation):
    head, labels = random_head(ROWS, vocab=11)
    step = jax.jit(jax.grad(rescaled, (0, 1)))
    gradients = step(head, F32(0.7), labels, MASK, REWARDS, LOW, np.where(MASK, HIGH, np.nan))
    assert_slopes(gradients, functools.partial(expected_rescaled, labels), head, F32(0.7))
    none_kept = step(head, F32(0.7), labels, np.zeros(ROWS, bool), REWARDS, LOW, LOW)
    assert not any(x.any() for x in jax.tree.leaves(none_kept))


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "axes", [slow("explicit"), full("automatic"), slow("manual"), full("unchecked")]
)
def test_on_a_mesh(axes):
    kind = AxisType.Explicit if axes == "explicit" else AxisType.Auto
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"), axis_types=(kind,) * 2)
    (head, labels), rows = random_head(ROWS, vocab=12), P("data")
    options = {"vocab_axis_name": "model"} if axes in ("manual", "unchecked") else {}
    learned = head, F32(0.7), WEIGHTS, np.linspace(0.5, 2, 12, dtype=F32)
    given = labels, MASK, REWARDS, LOW, HIGH
    specs = ((rows, P("model"), P("model")), P(), rows, P()), (rows,) * 5

    def total(learned, given):
        head, scale, *weights = learned
        value = rescaled(head, scale, *given, **options)
        value += weighted(of_head, given[0], "sum", head, *weights, **options)
        value += of_head(head, given[0], return_stats=True, **options)[1].entropy.sum()
        return lax.psum(value, "data") if options else value

    def want(head, scale, *weights):
        value = expected_rescaled(labels, head, scale)
        value += expected_weighted(labels, "sum", head, *weights)
        return value + expected_rows(logits_of(head), labels).entropy.sum()

    if options:
        total = jax.shard_map(total, in_specs=specs, out_specs=P(), check_vma=axes == "manual")
    with jax.set_mesh(mesh):
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        gradients = jax.jit(jax.grad(total))(*jax.device_put((learned, given), shardings))
    assert_slopes(gradients, want, *learned)


def with_stats(*operands):
    return linear_cross_entropy(*operands, return_stats=True)


def with_aux(*operands):
    return linear_token_loss(lambda x: (x.log_prob, x.entropy), *operands, has_aux=True)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [with_stats, with_aux])
def test_results_that_are_only_logged_cost_no_product(loss):
    shapes = ((256, 512), "bfloat16"), ((4096, 512), "bfloat16"), ((256,), "int32")
    step = jax.value_and_grad(loss, (0, 1), has_aux=True)
    program = support.compile_for_gpu(step, *(jax.ShapeDtypeStruct(*x) for x in shapes))
    assert costs(program, 256).flops == 3 * 2 * 256 * 512 * 4096
    assert not any(kernel.spill_bytes for kernel in program.kernels)
