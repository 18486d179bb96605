"""Ops that are not exactly one ONNX operator, with inputs whose first axis is a batch."""

import math

import numpy as np

from graph import ops
from tests.graph.helpers import normal

BATCH = 5
X = 3 * normal(BATCH, 4, 7)
IMAGES = {1: X, 2: normal(BATCH, 4, 7, 6), 3: normal(BATCH, 4, 5, 4, 6)}
LABELS = np.int32([[1, 6, -100, 0], [2, 3, 4, 5], [-100] * 4, [0, 0, 1, 1], [6, 5, 4, 3]])
ROWS = np.int32([1, 2, 0, 3, 1])


def _of_rank(rank):
    def layer_class(stem):
        return getattr(ops, f"{stem}{rank}d")

    mode = ("reflect", "circular", "replicate")[rank - 1]
    pads = (2, 1, 0, -1, 1, 1)[: 2 * rank]
    layers = [
        layer_class("Conv")(4, 6, 3, 2, 1, groups=2),
        layer_class("Conv")(4, 2, 2, padding="same", bias=False, padding_mode=mode),
        layer_class("ConvTranspose")(4, 6, 3, 2, rank - 1, 1, groups=2),
        layer_class("MaxPool")(3, 2, 1, ceil_mode=True, return_indices=rank == 2),
        layer_class("AvgPool")(3, 2, 1, True, rank == 1, divisor_override=5 if rank == 2 else None),
        layer_class("LpPool")((2, math.inf, 4)[rank - 1], 2, ceil_mode=True),
        layer_class("AdaptiveAvgPool")((1, (3, None), (2, 3, 8))[rank - 1]),
        layer_class("BatchNorm")(4, affine=rank != 3, track_running_stats=rank != 1),
        layer_class("InstanceNorm")(4, affine=rank == 1, track_running_stats=rank == 3),
        layer_class("ConstantPad")(pads, 1.5),
        *(layer_class(f"{stem}Pad")(pads) for stem in ("Reflection", "Replication", "Circular")),
    ]
    return [(layer, IMAGES[rank]) for layer in layers]


# The last class is absent, as in a padded vocabulary.
PADDED = np.pad(X, [(0, 0), (0, 0), (0, 1)], constant_values=-np.inf)
SOFT_LABELS = np.pad(np.exp(-X) / np.exp(-X).sum(-1, keepdims=True), [(0, 0), (0, 0), (0, 1)])


def _loss_with_every_option(reduction, labels=LABELS):
    def build(logits, labels, weights, start):
        loss = ops.CrossEntropy(
            reduction, label_smoothing=0.1, z_loss=0.01, logit_scale=0.7, softcap=4.0
        )
        return loss(logits, labels, weights, np.linspace(0.5, 2, 8), start, 3)

    return build, PADDED, labels, np.abs(X[..., 0]), ROWS


def _head(hidden, labels):
    weight, bias = hidden.graph.parameter("weight", (7, 7)), hidden.graph.parameter("bias", (7,))
    return ops.LinearCrossEntropy()(hidden, weight, labels, bias, denominator=3.0)


def _post_training(x, labels):
    weight, kept = normal(7, 7), x[..., 0] > -2
    pairs = ops.Abs()(labels[..., None] + np.int32([0, 3])) % 7
    return (
        *ops.LogProbs(softcap=3, return_entropy=True)(x, labels, kept, 0.7),
        ops.LinearLogProbs()(x, weight, pairs, normal(7)),
        ops.DistillationLoss("none", beta=0.3, teacher_softcap=2)(x, -x, kept, 2.0, labels, 0.5),
        ops.DistillationLoss(beta=1)(x, x / 2, kept),
        ops.LinearDistillationLoss("sum")(x, weight / 4, x / 4, weight.T, normal(7)),
    )


def _rotary(x):
    angles = ops.Range()(0, ops.ShapeOf()(x)[1]).astype("float32")[:, None] * np.array([1.0, 0.1])
    return ops.RotaryEmbedding(num_heads=2)(x, ops.Cos()(angles), ops.Sin()(angles))


def _indexing(x, rows):
    picks = np.array([[0], [2]])
    return (
        x[:, 1, ::-2, None],
        x[..., -1],
        x[:, rows],
        x[:, picks, [1, -1, 3]],
        x[:, picks, :, [1, 0]],
        x[0, ..., rows],
        x[:, np.array([True, False, True, True])],
        x[x[:, :, 0, 0] > 0],
    )


def _promotion(x, rows):
    return (
        x * rows[:, None, None] + 2,
        rows + ops.ShapeOf()(x)[0],
        rows / 2,
        rows**2,
        2.0**x,
        x % -1.5,
        x // 2,
        ops.Where()(x > 0, 1.0, x) * np.linspace(0, 1, 7),
        ops.Sqrt()(rows),
    )


_ACTIVATIONS = [
    *(ops.Hardtanh(-2, 1), ops.Threshold(0.5, -2), ops.Softplus(2, 3)),
    *(ops.Gelu(), ops.Gelu(True), ops.Hardsigmoid(), ops.Hardswish(), ops.LeakyRelu(0.2, True)),
    *(ops.Relu(True), ops.Selu(), ops.Elu(), ops.Celu(2), ops.Mish(), ops.Swish(2), ops.Expm1()),
    ops.Fused((ops.Abs(), ops.Log1p())),
]

#: An op or a function of symbolic tensors, and then its inputs.
CASES = [
    *(case for rank in IMAGES for case in _of_rank(rank)),
    (lambda x: tuple(op(x) for op in _ACTIVATIONS), X),
    (ops.AtanOfRatio(), X, np.round(X)),
    (ops.Linear(7, 3), X),
    (lambda x: ops.LowRankUpdate(2)(x, x, normal(2, 7), normal(7, 2)), X),
    (
        lambda x: ops.LowRankConvUpdate(ops.Conv((3,), pads=(1, 1), group=2), 2)(
            x, x, normal(3, 2, 3), normal(4, 3, 1)
        ),
        IMAGES[1],
    ),
    (ops.Embedding(4, 3, padding_idx=1), ROWS),
    (lambda x: (ops.Flatten()(x), ops.Flatten(0, 1)(x), ops.Flatten(-2, -1)(x)), IMAGES[2]),
    (ops.Dropout(), X),
    (ops.ConvTranspose(4, 2, (2, 3), dilation=2, bias=False), IMAGES[2]),
    (ops.MaxPool2d(2, dilation=2), IMAGES[2]),
    (ops.UpsampleNearest2d(scale_factor=(2, 3)), IMAGES[2]),
    (ops.UpsampleNearest2d(scale_factor=1.7), IMAGES[2]),
    (ops.UpsampleNearest2d((3, 11)), IMAGES[2]),
    (ops.LayerNorm((4, 7)), X),
    (ops.LayerNorm(7, elementwise_affine=False), X),
    (ops.RmsNorm(7), X),
    (ops.GroupNorm(2, 4), IMAGES[2]),
    (lambda x: ops.ChannelCat(6)(x, ops.ChannelBiasAdd(2)(ops.ChannelChunk(4, 2, 1)(x))), X),
    (ops.Conv2dBnSilu(4, 2, 3), IMAGES[2]),
    (ops.Attention(4, 2, 3), IMAGES[2]),
    (ops.MultiHeadAttention(2, is_causal=True), *[normal(BATCH, 3, 8, seed=i) for i in range(3)]),
    (_rotary, normal(BATCH, 3, 8)),
    (ops.CrossEntropy(), X, LABELS),
    (ops.CrossEntropy(), X, np.full_like(LABELS, -100)),
    *map(_loss_with_every_option, ("mean", "sum", "none")),
    _loss_with_every_option("mean", SOFT_LABELS),
    (ops.LogProbs(softcap=3), PADDED, LABELS),
    (_head, X, LABELS),
    (_post_training, X, LABELS),
    (lambda rows: ops.LabelEncoder(np.int32([1, 3]), np.float32([0.5, 2]), 7.0)(rows), ROWS),
    (ops.MaskedFill(-math.inf), X, X[..., :1] > 0),
    (ops.MaskedSelect(), X, X > 0),
    (ops.MaskedSelect(40, -1), X, X > 0),
    (ops.MaskedScatter(), X, X[..., :1] > 0, -X),
    (_indexing, IMAGES[2], ROWS),
    (_promotion, X, ROWS),
    (ops.StopGradient(), X),
    (lambda x: ops.ByMode()(x, -x), X),
    (ops.Assign(), X),
    (lambda x: ops.Gather(1, padding_idx=0)(x, np.int32([0, 2])), X),
    (ops.Scatter(2), X, X.argsort(2)[..., :3].astype(np.int32), -X[..., :3]),
    (lambda x: (ops.ReduceMean(1)(x), ops.Unsqueeze(0)(x), ops.CumSum()(x)), X),
    (lambda x: (ops.Softmax(1, flatten=True)(x), *ops.Split(1, 2)(x)), X),
    (lambda x: ops.Gemm(0.5, 2, trans_b=True)(x, normal(3, 7), normal(3)), X),
]
