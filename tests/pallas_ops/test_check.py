"""`python -m pallas_ops.check` passes on sound kernels, and fails on wrong ones."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops
from pallas_ops import check
from tests import support
from tests.support import ptx
from tests.support.losses import expected_rows, random_batch
from tests.support.tiers import sweep


def test_every_op_has_a_case():
    settings = {
        "default_implementation",
        "get_default_implementation",
        "elementwise",
        "kernel_tuning",
        "lazy_logits",
        "log_kept_share",
    }
    ops = {name for name in pallas_ops.__all__ if inspect.isfunction(getattr(pallas_ops, name))}
    assert {case.name.split(",")[0] for case in check.CASES} == ops - settings


@pytest.mark.slow
def test_every_case_can_be_traced():
    for case in check.CASES:
        operands = [make(np.random.default_rng(0)) for make in case.operands]
        results = jax.eval_shape(functools.partial(check._results, case, "reference"), *operands)
        assert jax.tree.leaves(results), case.name


@sweep(
    implementation=["xla", "mosaic_gpu"],
    cases=["last of each group", "all"],
    quick={"implementation": "xla", "cases": "last of each group"},
)
@pytest.mark.slow
def test_it_passes(implementation, cases, monkeypatch, capsys):
    if cases != "all":
        monkeypatch.setattr(check, "CASES", [*{x.group: x for x in check.CASES}.values()])
    assert check.main(["--implementation", implementation]) == 0
    rows = re.findall(r"^\S.*? +(\d+) +\S+  ok$", capsys.readouterr().out, re.MULTILINE)
    assert sum(map(int, rows)) == len(check.CASES)


@pytest.mark.every_jax
@pytest.mark.parametrize("is_wrong", [False, True])
def test_one_wrong_element_in_a_backward_kernel_fails_it(is_wrong, monkeypatch, capsys):
    def execute(kernel, *buffers, execute=ptx.execute):
        counts = execute(kernel, *buffers)
        if is_wrong and kernel.name == "masked_fill_backward":
            buffers[-1].reshape(-1)[-1] += 1
        return counts

    monkeypatch.setattr(ptx, "execute", execute)
    with support.executing_ptx():
        status = check.main(["--implementation", "mosaic_gpu", "--only", "masks"])
    printed = capsys.readouterr().out
    assert status == is_wrong
    assert 'This machine gets "' in printed
    assert ("masked_fill: " in printed) == ("PALLAS_OPS_IMPLEMENTATION=xla" in printed) == is_wrong
    assert "where: " not in printed


def test_a_case_that_raises_is_reported_and_the_rest_run(capsys):
    """Without a GPU, no kernel can be launched."""
    assert check.main(["--implementation", "mosaic_gpu", "--only", "masks", "compaction"]) == 1
    assert capsys.readouterr().out.count("ValueError") == 5


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_tolerance_sees_a_softmax_term_that_is_slightly_off(dtype):
    logits, labels = random_batch((4, 128256), np.float32)
    want = expected_rows(logits / 3, labels).gradient
    assert check.largest_error((want * (1 + 1e-6)).astype(dtype), want.astype(dtype)) <= 1
    for factor in 0, 1.05, np.nan:
        got = np.where(want > 0, factor * want, want)
        assert check.largest_error(got.astype(dtype), want.astype(dtype)) > 1
