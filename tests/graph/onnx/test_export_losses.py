"""Exported losses on the input that ONNX's own operators would get plausibly wrong."""

import numpy as np
import pytest

from graph import export_onnx, ops
from tests.graph.helpers import graph_of, normal, run
from tests.support.closeness import assert_close
from tests.support.losses import expected_rows
from tests.support.onnx_models import run_onnxruntime
from tests.support.tokens import expected_tokens

pytestmark = pytest.mark.usefixtures("unoptimised")
F32 = np.float32
LOGITS, LABELS = normal(2, 3, 5), np.int32([[0, 1, 2], [3, 4, -100]])


def exported(tmp_path, build, *inputs):
    export_onnx(graph_of(build, *inputs), {}, {}, path := tmp_path / "loss.onnx")
    return run_onnxruntime(path, *inputs)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("labels", np.int32([[0, 1, 2], [-1, 5, -100]])),
        ("loss_start", np.int32([0, -1])),
        ("loss_end", np.int32([3, -1])),
    ],
)
def test_a_bad_label_or_window_makes_its_rows_nan(tmp_path, name, value):
    def build(logits, value):
        inputs = {"labels": LABELS, "class_weights": np.ones(5, F32), name: value}
        return ops.CrossEntropy("none")(logits, **inputs)

    want = expected_rows(LOGITS, LABELS).losses
    want[1, :2] = np.nan
    assert_close(exported(tmp_path, build, LOGITS, value), want)


@pytest.mark.parametrize(
    ("name", "value"),
    [("token_weights", F32([[1], [-1.5]])), ("class_weights", F32([1, 1, -2, 1, 1]))],
)
def test_signed_weights_need_a_denominator(tmp_path, name, value):
    def build(logits, value):
        loss = ops.CrossEntropy()
        return tuple(loss(logits, LABELS, denominator=x, **{name: value}) for x in (None, 2.0))

    want = expected_rows(LOGITS, LABELS, **{name: value}).losses.sum() / 2
    assert_close(exported(tmp_path, build, LOGITS, value), [np.nan, want])


def test_a_bad_temperature_or_label_gives_no_log_probability(tmp_path):
    inputs = np.zeros((3, 5), F32), np.int32([0, -1, 0]), np.ones(3, bool), F32([1, 1, -1])
    assert_close(
        exported(tmp_path, ops.LogProbs(), *inputs), np.array([-np.log(5), np.nan, np.nan])
    )


def test_a_soft_label_on_an_absent_class_costs_infinity(tmp_path):
    inputs = F32([[0, -np.inf]] * 2), F32([[1, 0], [0.5, 0.5]])
    assert_close(exported(tmp_path, ops.CrossEntropy("none"), *inputs), np.array([0, np.inf]))


def test_a_divergence_near_zero_keeps_its_sign(tmp_path):
    inputs = normal(40, 11), normal(40, 11) + 1e-4 * normal(40, 11, seed=1)
    [losses] = exported(tmp_path, ops.DistillationLoss("none"), *inputs)
    assert 0 <= losses.min() <= losses.max() < 1e-6


def test_a_float16_head_has_float32_logits(tmp_path):
    hidden, weight = normal(2, 3, 4).astype(np.float16), normal(5, 4).astype(np.float16)
    hidden[..., 0], weight[:, 0] = 30, 30
    got = exported(tmp_path, ops.LinearCrossEntropy("none"), hidden, weight, LABELS)
    assert_close(got, expected_rows(np.float64(hidden) @ np.float64(weight).T, LABELS).losses, 3e-4)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_every_loss_takes_a_mask_a_temperature_and_an_ignored_label(tmp_path, through_a_file):
    labels, mask = np.int32([[0, 1, 2], [3, 4, 9]]), np.int32([[1, 0, 2], [1, 1, 1]])
    temperature = F32([[0.5, -1, 1], [2, 3, 0]])  # The bad ones are in dropped rows.
    settings = {"ignore_index": 9, "softcap": 4.0}

    def build(logits, labels, mask, temperature):
        head, rows = (logits, np.eye(5, dtype=F32), labels), {"mask": mask}
        rows["temperature"] = temperature
        return (
            ops.CrossEntropy(label_smoothing=0.1, **settings)(logits, labels, **rows),
            ops.LinearCrossEntropy("none", label_smoothing=0.1, **settings)(*head, **rows),
            ops.LogProbs(**settings)(logits, labels, **rows),
            ops.LinearLogProbs(**settings)(*head, **rows),
        )

    settings_and_rows = settings | {"mask": mask, "temperature": temperature}
    rows = expected_rows(LOGITS, labels, label_smoothing=0.1, **settings_and_rows).losses
    logs = expected_tokens(LOGITS, labels, **settings_and_rows).log_probs
    inputs = LOGITS, labels, mask, temperature
    got = exported(tmp_path, build, *inputs) if through_a_file else run(build, *inputs)
    assert_close(list(got), [rows.sum() / 4, rows, logs, logs])


def test_with_no_ignored_label_every_negative_one_is_out_of_range(tmp_path):
    inputs = np.zeros((2, 5), F32), np.int32([0, -100])
    got = exported(tmp_path, ops.LogProbs(ignore_index=None), *inputs)
    assert_close(got, np.array([-np.log(5), np.nan]))
