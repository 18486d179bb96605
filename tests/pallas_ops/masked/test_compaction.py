"""`count_true`, `masked_select` and `masked_scatter` against NumPy, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from pallas_ops import Tuning, count_true, masked_scatter, masked_select
from pallas_ops.core.dispatch import IMPLEMENTATIONS
from pallas_ops.kernels import compaction as kernels
from tests import support
from tests.pallas_ops.pointwise.elementwise_cases import FLOATS, INTEGERS, x64_for
from tests.support.tiers import full, implementations, slow, sweep

TILE = Tuning().compaction_tile
# Each op is three launches, so the quick run gives the kernels only the main cases.


def numpy_select(x, mask, size, fill=0):
    x, mask = np.broadcast_arrays(x, mask)
    return np.concatenate([x[mask != 0], np.full(size, fill, x.dtype)])[:size]


def numpy_scatter(x, mask, source):
    x, mask = np.broadcast_arrays(x, mask)
    result, places = x.copy(), np.flatnonzero(mask)[: source.size]
    result.reshape(-1)[places] = np.asarray(source).ravel()[: len(places)]
    return result


def random_bits(rng, shape, dtype):
    """Every pattern alike, so NaN payloads and subnormal numbers too."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    dtype = jnp.dtype(dtype)
    bits = rng.integers(0, 256**dtype.itemsize, shape, f"u{dtype.itemsize}")
    if jnp.issubdtype(dtype, jnp.floating):  # A signalling NaN, and -0.0.
        bits[::5] = np.array(np.inf, dtype).view(bits.dtype) + 1
        bits[1::5] = np.array(-0.0, dtype).view(bits.dtype)
    return bits.view(dtype)


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    unsigned = f"u{want.dtype.itemsize}"
    np.testing.assert_array_equal(np.asarray(got).view(unsigned), want.view(unsigned))


@functools.partial(jax.jit, static_argnames="size")
def all_three(x, mask, source, fill, size):
    selected = masked_select(x, mask, size=size, fill_value=fill)
    return count_true(mask), selected, masked_scatter(x, mask, source)


def check_all_three(x, mask, source, fill, size):
    count, selected, scattered = all_three(x, mask, source, fill, size)
    assert count == np.count_nonzero(mask)
    assert count.dtype == jnp.asarray(0).dtype
    assert_same_bits(selected, numpy_select(x, mask, size, fill))
    assert_same_bits(scattered, numpy_scatter(x, mask, source))


def check_dtype(dtype):
    rng, length = np.random.default_rng(0), 3 * TILE + 77
    x, source = random_bits(rng, length, dtype), random_bits(rng, TILE + 500, dtype)
    with x64_for(dtype):
        for densities in (0.5, 0, 1, 0.5), (0.01,) * 4, (0,) * 4, (1,) * 4:
            mask = rng.random(length) < np.repeat(densities, TILE)[:length]
            check_all_three(x, mask, source, x[0], 2 * TILE + 9)


@implementations("reference", "xla", "mosaic_gpu", slow("interpret"))
@pytest.mark.every_jax
def test_bits_are_moved_in_order(implementation):
    check_dtype("bfloat16")


OTHER_TYPES = [x for x in [*FLOATS, *INTEGERS, "bool"] if x != "bfloat16"]


@pytest.mark.full
@implementations("interpret")
@pytest.mark.parametrize("dtype", OTHER_TYPES)
def test_every_other_dtype_in_the_interpreter(implementation, dtype):
    check_dtype(dtype)


@sweep(dtype=OTHER_TYPES, implementation=["mosaic_gpu", "xla", "reference"], slow="dtype")
def test_every_other_dtype(implementation, dtype):
    check_dtype(dtype)


@pytest.mark.slow
@implementations("mosaic_gpu")
@pytest.mark.parametrize("dtype", ["bool", "float32", "int64"])
def test_every_other_width(implementation, dtype):
    check_dtype(dtype)


@implementations("xla", slow("reference"), slow("mosaic_gpu"), full("interpret"))
@pytest.mark.parametrize(
    ("shape", "mask_shape", "supply", "size"),
    [((), (), 1, 3), ((0, 3), (3,), 2, 2), ((5,), (5,), 0, 0), ((3, 1, 7), (4, 1), 90, 40)],
)
def test_small_and_broadcast_shapes(implementation, shape, mask_shape, supply, size):
    rng = np.random.default_rng(1)
    x, source = rng.random(shape, np.float32), rng.random(supply, np.float32)
    check_all_three(x, rng.random(mask_shape) < 0.7, source, np.float32(-1), size)


@sweep(seed=range(3), implementation=IMPLEMENTATIONS, slow="implementation")
def test_random_shapes_and_masks(implementation, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 40, 3)
    x, fill = rng.integers(-9, 9, shape, np.int32), np.int32(77)
    size, supply = rng.integers(1, 3 * x.size // 2, 2).tolist()
    source, mask_shape = np.arange(supply, dtype=np.int32), np.where(rng.random(3) < 0.8, shape, 1)
    for density in rng.random(4) ** 2:
        check_all_three(x, rng.random(mask_shape) < density, source, fill, size)


@pytest.mark.every_jax
@implementations("mosaic_gpu", full("interpret"))
@pytest.mark.parametrize("rows", [1, slow(2)])
def test_the_scan_of_counts_spans_blocks(implementation, rows):
    counts = np.random.default_rng(2).integers(0, TILE, (rows, 2 * TILE + 3), np.int32)
    options = {"interpret": implementation == "interpret", "tuning": Tuning()}
    starts = jax.jit(lambda x: kernels._scan(x, jnp.int32, **options))(counts)
    np.testing.assert_array_equal(starts, counts.cumsum(axis=1) - counts)


@implementations("reference", "xla", slow("interpret"), slow("mosaic_gpu"))
def test_any_nonzero_number_is_true(implementation):
    mask = np.array([0.0, -0.0, np.nan, 0.25, -np.inf], np.float32)
    assert count_true(jnp.asarray(mask)) == 3
    assert count_true(np.array([2**32, 0, 256, -1, 0])) == 3
    np.testing.assert_array_equal(masked_select(np.arange(5), jnp.asarray(mask)), [2, 3, 4])


@implementations("xla", slow("mosaic_gpu"))
def test_a_concrete_mask_sizes_the_result_even_under_jit(implementation):
    mask, x = jnp.array([True, False, True]), np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(jax.jit(lambda x: masked_select(x, mask))(x), [0, 2, 3, 5])
    assert masked_select(x, np.zeros(3, bool)).shape == (0,)


def test_x_and_source_promote_and_python_numbers_are_weak():
    mask, halves = np.array([True, False]), jnp.ones(2, jnp.bfloat16)
    assert masked_scatter(0.5, mask, halves).dtype == jnp.bfloat16
    assert masked_select(halves, mask, size=2, fill_value=0.5).dtype == jnp.bfloat16
    np.testing.assert_array_equal(masked_scatter(np.arange(2), mask, np.array([0.5])), [0.5, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jax.jit(masked_select)(x, x), ValueError, "masked_select: mask is traced.*size"),
        (lambda x: masked_select(x, x[:2]), ValueError, r"masked_select: x has shape \(3,\)"),
        (lambda x: masked_select(x, x, size=-1), ValueError, "size is -1"),
        (lambda x: masked_select(x, x, size=1.5), TypeError, "size is 1.5"),
        (lambda x: masked_select(x, x, fill_value=x), ValueError, "fill_value has shape"),
        (lambda x: masked_select(x, x, fill_value=300), ValueError, "fill_value is 300"),
        (
            lambda x: masked_select(jnp.complex64(x), x),
            TypeError,
            "masked_select: x has dtype complex",
        ),
        (lambda x: masked_scatter(x, x, x[:2]), ValueError, "source has 2 elements.*selects 3"),
        (lambda x: masked_scatter(x, True, x[:2]), ValueError, "source has 2 elements.*selects 3"),
        (lambda x: masked_scatter(x, x, [1]), TypeError, "masked_scatter: source must be an array"),
        (lambda x: count_true(x, implementation="cuda"), ValueError, "count_true: implementation"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.ones(3, jnp.int8))


def test_a_mask_too_large_to_count_is_an_error():
    mask = jax.ShapeDtypeStruct((2, 2**30), bool)
    with pytest.raises(ValueError, match="too many to count in int32"):
        jax.eval_shape(count_true, mask)
    with jax.enable_x64(True):
        assert jax.eval_shape(count_true, mask).dtype == jnp.int64


MASK = np.array([1, 0, 1, 1, 0, 1], bool)


@implementations("reference", "xla", slow("interpret"), slow("mosaic_gpu"))
def test_each_op_is_the_others_gradient(implementation):
    """Truncation, padding and a short source included; what isn't selected may be NaN."""

    @jax.jit
    def pull_back(x, mask, short, long):
        select = functools.partial(masked_select, mask=mask)
        _, truncating = jax.vjp(lambda x: select(x, size=3), x)
        _, padding = jax.vjp(lambda fill: select(x, size=6, fill_value=fill), 0.0)
        _, scattering = jax.vjp(lambda x, source: masked_scatter(x, mask, source), x, short)
        return *truncating(short), *padding(long), *scattering(long)

    x, long = np.where(MASK, np.float32(1), np.nan), np.arange(1, 7, dtype=np.float32)
    got = [x.tolist() for x in pull_back(x, MASK, long[:3], long)]
    assert got == [[1, 0, 2, 3, 0, 0], 11, [0, 2, 0, 0, 5, 6], [1, 3, 4]]


def round_trip(x, scalar):
    selected = masked_select(x**2, MASK, size=5, fill_value=scalar)
    return jnp.sin(masked_scatter(scalar, ~MASK, selected[::-1]) * x)


@implementations("xla", full("reference"), full("interpret"), full("mosaic_gpu"))
@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_second_derivatives(implementation):
    modes = ["fwd", "rev"] if implementation == "reference" else ["rev"]
    arguments = np.linspace(0.1, 1, 6, dtype=np.float32), np.float32(0.5)
    check_grads(jax.jit(round_trip), arguments, order=2, modes=modes)


@pytest.mark.every_jax
@implementations("xla", slow("mosaic_gpu"))
def test_hessian_scan_and_checkpoint(implementation):
    def energy(x):
        step = jax.checkpoint(lambda total, _: (total + masked_select(x, MASK) ** 3, None))
        return jax.lax.scan(step, jnp.zeros(4), length=2)[0].sum()

    x = np.arange(6, dtype=np.float32)
    np.testing.assert_array_equal(jax.jit(jax.hessian(energy))(x), np.diag(12 * x * MASK))


@implementations("xla", slow("reference"), slow("mosaic_gpu"), full("interpret"))
@pytest.mark.usefixtures("unoptimised")
def test_nested_vmap(implementation):
    rng, length = np.random.default_rng(3), TILE + 3
    x, mask = rng.random((length, 2), np.float32), rng.random((3, length)) < 0.5
    source, fill = rng.random((3, 1000), np.float32), np.float32(-1)
    inner = jax.vmap(lambda *xs: all_three(*xs, fill, 1100), (None, 0, 0))
    counts, selected, scattered = jax.jit(jax.vmap(inner, (1, None, None)))(x, mask, source)
    for i, j in np.ndindex(2, 3):
        assert counts[i, j] == mask[j].sum()
        assert_same_bits(selected[i, j], numpy_select(x[:, i], mask[j], 1100, fill))
        assert_same_bits(scattered[i, j], numpy_scatter(x[:, i], mask[j], source[j]))


@implementations("reference", "xla", slow("interpret"), slow("mosaic_gpu"))
def test_an_empty_batch(implementation):
    x = np.zeros((0, 3), np.float32)
    results = jax.vmap(lambda x: all_three(x, x, x, 0.0, 2))(x)
    assert [result.shape for result in results] == [(0,), (0, 2), (0, 3)]


@pytest.mark.every_jax
@sweep(
    implementation=["reference", "xla"],
    axis_type=[AxisType.Explicit, AxisType.Auto],
    sizes=[(1, 4), (2, 2)],
    quick="implementation",
)
@pytest.mark.usefixtures("unoptimised")
def test_order_spans_the_shards(implementation, axis_type, sizes):
    mesh = jax.make_mesh(sizes, ("rows", "data"), (axis_type,) * 2, devices=jax.devices("cpu"))
    x = np.arange(48, dtype=np.float32).reshape(6, 8)
    with jax.set_mesh(mesh):
        sharded = jax.device_put((x, x % 3 == 0, -x), NamedSharding(mesh, P("rows", "data")))
        check_all_three(*sharded, np.float32(0), 20)
        gradient = jax.jit(jax.grad(lambda *xs: masked_scatter(*xs).sum()))(*sharded)
        by_column = jax.vmap(lambda *xs: all_three(*xs, 0.0, 2)[1], 1)(*sharded)
    np.testing.assert_array_equal(gradient, x % 3 != 0)
    np.testing.assert_array_equal(by_column, x.T[x.T % 3 == 0].reshape(8, 2))


@implementations("reference", "xla", "mosaic_gpu")
@pytest.mark.every_jax
def test_inside_shard_map_each_shard_is_compacted(implementation):
    def gradient_and_count(x, mask):  # `x` is replicated, so its gradient is summed.
        gradient = jax.grad(lambda x: jax.lax.psum(masked_select(x, mask[0], size=2).sum(), "data"))
        return gradient(x), count_true(mask)[None]

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    mask = np.random.default_rng(4).random((mesh.size, 6)) < 0.6
    specs = P(), P("data")
    mapped = jax.shard_map(gradient_and_count, mesh=mesh, in_specs=specs, out_specs=specs)
    gradient, counts = jax.jit(mapped)(np.ones(6, np.float32), mask)
    np.testing.assert_array_equal(gradient, (mask & (mask.cumsum(axis=1) <= 2)).sum(axis=0))
    np.testing.assert_array_equal(counts, mask.sum(axis=1))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_mask_is_counted_where_it_lies(axis_type):
    sharding = NamedSharding(support.gpu_mesh(axis_type, data=2, model=2), P("data", "model"))
    mask = jax.ShapeDtypeStruct((64, 4096), bool, sharding=sharding)
    program = support.compile_for_gpu(count_true, mask)
    assert [kernel.blocks for kernel in program.kernels] == [mask.size // 4 // TILE]
    assert "all-gather" not in program.hlo


@pytest.mark.slow
def test_a_sharded_batch_is_compacted_where_it_lies():
    sharding = NamedSharding(support.gpu_mesh(data=4), P("data"))
    x = jax.ShapeDtypeStruct((8, TILE), jnp.float32, sharding=sharding)
    program = support.compile_for_gpu(jax.vmap(lambda x: masked_select(x, x > 0, size=9)), x)
    assert [kernel.blocks for kernel in program.kernels] == [2, 2, 2]
    assert "all-gather" not in program.hlo


def compile_both(length, dtype):
    x, mask = jax.ShapeDtypeStruct((length,), dtype), jax.ShapeDtypeStruct((length,), bool)
    select = functools.partial(masked_select, size=length)
    return support.compile_for_gpu(select, x, mask), support.compile_for_gpu(
        masked_scatter, x, mask, x
    )


def by_name(*programs):
    return {kernel.name: kernel for program in programs for kernel in program.kernels}


@pytest.mark.every_architecture
@pytest.mark.parametrize("dtype", ["float32", *map(full, ["bool", "bfloat16", "float64"])])
def test_launches_memory_and_spills(dtype):
    with jax.enable_x64(dtype == "float64"):
        programs = compile_both(2**24, dtype)
    for program in programs:
        assert len(program.kernels) == 3
        assert program.launches <= 4  # One may be XLA's, to make the constant `fill_value`.
        assert program.memory.temp_size_in_bytes < 100_000
    assert not any(kernel.spill_bytes for kernel in by_name(*programs).values())


@pytest.mark.parametrize("dtype", [slow("float32"), full("bfloat16")])
def test_bytes_moved_and_in_flight(dtype):
    rng = np.random.default_rng(5)
    x, mask = rng.random(8 * TILE).astype(jnp.dtype(dtype)), rng.random(8 * TILE) < 0.5
    with support.executing_ptx() as runs:
        selected = masked_select(x, mask, size=x.size, implementation="mosaic_gpu")
        masked_scatter(x, mask, selected, implementation="mosaic_gpu").block_until_ready()
    runs = {run.kernel.name: run for run in runs}
    assert runs["count_mask"].counts.bytes("load", width=16) == mask.nbytes
    for name in "select_tile", "scatter_tile":
        counts = runs[name].counts
        assert counts.bytes("load", buffer=0) == mask.nbytes
        assert counts.bytes("load", buffer=1, width=16) == x.nbytes == counts.bytes("store")
    for kernel, counts in (runs[name] for name in ("count_mask", "select_tile", "scatter_tile")):
        assert counts.bytes_in_flight * kernel.threads * kernel.resident_blocks >= 16 << 10


@pytest.mark.slow
def test_the_last_tiles_past_2_to_the_32():
    """Every element before the last two tiles counts as selected."""
    length = 2**32 + TILE + 100
    kernel, last = by_name(*compile_both(length, jnp.int8)), slice(2**32, None)
    x, out, mask = np.zeros(length, np.int8), np.zeros(length, np.int8), np.zeros(length, bool)
    rng, fill = np.random.default_rng(6), np.full(1, -1, np.int8)
    x[last], mask[last] = rng.integers(1, 99, TILE + 100), rng.random(TILE + 100) < 0.5
    counts = np.full(2**32 // TILE + 2, TILE, np.int32)
    starts = np.zeros(len(counts), np.int64)

    support.execute(kernel["count_mask"], mask, counts, blocks=[-2, -1])
    support.execute(kernel["scan_counts"], counts, starts, blocks=[-1])
    support.execute(kernel["select_tile"], mask, x, fill, counts, starts, out, blocks=[-2, -1])
    np.testing.assert_array_equal(out[last], numpy_select(x[last], mask[last], TILE + 100, -1))
    support.execute(kernel["scatter_tile"], mask, x, x, starts, out, blocks=[-2, -1])
    np.testing.assert_array_equal(out[last], numpy_scatter(x[last], mask[last], x[last]))


@implementations("reference", "xla")
def test_plain_forms_index_in_64_bits_past_2_to_the_31(implementation):
    x, mask = (jax.ShapeDtypeStruct((2**31 + 5,), dtype) for dtype in (jnp.bfloat16, bool))
    for call in (lambda x, m: masked_select(x, m, size=9), lambda x, m: masked_scatter(x, m, x)):
        assert f"{x.size}xi64" in jax.jit(call).lower(x, mask).as_text()
