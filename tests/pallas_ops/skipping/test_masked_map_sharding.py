"""On a mesh each device takes its own kept rows, and weights cross devices outside the loop."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import pallas_ops
from pallas_ops import masked_map
from tests import support
from tests.pallas_ops.skipping.cases import (
    MASKS,
    WEIGHTS,
    X,
    assert_same,
    expected,
    mlp,
    with_gradients,
)
from tests.support import hlo
from tests.support.tiers import slow, sweep

pytestmark = [pytest.mark.usefixtures("unoptimised"), pytest.mark.every_jax]

AXES = {
    "explicit": (AxisType.Explicit,) * 2,
    "automatic": (AxisType.Auto,) * 2,
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
LAYOUTS = {  # Of the three weights, and of the rows.
    "data": ([P()] * 3, P(("data", "model"))),
    "fsdp": ([P("data"), P("data"), P(None, "data")], P("data")),
    "tensor": ([P("data", "model"), P("data", "model"), P("model", "data")], P("data")),
    "sequence": ([P()] * 3, P("data", "model")),
}
COLLECTIVE = re.compile("all-|reduce-scatter|collective-")


def collectives_in_loops(text):
    computations = hlo.parse(text)
    pending, found = re.findall(r"body=(%[\w.-]+)", text), []
    assert pending
    while pending:
        for node in computations[pending.pop()].values():
            found += [node.op] if COLLECTIVE.match(node.op) else []
            pending += [x for x in re.findall(r"%[\w.-]+", node.attributes) if x in computations]
    return found


def check(step, placed, in_loops=()):
    program = step.lower(*placed(MASKS["all"])).compile()
    for mask in MASKS.values():
        weights, x, _ = arguments = placed(mask)
        got = program(*arguments)
        assert_same(got, expected(WEIGHTS, X, mask))
    assert set(collectives_in_loops(program.as_text())) == set(in_loops)
    return got, weights, x


def placer(weights, rows):
    def placed(mask):
        poisoned = np.where(mask[..., None], X, np.nan)
        return jax.device_put((WEIGHTS, poisoned, mask), (weights, rows, rows))

    return placed


def annotated(weights, x):
    """As a sharded model is written: with three axes, and a sharding for each result."""
    mesh = jax.sharding.get_abstract_mesh()
    rows = jax.typeof(x).sharding.spec[:2]

    def matmul(x, w):
        if not mesh.explicit_axes:
            return lax.with_sharding_constraint(jnp.einsum("btd,df->btf", x, w), P("data"))
        return jnp.einsum("btd,df->btf", x, w, out_sharding=P(*rows))

    normed = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))
    gated = pallas_ops.silu_gate(matmul(normed, weights[0]), matmul(normed, weights[1]))
    return x + matmul(gated, weights[2])


@sweep(
    axes=AXES,
    layout=LAYOUTS,
    quick={"axes": "explicit", "layout": "tensor"},
    slow=["layout", {"axes": "automatic"}],
)
def test_explicit_and_automatic_axes(axes, layout):
    step = with_gradients(
        lambda w, x, mask: masked_map(functools.partial(annotated, w), x, mask=mask, chunk_size=4)
    )
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axes)):
        (gradients, y), *operands = check(step, placer(*layout))
    pairs = zip(
        jax.tree.leaves((gradients, y)), jax.tree.leaves([*operands, operands[1]]), strict=True
    )
    if axes == AXES["explicit"]:
        assert all(x.sharding.is_equivalent_to(y.sharding, x.ndim) for x, y in pairs)


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["explicit", "automatic"])
def test_a_mesh_that_is_not_entered(axes):
    mesh = jax.make_mesh((2, 2), ("data", "model"), AXES[axes])
    step = with_gradients(lambda w, x, m: masked_map(functools.partial(mlp, w), x, mask=m))
    whole, rows = (jax.NamedSharding(mesh, spec) for spec in (P(), P(("data", "model"))))
    check(step, placer(whole, rows))


@pytest.mark.slow
@pytest.mark.parametrize("axes", AXES)
def test_second_derivatives(axes):
    def second(mapped, *arguments):
        def penalty(w, x, mask):
            gradients = jax.grad(lambda w: jnp.sin(mapped(w, x, mask)).sum())(w)
            return sum((g**2).sum() for g in gradients)

        return jax.jit(jax.grad(penalty, (0, 1)))(*arguments)

    mask = MASKS["ragged"]
    want = second(lambda w, x, m: jnp.where(m[..., None], mlp(w, x), 0), WEIGHTS, X, mask)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), AXES[axes])):
        got = second(
            lambda w, x, m: masked_map(functools.partial(annotated, w), x, mask=m, chunk_size=4),
            *placer(*LAYOUTS["fsdp"])(mask),
        )
    assert_same(got, want, 1e-4)


def replicated(weights, x):
    return jax.jit(mlp)(weights, x)


def gathering(weights, x):
    return mlp([lax.all_gather(w, "data", tiled=True) for w in weights], x)


def tensor_parallel(weights, x):
    normed = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))
    gated = pallas_ops.silu_gate(normed @ weights[0], normed @ weights[1])
    return x + lax.psum(gated @ weights[2], "model")


@pytest.mark.parametrize("check_vma", [True, slow(False)])
@pytest.mark.parametrize(
    ("layer", "specs", "in_loops"),
    [
        (replicated, [P()] * 3, ()),
        slow(gathering, [P("data")] * 3, ()),
        slow(tensor_parallel, [P(None, "model"), P(None, "model"), P("model")], ["all-reduce"]),
    ],
)
def test_inside_shard_map(layer, specs, in_loops, check_vma):
    @jax.shard_map(in_specs=(specs, P("data"), P("data")), out_specs=P("data"), check_vma=check_vma)
    def mapped(weights, x, mask):
        return masked_map(functools.partial(layer, weights), x, mask=mask, chunk_size=4)

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        check(with_gradients(mapped), placer(specs, P("data")), in_loops)


@pytest.mark.slow
def test_devices_that_share_a_collective_take_as_many_steps():
    """The backward pass of this layer sums a gradient over devices, for each chunk."""

    @jax.shard_map(in_specs=(P(), P("data"), P("data")), out_specs=P("data"))
    def mapped(weights, x, mask):
        f = jax.checkpoint(mlp)
        return masked_map(functools.partial(f, weights), x, mask=mask, chunk_size=2)

    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        check(with_gradients(mapped), placer([P()] * 3, P("data")), ["all-reduce"])


@pytest.mark.slow
@pytest.mark.parametrize("axes", AXES)
def test_kernels_inside_compile_for_a_mesh_of_gpus(axes):
    mesh = jax.sharding.Mesh(
        np.reshape(support.gpu_devices(4), (2, 2)), ("data", "model"), AXES[axes]
    )
    weights, rows = LAYOUTS["tensor"]

    def shaped(shape, spec, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    def mapped(w, x, mask):
        f = functools.partial(annotated, w)
        return masked_map(f, x, mask=mask, implementation="mosaic_gpu")

    types = list(map(shaped, ((256, 512), (256, 512), (512, 256)), weights))
    types += shaped((8, 4096, 256), rows), shaped((8, 4096), rows, bool)
    with jax.set_mesh(mesh):
        program = support.compile_for_gpu(with_gradients(mapped), types[:3], *types[3:])
    assert len(program.kernels) >= 2
    assert not collectives_in_loops(program.hlo)
