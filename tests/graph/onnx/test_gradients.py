"""`check_grads` on every differentiable ONNX cls, at inputs from ONNX's own cases."""

import collections

import jax
import numpy as np
import pytest
from onnx import TensorProto

from graph.onnx.load.registry import op_classes
from graph.ops.microsoft.base import MicrosoftOp
from graph.ops.ml.base import MlOp
from tests.support import onnx_suite
from tests.support.onnx_models import one_node, parse

pytestmark = pytest.mark.usefixtures("unoptimised")

CASES_PER_CLASS = 2
QUICK_ONE_IN = 10

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 2, 4, 4) ** 3


def case_of(model, inputs=(X,)):
    return onnx_suite.Case(f"own_{model.graph.node[-1].op_type}", model, list(inputs), [])


def own_cases():
    """For the op_classes that the suite has no case of, or none with a float input."""
    split = "g (float[1, 2, 4, 4] x) => (y) {{ s = SplitToSequence<axis = 2>(x) y = {} }}"
    return [
        case_of(
            *one_node(
                "MaxRoiPool",
                [X, np.float32([[0, 0, 0, 3, 2]])],
                22,
                constants=[1],
                pooled_shape=[2, 2],
            )
        ),
        case_of(*one_node("Cast", [X], 21, to=TensorProto.DOUBLE)),
        case_of(*one_node("CastLike", [X, X], 21)),
        case_of(*one_node("Trilu", [X], 21)),
        case_of(parse(split.format("SequenceInsert(s, x)"))),
        case_of(parse(split.format("SequenceErase(s)"))),
        case_of(parse(split.format("SequenceAt(s, one)"), one=1)),
        case_of(parse(split.format("ConcatFromSequence<axis = 0>(s)"))),
        case_of(parse("g (float[1, 2, 4, 4] x) => (y) { y = SequenceConstruct(x, x) }")),
        case_of(parse("g (float[1, 2, 4, 4] x) => (y) { y = Optional(x) }")),
        case_of(
            parse(
                """g (float[1, 2, 4, 4] x, bool c) => (y) {
                    y = If(c) <then_branch = t () => (p) { p = Sin(x) },
                               else_branch = e () => (q) { q = Cos(x) }>
                }"""
            ),
            [X, np.array(False)],
        ),
        case_of(
            parse(
                """<ir_version: 10, opset_import: ["": 21, "ai.onnx.preview.training": 1]>
                g (float[1, 2, 4, 4] x) => (d) {
                    y = Sin(x)
                    d = ai.onnx.preview.training.Gradient<xs = ["x"], y = "y">(x)
                }"""
            )
        ),
    ]


def is_smooth_candidate(case):
    """One node, on values of one wide float type and an ordinary size."""
    sides = [jax.tree.leaves(side) for side in (case.inputs, case.outputs)]
    floats = [x for side in sides for x in side if x.dtype.kind not in "biu"]
    return (
        len(case.model.graph.node) == 1
        and "_expanded" not in case.name
        and all(any(x.dtype.kind == "f" for x in side) for side in sides)
        and {x.dtype.name for x in floats} in ({"float32"}, {"float64"})
        and all(x.size and (abs(x) < 1e3).all() for x in floats)
    )


def cases_by_class():
    found = collections.defaultdict(list)
    candidates = onnx_suite.shuffled(filter(is_smooth_candidate, onnx_suite.node_cases()))
    for case in [*own_cases(), *candidates]:
        node = case.model.graph.node[-1]
        found[op_classes()[node.domain, node.op_type]].append(case)
    return {cls: cases[:CASES_PER_CLASS] for cls, cases in found.items() if cls.differentiable}


CASES = cases_by_class()


def parameters():
    """CI checks one case of every op class."""
    for cls, (first, *others) in CASES.items():
        is_quick = onnx_suite.is_sampled(cls.__name__, QUICK_ONE_IN)
        yield pytest.param(first, id=first.name, marks=() if is_quick else pytest.mark.slow)
        yield from (pytest.param(x, id=x.name, marks=pytest.mark.full) for x in others)


def test_every_differentiable_class_has_a_case():
    """The operators of `graph.ops.microsoft` and `graph.ops.ml` have cases of their own."""
    standard = [cls for cls in op_classes().values() if not issubclass(cls, MicrosoftOp | MlOp)]
    assert [cls for cls in standard if cls.differentiable and cls not in CASES] == [], (
        "add a model for each to own_cases, or set differentiable = False"
    )


@pytest.mark.parametrize("case", list(parameters()))
def test_check_grads(case):
    onnx_suite.check_gradients(case)
