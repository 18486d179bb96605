import jax
import numpy as np
import optax
import pytest

from graph import Graph, NodeError, OnnxError, load_onnx, ops
from tests.support.onnx_models import as_function, assert_same, parse

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.preview.training": 1]>'
GRADIENT = "ai.onnx.preview.training.Gradient"
X = np.float32([1, -2, 3])


@pytest.mark.parametrize(
    ("op", "optimiser"),
    [
        (ops.Adam(epsilon=0), optax.adam(0.1, eps=0)),
        (ops.Adagrad(epsilon=0), optax.adagrad(0.1, 0, 0)),
        (ops.Momentum(), optax.sgd(0.1, 0.9)),
        (ops.Momentum(mode="nesterov"), optax.sgd(0.1, 0.9, nesterov=True)),
    ],
    ids=lambda x: repr(x) if isinstance(x, ops.Adam | ops.Adagrad | ops.Momentum) else "optax",
)
def test_several_steps_follow_optax(op, optimiser):
    graph = Graph()
    count = graph.input("int64", ())
    x, *accumulators = (graph.input("float32", (3,)) for _ in range(1 + op.accumulators))
    graph.output(*op(0.1, count, x, 2 * x, *accumulators))
    model = graph.compile()
    ours, theirs, state = [X, *[0 * X] * op.accumulators], X, jax.jit(optimiser.init)(X)
    update = jax.jit(optimiser.update)
    for step in range(1, 4):
        ours, _ = model.apply({}, {}, step, *ours)
        updates, state = update(2 * theirs, state)
        theirs = theirs + np.asarray(updates)
    assert_same(ours[0], theirs)
    with pytest.raises(NodeError, match="inputs for each tensor"):
        op(0.1, count, x)


def test_a_gradient_is_taken_at_its_own_inputs_and_can_be_nested():
    model = parse(
        f"""{HEADER} g (float[3] a, float[3] b) => (at_b, second) {{
            second = {GRADIENT}<xs = ["a"], y = "first">(a)
            first = {GRADIENT}<xs = ["a"], y = "y">(a)
            at_b = {GRADIENT}<xs = ["square"], zs = ["a"], y = "y">(a, b)
            square = Mul(a, a)
            cube = Mul(square, a)
            y = Mul(cube, w)
        }}""",
        w=np.float32([2, 2, 2]),
    )
    assert_same(as_function(model)(X, X + 5), [2 * (X + 5), 12 * X])


def test_a_gradient_of_an_unknown_tensor_is_refused():
    model = parse(f'{HEADER} g (float a) => (d) {{ d = {GRADIENT}<xs = ["a"], y = "loss">(a) }}')
    with pytest.raises(OnnxError, match="nothing produces 'loss'"):
        load_onnx(model)
