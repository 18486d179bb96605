"""`log_probs`, `linear_log_probs` and `linear_token_loss`, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from pallas_ops import linear_log_probs, linear_token_loss, log_probs
from pallas_ops.core.dispatch import IMPLEMENTATIONS
from tests import support
from tests.support.closeness import assert_close, one_rounding
from tests.support.cost_model import costs
from tests.support.losses import random_batch, random_head
from tests.support.tiers import full, implementations, slow, sweep
from tests.support.tokens import expected_tokens

BF16, F32 = jnp.bfloat16, np.float32
ROWS = (4, 3)
RNG = np.random.default_rng(3)
MASK = np.arange(12).reshape(ROWS) != 7
TEMPERATURE, ADVANTAGES, D_ENTROPY = RNG.uniform(0.5, 2, (3, *ROWS)).astype(F32)
CLOSE = one_rounding(floor=1e-5)


def with_labels(labels, count):
    """`count` labels a row, with a repeat and one that is ignored; or `labels`, for None."""
    if count is None:
        return labels
    several = np.stack([labels, labels, np.maximum(labels, 0) // 2][:count], axis=-1)
    several[0, 1], several[1, 1, -1] = -100, -100
    return several


def head_gradients(head, d_logits):
    hidden, weight, _ = (np.asarray(x, np.float64) for x in head)
    flat = d_logits.reshape(-1, len(weight))
    return d_logits @ weight, flat.T @ hidden.reshape(len(flat), -1), flat.sum(axis=0)


def logits_of(head):
    hidden, weight, bias = (np.asarray(x, np.float64) for x in head)
    return hidden @ weight.T + bias


@sweep(
    implementation=IMPLEMENTATIONS,
    vocab=[70, 2311],
    count=[None, 3],
    dtype=[F32, BF16],
    softcap=[None, 9.0],
    quick=["count", {"implementation": "xla", "dtype": BF16, "softcap": None, "count": 3}],
    slow="implementation vocab",
)
def test_values_and_gradients(implementation, vocab, count, dtype, softcap):
    logits, labels = random_batch((*ROWS, vocab), dtype)
    labels = with_labels(labels, count)
    logits[..., np.setdiff1d(range(vocab), labels)[::5]] = -np.inf
    logits[~MASK] = np.nan
    cotangents = np.random.default_rng(0).normal(size=labels.shape).astype(F32), D_ENTROPY
    options = {"mask": MASK, "softcap": softcap}

    @jax.jit
    def run(logits, labels, temperature):
        function = functools.partial(log_probs, labels=labels, return_entropy=True, **options)
        values, pull_back = jax.vjp(lambda x, t: function(x, temperature=t), logits, temperature)
        return values, pull_back(cotangents)

    want = expected_tokens(logits, labels, temperature=TEMPERATURE, **options)
    values, gradients = run(logits, labels, np.where(MASK, TEMPERATURE, np.nan))
    assert [x.dtype for x in (*values, gradients[0])] == [F32, F32, dtype]
    assert_close((values, gradients), (want[:2], want.pull_back(*cotangents)), CLOSE)


@implementations("xla", "reference", slow("mosaic_gpu"), full("interpret"))
@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_an_absent_class_adds_no_entropy(implementation, temperature):
    def entropy(logits):
        return 8 * log_probs(logits, 0, temperature=temperature, return_entropy=True)[1]

    value, gradient = jax.value_and_grad(entropy)(F32([1, 1, -np.inf, 1]))
    assert_close((value, gradient), (8 * np.log(3), np.zeros(4)))


@pytest.mark.slow
def test_an_absent_label_spoils_no_gradient():
    def first(logits, temperature):
        return log_probs(logits, np.array([0, 1]), temperature=temperature)

    values, pull_back = jax.vjp(first, F32([1, -np.inf, 0]), F32(2))
    want = expected_tokens([1, -np.inf, 0], 0, temperature=2)
    assert_close(values, np.array([want.log_probs, -np.inf]))
    assert_close(pull_back(F32([1, 0])), want.pull_back(1))


def test_a_confident_label_among_several_keeps_its_gradient_in_bfloat16():
    gradient = jax.grad(lambda x: log_probs(x, np.array([1, 0]))[0])(np.array([0, 10], BF16))
    np.testing.assert_allclose(F32(gradient), [-4.54e-5, 4.54e-5], rtol=0.01)


def test_traced_values_out_of_range_give_nan_in_their_own_row():
    logits = np.zeros((3, 5), F32)
    run = jax.jit(lambda labels, t: log_probs(logits, labels, temperature=t))
    assert_close(run(np.array([5, 0, 0]), F32([1, -1, 1])), np.array([np.nan, np.nan, -np.log(5)]))
    assert np.isnan(run(np.zeros(3, int), F32([1, np.inf, 0]))).tolist() == [False, True, True]


@sweep(
    implementation=IMPLEMENTATIONS,
    count=[None, 3],
    entropy=[False, True],
    frozen=[False, True],
    quick={"implementation": "xla", "count": None, "entropy": False},
    slow="implementation",
)
@pytest.mark.usefixtures("unoptimised")
def test_of_a_head(implementation, count, entropy, frozen):
    head, labels = random_head(ROWS, vocab=41)
    labels = with_labels(labels, count)
    cotangents = np.random.default_rng(0).normal(size=labels.shape).astype(F32), D_ENTROPY

    def total(hidden, weight, bias, temperature):
        options = {"mask": MASK, "temperature": temperature, "return_entropy": entropy}
        values = linear_log_probs(hidden, weight, labels, bias=bias, chunk_size=5, **options)
        pairs = zip(jax.tree.leaves(values), cotangents, strict=False)
        return sum((x * d).sum() for x, d in pairs), values

    wanted = (0, 3) if frozen else (0, 1, 2, 3)
    gradients, values = jax.jit(jax.grad(total, wanted, has_aux=True))(*head, F32(0.7))
    want = expected_tokens(logits_of(head), labels, mask=MASK, temperature=F32(0.7))
    d_logits, d_temperature = want.pull_back(*cotangents[: 1 + entropy])
    all_gradients = *head_gradients(head, d_logits), d_temperature
    assert_close(values, want[: 1 + entropy], CLOSE)
    assert_close(gradients, [all_gradients[i] for i in wanted], 1e-4)


def test_a_bfloat16_head_holds_its_logits_in_float32():
    head, labels = random_head(ROWS, vocab=41, features=64)
    hidden, weight, _ = (x.astype(BF16) for x in head)
    want = expected_tokens(logits_of((hidden, weight, 0)), labels)
    assert_close(linear_log_probs(hidden, weight, labels), want.log_probs, CLOSE)


def token_loss(head, advantages, bonus, temperature, labels, **options):
    def objective(token, extra):
        ratio = jnp.exp(token.log_prob).sum()
        return extra["advantage"] * ratio + bonus * token.entropy + token.lse / extra["by"], ratio

    extra = {"advantage": advantages, "by": np.where(MASK, 4, 0).astype(advantages.dtype)}
    if "vocab_axis_name" in options:
        extra["by"] = 4.0
    options = {"mask": MASK, "temperature": temperature, "softcap": 9.0, "chunk_size": 5} | options
    return linear_token_loss(
        objective, *head[:2], labels, extra, bias=head[2], has_aux=True, **options
    )


def expected_token_loss(head, labels, scale=1):
    want = expected_tokens(logits_of(head), labels, mask=MASK, temperature=TEMPERATURE, softcap=9.0)
    kept = (labels.reshape(*ROWS, -1) != -100).any(axis=-1) & MASK
    each = np.exp(want.log_probs).reshape(*ROWS, -1) * kept[..., None]
    ratio = each.sum(axis=-1)
    total = (ADVANTAGES * ratio + 0.3 * want.entropy + want.lse / 4).sum()
    d_log_probs = (ADVANTAGES[..., None] * each).reshape(labels.shape)
    d_logits, d_temperature = want.pull_back(d_log_probs, 0.3, 1 / 4)
    gradients = head_gradients(head, d_logits), ratio, want.entropy.sum(), d_temperature
    return (scale * total, ratio), jax.tree.map(lambda x: scale * x, gradients)


@sweep(
    implementation=IMPLEMENTATIONS,
    count=[None, 3],
    quick={"implementation": "xla", "count": None},
    slow="count",
)
@pytest.mark.usefixtures("unoptimised")
def test_an_objective_and_all_that_it_depends_on(implementation, count):
    head, labels = random_head(ROWS, vocab=41)
    labels = with_labels(labels, count)

    def scaled(*arguments):
        total, aux = token_loss(*arguments, labels)
        return 3 * total, aux

    step = jax.jit(jax.value_and_grad(scaled, (0, 1, 2, 3), has_aux=True))
    got = step(head, np.where(MASK, ADVANTAGES, np.nan), F32(0.3), TEMPERATURE)
    assert_close(got, expected_token_loss(head, labels, 3), 1e-4)


def test_loss_scaling_rescues_a_small_objective_in_float16():
    (hidden, weight, _), labels = random_head((5,), vocab=11)
    hidden, weight = hidden.astype(np.float16), weight.astype(np.float16)

    def scaled(hidden):
        return 2.0**30 * linear_token_loss(lambda x: x.log_prob * 2.0**-30, hidden, weight, labels)

    d_logits, _ = expected_tokens(logits_of((hidden, weight, 0)), labels).pull_back(1)
    assert_close(jax.grad(scaled)(hidden), d_logits @ weight, 0.02)


@implementations("xla", full("reference"), full("interpret"))
@pytest.mark.parametrize("count", [slow(None), full(2)])
@pytest.mark.usefixtures("unoptimised")
def test_second_derivatives(x64, implementation, count):
    head, labels = random_head(ROWS, vocab=5, features=3)
    head, labels = tuple(map(np.float64, head)), with_labels(labels, count)
    modes = ["fwd", "rev"] if implementation == "reference" else ["rev"]

    @jax.jit
    def all_three(head, advantages, bonus, temperature):
        options = {"temperature": temperature, "return_entropy": True, "mask": MASK}
        logits = (
            (head[0] @ head[1].T)
            .at[..., -1]
            .add(np.where(labels.reshape(*ROWS, -1).max(-1) < 4, -np.inf, 0))
        )
        return (
            log_probs(logits, labels, **options),
            linear_log_probs(*head[:2], labels, chunk_size=5, **options),
            token_loss(head, advantages, bonus, temperature, labels)[0],
        )

    arguments = head, np.float64(ADVANTAGES), np.float64(0.3), np.float64(TEMPERATURE)
    check_grads(all_three, arguments, order=2, modes=modes)


@pytest.mark.parametrize(
    ("axes", "count"),
    [slow("explicit", 3), slow("automatic", None), full("mixed", 3), slow("manual", 3)],
)
@pytest.mark.usefixtures("unoptimised")
def test_a_split_vocabulary(axes, count):
    kinds = {"explicit": [AxisType.Explicit] * 2, "mixed": [AxisType.Explicit, AxisType.Auto]}
    devices = np.reshape(jax.devices("cpu"), (2, 2))
    mesh = Mesh(devices, ("data", "model"), axis_types=tuple(kinds.get(axes, [AxisType.Auto] * 2)))
    head, labels = random_head(ROWS, vocab=40)
    labels, rows = with_labels(labels, count), P("data")
    specs = (rows, P("model"), P("model")), rows, P(), rows, rows, rows
    options = {"vocab_axis_name": "model"} if axes == "manual" else {}

    def loss(*arguments):
        total, aux = token_loss(*arguments[:-1], mask=arguments[-1], **options)
        return jax.lax.psum(total, "data") if options else total, aux

    def entropy(head, labels):
        return linear_log_probs(*head[:2], labels, bias=head[2], return_entropy=True, **options)[1]

    if options:
        loss = jax.shard_map(loss, in_specs=specs, out_specs=(P(), rows))
        entropy = jax.shard_map(entropy, in_specs=(specs[0], rows), out_specs=rows)
    with jax.set_mesh(mesh):
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        placed = jax.device_put((head, ADVANTAGES, F32(0.3), TEMPERATURE, labels, MASK), shardings)
        got = jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3), has_aux=True))(*placed)
        of_entropy = jax.jit(jax.grad(lambda *xs: entropy(*xs).sum()))(placed[0], placed[4])
    assert_close(got, expected_token_loss(head, labels), 1e-4)
    d_logits, _ = expected_tokens(logits_of(head), labels).pull_back(0, 1)
    assert_close(of_entropy, head_gradients(head, d_logits), 1e-4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": np.zeros((3, 2), int)}, ValueError, r"labels has shape \(3, 2\)"),
        ({"labels": np.full((2, 2), 5)}, ValueError, r"labels holds 5 at \(0, 0\)"),
        ({"labels": np.zeros((2, 2))}, TypeError, "labels has dtype float64"),
        ({"mask": np.ones(2)}, ValueError, r"mask has shape \(2,\)"),
        ({"temperature": 0}, ValueError, "temperature holds 0"),
        ({"temperature": np.ones((3, 1))}, ValueError, r"temperature has shape \(3, 1\)"),
        ({"softcap": -1}, ValueError, "softcap is -1"),
        ({"extra": np.ones(2)}, ValueError, r"extras\[0\] has shape \(2,\)"),
        ({"extra": "high"}, TypeError, r"extras\[0\] must be an array"),
        ({"objective": None}, TypeError, "objective must be a function"),
        ({"objective": lambda x, _: x.lse * np.ones((2, 2), F32)}, TypeError, "one real scalar"),
        ({"objective": lambda x, _: (x.lse, x.lse)}, TypeError, "has_aux=True"),
        ({"has_aux": True}, TypeError, r"must return \(loss, aux\)"),
    ],
)
def test_bad_input_names_its_cause(change, error, message):
    positional = {
        "objective": lambda token, extra: token.log_prob * extra,
        "hidden": np.ones((2, 2, 4), F32),
        "weight": np.ones((5, 4), F32),
        "labels": np.zeros((2, 2), int),
        "extra": 1.0,
    }
    keywords = positional | change
    arguments = [keywords.pop(name) for name in positional]
    with pytest.raises(error, match=f"linear_token_loss: .*{message}"):
        linear_token_loss(*arguments, **keywords)


def with_entropy(hidden, weight, labels):
    chosen, entropy = linear_log_probs(hidden, weight, labels, return_entropy=True)
    return jnp.square(chosen + entropy).sum()


def with_objective(*operands):
    return linear_token_loss(lambda x: jnp.exp(x.log_prob) + x.entropy, *operands)


@pytest.mark.parametrize("tokens", [slow(16384), full(65536)])
@pytest.mark.parametrize(
    ("loss", "limit", "products"), [full(with_entropy, 0.8e9, 4), (with_objective, 2.7e9, 3)]
)
def test_costs_on_an_h100(tokens, loss, limit, products):
    shapes = ((tokens, 4096), BF16), ((128256, 4096), BF16), ((tokens,), np.int32)
    types = [jax.ShapeDtypeStruct(*x) for x in shapes]
    program = support.compile_for_gpu(jax.value_and_grad(loss, (0, 1)), *types)
    # Further tokens may add four copies of their `hidden`.
    assert program.memory.temp_size_in_bytes <= limit + 4 * (tokens - 16384) * 4096 * 2
    for kept in tokens, tokens // 2:
        assert costs(program, kept).flops == products * 2 * kept * 4096 * 128256
    assert not any(kernel.spill_bytes for kernel in program.kernels)
