"""Attention by tiles: its values, its memory, what it skips, and JAX's transformations of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from graph import Graph, ops
from tests.graph.helpers import normal
from tests.graph.ops.calls import as_function, recorded
from tests.support.closeness import assert_close
from tests.support.tiers import full, slow

from .attention_cases import CASES, LENGTH, small_blocks

EVERYTHING = CASES["everything"]


@pytest.fixture
def tiled():
    with small_blocks():
        yield


def in_numpy(case):
    arrays = case.arrays()
    query, key, value = (np.float64(arrays[name]) for name in ("query", "key", "value"))
    if case.past:
        key = np.concatenate([arrays["past_key"], key], 2)
        value = np.concatenate([arrays["past_value"], value], 2)
    key, value = (x.repeat(4 // case.key_heads, 1) for x in (key, value))
    scores = query @ key.mT * case.settings.get("scale", 8**-0.5)
    if cap := case.settings.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    if (mask := arrays.get("attn_mask")) is not None and mask.dtype != bool:
        scores = scores + mask
    scores = np.where(case.visible, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ value


# The other cases' options are among those that the slow tests check against PyTorch.
QUICK = "everything", "two windows", "short mask"
SLOW = "one key head and a scale", "padding mask", "segments of other keys"


@pytest.mark.parametrize(
    "name", [x if x in QUICK else slow(x) if x in SLOW else full(x) for x in CASES]
)
def test_each_option(tiled, name):
    case = CASES[name]
    assert_close(case.function()(case.arrays()), in_numpy(case))


def scalar_loss(implementation, case=EVERYTHING):
    """A function of the float inputs, and those."""
    function, arrays = case.function(implementation), case.arrays()
    floats = {name: x for name, x in arrays.items() if x.dtype.kind == "f"}
    return lambda floats: jnp.sin(function(arrays | floats)).sum(), floats


def directions(floats):
    return {name: normal(*x.shape, seed=7) for name, x in floats.items()}


TRANSFORMS = {
    "grad": lambda f, x: jax.grad(f)(x),
    "jvp": lambda f, x: jax.jvp(f, (x,), (directions(x),)),
    "vmap of a checkpointed grad of the values alone": lambda f, x: jax.vmap(
        lambda k: jax.grad(jax.checkpoint(lambda v: f(x | {"key": k, "value": v})))(x["value"])
    )(jnp.stack([x["key"], -x["key"]])),
    "checkpoint": lambda f, x: jax.grad(jax.checkpoint(f))(x),
    "vmap": lambda f, x: jax.vmap(jax.grad(lambda k: f(x | {"key": k})))(
        jnp.stack([x["key"], -x["key"]])
    ),
    "jvp of grad": lambda f, x: jax.jvp(jax.grad(f), (x,), (directions(x),)),
    "grad of grad": lambda f, x: jax.grad(lambda x: (jax.grad(f)(x)["query"] ** 2).sum())(x),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "grad",
        *map(slow, ["jvp", "vmap of a checkpointed grad of the values alone", "grad of grad"]),
        *map(full, ["checkpoint", "vmap", "jvp of grad"]),
    ],
)
def test_transformations_match_the_plain_formulas(tiled, name):
    def result(implementation):
        function, floats = scalar_loss(implementation)
        return jax.jit(functools.partial(TRANSFORMS[name], function))(floats)

    assert_close(result("xla"), result("reference"), 1e-4)


def packed_step(implementation, dtype="float32"):
    g = Graph()
    inputs = [g.input(dtype, (None, None, None, 8)) for _ in range(3)]
    ids = g.input("int32", (None, None))
    g.output(ops.MultiHeadAttention(is_causal=True)(*inputs, segment_ids=ids))
    function = as_function(g, implementation=implementation)

    def step(query, key, value, ids):
        y, pull_back = jax.vjp(lambda *xs: function(*xs, ids), query, key, value)
        return y, pull_back(y)

    return step


def packed_inputs(dtype=np.float32):
    floats = [normal(2, n, LENGTH, 8, seed=i).astype(dtype) for i, n in enumerate((4, 2, 2))]
    return *floats, EVERYTHING.inputs["segment_ids"]


@pytest.fixture(scope="module")
def reference_step():
    return jax.jit(packed_step("reference"))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["automatic", "explicit", "shard_map"])
def test_samples_and_heads_stay_on_their_devices(tiled, reference_step, how):
    axis_type = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    specs = (*[P("data", "model")] * 3, P("data"))
    step, inputs = packed_step("xla"), packed_inputs()
    expected = reference_step(*inputs)
    if how == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[0])
    with jax.set_mesh(mesh):
        inputs = jax.device_put(inputs, tuple(NamedSharding(mesh, spec) for spec in specs))
        compiled = jax.jit(step).lower(*inputs).compile()
        assert_close(compiled(*inputs), expected)
    assert "all-gather" not in compiled.as_text()


def test_queries_may_be_sharded_along_their_length(tiled):
    mesh = jax.make_mesh((4,), ("time",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    x = normal(1, 1, 20, 8)
    function = recorded(ops.MultiHeadAttention(is_causal=True), x, x, x)
    weights = np.tril(np.exp(np.float64(x) @ x.mT / 8**0.5))
    expected = weights / weights.sum(-1, keepdims=True) @ x
    with jax.set_mesh(mesh):
        assert_close(function(jax.device_put(x, P(None, None, "time")), x, x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_types_err_by_about_their_precision(tiled, reference_step, dtype):
    inputs = packed_inputs(dtype)
    exact = reference_step(*(np.float32(x) for x in inputs[:3]), inputs[3])
    results = jax.jit(packed_step("xla", dtype))(*inputs)
    for got, expected in zip(*map(jax.tree.leaves, (results, exact)), strict=True):
        assert got.dtype == dtype
        error = np.linalg.norm(np.float32(got) - expected) / np.linalg.norm(expected)
        assert error < 2 * float(jnp.finfo(dtype).eps)


def test_a_step_takes_seven_products_in_the_operands_type(tiled):
    text = jax.jit(packed_step("xla", "bfloat16")).lower(*packed_inputs(jnp.bfloat16)).as_text()
    operands = [x.split(" : ")[-1].split("->")[0] for x in text.splitlines() if "dot_general" in x]
    assert [x.count("bf16") for x in operands] == [2] * 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key", "queries"),
    [
        ("sliding window", 2, slice(16, None)),
        full("segments of other keys", 20, slice(8)),
        full("boolean mask", 2, slice(None)),
        slow("additive mask", 2, slice(None)),
    ],
)
def test_wholly_masked_tiles_are_skipped_in_both_passes(tiled, name, key, queries):
    """A tile that is computed multiplies its masked values by 0, which leaves a NaN a NaN."""
    case = CASES[name]
    arrays, function = case.arrays(), case.function()
    arrays["value"][:, :, key] = np.nan

    @jax.jit
    def step(query):
        y, pull_back = jax.vjp(lambda query: function(arrays | {"query": query}), query)
        return y, *pull_back(jnp.ones_like(y))

    y, gradient = step(arrays["query"])
    assert_close(y[:, :, queries], in_numpy(case)[:, :, queries])
    assert np.isfinite(gradient[:, :, queries]).all()


def test_a_step_holds_few_of_its_scores():
    length = 16384
    floats = [jax.ShapeDtypeStruct((1, n, length, 8), "float32") for n in (4, 2, 2)]
    lowered = jax.jit(packed_step("xla")).lower(*floats, np.zeros((1, length), np.int32))
    temporaries = lowered.compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 4 * length**2 / 8  # An eighth of one head's scores.


def test_few_scores_and_scores_that_are_a_result_take_no_loop():
    def loops(length, **settings):
        x = np.zeros((1, 1, length, 8), np.float32)
        function = recorded(ops.MultiHeadAttention(**settings), x, x, x)
        return "scan" in str(jax.make_jaxpr(function)(x, x, x))

    assert [loops(128), loops(512), loops(512, num_outputs=4)] == [False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["batch, 2, 21, 8", "2, 2, length, 8"])
def test_export_with_symbolic_sizes(tiled, shape):
    g = Graph()
    x = g.input("float32", (None, 2, None, 8))
    g.output(ops.MultiHeadAttention(is_causal=True)(x, x, x))
    declared = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32")
    exported, x = jax.export.export(jax.jit(as_function(g)))(declared), normal(2, 2, LENGTH, 8)
    assert_close(exported.call(x), as_function(g, implementation="reference")(x))
