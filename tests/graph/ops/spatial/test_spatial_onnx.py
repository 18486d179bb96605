"""The old versions and attribute corners that ONNX's node suite lacks, against onnxruntime."""

import jax
import numpy as np
import pytest

from graph import Tensor, load_onnx
from tests.graph.helpers import normal
from tests.support.onnx_models import as_function, assert_same, one_node, run_onnxruntime
from tests.support.tiers import sweep

LINE, IMAGE, VOLUME = normal(2, 4, 9), normal(2, 4, 7, 10), normal(2, 2, 4, 5, 6)
BYTES = (IMAGE * 40 + 128).astype(np.uint8)
KERNEL, PER_CHANNEL = normal(4, 2, 3, 2, seed=1), np.exp(normal(4, 4, seed=2))
# Inside the image, overhanging it, far larger than it, outside it, and smaller than a pixel.
ROIS = np.float32(
    [[1, 0.6, 8.2, 5], [-3, 4, 6, 19], [-90, -70, 80, 75], [40, 1, 50, 4], [2, 2, 2.3, 2.2]]
)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def case(op_type, opset, x, *others, quick=False, marks=pytest.mark.slow, **attributes):
    marks = () if quick else marks
    label = ",".join(f"{name}={value}" for name, value in attributes.items())
    return pytest.param(
        op_type, opset, [x, *others], attributes, marks=marks, id=f"{op_type}-{opset}-{label}"
    )


def combinations(slow, **axes):
    """The rows of a `sweep`, each with its marks."""
    _, rows = sweep(slow=slow, **axes).args
    return [(*row.values, row.marks) for row in rows]


def convolutions():
    for auto_pad in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        window = {"auto_pad": auto_pad, "strides": [2, 3], "group": 2}
        yield case("Conv", 7, IMAGE, KERNEL, PER_CHANNEL[0], **window)
        yield case(
            "ConvTranspose", 7, IMAGE, KERNEL, PER_CHANNEL[0], **window | {"strides": [2, 1]}
        )
    window = {"pads": [2, 0, 1, 3], "strides": [2, 1], "dilations": [2, 3], "group": 2}
    yield case("Conv", 11, IMAGE, KERNEL, **window, quick=True)
    yield case("ConvTranspose", 11, IMAGE, KERNEL, output_padding=[1, 0], **window, quick=True)
    yield case("ConvTranspose", 11, IMAGE, KERNEL, strides=[2, 2], output_shape=[14, 17])
    weight, zero = (KERNEL * 40 + 128).astype(np.uint8), np.uint8(120)
    yield case("ConvInteger", 10, BYTES, weight, zero, np.uint8(131), **window, quick=True)
    quantised = BYTES, np.float32(0.03), zero, weight, PER_CHANNEL[0] / 50, np.uint8([9] * 4)
    yield case(
        "QLinearConv", 10, *quantised, np.float32(0.4), zero, np.int32([9, -900, 0, 50]), **window
    )
    offset, mask = 2 * normal(2, 24, 3, 10, seed=3), normal(2, 12, 3, 10, seed=4)
    yield case(
        "DeformConv", 19, IMAGE, KERNEL, offset, PER_CHANNEL[0], mask, offset_group=2, **window
    )
    del window["group"]
    yield case("Col2Im", 18, normal(2, 12, 30), ints(7, 10), ints(3, 2), **window)


def normalisations():
    yield case("BatchNormalization", 7, IMAGE, *PER_CHANNEL, quick=True)
    yield case("BatchNormalization", 7, LINE, *np.exp(normal(4, 4, 9)), spatial=0)
    yield case("BatchNormalization", 9, LINE[..., 0], *PER_CHANNEL, epsilon=0.1)
    yield case("BatchNormalization", 9, IMAGE, *PER_CHANNEL, momentum=0.7, num_outputs=5)
    yield case("BatchNormalization", 15, LINE, *PER_CHANNEL, training_mode=1, num_outputs=3)
    yield case("InstanceNormalization", 7, LINE, *PER_CHANNEL[:2])
    yield case("GroupNormalization", 18, IMAGE, *normal(2, 2), num_groups=2)
    yield case("GroupNormalization", 21, IMAGE, *PER_CHANNEL[:2], num_groups=2)
    yield case("LayerNormalization", 17, IMAGE, normal(7, 10), axis=2, num_outputs=2)
    yield case("LpNormalization", 7, LINE, axis=1, p=1)
    yield case("MeanVarianceNormalization", 9, IMAGE)
    yield case("LRN", 7, IMAGE, size=3, alpha=0.5)


def poolings():
    for op_type, auto_pad, marks in combinations(
        "op_type",
        op_type=["MaxPool", "AveragePool", "LpPool"],
        auto_pad=["SAME_UPPER", "SAME_LOWER", "VALID"],
    ):
        window = {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": auto_pad}
        yield case(op_type, 7, IMAGE, **window, marks=marks)
    window = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 0, 1], "ceil_mode": 1}
    for flag in (0, 1):
        indices = {"storage_order": flag, "num_outputs": 2}
        yield case("MaxPool", 12, IMAGE, dilations=[2, 1], **window, **indices, quick=flag)
        yield case("MaxPool", 8, VOLUME, kernel_shape=[2, 3, 2], **indices)
        yield case("AveragePool", 10, IMAGE, count_include_pad=flag, **window, quick=flag)
        yield case("AveragePool", 19, IMAGE, count_include_pad=flag, dilations=[2, 1], **window)
    yield case("MaxPool", 12, BYTES, **window)
    yield case("LpPool", 18, IMAGE, p=3, dilations=[2, 1], **window)
    yield case("GlobalLpPool", 7, VOLUME, p=3, quick=True)
    indices = 2 * np.arange(LINE.size).reshape(LINE.shape) + (LINE > 0)
    yield case("MaxUnpool", 9, LINE, indices, kernel_shape=[2], strides=[2])


def paddings():
    for mode in ("constant", "reflect", "edge"):
        yield case(
            "Pad", 7, IMAGE, pads=[0, 1, 2, -1, 0, 0, -2, 3], mode=mode, value=1.5, quick=True
        )
    yield case("Pad", 11, BYTES, ints(0, 0, 1, -2, 1, 0, 0, 3), np.uint8(7))
    yield case("Pad", 19, IMAGE, ints(3, 1, 2, 4), None, ints(-1, 1), mode="wrap")
    yield case("CenterCropPad", 18, IMAGE, ints(7, 12), axes=[-1, 2])


def resizings():
    scales, sizes = floats(1, 1, 1.7, 0.6), ints(2, 4, 1, 23)
    for mode in ("nearest", "linear"):
        yield case("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, quick=True)
        yield case("Upsample", 9, IMAGE, floats(1, 1, 1.3, 3), mode=mode)
        yield case("Resize", 10, IMAGE, scales, mode=mode, quick=True)
    for transform, mode, given, marks in combinations(
        "transform mode",
        transform=["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"],
        mode=["nearest", "linear", "cubic"],
        given={"scales": (11, IMAGE, floats(), scales), "sizes": (13, IMAGE, None, None, sizes)},
    ):
        yield case(
            "Resize", *given, coordinate_transformation_mode=transform, mode=mode, marks=marks
        )
    for rounding in ("floor", "ceil", "round_prefer_ceil"):
        settings = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
        yield case("Resize", 11, IMAGE, floats(), scales, nearest_mode=rounding, **settings)
    yield case("Resize", 11, IMAGE, floats(), floats(), ints(2, 4, 9, 4), mode="linear")
    yield case("Resize", 13, BYTES, None, floats(1, 1, 2, 0.7))
    yield case("Resize", 13, VOLUME, None, floats(1, 1, 2, 0.7, 1.5), mode="linear")
    yield case("Resize", 18, IMAGE, None, scales[2:], mode="cubic", antialias=1, axes=[2, 3])
    many_taps = normal(1, 2, 70, 90), None, floats(1, 1, 0.05, 0.04)
    yield case("Resize", 18, *many_taps, mode="linear", antialias=1)
    yield case("DepthToSpace", 7, IMAGE, blocksize=2)
    yield case("SpaceToDepth", 7, IMAGE[:, :, :6], blocksize=2)


def samplings():
    grid = 2 * normal(2, 3, 5, 2, seed=1)
    for mode, padding, align, marks in combinations(
        "mode padding",
        mode=["bilinear", "nearest", "bicubic"],
        padding=["zeros", "border", "reflection"],
        align=[0, 1],
    ):
        settings = {"mode": mode, "padding_mode": padding, "align_corners": align, "marks": marks}
        yield case("GridSample", 16, IMAGE, grid, **settings, quick=align and padding == "zeros")
    yield case("GridSample", 20, VOLUME, normal(2, 2, 3, 4, 3), padding_mode="reflection")
    images = ints(1, 0, 1, 0, 0)
    for opset, mode, ratio, marks in combinations(
        "opset mode", opset=[10, 16], mode=["avg", "max"], ratio=[0, 2]
    ):
        settings = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3}
        quick = (opset, mode, ratio) == (10, "avg", 0)
        yield case("RoiAlign", opset, IMAGE, ROIS, images, **settings, quick=quick, marks=marks)
    rois = np.concatenate([floats(1, 0, 1, 0, 0)[:, None], ROIS], 1)
    yield case("MaxRoiPool", 7, IMAGE, rois, pooled_shape=[2, 4], spatial_scale=0.5, quick=True)
    boxes, scores = normal(2, 40, 4), normal(2, 3, 40, seed=1)
    yield case("NonMaxSuppression", 10, boxes, scores, ints(2**63 - 1), floats(0.3), quick=True)
    limits = ints(5), floats(0.1), floats(0.5)
    yield case("NonMaxSuppression", 11, np.abs(boxes), scores, *limits, center_point_box=1)


def recurrences():
    x, lengths = normal(5, 3, 4), np.int32([5, 2, 3])
    for op_type, gates, states, names in (
        ("RNN", 1, 1, ["LeakyRelu", "ScaledTanh"]),
        ("GRU", 3, 1, ["HardSigmoid", "Elu", "Sigmoid", "Softsign"]),
        ("LSTM", 4, 2, ["Sigmoid", "Affine", "Softplus", "HardSigmoid", "Relu", "Tanh"]),
    ):
        weights = normal(2, 6 * gates, 4, seed=1), normal(2, 6 * gates, 6, seed=2) / 3
        weights += (normal(2, 12 * gates, seed=3),)
        rest = (*normal(states, 2, 3, 6, seed=4), *normal(states - 1, 2, 18, seed=5))
        both = {"hidden_size": 6, "num_outputs": 1 + states, "direction": "bidirectional"}
        yield case(op_type, 7, x, *weights, lengths, *rest, clip=0.9, **both, quick=True)
        functions = {"activation_alpha": [0.3, 0.6], "activation_beta": [0.4, 0.7]}
        yield case(op_type, 14, x, *weights, activations=names, **functions, **both)
        variant = {"GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}.get(op_type, {})
        backward = both | variant | {"direction": "reverse"}
        yield case(op_type, 14, x, *(w[:1] for w in weights), np.int32([5, 0, 3]), **backward)


FAMILIES = convolutions, normalisations, poolings, paddings, resizings, samplings, recurrences


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes"), [c for family in FAMILIES for c in family()]
)
def test_matches_onnxruntime(op_type, opset, inputs, attributes):
    """As one program, from a model that does not know the first input's batch or spatial sizes."""
    constants = [i for i, x in enumerate(inputs) if i and x is not None]
    model, (x,) = one_node(op_type, inputs, opset, constants=constants, **attributes)
    expected = run_onnxruntime(model, x)
    for axis, size in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        if axis != 1:
            size.dim_param = f"size{axis}"
    graph = load_onnx(model, follow_training=False)  # As onnxruntime runs it.
    function = as_function(graph)
    actual = function(x) if op_type == "NonMaxSuppression" else jax.jit(function)(x)
    assert_same(actual, expected, atol=1e-5)

    for edge, y in zip(graph.outputs, expected, strict=True):
        sizes = zip(Tensor(graph, edge).shape, y.shape, strict=True)
        assert tuple(size if isinstance(size, int) else real for size, real in sizes) == y.shape
