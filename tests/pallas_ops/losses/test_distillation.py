"""The values and derivatives of the distillation losses, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from pallas_ops import distillation_loss, linear_distillation_loss
from tests.support.closeness import assert_close, one_rounding, within
from tests.support.distillation import (
    every_option,
    expected_distillation,
    expected_distillation_of_heads,
    random_heads,
    random_logits,
)
from tests.support.tiers import full, implementations, slow, sweep

BF16 = jnp.bfloat16
BETAS = [0.0, 0.3, 1.0]
CLOSE = within(1e-5, 1e-5, equal_nan=False)


def of_heads(student, teacher, **options):
    biases = {"bias": student[2], "teacher_bias": teacher[2]}
    return linear_distillation_loss(*student[:2], *teacher[:2], **biases, **options)


def loss_and_gradient(function, student, teacher, **options):
    """The gradient is that of the loss's sum."""

    def total(student, teacher):
        loss = function(student, teacher, **options)
        return loss.sum(), loss

    gradient, loss = jax.jit(jax.grad(total, has_aux=True))(student, teacher)
    return jax.block_until_ready((loss, gradient))


def check(student, teacher, floor=3e-6, **options):
    got = loss_and_gradient(distillation_loss, student, teacher, reduction="none", **options)
    want = expected_distillation(student, teacher, reduction="none", **options)
    assert (got[0].dtype, got[1].dtype) == (np.promote_types(student.dtype, "f4"), student.dtype)
    assert_close(got, want, one_rounding(floor))
    return got


@sweep(
    implementation=["reference", "xla", "interpret", "mosaic_gpu"],
    beta=BETAS,
    vocab=[11, 2101],
    dtype={"float32": np.float32, "bfloat16": BF16},
    options={"plain": lambda *_: {}, "options": every_option},
    quick={
        "implementation": "mosaic_gpu",
        "beta": 0.3,
        "vocab": 2101,
        "dtype": "bfloat16",
        "options": "options",
    },
    slow="beta",
)
def test_values_and_gradients(implementation, beta, vocab, dtype, options):
    student, teacher = random_logits((2, 2, vocab), dtype)
    options = options((2, 2), vocab)
    if options:  # Nothing in a dropped row counts.
        student[0, 1], teacher[1, 0], options["temperature"][0, 1] = np.nan, np.inf, 1e-30
    check(student, teacher, beta=beta, **options)


@sweep(
    implementation=["xla", "mosaic_gpu"],
    dtypes=["bfloat16 float32", "float32 bfloat16", "float16 float16", "float64 float32"],
    vocab=[24, 1100],
    quick={"implementation": "xla", "dtypes": "bfloat16 float32", "vocab": 24},
)
def test_each_model_has_its_own_dtype(x64, implementation, dtypes, vocab):
    pair = zip(random_logits((2, vocab)), dtypes.split(), strict=True)
    check(*(x.astype(jnp.dtype(dtype)) for x, dtype in pair), beta=0.5, temperature=2.0)


@sweep(
    implementation=["reference", "xla", "interpret", "mosaic_gpu"],
    beta=[0.0, 0.1, 0.7, 1.0],
    softcap=[None, 5.0],
    vocab=[7, 1100],
    quick={"implementation": "xla", "softcap": None, "vocab": 7},
    slow="implementation",
)
def test_a_student_equal_to_its_teacher_gives_exactly_zero(implementation, beta, softcap, vocab):
    logits, _ = random_logits((3, vocab))
    logits[1, 2] = -np.inf
    options = {"beta": beta, "temperature": 0.7, "softcap": softcap, "teacher_softcap": softcap}
    loss, gradient = loss_and_gradient(distillation_loss, logits, logits.copy(), **options)
    assert loss == 0
    # JAX differentiates the reference, in another order.
    assert abs(gradient).max() <= (1e-7 if implementation == "reference" else 0)


@sweep(
    implementation=["reference", "xla", "mosaic_gpu"],
    beta=BETAS,
    softcap=[None, 9.0],
    quick={"implementation": "reference", "softcap": None},
    slow="implementation",
)
def test_absent_and_masked_classes(implementation, beta, softcap):
    """In a kernel, each thread's first tile has no class that is present."""
    student, teacher = random_logits((5, 2101))
    student[0, :1500], teacher[0, :1500] = -np.inf, -np.inf
    student[1, :1500], teacher[1, :1500] = np.finfo(np.float32).min, -1e9
    (student if beta == 1 else teacher)[2, 3:-3] = -np.inf
    student[3, ::2], teacher[4, 1::2] = -np.inf if beta else 0, -np.inf if beta < 1 else 0
    options = {"softcap": softcap, "teacher_softcap": softcap}
    # At this temperature log-ratios reach 60, where float32 has steps of 4e-6.
    check(student, teacher, floor=1e-5, beta=beta, temperature=0.5, **options)


@pytest.mark.slow
@pytest.mark.parametrize("beta", BETAS)
def test_long_rows_on_a_cpu(beta):
    """They are added up in strips. The first row equals its teacher's."""
    (student, teacher), options = random_logits((5, 301), BF16), every_option((5,), 301)
    student[0], student[1], student[3, 9:], teacher[3, 9:] = teacher[0], np.nan, -np.inf, -np.inf
    options["label_weight"][0], options["teacher_softcap"] = 0, options["softcap"]
    loss, gradient = check(student, teacher, beta=beta, **options)
    assert loss[0] == 0 and not gradient[0].any()


@implementations("xla", full("mosaic_gpu"))
@pytest.mark.parametrize("beta", [0.0, full(1.0)])
def test_rows_with_no_finite_loss_show_it(implementation, beta):
    first, second = random_logits((4, 5))
    second[0, 1], first[1, 1], second[2, 1] = -np.inf, np.nan, np.nan
    pair = (first, second) if beta else (second, first)
    losses = jax.jit(lambda t: distillation_loss(*pair, beta=beta, temperature=t, reduction="none"))
    np.testing.assert_array_equal(losses(np.float32([1, 1, 1, -1])), [np.inf, *[np.nan] * 3])


def test_a_traced_label_out_of_range_makes_its_row_nan():
    losses = jax.jit(
        lambda x: distillation_loss(*random_logits((2, 5)), labels=x, reduction="none")
    )
    assert np.isnan(losses(np.array([5, 4]))).tolist() == [True, False]


@sweep(
    implementation=["reference", "xla", "interpret", "mosaic_gpu"],
    beta=BETAS,
    reduction=["mean", "sum", "none"],
    vocab=[11, 1100],
    quick={"implementation": "xla", "beta": 0.3, "reduction": "mean", "vocab": 11},
    slow="reduction",
)
@pytest.mark.usefixtures("unoptimised")
def test_heads(implementation, beta, reduction, vocab):
    heads, options = random_heads((2, 3), vocab), every_option((2, 3), vocab)
    options |= {"beta": beta, "reduction": reduction}
    want = expected_distillation_of_heads(*heads, **options)
    heads[0][0][0, 1], heads[1][0][0, 2] = np.nan, np.nan  # These rows are dropped.
    assert_close(loss_and_gradient(of_heads, *heads, chunk_size=3, **options), want, CLOSE)


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_flax_kernels_and_a_frozen_head():
    (hidden, weight, _), teacher = random_heads((5,), 11)

    def loss(hidden, kernel, teacher_kernel):
        return linear_distillation_loss(
            hidden, kernel.T, teacher[0], teacher_kernel.T, chunk_size=2
        )

    _, want = expected_distillation_of_heads((hidden, weight, 0), (*teacher[:2], 0))
    got = jax.jit(jax.grad(loss, (0, 1)))(hidden, weight.T, teacher[1].T)
    assert_close(got, (want[0], want[1].T), CLOSE)
    assert_close(jax.jit(jax.grad(loss))(hidden, weight.T, teacher[1].T), want[0], CLOSE)


@pytest.mark.slow
def test_a_loss_scale_keeps_float16_gradients_from_underflowing():
    heads, options = random_heads((6,), 11, np.float16), {"denominator": 2.0**24}
    gradients = jax.jit(jax.grad(lambda x: 2.0**24 * of_heads(x, heads[1], **options)))(heads[0])
    assert_close(gradients, expected_distillation_of_heads(*heads, reduction="sum")[1], 1e-2)


@pytest.mark.parametrize(
    ("function", "operands"),
    [(distillation_loss, random_logits((3, 5))), slow(of_heads, random_heads((3,), 5))],
    ids=["logits", "heads"],
)
def test_the_teacher_gets_no_gradient_and_the_denominator_gets_its_own(function, operands):
    def loss(teacher, denominator):
        return function(operands[0], teacher, denominator=denominator)

    value, (d_teacher, slope) = jax.jit(jax.value_and_grad(loss, (0, 1)))(operands[1], 4.0)
    assert value > 0 and not any(x.any() for x in jax.tree.leaves(d_teacher))
    assert_close(slope, -value / 4)


@pytest.mark.parametrize("rows", [3, slow(0)])
def test_no_kept_row_gives_zero(rows):
    heads, mask = random_heads((rows,), 5), np.zeros(rows, bool)
    results = loss_and_gradient(of_heads, *heads, mask=mask, beta=0.5)
    assert not any(x.any() for x in jax.tree.leaves(results))


@sweep(
    implementation=["reference", "xla", "interpret", "mosaic_gpu"],
    beta=BETAS,
    source=["logits", "heads"],
    quick={"implementation": "xla", "beta": 0.3},
)
@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_second_derivatives(x64, implementation, beta, source):
    options = every_option((4,), 5) | {"beta": beta}
    function, (student, teacher) = distillation_loss, random_logits((4, 5), np.float64)
    teacher[3, 2] = -np.inf if beta < 1 else 0
    if source == "heads":
        function = functools.partial(of_heads, chunk_size=2)
        student, teacher = random_heads((4,), 5, np.float64)
    loss = jax.jit(lambda student: function(student, teacher, **options))
    check_grads(loss, (student,), order=2, modes=["rev"])


@pytest.mark.parametrize("beta", [0.3, full(0.0), slow(1.0)])
def test_the_hessian_at_the_teacher_is_the_fisher_information(beta):
    logits = np.float32([1, 0, -np.inf, 2])
    hessian = jax.jit(jax.hessian(lambda x: distillation_loss(x, logits, beta=beta)))(logits)
    p = np.exp(np.float64(logits)) / np.exp(np.float64(logits)).sum()
    assert_close(hessian, (beta * (1 - beta) or 1) * (np.diag(p) - np.outer(p, p)), CLOSE)


@pytest.mark.slow
@implementations("xla", full("mosaic_gpu"))
@pytest.mark.usefixtures("unoptimised")
def test_vmap_scan_and_checkpoint(implementation):
    student, teacher = random_heads((2, 2, 3), 11)
    temperature = np.float32([[0.5, 1], [2, 3]])

    def total(student):
        @jax.checkpoint
        def one(hidden, teacher_hidden, temperature):
            heads = (hidden, *student[1:]), (teacher_hidden, *teacher[1:])
            return of_heads(*heads, temperature=temperature, reduction="sum", beta=0.5)

        operands = student[0], teacher[0], temperature
        return jax.lax.map(lambda xs: jax.vmap(one)(*xs), operands).sum()

    options = {"temperature": temperature[..., None], "reduction": "sum", "beta": 0.5}
    want = expected_distillation_of_heads(student, teacher, **options)
    assert_close(jax.jit(jax.value_and_grad(total))(student), want, CLOSE)


@pytest.mark.parametrize("name", ["temperature", "label_weight"])
def test_differentiating_a_setting_is_an_error_and_not_zero(name):
    def loss(value):
        return distillation_loss(*random_logits((2, 5)), labels=[0, 1], **{name: value})

    with pytest.raises(TypeError, match=f"distillation_loss: {name} is being differentiated"):
        jax.grad(jax.jit(loss))(2.0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"teacher_logits": np.ones((2, 4))}, ValueError, r"teacher_logits has shape \(2, 4\)"),
        ({"teacher_logits": np.ones((2, 5), int)}, TypeError, "teacher_logits has dtype"),
        ({"beta": 1.5}, ValueError, "beta is 1.5"),
        ({"temperature": 0.0}, ValueError, "temperature"),
        ({"temperature": np.ones(5)}, ValueError, "temperature has shape"),
        ({"mask": np.ones(3, bool)}, ValueError, "mask has shape"),
        ({"teacher_softcap": 0}, ValueError, "teacher_softcap is 0"),
        ({"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
        ({"label_weight": 0.5}, ValueError, "label_weight needs labels"),
        ({"labels": [0, 1], "label_weight": np.ones(5)}, ValueError, "label_weight has shape"),
        ({"labels": [0]}, ValueError, r"labels has shape \(1,\)"),
        ({"labels": [0, 5]}, ValueError, "labels holds 5"),
    ],
)
def test_bad_input_names_its_cause(options, error, message):
    arguments = {"logits": np.ones((2, 5)), "teacher_logits": np.ones((2, 5))}
    with pytest.raises(error, match=f"^distillation_loss: {message}"):
        distillation_loss(**arguments | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher_weight": np.ones((6, 3))}, "teacher_weight has 6 classes, but weight has 5"),
        ({"teacher_weight": np.ones((3, 5))}, r"teacher_weight has shape \(3, 5\)"),
        ({"teacher_hidden": np.ones((1, 3))}, r"teacher_hidden has shape \(1, 3\)"),
        ({"teacher_bias": np.ones(3)}, r"teacher_bias has shape \(3,\)"),
    ],
)
def test_a_teacher_that_does_not_fit_is_named(options, message):
    arguments = {"teacher_hidden": np.ones((2, 3)), "teacher_weight": np.ones((5, 3))}
    with pytest.raises(ValueError, match=f"^linear_distillation_loss: {message}"):
        linear_distillation_loss(np.ones((2, 4)), np.ones((5, 4)), **arguments | options)
