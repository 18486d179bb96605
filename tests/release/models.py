"""Small graphs of every sort, each with its inputs. Old releases run this file too."""

import jax
import numpy as np
import onnx

import graph
from graph import Graph, Sequential, load_onnx, ops


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def loaded(text, **options):
    opsets = '"": 21, "ai.onnx.ml": 3, "com.microsoft": 1, "local": 1'
    source = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}")
    return load_onnx(source, **options)


def tolerance(name):
    return 2e-2 if name == "mixed" else 1e-5  # XLA may round bfloat16 at other points.


def results(model, run):
    options = {"training": bool(run["training"]), "key": jax.random.key(1)}
    return model.apply(run["params"], run["state"], *run["inputs"], **options)


def results_and_gradients(model, run):
    """The gradients are those of the parameters and of the inputs that are floats."""
    floats = {i: x for i, x in enumerate(run["inputs"]) if x.dtype == np.float32}

    def loss(params, floats):
        inputs = [floats.get(i, x) for i, x in enumerate(run["inputs"])]
        outputs, state = results(model, run | {"params": params, "inputs": inputs})
        return sum(jax.numpy.sin(y + 1.0).sum() for y in jax.tree.leaves(outputs)), (outputs, state)

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(run["params"], floats)[::-1]


def convolutional():
    g = Graph()
    layers = Sequential(
        *(ops.Conv2d(2, 3, 3, bias=False), ops.BatchNorm2d(3), ops.Silu(), ops.MaxPool2d(2)),
        *(ops.Relu(), ops.Tanh(), ops.AdaptiveAvgPool2d(1), ops.Flatten(), ops.Dropout(0.25)),
        ops.Linear(3, 4),
    )
    g.output(layers(g.input("float32", ("batch", 2, None, None), name="image"), name="net"))
    return g, [normal(3, 2, 6, 8)]


def fused():
    g, inputs = convolutional()
    return g.optimise().fuse_elementwise_chains(), inputs


def language_model():
    g = Graph()
    tokens, labels = (g.input("int32", ("batch", "length")) for _ in range(2))
    tied = {"weight": g.parameter("table", (7, 4))}
    x = ops.RmsNorm(4)(ops.Embedding(7, 4)(tokens, weights=tied))
    x = x + ops.MultiHeadAttention(is_causal=True, q_num_heads=2, kv_num_heads=2)(x, x, x)
    x = ops.Silu()(ops.Linear(4, 4)(x)) * ops.Where()(x > 0, abs(x) ** 2, ops.Exp()(x) / 2)
    g.output(ops.CrossEntropy()(ops.Linear(4, 7, bias=False)(x, weights=tied), labels))
    return g, list(np.random.default_rng(0).integers(7, size=(2, 2, 5), dtype=np.int32))


def classifier():
    """It has a layer that nothing reads."""
    g = Graph()
    x = ops.Gelu()(g.input("float32", ("batch", 3)))
    ops.Linear(3, 2)(x, name="unused")
    g.output(ops.CrossEntropy()(ops.Linear(3, 5)(x[:, ::-1]), g.input("int32", ("batch",))))
    return g, [normal(2, 3), np.int32([4, 1])]


def integer_mask():
    g = Graph()
    x = g.input("float32", (1, 2, 3, 4))
    g.output(ops.MultiHeadAttention()(x, x, x, g.input("int32", (3, 3))))
    return g, [normal(1, 2, 3, 4), np.tri(3, dtype=np.int32)]


def subgraphs():
    g = loaded("""
    net (float[batch, 3] x, bool flag) => (float[batch, 3] y, float[2, batch, 3] trace)
        <float[3, 3] w = {0.1, -0.2, 0.3, 0.4, 0.5, -0.6, 0.7, 0.8, 0.9}, float[3] b = {1, -1, 0.5},
         float[3] scale = {1, 2, 3}, float[3] shift = {0, 1, 0},
         float[3] mean = {0.5, 0, -0.5}, float[3] var = {1, 2, 4}, int64 trips = {2}> {
        normed = BatchNormalization(x, scale, shift, mean, var)
        chosen = If(flag) <then_branch = t () => (p) { h = MatMul(normed, w) p = local.Act(h) },
                           else_branch = e () => (q) { q = Add(normed, b) }>
        y, trace = Loop(trips, "", chosen) <body = step (i, go, v) => (again, next, seen) {
            again = Identity(go)
            next = Mul(v, b)
            seen = Sin(v)
        }>
    }
    <domain: "local", opset_import: ["": 21]>
    Act (x) => (y) { y = Tanh(x) }""")
    return g, [normal(2, 3), np.array(True)]


def else_branch():
    g, (x, flag) = subgraphs()
    return g, [x, ~flag]


FIRST = [convolutional, fused, language_model, classifier, integer_mask, subgraphs, else_branch]


def layers():
    g = Graph()
    x = g.input("float32", ("batch", 4), name="x")
    for layer in range(2):
        with g.name_scope(f"layers.{layer}"):
            x = ops.Tanh()(ops.Linear(4, 4)(ops.LayerNorm(4)(x, name="norm"), name="up"), name="y")
    g.output(x)
    return g, [normal(3, 4)]


def adapted():
    g, inputs = layers()
    return graph.checkpoint(graph.lora(g, "up", rank=2, alpha=3), r"layers\.\d+"), inputs


def mixed():
    g, inputs = layers()
    return graph.mixed_precision(g, "bfloat16"), inputs


def part():
    g, inputs = layers()
    return graph.cut(g, "layers.0.y"), inputs


def packed_attention():
    g = Graph()
    query, key = g.input("float32", ("batch", "length", 8)), g.input("float32", (1, "length", 4))
    attend = ops.MultiHeadAttention(2, 1, is_causal=True, left_window_size=2)
    g.output(attend(query, key, key, segment_ids=g.input("int32", ("batch", "length"))))
    return g, [normal(1, 6, 8), normal(1, 6, 4), np.int32([[0, 0, 0, 0, 1, 1]])]


def post_training():
    g = Graph()
    hidden, teacher = g.input("float32", (3, 4)), g.input("float32", (3, 2))
    head, labels = g.parameter("head", (5, 4)), g.input("int32", (3,))
    g.output(
        *ops.LinearLogProbs(return_entropy=True)(hidden, head, labels),
        ops.LogProbs()(hidden, labels),
        ops.LinearDistillationLoss(beta=0.5)(hidden, head, teacher, normal(5, 2)),
        ops.DistillationLoss("sum")(hidden, normal(3, 4) ** 2),
    )
    return g, [normal(3, 4), normal(3, 2), np.int32([3, 0, 1])]


def patterns():
    """No weights, so an old model lacks its source; and every op that only the compiler records."""
    g = loaded("""
    net (float[1, 2, 3, 4] q, float[3, 4] h, float[4, 5] w, int64[3] labels, float[2] zeros)
        => (attended, loss, norm, larger, rounded) {
        two = Constant<value_float = 2.0>()
        k = Transpose<perm = [0, 1, 3, 2]>(q)
        scores = MatMul(q, k)
        scaled = Div(scores, two)
        p = Softmax(scaled)
        attended = MatMul(p, q)
        logits = MatMul(h, w)
        capped = Tanh(logits)
        loss = SoftmaxCrossEntropyLoss(capped, labels)
        squares = Mul(zeros, zeros)
        total = ReduceSum(squares)
        norm = Sqrt(total)
        larger = Max(zeros, squares)
        codes = QuantizeLinear(h, two)
        rounded = DequantizeLinear(codes, two)
    }""")
    return g, [normal(1, 2, 3, 4), normal(3, 4), normal(4, 5), np.int32([4, 0, 2]), 0 * normal(2)]


def microsoft():
    g = loaded("""
    net (float[1, 2, 3] x) => (y) <float[3] scale = {1, 2, 3}, float[3] bias = {0, 1, -1}> {
        h = com.microsoft.BiasGelu(x, bias)
        y = com.microsoft.SkipLayerNormalization(h, x, scale)
    }""")
    return g, [normal(1, 2, 3)]


def classical():
    g = loaded("""
    net (float[N, 2] x) => (y, label, scores) {
        y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0],
            nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0], nodes_values = [0.0, 0.0, 0.0],
            nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_truenodeids = [1, 0, 0],
            nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2],
            target_ids = [0, 0], target_weights = [-1.0, 3.0]>(x)
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints = [3, 7],
            coefficients = [1.0, 0.0, 0.0, 1.0], post_transform = "SOFTMAX">(x)
    }""")
    return g, [np.float32([[1, -1], [0, 2]])]


SECOND = [adapted, mixed, part, packed_attention, post_training, patterns, microsoft, classical]
