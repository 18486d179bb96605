"""Distillation on four devices: the single-device values, with a split vocabulary kept split."""

import functools

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_ops import distillation_loss, linear_distillation_loss
from tests.support.closeness import assert_close, within
from tests.support.distillation import (
    every_option,
    expected_distillation,
    expected_distillation_of_heads,
    random_heads,
    random_logits,
)
from tests.support.tiers import sweep

pytestmark = pytest.mark.usefixtures("unoptimised")
CLOSE = within(1e-5, 1e-5, equal_nan=False)
OPTIONS = every_option((2, 4), 16)
LOGITS = random_logits((2, 4, 16))
for logits in LOGITS:
    logits[0, 3, 8:] = -np.inf  # All that one device has of this row.


def of_heads(student, teacher, **options):
    biases = {"bias": student[2], "teacher_bias": teacher[2]}
    return linear_distillation_loss(*student[:2], *teacher[:2], chunk_size=2, **biases, **options)


# The loss, both models' operands, the sharding of either's, and the expected values.
SOURCES = {
    "logits": (distillation_loss, LOGITS, P("data", None, "model"), expected_distillation),
    "heads": (
        of_heads,
        random_heads((2, 4), 16),
        (P("data"), P("model"), P("model")),
        expected_distillation_of_heads,
    ),
}


def cpu_mesh(axis_type):
    return Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"), (axis_type,) * 2)


@sweep(
    name=["xla", "reference"],
    axis_type={"explicit": AxisType.Explicit, "automatic": AxisType.Auto},
    source=SOURCES,
    beta=[0.0, 0.3, 1.0],
    reduction=["mean", "none"],
    slow="axis_type",
)
def test_explicit_and_automatic_axes(name, axis_type, source, beta, reduction):
    (function, operands, specs, expected), mesh = source, cpu_mesh(axis_type)
    options = OPTIONS | {"beta": beta, "reduction": reduction}
    by_row = {key: options.pop(key) for key in ("mask", "temperature", "labels")}

    def total(student, teacher, by_row):
        return function(student, teacher, implementation=name, **options, **by_row).sum()

    with jax.set_mesh(mesh):
        shardings = jax.tree.map(functools.partial(NamedSharding, mesh), (specs, specs, P("data")))
        arguments = jax.device_put((*operands, by_row), shardings)
        program = jax.jit(jax.value_and_grad(total)).lower(*arguments).compile()
        got = program(*arguments)
    losses, gradients = expected(*operands, **options, **by_row)
    assert_close(got, (losses.sum(), gradients), CLOSE)
    assert name == "reference" or "all-gather" not in program.as_text()


@sweep(
    name=["xla", "reference", "interpret"],
    source=SOURCES,
    beta=[0.0, 0.3, 1.0],
    check_vma=[True, False],
    quick={"name": "xla", "source": "logits", "beta": 0.3, "check_vma": True},
)
def test_inside_shard_map(name, source, beta, check_vma):
    function, operands, specs, expected = source
    options = OPTIONS | {"beta": beta, "reduction": "sum"}
    by_row = {key: options.pop(key) for key in ("mask", "temperature", "labels", "label_weight")}

    def local(student, teacher, by_row):
        chosen = options | by_row | {"vocab_axis_name": "model", "implementation": name}
        return lax.psum(function(student, teacher, **chosen), "data")

    total = jax.shard_map(
        local,
        mesh=cpu_mesh(AxisType.Auto),
        in_specs=(specs, specs, P("data")),
        out_specs=P(),
        check_vma=check_vma,
    )
    got = jax.jit(jax.value_and_grad(total))(*operands, by_row)
    assert_close(got, expected(*operands, **options, **by_row), CLOSE)
