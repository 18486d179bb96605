"""The graph's distillation losses."""

import jax
import pytest

from graph import mixed_precision, ops
from tests.graph.helpers import assert_close, graph_of, run
from tests.support.distillation import every_option, expected_distillation_of_heads, random_heads

STUDENT, TEACHER = random_heads((4,), 5)


def test_both_losses_pass_on_their_fields_and_inputs():
    options = every_option((4,), 5) | {"beta": 0.25, "denominator": 3.0}
    settings = {name: options.pop(name) for name in ("beta", "softcap", "teacher_softcap")}

    def build(hidden, teacher_hidden):
        heads = (hidden, *STUDENT[1:]), (teacher_hidden, *TEACHER[1:])
        operands = *heads[0][:2], *heads[1][:2], heads[0][2], heads[1][2]
        logits = [x @ weight.T + bias for x, weight, bias in heads]
        fused = ops.LinearDistillationLoss(**settings)(*operands, **options)
        return fused, ops.DistillationLoss(**settings)(*logits, **options)

    expected, _ = expected_distillation_of_heads(STUDENT, TEACHER, **settings, **options)
    assert_close(run(build, STUDENT[0], TEACHER[0]), (expected, expected))


def test_mixed_precision_narrows_the_products_of_both_heads():
    heads = [x.astype("float32") for x in (*STUDENT[:2], *TEACHER[:2])]
    g = graph_of(ops.LinearDistillationLoss(), *heads)
    model = mixed_precision(g, "bfloat16").compile("reference")
    lines = jax.jit(model.apply).lower({}, {}, *heads).as_text().splitlines()
    operands = [x.split(" : ")[-1].split("->")[0] for x in lines if "dot_general" in x]
    assert [x.count("bf16") for x in operands] == [2, 2]


def test_a_teacher_that_does_not_fit_is_named():
    with pytest.raises(
        ValueError, match=r"distillationloss_0: .*teacher_logits has shape \(4, 6\)"
    ):
        graph_of(ops.DistillationLoss(), STUDENT[0], TEACHER[0])
