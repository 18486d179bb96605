"""ONNX's own suite. The quick run takes a sample of the node cases, and `--full` all of them.

`--slow` takes all but most of the expanded ones, which repeat a case in terms of simpler operators.
"""

import re

import pytest

from graph.onnx import backend
from tests.support import onnx_suite

pytestmark = pytest.mark.usefixtures("unoptimised")

_NUMPY_DRAWS = "expects the very numbers that NumPy's generator draws"
KNOWN_FAILURES = {
    "test_bernoulli(_double|_seed)?(_expanded)?": _NUMPY_DRAWS,
    "test_training_dropout(_default)?(_mask)?": _NUMPY_DRAWS,
    r"test_logsoftmax_small_log_probability_float\d\d_axis_-?\d_expanded(_ver18)?": (
        "the expansion computes log(1 + tiny), which is 0 in its own dtype, and expects tiny"
    ),
    "test_attention_4d_causal_fp16(_expanded)?": (
        "expects float16 rounding after every step; a few results are two steps from that"
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts in the divisor what ceil_mode adds beyond the pads; onnxruntime and PyTorch don't"
    ),
}
NODE_CASES = onnx_suite.node_cases()
QUICK_ONE_IN, EXPANDED_ONE_IN = 60, 5


def why_it_fails(case):
    reasons = (why for names, why in KNOWN_FAILURES.items() if re.fullmatch(names, case.name))
    return next(reasons, None)


def parameter(case):
    is_slow = "_expanded" not in case.name or onnx_suite.is_sampled(case.name, EXPANDED_ONE_IN)
    later = pytest.mark.slow if is_slow else pytest.mark.full
    marks = () if onnx_suite.is_sampled(case.name, QUICK_ONE_IN) else later
    return pytest.param(case, id=case.name, marks=marks)


def test_the_size_of_the_suite_and_of_what_fails():
    assert len(NODE_CASES) == 2228
    assert sum(map(bool, map(why_it_fails, NODE_CASES))) == 31


@pytest.mark.parametrize("case", [parameter(x) for x in NODE_CASES if not why_it_fails(x)])
def test_node_case(case):
    prepared, model = onnx_suite.prepare(case)
    onnx_suite.check_backend(case, prepared)
    onnx_suite.check_recorded_types(case, model)
    if onnx_suite.is_jittable(case):
        onnx_suite.check_one_program(case, model)


@pytest.mark.parametrize("case", [parameter(x) for x in NODE_CASES if why_it_fails(x)])
def test_a_known_failure_still_fails_and_only_in_its_values(case):
    prepared, model = onnx_suite.prepare(case)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        onnx_suite.check_backend(case, prepared)
    onnx_suite.check_recorded_types(case, model)


@pytest.mark.parametrize("case", onnx_suite.simple_cases(), ids=lambda case: case.name)
def test_simple_model(case):
    onnx_suite.check_backend(case, backend.prepare(case.model))
