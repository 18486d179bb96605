import numpy as np
import pytest

from graph import Graph, NodeError, ops
from tests.support.onnx_models import as_function, assert_matches_onnxruntime, assert_same, parse

X = np.arange(10, dtype=np.float32).reshape(2, 5)


@pytest.mark.parametrize("split", [2, [1, 0, 4]])
@pytest.mark.parametrize("position", [0, -1, -3])
def test_editing_a_sequence_matches_onnxruntime(split, position):
    model = parse(
        """g (float[2, 5] x) => (seq(float) erased, joined, taken, length) {
            parts = SplitToSequence<axis = -1>(x, split)
            longer = SequenceInsert(parts, x, position)
            erased = SequenceErase(longer, position)
            joined = ConcatFromSequence<axis = 1>(longer)
            taken = SequenceAt(parts, position)
            length = SequenceLength(erased)
        }""",
        split=split,
        position=position,
    )
    assert_matches_onnxruntime(model, X, jit=True)


def test_sequences_are_recorded_directly_with_exact_shapes():
    graph = Graph()
    rows = ops.SplitToSequence(keepdims=False)(graph.input("float32", (3, "width")))
    assert ops.SequenceAt()(rows, -1).shape == ("width",)
    stacked = ops.ConcatFromSequence(axis=-1, new_axis=True)(ops.SequenceErase()(rows))
    assert stacked.shape == ("width", 2)
    with pytest.raises(NodeError, match="position 3 is out of range for a sequence of 3"):
        ops.SequenceAt()(rows, 3)
    with pytest.raises(NodeError, match="expected a sequence"):
        ops.SequenceLength()(stacked)
    with pytest.raises(NodeError, match=r"split \[1, 1\] does not divide"):
        ops.SplitToSequence()(graph.constant(X.T), np.array([1, 1]))


@pytest.mark.parametrize("opset", [15, 18])
def test_an_optional_input_is_none_or_a_value(opset):
    text = "g (optional(float[2, 5]) x) => (y) {{ y = Optional{}Element(x) }}"
    has, get = (as_function(parse(text.format(verb), opset)) for verb in ("Has", "Get"))
    assert_same([has(None), has(X), get(X)], [[np.False_], [np.True_], [X]])
    with pytest.raises(NodeError, match="the optional is empty"):
        get(None)
