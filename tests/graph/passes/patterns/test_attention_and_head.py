"""Spelled-out attention and heads compile to memory-efficient ops, and mean the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from graph import Graph, load_onnx, ops
from graph.ops.attention import dispatch
from graph.passes import patterns
from tests.support.onnx_models import assert_same, parse, run_onnxruntime
from tests.support.tiers import slow

pytestmark = pytest.mark.usefixtures("unoptimised")

QUERIES, KEYS, CLASSES = 5, 7, 11


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


KEEP = normal(2, 1, QUERIES, KEYS) > -0.3
KEEP[1, 0, 2] = False  # This query sees no key.
KEEP[0, 0, 3, 0] = True
ARRAYS = {
    "q": normal(2, 3, QUERIES, 4),
    "k": normal(2, 3, 4, KEYS),
    "v": normal(2, 3, KEYS, 6),
    "shared": normal(2, 1, 4, KEYS),
    "bias": normal(3, QUERIES, KEYS),
    "slopes": normal(6, 1, KEYS),
    "heads": normal(3, 1, 1),
    "keep": KEEP,
    "h": normal(2, 4, 3),
    "w": normal(3, CLASSES),
    "b": normal(CLASSES),
    "t": np.float32([0.7]),
    "labels": np.array([[1, 10, -100, 3], [0, 5, 5, 2]]),
}
CONSTANTS = {
    "zero": np.float32(0),
    "two": np.float32(2),
    "nine": np.float32(9),
    "inf": np.float32(-np.inf),
    "least": np.finfo(np.float32).min,
    "rows": [-1, CLASSES],
    "flat": [-1],
    "start": [0],
    "one": [1],
    "last": [-1],
    "far": [2**62],
    "back": [-(2**62)],
    "four": [2, 3, QUERIES, KEYS],
    "three": [6, QUERIES, KEYS],
    "q3": [6, QUERIES, 4],
    "k3": [6, 4, KEYS],
    "v3": [6, KEYS, 6],
}


def model_of(nodes):
    """A model whose inputs are the `ARRAYS` that it mentions, and those arrays."""
    words = nodes.translate(str.maketrans("(),", "   ")).split()
    arrays = {name: x for name, x in ARRAYS.items() if name in words}
    types = {"f": "float", "b": "bool", "i": "int64"}
    inputs = ", ".join(f"{types[x.dtype.kind]}{list(x.shape)} {name}" for name, x in arrays.items())
    constants = {name: x for name, x in CONSTANTS.items() if name in words}
    return parse(f"g ({inputs}) => (y) {{ {nodes} }}", **constants), arrays


def differentiated(model, arrays):
    """The result and its gradients."""
    floats = {name: x for name, x in arrays.items() if x.dtype.kind == "f"}

    def loss(floats):
        y, _ = model.apply({}, {}, arrays | floats)
        return jnp.sin(y).sum(), y

    gradients, y = jax.jit(jax.grad(loss, has_aux=True))(floats)
    return [y, *gradients.values()]


def check(monkeypatch, nodes, spied, is_fused):
    """Compares values with onnxruntime's, and gradients with those of the nodes as they stand."""
    source, arrays = model_of(nodes)
    owner, name = spied
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: calls.append(1) or real(*args, **kw))
    actual = differentiated(load_onnx(source).compile(), arrays)
    assert bool(calls) == is_fused
    assert_same(actual[:1], run_onnxruntime(source, *arrays.values()), atol=1e-5)
    monkeypatch.setattr(patterns, "RULES", [])
    assert_same(actual, differentiated(load_onnx(source).compile(), arrays), 1e-4, 1e-5)


SCORES, MIX = "s = MatMul(q, k)", "p = Softmax(m) y = MatMul(p, v)"
GUARDED = "p = Softmax(m) nan = IsNaN(p) r = Where(nan, zero, p) y = MatMul(r, v)"
ATTENTION = {
    "finite mask": f"{SCORES} a = Div(s, two) c = Where(keep, zero, least) m = Add(a, c) {MIX}",
    "infinite mask": f"{SCORES} c = Where(keep, zero, inf) m = Add(c, s) {GUARDED}",
    "filled": f"{SCORES} hide = Not(keep) m = Where(hide, least, s) {MIX}",
    "bias and mask": f"{SCORES} a = Add(s, bias) c = Where(keep, zero, least) m = Add(a, c) {MIX}",
    "soft cap": f"{SCORES} a = Div(s, nine) c = Tanh(a) m = Mul(c, two) {MIX}",
    "temperature": f"s = MatMul(q, shared) a = Add(s, bias) m = Mul(heads, a) {MIX}",
    "heads in the batch": """a = Reshape(q, q3) c = Reshape(k, k3) d = Reshape(v, v3)
        s = MatMul(a, c) e = Reshape(s, four) f = Add(e, bias) m = Reshape(f, three)
        p = Softmax(m) r = Dropout(p) y = MatMul(r, d)""",
    "bias before a reshape": f"""a = Reshape(q, q3) c = Reshape(k, k3) s = MatMul(a, c)
        e = Add(s, slopes) f = Reshape(e, four) d = Where(keep, zero, least) m = Add(f, d) {MIX}""",
}
NOT_ATTENTION = {
    "over queries": f"{SCORES} p = Softmax<axis = 2>(s) y = MatMul(p, v)",
    "weak mask": f"{SCORES} m = Where(keep, s, two) {MIX}",
    "two fills": f"{SCORES} a = Add(s, bias) m = Where(keep, a, least) {MIX}",
    "squared": f"{SCORES} m = Mul(s, s) {MIX}",
    "weights read": f"{SCORES} p = Softmax(s) a = MatMul(p, v) c = ReduceMax(p) y = Add(a, c)",
}


def cases(fused, other, quick):
    return [name if name in quick else slow(name) for name in fused | other]


@pytest.mark.parametrize("case", cases(ATTENTION, NOT_ATTENTION, ["finite mask", "infinite mask"]))
def test_attention(monkeypatch, case):
    monkeypatch.setattr(dispatch, "FEW_SCORES", 16)
    nodes = (ATTENTION | NOT_ATTENTION)[case]
    check(monkeypatch, nodes, (dispatch, "blockwise_attention"), case in ATTENTION)


def test_few_scores_are_computed_as_written(monkeypatch):
    check(monkeypatch, ATTENTION["finite mask"], (dispatch, "attention"), is_fused=False)


LOSS = "SoftmaxCrossEntropyLoss<ignore_index = -100>"
FLATTENED = f"r = Reshape(z, rows) l = Reshape(labels, flat) y = {LOSS}(r, l)"
HEADS = {
    "shifted": f"""a = MatMul(h, w) c = Add(b, a) d = Cast<to = 1>(c) e = Slice(d, start, last, one)
        z = Slice(e, start, far, last) next = Slice(labels, one, far, one)
        r = Reshape(z, rows) l = Reshape(next, flat) y = {LOSS}(r, l)""",
    "transposed": f"a = MatMul(h, w) z = Transpose<perm = [0, 2, 1]>(a) y = {LOSS}(z, labels)",
    "signed weights": f"""a = MatMul(h, w) z = Transpose<perm = [0, 2, 1]>(a)
        y = {LOSS}(z, labels, b)""",
    "direct, with signed weights": f"""r = Flatten<axis = 2>(h) z = Gemm(r, w)
        l = Reshape(labels, flat) y = {LOSS}(z, l, b)""",
    "soft cap": f"a = MatMul(h, w) c = Div(a, nine) d = Tanh(c) z = Mul(d, two) {FLATTENED}",
    "temperature": f"a = MatMul(h, w) c = Mul(a, two) d = Add(c, b) z = Div(d, t) {FLATTENED}",
    "log-softmax": """a = MatMul(h, w) z = LogSoftmax(a) r = Reshape(z, rows)
        l = Reshape(labels, flat) y = NegativeLogLikelihoodLoss<ignore_index = -100>(r, l)""",
}
NOT_HEADS = {
    "classes reversed": f"a = MatMul(h, w) z = Slice(a, last, back, last, last) {FLATTENED}",
    "classes mixed": f"a = MatMul(h, w) z = Transpose<perm = [0, 2, 1]>(a) {FLATTENED}",
    "signed weights, no head": f"""a = MatMul(h, w) c = Abs(a) z = Transpose<perm = [0, 2, 1]>(c)
        y = {LOSS}(z, labels, b)""",
    "bias for each row": f"a = MatMul(h, w) c = ReduceSum(h, last) z = Add(a, c) {FLATTENED}",
}


@pytest.mark.parametrize("case", cases(HEADS, NOT_HEADS, ["shifted", "classes mixed"]))
def test_head(monkeypatch, case):
    check(
        monkeypatch, (HEADS | NOT_HEADS)[case], (ops.LinearCrossEntropy, "keywords"), case in HEADS
    )


def test_a_python_number_does_not_widen_recorded_attention():
    g = Graph()
    x = g.input("bfloat16", (4, 2))
    g.output(ops.Softmax()(x @ x.T * 0.5) @ x)
    model = g.compile()
    assert model.graph.nodes[-1].op.kind == "SpelledOutAttention"
    assert model.apply({}, {}, jnp.ones((4, 2), jnp.bfloat16))[0].dtype == jnp.bfloat16
