"""Ops are immutable values, and a user's op is an op like any other."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from graph import Context, Graph, Op, Static, TensorType, Weight, ops
from graph.op import DType, OnnxNode
from tests.graph.helpers import KEY, graph_of, normal, run
from tests.support.closeness import assert_close


class Settings(Op):
    scale: float = 1.0
    sizes: int | tuple[int, ...] = 1
    dtype: DType | None = None
    mode: Literal["a", "b"] = "a"
    table: np.ndarray | None = None

    def apply(self, x):
        return x * self.scale


def test_fields_are_coerced_to_their_annotations():
    op = Settings(2, [np.int64(3), 4], "bfloat16", table=[1, 2])
    assert (type(op.scale), op.sizes, op.dtype) == (float, (3, 4), jnp.bfloat16)
    assert not op.table.flags.writeable
    assert repr(op) == "Settings(scale=2.0, sizes=(3, 4), dtype=bfloat16, table=[1, 2])"


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"sizes": 1.5}, TypeError, r"Settings: sizes must be int or tuple\[int, ...\], got 1.5"),
        ({"scale": "2"}, TypeError, "scale must be float, got '2'"),
        ({"dtype": "float33"}, TypeError, "dtype must be dtype or None, got 'float33'"),
        ({"mode": "c"}, ValueError, "mode must be 'a' or 'b', got 'c'"),
    ],
)
def test_a_bad_field_is_named(settings, error, message):
    with pytest.raises(error, match=message):
        Settings(**settings)


def test_ops_are_compared_by_their_bits():
    assert Settings(0.0) != Settings(-0.0)
    assert ops.MaskedFill(1) != ops.MaskedFill(1.0)
    assert ops.Relu() != ops.Tanh()
    assert len({Settings(np.nan, table=[1]), Settings(np.nan, table=np.array([1]))}) == 1


def test_ops_are_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError, match="Linear"):
        ops.Linear(2, 3).bias = False


def test_a_dataclass_decorator_changes_nothing():
    @dataclasses.dataclass(frozen=True)
    class Scale(Op):
        factor: float

        def apply(self, x: "NotImported"):  # noqa: F821
            return x * self.factor

    assert Scale(0.0) != Scale(-0.0)
    assert_close(run(Scale(2), np.ones(2, np.float32)), np.full(2, 2))


def test_onnx_attributes_become_fields():
    assert ops.Gemm.from_onnx(OnnxNode(13, {"transB": 1}, [], 1)) == ops.Gemm(trans_b=True)
    with pytest.raises(ValueError, match="Relu: attribute 'slope' is not supported"):
        ops.Relu.from_onnx(OnnxNode(13, {"slope": 1}, [], 1))


class RunningPeak(Op):
    """Weights, state, several inputs, several results and another dtype."""

    features: int

    def weights(self):
        return {
            "gain": Weight((self.features,), 2.0),
            "peak": Weight((), -np.inf, trainable=False),
        }

    def apply(self, x, repeats: Static, offset=None, *, context: Context):
        y = jnp.tile(x * context.weight("gain", x.dtype), repeats.tolist())
        y = y if offset is None else y + offset
        if context.training:
            context.update("peak", jnp.maximum(context.weight("peak"), y.max()))
        return y, y > 0


def test_a_custom_op_with_weights_and_state():
    g = Graph()
    y, positive = RunningPeak(3)(g.input("float32", ("n", 3)), [1, 2], offset=1.0, name="p")
    assert (y.shape, positive.shape, positive.dtype) == (("n", 6), ("n", 6), bool)
    g.output(y, positive)
    model, x = g.compile(), normal(2, 3)
    params, state = model.init()
    assert (list(params), list(state)) == (["p.gain"], ["p.peak"])
    (y, positive), state = model.apply(params, state, x, training=True)
    expected = np.tile(2 * x, 2) + 1
    assert_close((y, positive, state), (expected, expected > 0, expected.max()))


def test_a_host_op_has_its_own_shape_rule():
    class Positive(Op):
        host = True

        def apply(self, x):
            return x[x > 0]

        def infer(self, x):
            return TensorType((None,), x.dtype)

    x = np.array([1, -2, 3], np.float32)
    g = graph_of(lambda x: Positive()(x * 2) + 1, x)
    assert g.nodes[-1].shape == (None,)
    assert_close(g.compile().apply({}, {}, x)[0], np.array([3, 7]))
    with pytest.raises(ValueError, match=r"positive_0: .*has no gradient"):
        jax.grad(lambda x: g.compile().apply({}, {}, x)[0].sum())(x)


def test_custom_wraps_a_function_and_its_backward_rule():
    @jax.custom_vjp
    def round_through(x):
        return jnp.round(x)

    round_through.defvjp(lambda x: (jnp.round(x), None), lambda _, cotangent: (cotangent,))
    scale = ops.Custom(lambda a, b, data: a * b * data, name="scale", data=3)
    x = normal(4)
    model = graph_of(lambda x: scale(ops.Custom(round_through)(x), 2.0), x).compile()
    value, gradient = jax.value_and_grad(lambda x: model.apply(*model.init(KEY), x)[0].sum())(x)
    assert_close((value, gradient), (6 * np.round(x).sum(), np.full(4, 6)))


def test_wrong_calls_say_what_is_wrong():
    x = Graph().input("float32", (2,))
    with pytest.raises(TypeError, match=r"add_0: Add takes \(a, b\), but got 1 inputs"):
        ops.Add()(x)
    with pytest.raises(TypeError, match="Relu: unexpected input 'y'"):
        ops.Relu()(y=x)
    with pytest.raises(TypeError, match="Relu: needs a symbolic tensor"):
        ops.Relu()(np.ones(2))
    with pytest.raises(TypeError, match="Empty has no apply method"):
        type("Empty", (Op,), {})()(x)
