"""The losses on four devices: the single-device values, and no all-gather of anything large."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_ops import cross_entropy, cross_entropy_and_grad, linear_cross_entropy
from pallas_ops.skipping import chunks
from tests import support
from tests.support.closeness import assert_close, one_rounding
from tests.support.losses import (
    every_option,
    expected_head,
    expected_rows,
    random_head,
)
from tests.support.tiers import full, slow, sweep

pytestmark = pytest.mark.usefixtures("unoptimised")
close = functools.partial(assert_close, tolerance=one_rounding(5e-6))
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

HEAD, LABELS = random_head((4, 6), vocab=160)
LABELS[1] = -100  # So a shard of rows has none that is kept. The labels fall in every shard.
LOGITS = HEAD[0] @ HEAD[1].T + HEAD[2]
OPTIONS = every_option(LABELS.shape, 160)
BOTH = ("data", "model")
# The mesh axes of the rows and of the vocabulary, on a 2 × 2 mesh.
SPLITS = [
    full(BOTH, None),
    pytest.param("data", "model", marks=pytest.mark.every_jax),
    full(None, BOTH),
    full("data", None),
]


def cpu_mesh(*axis_types):
    return Mesh(np.reshape(jax.devices("cpu"), (2, 2)), BOTH, axis_types=axis_types)


def place(mesh, arrays, specs):
    return jax.device_put(arrays, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def head_loss(head, labels, **options):
    return linear_cross_entropy(head[0], head[1], labels, bias=head[2], chunk_size=4, **options)


def check_typed_or_automatic(mesh, rows, vocab, implementation, features=None):
    options = OPTIONS | {"implementation": implementation}

    @jax.jit
    def run(logits, head, labels):
        with_stats = functools.partial(cross_entropy, return_stats=True, **options)
        return (
            jax.value_and_grad(with_stats, has_aux=True)(logits, labels),
            cross_entropy_and_grad(logits, labels, **options),
            jax.value_and_grad(head_loss)(head, labels, **options),
            jax.grad(lambda head: head_loss(head, labels, reduction="none", **options).sum())(head),
        )

    head = P(rows, None, features and vocab), P(vocab, features and rows), P(vocab)
    specs = P(rows, None, vocab), head, P(rows)
    with jax.set_mesh(mesh):
        results = run(*place(mesh, (LOGITS, HEAD, LABELS), specs))
    ((loss, stats), gradient), single_pass, mean_of_head, rows_of_head = results
    want = expected_rows(LOGITS, LABELS, **OPTIONS)
    close(loss, want.losses.sum() / want.denominator)
    close(gradient, want.gradient / want.denominator)
    close(stats.entropy, want.entropy)
    np.testing.assert_array_equal(stats.argmax, want.argmax)
    close(single_pass, (want.losses, want.gradient))
    close(mean_of_head, expected_head(HEAD, LABELS, **OPTIONS))
    close(rows_of_head, expected_head(HEAD, LABELS, "sum", **OPTIONS)[1])


@pytest.mark.parametrize(("rows", "vocab"), SPLITS)
@pytest.mark.parametrize("axis_type", [slow(EXPLICIT), AUTO])
@pytest.mark.parametrize("name", ["xla", full("reference")])
def test_explicit_and_automatic_axes(name, axis_type, rows, vocab):
    check_typed_or_automatic(cpu_mesh(axis_type, axis_type), rows, vocab, name)


@pytest.mark.parametrize("axis_types", [slow((EXPLICIT, AUTO)), full((AUTO, EXPLICIT))])
@pytest.mark.every_jax
def test_a_mesh_with_both_kinds_of_axis_and_split_features(axis_types):
    check_typed_or_automatic(cpu_mesh(*axis_types), "data", "model", "xla", features=True)


@sweep(
    axes={"automatic": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)},
    weight={
        "tunix": P("model", "data"),
        "fsdp": P("data"),
        "features": P(None, "model"),
        "whole": P(),
    },
    vocab=[20, 21],
    reduction=["mean", "none"],
    flax=[False, True],
    slow="weight",
)
def test_any_layout_of_the_head(axes, weight, vocab, reduction, flax):
    mesh, ((hidden, table, bias), labels) = cpu_mesh(*axes), random_head((4, 6), vocab)
    spec = (*weight, None, None)[:2]
    uneven, spec = spec, spec if vocab % 2 == 0 else (None, spec[1])

    def loss(hidden, stored, labels):
        table = stored.T if flax else stored
        if not mesh.explicit_axes:  # Only the compiler splits an axis that the mesh doesn't divide.
            table = lax.with_sharding_constraint(table, NamedSharding(mesh, P(*uneven)))
        return head_loss((hidden, table, bias), labels, reduction=reduction).sum()

    specs = P("data", None, "model"), P(*spec[:: -1 if flax else 1]), P("data")
    placed = place(mesh, (hidden, table.T if flax else table, labels), specs)
    got = jax.jit(jax.value_and_grad(loss, (0, 1)))(*placed)
    total, (d_hidden, d_table, _) = expected_head((hidden, table, bias), labels, reduction)
    close(got, (total.sum(), (d_hidden, d_table.T if flax else d_table)))


@pytest.mark.parametrize("axis_type", [slow(EXPLICIT), full(AUTO)], ids=str)
def test_the_gradient_that_is_written_over_a_gathered_weight(monkeypatch, axis_type):
    """On a CPU where any skipping pays, so that the devices take chunks of different sizes."""
    monkeypatch.setattr(chunks, "CPU", chunks.CPU._replace(branch_seconds=0))
    mesh, (head, labels) = cpu_mesh(axis_type, axis_type), random_head((2, 300), vocab=22)

    @jax.jit
    @jax.value_and_grad
    def step(head, labels):
        return linear_cross_entropy(*head[:2], labels, bias=head[2])

    specs = (P("data"), P("model", "data"), P("model")), P("data")
    for lengths in (0, 300), (128, 129), (257, 1):
        kept = np.where(np.arange(300) < np.reshape(lengths, (2, 1)), labels, -100)
        placed = place(mesh, (head, kept), specs)
        assert_close(step(*placed), expected_head(head, kept), 1e-4)
    assert "rows_256/while" in step.lower(*placed).compile().as_text()


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "specs",
    [
        (P("data"), P("model"), P()),
        slow((P(), P(), P("model"))),
        slow((P(None, "data"), P("data", "model"), P("model"))),
    ],
    ids=str,
)
@pytest.mark.parametrize("reduction", ["mean", full("none")])
def test_each_gradient_is_split_as_its_own_operand_is(specs, reduction):
    mesh = cpu_mesh(EXPLICIT, EXPLICIT)
    step = jax.jit(jax.grad(lambda *xs: head_loss(*xs, reduction=reduction).sum()))
    with jax.set_mesh(mesh):
        head, labels = place(mesh, (HEAD, LABELS), (specs, P("data")))
        gradients = step(head, labels)
    assert jax.tree.map(jax.typeof, gradients) == jax.tree.map(jax.typeof, head)
    close(gradients, expected_head(HEAD, LABELS, reduction)[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xla", "reference"])
def test_split_labels_with_whole_rows(name):
    mesh = cpu_mesh(EXPLICIT, EXPLICIT)

    def both(logits, head, labels):
        options = {"implementation": name}
        return cross_entropy(logits, labels, **options) + head_loss(head, labels, **options)

    with jax.set_mesh(mesh):
        placed = place(mesh, (LOGITS, HEAD, LABELS), (P(), (P(), P(), P()), P("data")))
        got = jax.jit(jax.grad(both, (0, 1)))(*placed)
    want = expected_rows(LOGITS, LABELS)
    close(got, (want.gradient / want.denominator, expected_head(HEAD, LABELS)[1]))


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO])
def test_a_shard_map_over_the_vocabulary_alone(axis_type):
    mesh, specs = cpu_mesh(axis_type, axis_type), ((P(), P("model"), P("model")), P())
    local = functools.partial(head_loss, vocab_axis_name="model")
    with jax.set_mesh(mesh):
        loss = jax.shard_map(local, in_specs=specs, out_specs=P(), axis_names={"model"})
        placed = place(mesh, (HEAD, LABELS), ((P("data"), *specs[0][1:]), P("data")))
        close(jax.jit(jax.value_and_grad(loss))(*placed), expected_head(HEAD, LABELS))


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO])
def test_soft_labels_over_a_split_vocabulary(axis_type):
    mesh, labels = cpu_mesh(axis_type, axis_type), abs(LABELS)
    soft = np.eye(160, dtype=np.float32)[labels]
    loss = functools.partial(cross_entropy, reduction="sum", **OPTIONS)
    with jax.set_mesh(mesh):
        placed = place(mesh, (LOGITS, soft), (P("data", None, "model"), P("model")))
        got = jax.jit(jax.value_and_grad(loss))(*placed)
    want = expected_rows(LOGITS, labels, **OPTIONS)
    close(got, (want.losses.sum(), want.gradient))


@pytest.mark.slow
def test_executed_kernels_under_explicit_axes():
    with support.executing_ptx():
        check_typed_or_automatic(cpu_mesh(EXPLICIT, EXPLICIT), "data", "model", "mosaic_gpu")


@pytest.mark.parametrize(
    ("name", "rows", "vocab", "check_vma"),
    [
        full("xla", BOTH, None, True),
        ("xla", "data", "model", True),
        slow("xla", "data", "model", False),
        full("interpret", "data", "model", True),
        full("xla", None, BOTH, True),
        full("reference", "data", "model", True),
    ],
)
def test_inside_shard_map(name, rows, vocab, check_vma):
    mesh, weights = cpu_mesh(AUTO, AUTO), OPTIONS["class_weights"]
    options = {"class_weights": weights, "label_smoothing": 0.1, "z_loss": 0.01}

    def sharded(loss, spec, weights_spec):
        def local(x, labels, weights):
            chosen = options | {"class_weights": weights, "vocab_axis_name": vocab}
            total = loss(x, labels, reduction="sum", implementation=name, **chosen)
            return lax.psum(total, rows or ())

        specs = {"in_specs": (spec, P(rows), weights_spec), "out_specs": P()}
        return jax.jit(
            jax.value_and_grad(jax.shard_map(local, mesh=mesh, check_vma=check_vma, **specs))
        )

    # Class weights may be whole, or split like the vocabulary.
    of_logits = sharded(cross_entropy, P(rows, None, vocab), P())(LOGITS, LABELS, weights)
    want = expected_rows(LOGITS, LABELS, **options)
    close(of_logits, (want.losses.sum(), want.gradient))
    of_head = sharded(head_loss, (P(rows), P(vocab), P(vocab)), P(vocab))(HEAD, LABELS, weights)
    close(of_head, expected_head(HEAD, LABELS, "sum", **options))


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO])
def test_vmap_over_a_sharded_axis(axis_type):
    mesh = cpu_mesh(axis_type, axis_type)

    @jax.jit
    def run(logits, head, labels):
        def of_hidden(hidden, labels):
            return head_loss((hidden, *head[1:]), labels, reduction="sum")

        of_logits = functools.partial(cross_entropy, reduction="sum")
        return jax.vmap(jax.grad(of_logits))(logits, labels), jax.vmap(of_hidden)(head[0], labels)

    specs = P(*BOTH), (P("data"), P(), P()), P("data")
    with jax.set_mesh(mesh):
        arguments = place(mesh, (LOGITS, HEAD, LABELS), specs)
        program = run.lower(*arguments).compile()
        gradient, totals = program(*arguments)
    want = expected_rows(LOGITS, LABELS)
    close(gradient, want.gradient)
    close(totals, want.losses.sum(axis=1))
    assert "all-gather" not in program.as_text()


def collectives(program):
    """The name and the largest number of elements of each collective."""
    kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    found = re.findall(rf"= (.*) ({kinds})(?:-start)?\(", program.hlo)
    sizes = functools.partial(re.findall, r"\[([\d,]+)\]")
    return [
        (kind, max((math.prod(map(int, x.split(","))) for x in sizes(types)), default=1))
        for types, kind in found
    ]


def compile_on_four_gpus(function, axis_type, *operands, **options):
    mesh = support.gpu_mesh(axis_type, data=2, model=2)
    arguments = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
        for shape, dtype, spec in operands
    ]
    with jax.set_mesh(mesh):
        return support.compile_for_gpu(function, *arguments, **options)


@pytest.mark.parametrize(
    ("axis_type", "rows", "vocab"),
    [slow(AUTO, BOTH, None), slow(AUTO, "data", "model"), full(EXPLICIT, "data", "model")],
)
def test_four_gpus_exchange_a_few_numbers_a_row(axis_type, rows, vocab):
    logits, labels = (
        ((8, 64, 32000), jnp.bfloat16, P(rows, None, vocab)),
        ((8, 64), np.int32, P(rows)),
    )
    for function in jax.value_and_grad(cross_entropy), cross_entropy_and_grad:
        program = compile_on_four_gpus(function, axis_type, logits, labels, donate_argnums=0)
        assert {kernel.blocks for kernel in program.kernels} == {256 if vocab else 128}
        found = collectives(program)
        # Rows of their own need no exchange. A mean, or a split vocabulary, does.
        is_local = function is cross_entropy_and_grad and not vocab
        assert {kind for kind, _ in found} == (set() if is_local else {"all-reduce"})
        assert max((size for _, size in found), default=0) <= 2 * 256
        assert program.memory.temp_size_in_bytes < 64 << 10


@pytest.mark.parametrize(
    ("axis_type", "rows", "weight_spec", "gathers"),
    [
        full(AUTO, BOTH, P(), 0),
        slow(AUTO, BOTH, P(None, BOTH), 1),
        full(EXPLICIT, BOTH, P(None, BOTH), 1),
        full(EXPLICIT, "data", P("model"), 0),
    ],
)
def test_four_gpus_gather_at_most_the_weight_once(axis_type, rows, weight_spec, gathers):
    program = compile_on_four_gpus(
        jax.value_and_grad(linear_cross_entropy, (0, 1)),
        axis_type,
        ((8, 1024, 256), jnp.bfloat16, P(rows)),
        ((32000, 256), jnp.bfloat16, weight_spec),
        ((8, 1024), np.int32, P(rows)),
    )
    moves = [x for x in collectives(program) if x[0] not in ("all-reduce", "reduce-scatter")]
    assert moves == [("all-gather", 32000 * 256)] * gathers
    assert program.hlo[: program.hlo.index("ENTRY")].count("all-gather-start(") == 0
    assert program.kernels


@pytest.mark.slow
def test_a_mesh_axis_that_is_not_used_adds_no_collective():
    specs = {"in_specs": P("data"), "out_specs": P("data")}
    rows = functools.partial(cross_entropy, reduction="sum")
    program = compile_on_four_gpus(
        lambda *xs: jax.shard_map(jax.grad(rows), **specs)(*xs),
        EXPLICIT,
        ((64, 32000), jnp.bfloat16, P("data")),
        ((64,), np.int32, P("data")),
    )
    assert len(program.kernels) == 2 and not collectives(program)
