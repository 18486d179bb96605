"""Every kernel compiles in every context that a program can put it in, or Python says why not."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_ops
from pallas_ops.kernels.lib import mosaic
from tests import support
from tests.support import gpu_compiler
from tests.support.closeness import assert_close
from tests.support.tiers import sweep

pytestmark = pytest.mark.every_jax
ROWS, LONG, SHORT = 4, 2304, 24


def two_passes(x, labels):
    return jax.grad(pallas_ops.cross_entropy)(x, labels)


def head(x, labels):
    weight = jnp.ones((LONG, x.shape[1]), x.dtype)
    return jax.grad(pallas_ops.linear_cross_entropy)(x, weight, labels)


def gate(x, labels):
    y, pullback = jax.vjp(lambda x: pallas_ops.silu_gate(x, x[:, :1]), x)
    return pullback(y)


def select(x, labels):
    y, pullback = jax.vjp(lambda x: pallas_ops.masked_select(x, x > 0, size=8), x)
    return pullback(y)[0] * pallas_ops.count_true(x > 1).astype(x.dtype)


TWO_PASSES = {"cross_entropy", "cross_entropy_backward"}
COMPACTION = {"count_mask", "scan_counts", "select_tile", "scatter_tile"}
# A function of `[ROWS, length]` and labels, that length, and the kernels that it launches.
WORK = {
    "long rows": (two_passes, LONG, TWO_PASSES),
    "short rows": (two_passes, SHORT, TWO_PASSES),
    "one pass": (pallas_ops.cross_entropy_and_grad, LONG, {"cross_entropy_and_grad"}),
    "head": (head, SHORT, {"cross_entropy_and_grad"}),
    "elementwise": (gate, SHORT, {"silu_gate", "silu_gate_backward"}),
    "compaction": (select, SHORT, COMPACTION),
}
CONTEXTS = {"none": ("none", 1, False)} | {
    f"{kind} {devices} {'entered' if entered else 'unentered'}": (kind, devices, entered)
    for kind in ("automatic", "explicit", "shard_map")
    for devices in (1, 2)
    for entered in (False, True)
}


@contextlib.contextmanager
def placed(function, length, kind, devices, entered):
    """Yields the function and its arguments, with their rows split over `devices`."""
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = Mesh(devices, ("data",), axis_types=(axis_type,))
    sharding = None if kind == "none" else NamedSharding(mesh, P("data"))
    x = jax.ShapeDtypeStruct((ROWS, length), jnp.bfloat16, sharding=sharding)
    labels = jax.ShapeDtypeStruct((ROWS,), jnp.int32, sharding=sharding)
    if kind == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    with (
        jax.set_mesh(mesh) if entered else contextlib.nullcontext(),
        pallas_ops.default_implementation("mosaic_gpu"),
    ):
        yield function, x, labels


def compile_in(context, function, length):
    kind, devices, entered = context
    with placed(function, length, kind, support.gpu_devices(devices), entered) as arguments:
        return {kernel.name for kernel in support.compile_for_gpu(*arguments).kernels}


@sweep(work=WORK, context=CONTEXTS, quick="work", slow="context")
def test_kernels_compile_under_any_sharding(work, context):
    function, length, kernels = work
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert compile_in(context, function, length) == kernels


@pytest.mark.slow
@pytest.mark.every_architecture
@pytest.mark.parametrize("work", ["one pass", "elementwise", "compaction"])
def test_kernels_compile_inside_a_mesh_for_every_gpu(work):
    """Inside a mesh, Mosaic GPU of JAX 0.10 assumes sm_90 whatever the default device is."""
    function, length, kernels = WORK[work]
    assert compile_in(CONTEXTS["explicit 2 entered"], function, length) == kernels


@sweep(work=WORK, quick={"work": "short rows"}, slow="work")
@pytest.mark.usefixtures("unoptimised")
def test_the_interpreter_runs_under_strict_promotion(work):
    function, length, _ = work
    x, labels = np.random.default_rng(0).normal(size=(2, length)), np.int32([3, -100])
    results = []
    for implementation in "interpret", "reference":
        with (
            pallas_ops.default_implementation(implementation),
            jax.numpy_rank_promotion("raise"),
            jax.numpy_dtype_promotion("strict"),
        ):
            results.append(jax.block_until_ready(jax.jit(function)(np.float32(x), labels)))
    assert_close(*results)


@pytest.mark.parametrize("context", ["automatic 1 unentered", "explicit 1 entered"])
def test_a_body_sees_neither_its_callers_mesh_nor_its_promotion(context):
    def is_large(x_ref, out_ref):
        out_ref[0] = jnp.where(x_ref[0] < 0, jnp.zeros_like(x_ref[0]), x_ref[0] > 9)

    def launch(x, labels):
        return mosaic.launch(is_large, [labels], outputs=[labels], blocks=1)

    if context.startswith("explicit"):
        launch = jax.shard_map(launch, out_specs=P("data"), check_vma=False)
    with jax.numpy_dtype_promotion("strict"):
        assert compile_in(CONTEXTS[context], launch, SHORT) == {"is_large"}


@pytest.mark.parametrize(
    "context", ["automatic 1 unentered", "explicit 2 entered", "shard_map 2 entered"]
)
def test_compiling_for_a_gpu_that_mosaic_does_not_assume_is_an_error(context, monkeypatch):
    """The default device is a CPU, so the code is sm_90's. LLVM would abort on it for an A100."""
    kind, count, entered = CONTEXTS[context]
    monkeypatch.setattr(gpu_compiler, "architecture", "sm_80")
    devices = gpu_compiler.gpu_devices.__wrapped__(count)
    with (
        placed(gate, SHORT, kind, devices, entered) as (function, *arguments),
        pytest.raises(ValueError, match=r"gives sm_90, but this call is being compiled for sm_80"),
    ):
        jax.jit(function).lower(*arguments).compile()


def test_lowering_for_cuda_needs_no_gpu():
    relu = jax.jit(functools.partial(pallas_ops.relu, implementation="mosaic_gpu"))
    lowered = relu.trace(np.ones(8, np.float32)).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"row_loads_per_thread": 0}, ValueError, "row_loads_per_thread is 0, but must be from 1"),
        ({"row_loads_per_thread": None}, TypeError, "is None, but must be an integer"),
        ({"row_warpgroups": 9}, ValueError, "row_warpgroups is 9, but must be from 1 to 8"),
        ({"row_held_bytes": -1}, ValueError, "row_held_bytes is -1, but must be 0 or more"),
        ({"row_held_bytes": False}, TypeError, "row_held_bytes is False"),
        ({"elementwise_loads_per_thread": 2.0}, TypeError, "is 2.0, but must be an integer"),
        ({"compaction_tile": 3000}, ValueError, "compaction_tile is 3000, but must be a power"),
    ],
)
def test_a_bad_tuning_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        pallas_ops.Tuning(**options)


@pytest.mark.parametrize(
    ("loads", "tile"), [(1, 128), pytest.param(np.int64(4), 8192, marks=pytest.mark.slow)]
)
def test_tuning_sets_the_tiles_and_not_the_values(loads, tile):
    x = np.random.default_rng(0).normal(size=16384).astype(np.float32)
    tuning = pallas_ops.Tuning(elementwise_loads_per_thread=loads, compaction_tile=tile)
    run = functools.partial(pallas_ops.masked_select, size=(x > 0).sum())
    with (
        support.executing_ptx() as runs,
        pallas_ops.default_implementation("mosaic_gpu"),
        pallas_ops.kernel_tuning(tuning),
    ):
        np.testing.assert_array_equal(pallas_ops.relu(x), np.maximum(x, 0))
        np.testing.assert_array_equal(run(x, x > 0), x[x > 0])
    blocks = {run.kernel.name: run.kernel.blocks for run in runs}
    assert (blocks["relu"], blocks["select_tile"]) == (x.size // (512 * loads), x.size // tile)
