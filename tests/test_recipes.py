"""The manual's post-training recipes, on the batches that real training meets."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.support.closeness import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised")]
PAGE = Path(__file__).parents[1] / "docs/post-training.md"


def recipe(name, **changes):
    """The page's variables, and the recipe's loss and gradients once `changes` are made to them."""
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    page = {}
    exec(blocks[0], page)
    for block in blocks:
        if "def grpo" in block or f"def {name}" in block:
            exec(block[: block.index("jax.jit")].rpartition("\n")[0], page)
    page |= {key: change(page[key]) for key, change in changes.items()}
    step = jax.value_and_grad(lambda *xs: jax.tree.leaves(page[name](*xs))[0], (0, 1))
    return page, *jax.jit(step)(page["hidden"], page["head"])


def test_gspo_leaves_out_an_answer_that_is_wholly_masked():
    page, loss, gradients = recipe("gspo", is_answer=lambda x: x.at[1].set(False))
    assert_close(loss, -np.delete(page["advantages"], 1).mean())
    assert np.isfinite(gradients[1]).all() and not gradients[0][1].any()


@pytest.mark.parametrize("name", ["grpo", "gspo"])
def test_a_ratio_that_would_overflow_is_clipped_like_any_other(name):
    """The first answer's advantage is positive."""
    far, near = (recipe(name, old=lambda x, by=by: x.at[0].add(-by))[1:] for by in (90, 1))
    assert_close(far, near)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(far))


@pytest.mark.parametrize("name", ["grpo", "gspo"])
def test_a_batch_with_no_answer_gives_zeros(name):
    _, *results = recipe(name, is_answer=np.zeros_like)
    assert not any(x.any() for x in jax.tree.leaves(results))


@pytest.mark.parametrize(
    ("name", "stored"),
    [("dpo", "reference"), ("grpo", "reference"), ("grpo", "old"), ("gspo", "old")],
)
def test_stored_log_probabilities_may_hold_anything_outside_the_answers(name, stored):
    page, *want = recipe(name)
    _, *got = recipe(name, **{stored: lambda x: np.where(page["is_answer"], x, np.nan)})
    assert_close(got, want)
