import io

import jax
import numpy as np
import pytest
from PIL import Image

from graph import NodeError, ops
from tests.support.onnx_models import (
    as_function,
    assert_node_matches_onnxruntime,
    assert_same,
    one_node,
)

TEXT = np.array([["a b  c ", "", "  é,ü"], [",x,,", "٣4", "12"]], object)


@pytest.mark.parametrize(
    "attributes", [{}, {"maxsplit": 1}, {"delimiter": ","}, {"delimiter": ",", "maxsplit": 0}]
)
def test_split(attributes):
    assert_node_matches_onnxruntime("StringSplit", [TEXT], 20, num_outputs=2, **attributes)


@pytest.mark.parametrize("pattern", [r"\d+", r"\s*\w,\w", r".*[éx].*", "(?i)A.*|"])
def test_patterns_mean_what_they_do_in_re2(pattern):
    assert_node_matches_onnxruntime("RegexFullMatch", [TEXT], 20, pattern=pattern)


@pytest.mark.parametrize("pattern", ["(", r"\p{Greek}", "[[:alpha:]]+"])
def test_a_pattern_that_python_would_misread_is_refused(pattern):
    with pytest.raises(ValueError, match="RegexFullMatch: can't use the pattern"):
        ops.RegexFullMatch(pattern)


def test_a_normalizer_refuses_a_batch():
    model, inputs = one_node("StringNormalizer", [TEXT], 10)
    with pytest.raises(NodeError, match=r"must have shape \[C\] or \[1, C\]"):
        as_function(model)(*inputs)


class TestImageDecoder:
    @staticmethod
    def decoder(pixels, kind="PNG"):
        stream = io.BytesIO()
        Image.fromarray(pixels).save(stream, kind)
        model, _ = one_node("ImageDecoder", [np.frombuffer(stream.getvalue(), np.uint8)], 20)
        model.graph.input[0].type.tensor_type.ClearField("shape")
        return as_function(model), np.frombuffer(stream.getvalue(), np.uint8)

    def test_alpha_is_dropped_and_16_bits_are_scaled(self):
        rgba = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
        decode, data = self.decoder(rgba)
        assert_same(decode(data), [rgba[..., :3]])
        decode, data = self.decoder(np.uint16([[0x1234, 0xFFFF]]))
        assert_same(decode(data), [np.uint8([[[0x12] * 3, [0xFF] * 3]])])

    def test_what_is_not_an_image_in_a_listed_format_is_empty(self):
        decode, png = self.decoder(np.eye(50, dtype=np.uint8))
        _, gif = self.decoder(np.eye(50, dtype=np.uint8), "GIF")
        for data in (png[:50], png[:0], gif):
            assert_same(decode(data), [np.zeros((0, 0, 3), np.uint8)])

    def test_it_is_named_under_jit(self):
        decode, data = self.decoder(np.eye(2, dtype=np.uint8))
        with pytest.raises(NodeError, match="y0: ImageDecoder"):
            jax.jit(decode)(data)
