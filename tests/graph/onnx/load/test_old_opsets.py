"""Every earlier version of every operator, back to opset 7, against onnxruntime.

The suite has only the newest version of most operators. Its cases are written again for each older
one, with attributes for the inputs that used to be attributes, and kept if onnxruntime runs them.
"""

import collections
import itertools
import re

import jax
import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from graph.onnx.errors import OLDEST_OPSET
from graph.onnx.load.registry import op_classes
from tests.support import onnx_suite
from tests.support.onnx_models import as_function, assert_same, one_node, run_onnxruntime

pytestmark = pytest.mark.usefixtures("unoptimised")

CASES_PER_VERSION = 2
QUICK_ONE_IN = 10
RENAMED = {("Pad", "constant_value"): "value", ("TopK", "K"): "k"}
# No case can be rewritten for these, so they are tested with their families.
ELSEWHERE = {"GroupNormalization", "Loop", "OptionalGetElement", "OptionalHasElement"}
ATOL = {"DFT": 1e-3}  # Rounding, in sums of some hundreds that should cancel.
# Where onnxruntime is no oracle.
LEFT_OUT = (
    "Resize-10 .*cubic"  # It accepts a mode that the version doesn't have.
    "|FLOAT8"  # It returns the bytes.
    "|test_scatter.*_mean"  # It sums, since this reduction is newer than it is.
    "|test_mvn_zero_variance"  # It gives NaN.
    "|pool.*dilations_same"  # It leaves the dilation out of "same" padding.
    "|test_attention.*qk_matmul.*causal"  # It masks with a finite number.
)


def name_of(schema):
    return f"{schema.name}-{schema.since_version}"


def signature(schema):
    return (
        [x.name for x in (*schema.inputs, *schema.outputs)],
        sorted(schema.attributes),
        schema.doc,
    )


def old_schemas():
    """Each version that differs from the next in more than the types that it takes."""
    history = collections.defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda x: x.since_version):
        if not (schema.domain or schema.name in ELSEWHERE or op_classes()["", schema.name].random):
            history[schema.name].append(schema)
    return [
        old
        for name in sorted(history)
        for old, new in itertools.pairwise(history[name])
        if new.since_version > OLDEST_OPSET and signature(old) != signature(new)
    ]


def rewritten(case, old):
    """The case as a model of the operator `old`, and its inputs."""
    (node,) = case.model.graph.node
    formals = onnx.defs.get_schema(node.op_type, case.model.opset_import[0].version).inputs
    attributes = {
        x.name: onnx.helper.get_attribute_value(x)
        for x in node.attribute
        if x.name in old.attributes
    }
    inputs = []
    for position, name in enumerate(node.input):
        formal, value = formals[min(position, len(formals) - 1)].name, case.feeds.get(name)
        attribute = old.attributes.get(RENAMED.get((old.name, formal), formal))
        if attribute is None and (
            len(formals) <= len(old.inputs) or formal in [x.name for x in old.inputs]
        ):
            inputs.append(value)
        elif attribute is not None and value is not None and value.size:
            is_list = attribute.type.name.endswith("S")
            attributes[attribute.name] = value.ravel().tolist() if is_list else value.item()
    opset = max(old.since_version, OLDEST_OPSET)
    return one_node(old.name, inputs, opset, num_outputs=len(node.output), **attributes)


def examples(old):
    """Each case that the version can express, with onnxruntime's outputs."""
    cases = [
        case
        for case in onnx_suite.node_cases()
        if [node.op_type for node in case.model.graph.node] == [old.name]
        and not re.search(LEFT_OUT, f"{name_of(old)} {case.name}")
        and all(map(is_plain_tensor, [*case.inputs, *case.outputs]))
    ]
    for model, inputs in [rewritten(case, old) for case in onnx_suite.shuffled(cases)]:
        try:
            expected = run_onnxruntime(model, *inputs)
        except (Fail, InvalidArgument, InvalidGraph, NoKernel):  # The version lacks a feature.
            continue
        yield model, inputs, expected


def is_plain_tensor(x):
    """onnxruntime's Python API takes only NumPy's own dtypes."""
    return isinstance(x, np.ndarray) and x.dtype.isbuiltin == 1


def parameter(schema):
    name = name_of(schema)
    marks = () if onnx_suite.is_sampled(name, QUICK_ONE_IN) else pytest.mark.slow
    return pytest.param(schema, id=name, marks=marks)


@pytest.mark.parametrize("schema", list(map(parameter, old_schemas())))
def test_old_version(schema):
    found = list(itertools.islice(examples(schema), CASES_PER_VERSION))
    assert found
    for model, inputs, expected in found:
        with jax.enable_x64(True):
            actual = as_function(model, follow_training=False)(*inputs)  # As onnxruntime runs it.
            assert_same(actual, expected, rtol=1e-3, atol=ATOL.get(schema.name, 1e-5))
