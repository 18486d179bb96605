"""A user's op loads from ONNX files, by domain, name and version."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from graph import OnnxError, Op, load_onnx, ops
from graph.onnx import register
from graph.onnx.load import registry
from graph.op import DType, OnnxOp
from tests.support.closeness import assert_close
from tests.support.onnx_models import parse

X = np.float32([1, -2, 3])


class Snake(OnnxOp):
    """`x + sin(frequency · x)² · gain`."""

    base_frequency: float = 1.0

    onnx_domain = "org.example.audio"
    onnx_since = 2

    def apply(self, x, gain):
        return x + jnp.sin(self.base_frequency * x) ** 2 * gain


class LaterSnake(Op):
    onnx_domain, onnx_name, onnx_since = "org.example.audio", "Snake", 4

    def apply(self, x, gain):
        return x * gain


class Quantise(OnnxOp):
    precision: int
    result: DType

    onnx_domain = "org.example.audio"

    def apply(self, x):
        return (x * 2**self.precision).astype(self.result)


def model_of(node, version=2, opset=21):
    imports = f'<ir_version: 10, opset_import: ["": {opset}, "org.example.audio": {version}]>'
    return parse(f"{imports} g (float[3] x) => (y) {{ y = {node} }}", w=np.float32([2, 2, 2]))


def result_of(source):
    model = load_onnx(source).compile()
    return model.apply(*model.init(), X)[0]


@pytest.fixture(autouse=True)
def own_registrations(monkeypatch):
    copied = {operator: dict(kinds) for operator, kinds in registry._registered.items()}
    monkeypatch.setattr(registry, "_registered", copied)


def test_a_file_that_uses_a_users_domain_loads_and_trains(tmp_path):
    onnx.save(model_of("org.example.audio.Snake<baseFrequency = 0.5>(x, w)"), tmp_path / "m.onnx")
    model = load_onnx(tmp_path / "m.onnx").compile()
    params, state = model.init()
    assert_close(model.apply(params, state, X)[0], X + 2 * np.sin(X / 2) ** 2)
    gradient = jax.grad(lambda params: model.apply(params, state, X)[0].sum())(params)
    assert_close(gradient, {"w": np.sin(X / 2) ** 2})


def test_the_opset_chooses_the_kind():
    for version, kind in {2: Snake, 3: Snake, 4: LaterSnake, 9: LaterSnake}.items():
        g = load_onnx(model_of("org.example.audio.Snake(x, w)", version))
        assert type(g.nodes[-1].op) is kind


def test_a_fields_annotation_says_whether_an_integer_is_an_element_type():
    y = result_of(model_of("org.example.audio.Quantise<precision = 3, result = 3>(x)"))
    assert (y.dtype, y.tolist()) == (np.int8, [8, -16, 24])


@pytest.mark.parametrize(
    ("node", "version", "message"),
    [
        ("Snake(x, w)", 1, "opset 1 has no operator org.example.audio.Snake"),
        ("Snake<phase = 1.0>(x, w)", 2, "attribute 'phase' is not supported"),
        ('Snake<baseFrequency = "a">(x, w)', 2, "base_frequency must be float"),
        ("Snake(x)", 2, r"takes \(x, gain\), but got 1"),
        ("Snake(x, , )", 2, "needs the input gain"),
        ("Quantise<result = 3>(x)", 2, "precision"),
        ("Adder(x)", 2, "org.example.audio.Adder is not supported"),
    ],
)
def test_a_bad_node_is_refused_at_load(node, version, message):
    with pytest.raises(OnnxError, match=message):
        load_onnx(model_of(f"org.example.audio.{node}".replace(", , ", ', ""'), version))


def test_a_library_kind_is_replaced_only_by_register():
    class Relu(OnnxOp):
        def apply(self, x):
            return -x

    assert_close(result_of(model_of("Relu(x)")), X.clip(0))
    register(Relu, since=14)
    assert_close(result_of(model_of("Relu(x)")), -X)
    assert_close(result_of(model_of("Relu(x)", opset=13)), X.clip(0))


def test_register_gives_a_kind_another_name_or_an_earlier_opset():
    register(ops.Silu, domain="org.example.audio", name="Smooth")
    assert_close(result_of(model_of("org.example.audio.Smooth(x)")), X / (1 + np.exp(-X)))
    register(ops.Mish)
    assert_close(result_of(model_of("Mish(x)", opset=13)), X * np.tanh(np.logaddexp(0, X)))
    with pytest.raises(TypeError, match=r"expected a subclass of graph\.Op"):
        register(ops.Relu())


def test_a_base_class_of_the_library_is_no_operator():
    with pytest.raises(OnnxError, match="the operator Reduce is not supported"):
        load_onnx(model_of("Reduce(x)"))
