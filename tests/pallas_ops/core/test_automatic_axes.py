"""Ops under XLA's partitioner: splits that have no `PartitionSpec`, and cached programs."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_ops
from pallas_ops.core.rowwise import RowOp, resolve
from tests import support
from tests.support.closeness import assert_close, one_rounding
from tests.support.losses import expected_head, expected_rows, random_head
from tests.support.tiers import slow

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("unoptimised")]
close = functools.partial(assert_close, tolerance=one_rounding(5e-6))


def split(x, *spec):
    return jax.device_put(x, NamedSharding(Mesh(jax.devices("cpu"), ("data",)), P(*spec)))


def pairs(x):
    """As DPO has them. Four devices then split each of two axes in half."""
    return x.reshape(2, 4, *x.shape[1:])


def test_a_split_batch_in_pairs_stays_split():
    (hidden, table, bias), labels = random_head((8, 3), vocab=20)
    logits = hidden @ table.T + bias

    @jax.jit
    @jax.value_and_grad
    def step(logits, labels):
        return pallas_ops.cross_entropy(pairs(logits), pairs(labels), reduction="sum")

    placed = split(logits, "data"), split(labels, "data")
    compiled, want = step.lower(*placed).compile(), expected_rows(logits, labels)
    close(compiled(*placed), (want.losses.sum(), want.gradient))
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("reduction", ["mean", slow("none")])
def test_a_head_on_pairs(reduction):
    head, labels = random_head((8, 3), vocab=20)

    def loss(head, labels):
        hidden, table, bias = head
        return pallas_ops.linear_cross_entropy(
            pairs(hidden), table, pairs(labels), bias=bias, reduction=reduction
        ).sum()

    placed = (split(head[0], "data"), split(head[1], "data"), head[2]), split(labels, "data")
    total, gradients = expected_head(head, labels, reduction)
    close(jax.jit(jax.value_and_grad(loss))(*placed), (total.sum(), gradients))


def test_a_kernel_on_a_reshaped_split_axis_compiles_for_gpus():
    sharding = NamedSharding(support.gpu_mesh(model=4), P(None, "model"))
    x = jax.ShapeDtypeStruct((8, 128), jnp.float32, sharding=sharding)

    def by_heads(x):
        return pallas_ops.silu(x.reshape(8, 2, 64)).reshape(x.shape)

    program = support.compile_for_gpu(by_heads, x)
    assert [kernel.name for kernel in program.kernels] == ["silu"]
    assert "all-gather" not in program.hlo


def run(script, **variables):
    variables |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_random_layouts():
    """Reshapes of split arrays, on meshes with axes of 2 · 2, 2 · 3 and 2 · 2 · 3 devices."""

    def sums(backend, x, gain, *, shard):
        return jax.lax.psum((x * gain[None]).sum(axis=1), shard.axis_name), x.sum(axis=0)

    op, rng = RowOp(sums, ("nv", "v"), ("n", "+v")), np.random.default_rng(0)
    for _ in range(24):
        shape = [(12, 1), (6, 2), (3, 4), (2, 6)][rng.integers(4)]
        mesh = Mesh(rng.permutation(jax.devices()).reshape(shape), ("a", "b"))
        spec = [("a", "b"), ("b", "a"), (("b", "a"),), (None, ("a", "b")), ("a",)][rng.integers(5)]
        target = rng.permutation([2, 3, 4, 12]).tolist()
        x, gain = np.float32(rng.normal(size=(24, 12))), np.float32(rng.normal(size=target[-1]))

        def call(x, gain, target=target):
            return op(resolve("sums", "xla"), x.reshape(target), gain, rank=3)

        got = jax.jit(call)(jax.device_put(x, NamedSharding(mesh, P(*spec))), gain)
        whole = np.float64(x).reshape(target)
        close(got, (whole @ gain, whole.sum(axis=(0, 1, 2))))


@pytest.mark.slow
def test_any_reshape_of_any_layout():
    run(f"from {__name__} import *; check_random_layouts()", JAX_NUM_CPU_DEVICES="12")


def check_cached_programs():
    """Prints how many programs are cached. Each pair differs only inside the partitioned call."""
    x = np.float32(np.random.default_rng(0).normal(size=(8, 20)))
    labels, placed = np.zeros(8, np.int32), split(x, "data")
    scaled = RowOp(lambda backend, x, *, factor: x * factor, ("nh",), "nh")
    for factor in 2.0, 3.0:
        call = functools.partial(scaled, resolve("scaled", "xla"), rank=1, factor=factor)
        close(jax.jit(lambda x: call(x))(placed), x * factor)  # noqa: B023
    for scale in 0.5, 2.0:
        options = {"logit_scale": scale, "softcap": 3.0}
        call = functools.partial(pallas_ops.cross_entropy, reduction="none", **options)
        close(jax.jit(call)(placed, labels), expected_rows(x, labels, **options).losses)
    print(len(os.listdir(os.environ["JAX_COMPILATION_CACHE_DIR"])))


@pytest.mark.slow
def test_the_persistent_cache_is_hit_and_tells_options_apart(tmp_path):
    variables = {
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    script = f"from {__name__} import *; check_cached_programs()"
    first, second = (int(run(script, **variables)) for _ in range(2))
    assert first == second >= 4


def test_a_kernel_is_in_the_cache_key_and_launched_once():
    x = jax.ShapeDtypeStruct(
        (8, 128), jnp.float32, sharding=NamedSharding(support.gpu_mesh(data=2), P("data"))
    )
    flag = "jax_remove_custom_partitioning_ptr_from_cache_key"
    jax.config.update(flag, True)
    try:
        with jax.default_device(support.gpu_devices()[0]):
            assert "mosaic_gpu" in jax.jit(pallas_ops.mish).lower(x).as_text()
        program = support.compile_for_gpu(pallas_ops.mish, x)
    finally:
        jax.config.update(flag, False)
    assert (program.launches, [kernel.name for kernel in program.kernels]) == (1, ["mish"])
