"""`mixed_precision` narrows matmuls and nothing else."""

import jax.numpy as jnp
import numpy as np
import pytest

from graph import load_onnx, mixed_precision, ops
from tests.graph.helpers import graph_of, normal
from tests.graph.passes.models import decoder, equations, operand_types, product_types, resnet, step
from tests.support.closeness import assert_close
from tests.support.layers import layer_graph
from tests.support.onnx_models import parse

pytestmark = pytest.mark.usefixtures("unoptimised")


def rounded(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float64)


def yolo_attention():
    return layer_graph(ops.Attention(8, 2, 2), (2, 8, 3, 3)), (normal(2, 8, 3, 3),)


@pytest.mark.parametrize("build", [decoder, resnet, yolo_attention])
def test_every_matmul_is_narrow_and_every_statistic_is_wide(build):
    g, inputs = build()
    found = equations(mixed_precision(g, "bfloat16"), inputs)
    assert product_types(found) == {"bfloat16"}
    assert operand_types(found, "rsqrt", "log", "sin", "cos") == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize("build", [decoder, resnet])
def test_loss_and_gradients_are_close_and_keep_their_types(build):
    g, inputs = build()
    (loss, state), gradients = step(mixed_precision(g, jnp.bfloat16), inputs)
    (expected_loss, _), expected = step(g, inputs)
    assert {x.dtype.name for x in (loss, *state.values(), *gradients.values())} == {"float32"}
    assert loss != expected_loss
    assert_close(loss, expected_loss, 0.03)
    got, expected = (np.concatenate([x.ravel() for x in d.values()]) for d in (gradients, expected))
    assert np.linalg.norm(got - expected) < 0.1 * np.linalg.norm(expected)


def test_operands_are_rounded_in_subgraphs_too_but_angles_are_not():
    model = parse(
        """g (float[3, 4] x, bool c, float[1, 1] position) => (float y, float sine) {
            y = If(c) <
                then_branch = t () => (float a) { a = MatMul(x, w) },
                else_branch = e () => (float b) { b = Identity(x) }>
            outer = MatMul(position, frequencies)
            angles = Concat<axis = 1>(outer, outer)
            sine = Sin(angles)
        }""",
        w=(w := normal(4, 4)),
        frequencies=np.float32([[1.0, 0.37]]),
    )
    compiled = mixed_precision(load_onnx(model), "bfloat16").compile()
    x = normal(3, 4, seed=1)
    (y, sine), _ = compiled.apply(*compiled.init(), x, True, np.float32([[4001]]))
    assert y.dtype == np.float32
    exact = rounded(x) @ rounded(w)  # XLA may skip the rounding of the result.
    assert np.allclose(y, exact, 0, 1e-6) or np.array_equal(y, rounded(exact))
    assert_close(sine, np.sin(4001 * np.array([[1.0, 0.37] * 2])), 1e-3)


def test_angles_in_a_subgraph_are_not_rounded():
    def build(position):
        body = position.graph.subgraph()
        body.output(ops.Sin()(body.capture(position) @ np.float32([[0.37]])))
        return ops.If(body, body)(position[0, 0] > 0)

    position = np.float32([[4001]])
    model = mixed_precision(graph_of(build, position), "bfloat16").compile()
    assert_close(model.apply({}, {}, position)[0], np.sin([[4001 * 0.37]]), 1e-3)


@pytest.mark.parametrize("dtype", ["int32", "float16"])
def test_other_types_are_left_alone(dtype):
    x = np.full((2, 2), 257 if dtype == "int32" else 1.001, dtype)
    model = mixed_precision(graph_of(lambda x: x @ x, x), "bfloat16").compile()
    y, _ = model.apply({}, {}, x)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y, x @ x)


def test_float32_undoes_it_and_other_types_are_refused():
    g, inputs = resnet()
    undone = mixed_precision(mixed_precision(g, "float16"), "float32")
    assert product_types(equations(undone, inputs)) == {"float32"}
    for dtype in ("int8", "bf16", None):
        with pytest.raises(ValueError, match="must be bfloat16 or float16"):
            mixed_precision(g, dtype)
