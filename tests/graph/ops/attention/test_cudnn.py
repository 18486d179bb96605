"""When cuDNN is chosen, and that it then gives what the XLA form does, wherever that works."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from graph import ops
from graph.ops.attention import cudnn, dispatch
from tests.graph.helpers import normal
from tests.graph.ops.calls import recorded
from tests.support.closeness import assert_close
from tests.support.cudnn import Gpu, simulated_cudnn
from tests.support.tiers import slow

pytestmark = pytest.mark.every_jax
Attention = ops.MultiHeadAttention
CAUSAL = {"is_causal": True}


def operands(dtype=jnp.bfloat16, size=8, batch=2):
    return [normal(batch, n, 12, size, seed=i).astype(dtype) for i, n in enumerate((4, 2, 2))]


@pytest.fixture(autouse=True)
def forget_trials():
    yield
    cudnn._failure.cache_clear()
    cudnn._works.cache_clear()


@pytest.fixture
def calls():
    """Each call of cuDNN that runs. On a GPU it is real, and the list says only that it is used."""
    with simulated_cudnn() as seen:
        yield seen


def with_gradients(function):
    def both(*inputs):
        y, pull_back = jax.vjp(function, *inputs)
        return y, pull_back(jnp.cos(y.astype("float32")).astype(y.dtype))

    return both


def assert_as_the_formula(transform, settings, inputs, placed=None, **others):
    """`transform` of the default on `placed`, against that of the plain formula in float32."""

    def function(arrays, implementation):
        samples = [x[(0,) * (x.ndim - 4)] for x in arrays]
        build = lambda *xs: Attention(**settings)(*xs, **others)  # noqa: E731
        return jax.jit(transform(recorded(build, *samples, implementation=implementation)))

    got = function(inputs, None)(*(placed or inputs))
    wide = [np.float32(x) for x in inputs]
    with jax.set_mesh(None):
        want = function(wide, "reference")(*wide)
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert np.linalg.norm(np.float32(a) - b) <= 0.02 * np.linalg.norm(b)


def trace(build, inputs, **options):
    """Whether the trace has cuDNN in it."""
    return "library_call" in str(jax.make_jaxpr(recorded(build, *inputs, **options))(*inputs))


@pytest.mark.on_device
@pytest.mark.parametrize(
    ("settings", "mask_type", "window"),
    [
        slow({}, "NO_MASK", None),
        slow(CAUSAL | {"scale": 0.2}, "CAUSAL", None),
        (CAUSAL | {"left_window_size": 3}, "CAUSAL", 4),
        slow({"left_window_size": 1, "right_window_size": 0}, "CAUSAL", 2),
        (CAUSAL | {"left_window_size": 2**63 - 1}, "CAUSAL", None),
        slow({"left_window_size": 11, "right_window_size": 2**63 - 1}, "NO_MASK", None),
    ],
)
def test_cudnn_is_handed_the_same_problem(calls, settings, mask_type, window):
    assert_as_the_formula(with_gradients, settings, operands())
    assert [call[:3] for call in calls] == [(name, mask_type, window) for name in ("fwd", "bwd")]


@pytest.mark.on_device
def test_key_lengths_go_to_cudnn_and_what_is_past_them_is_not_read(calls):
    inputs, lengths = operands(batch=3), np.int32([12, 5, 0])
    is_real = np.arange(12)[:, None] < lengths[:, None, None, None]
    placed = [inputs[0], *(np.where(is_real, x, x.dtype.type("nan")) for x in inputs[1:])]
    assert_as_the_formula(with_gradients, {}, inputs, placed, nonpad_kv_seqlen=lengths)
    assert [call.mask_type for call in calls] == ["PADDING"] * 2


def scanned(f):
    def twice(q, k, v):
        return jax.lax.scan(lambda q, _: (jax.checkpoint(f)(q, k, v), None), q, length=2)[0]

    return with_gradients(twice)


def second_derivative(f):
    return with_gradients(lambda *xs: with_gradients(f)(*xs)[1][0])


def shared_keys(f):
    return lambda q, k, v: jax.vmap(with_gradients(f), (1, None, None))(jnp.stack([q, -q], 1), k, v)


def two_cotangents(f):
    return lambda q, k, v: jax.vmap(jax.vjp(f, q, k, v)[1])(jnp.stack([q, q * q]))


def of_vmap(f):
    return with_gradients(lambda q, k, v: jax.vmap(f, (None, 0, None))(q, jnp.stack([k, v]), v))


TRANSFORMS = {
    "vmap of grad": shared_keys,
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, (xs[0], xs[2], xs[1])),
    "vmap of a pullback": two_cotangents,
    "grad of vmap": of_vmap,
    "grad of the values alone": lambda f: lambda q, k, v: with_gradients(lambda v: f(q, k, v))(v),
    "scan and checkpoint": scanned,
    "grad of grad": second_derivative,
    "jvp of grad": lambda f: lambda *xs: jax.jvp(with_gradients(f), xs, (xs[0], xs[2], xs[1])),
}


@pytest.mark.on_device
@pytest.mark.parametrize("name", [*[*TRANSFORMS][:2], *map(slow, [*TRANSFORMS][2:])])
def test_every_transform(calls, name):
    assert_as_the_formula(TRANSFORMS[name], CAUSAL, operands())
    assert calls or name in ("grad of grad", "jvp of grad")  # Those are the XLA form's.


def mesh_of(axis_types, shape):
    return Mesh(np.reshape(jax.devices("cpu"), shape), ("dp", "tp"), axis_types=axis_types)


AUTO, EXPLICIT = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2
HEADS, SEQUENCE, MIXED = P("dp", "tp"), P(None, None, "tp"), (AxisType.Explicit, AxisType.Auto)


@pytest.mark.parametrize(
    ("axis_types", "shape", "specs", "local"),
    [
        (AUTO, (1, 4), (HEADS, P(), P()), (2, 12, 2, 8)),  # Two key heads.
        (AUTO, (1, 4), (SEQUENCE,) * 3, None),
        slow(AUTO, (2, 2), (SEQUENCE,) * 3, (2, 12, 2, 8)),
        slow(AUTO, (2, 2), (HEADS,) * 3, (1, 12, 2, 8)),
        slow(AUTO, (2, 2), (P(None, None, None, "tp"), P("dp"), P()), None),
        slow(EXPLICIT, (2, 2), (HEADS,) * 3, (1, 12, 2, 8)),
        slow(EXPLICIT, (2, 2), (P("dp"), P(), P()), (1, 12, 4, 8)),
        slow(EXPLICIT, (2, 2), (SEQUENCE, P(), P()), None),
        slow(MIXED, (2, 2), (HEADS,) * 3, (1, 12, 2, 8)),
    ],
)
def test_every_layout(calls, axis_types, shape, specs, local):
    mesh, inputs = mesh_of(axis_types, shape), operands()
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(inputs, specs, strict=True)]
    with jax.set_mesh(mesh):
        assert_as_the_formula(with_gradients, CAUSAL, inputs, placed)
    assert {call.name for call in calls} == {"fwd", "bwd"}
    assert local is None or np.prod(calls[0].shape) <= np.prod(local)


@pytest.mark.slow
@pytest.mark.parametrize("manual", [{"dp", "tp"}, {"dp"}], ids=["all axes", "one axis"])
def test_inside_shard_map(calls, manual):
    mesh, inputs = mesh_of(AUTO, (2, 2)), operands()

    def step(**settings):
        attend = recorded(Attention(**CAUSAL, **settings), *(x[:1] for x in inputs))
        options = {"mesh": mesh, "in_specs": P("dp"), "out_specs": P("dp"), "axis_names": manual}
        return jax.jit(with_gradients(jax.shard_map(attend, **options)))(*inputs)

    assert_close(step(), step(cudnn=False), 3e-2)
    assert bool(calls) == (len(manual) == 2)


def test_a_program_for_a_cpu_takes_the_xla_form():
    with simulated_cudnn(on_cpu=False) as calls:
        assert_as_the_formula(with_gradients, CAUSAL, operands())
    assert not calls


@pytest.mark.slow
def test_an_export_takes_the_xla_form_and_a_program_for_cuda_does_not():
    inputs = operands()
    with simulated_cudnn(on_cpu=False):
        step = jax.jit(with_gradients(recorded(Attention(**CAUSAL), *inputs)))
        lowered = step.trace(*inputs).lower(lowering_platforms=("cuda",))
        exported = jax.export.export(step, platforms=["cuda", "cpu"])(*inputs)
        assert "__cudnn$fmha" in lowered.as_text()
        assert_close(exported.call(*inputs), step(*inputs), 1e-2)


REFUSED = {
    "softcap": lambda q, k, v, **s: Attention(softcap=30, **s)(q, k, v),
    "mask": lambda q, k, v, **s: Attention(**s)(q, k, v, np.tri(12) > 0),
    "segment ids": lambda q, k, v, **s: Attention(**s)(q, k, v, segment_ids=np.int32([[0] * 12])),
    "scale that": lambda q, k, v, **s: Attention(scale=-1, **s)(q, k, v),
    "window without": lambda q, k, v, **s: Attention(right_window_size=2, **s)(q, k, v),
    "causal mask after": lambda q, k, v, **s: Attention(is_causal=True, **s)(q, k, v, None, k, v),
    "values of another size": lambda q, k, v, **s: Attention(**s)(q, k, v[..., :4]),
}


@pytest.mark.parametrize("option", REFUSED)
def test_an_option_that_cudnn_lacks_means_xla_unless_it_was_asked_for(calls, option):
    assert not trace(REFUSED[option], operands())
    with pytest.raises(ValueError, match=f"cudnn=True takes no {option}"):
        trace(lambda *xs: REFUSED[option](*xs, cudnn=True), operands())


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "implementation", "is_used"),
    [
        ("8.0", jnp.float16, 128, None, True),
        ("9.0", jnp.bfloat16, 256, "mosaic_gpu", True),
        ("8.0", jnp.bfloat16, 256, None, False),
        ("7.5", jnp.float16, 64, None, False),
        ("gfx942", jnp.float16, 64, None, False),
        ("9.0", jnp.float32, 64, None, False),
        ("9.0", jnp.bfloat16, 12, None, False),
        ("9.0", jnp.bfloat16, 64, "xla", False),
    ],
)
def test_the_choice(calls, capability, dtype, size, implementation, is_used):
    with mock.patch.object(dispatch, "_default_device", lambda: Gpu(capability)):
        assert trace(Attention(), operands(dtype, size), implementation=implementation) == is_used


def test_an_unusable_cudnn_means_xla_and_one_warning(calls):
    def fail(*problem):
        raise RuntimeError("cuDNN is not detected.")

    with (
        mock.patch.object(cudnn, "_try", fail),
        pytest.warns(UserWarning, match="uses XLA.*cuDNN is not detected") as warned,
    ):
        for is_causal in True, False:
            assert not trace(Attention(is_causal=is_causal), operands())
    assert len(warned) == 1


def test_asking_for_cudnn_without_it_is_an_error():
    with (
        jax.default_device(jax.devices("cpu")[0]),
        pytest.raises(ValueError, match=r"cudnn=True needs cuDNN, an NVIDIA GPU.* on CpuDevice"),
    ):
        trace(Attention(cudnn=True), operands())


@pytest.mark.parametrize(
    ("has_window", "has_lengths", "error"),
    [slow(True, False, 0), (False, True, 0), (True, False, 9)],
)
def test_the_trial_compares_results_even_inside_a_trace(has_window, has_lengths, error):
    trial, found = (jax.devices("cpu")[0], jnp.dtype(jnp.bfloat16), 8, has_window, has_lengths), []
    with simulated_cudnn(window_error=error, trial=True):
        jax.eval_shape(lambda: found.append(cudnn._failure(cudnn.Probe(*trial))))
    assert found == ["its results differ from XLA's" if error else None]
