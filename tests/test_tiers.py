"""A sweep keeps the whole product, and its tiers can be read off its arguments."""

import itertools

import pytest

from tests.support.tiers import sweep

AXES = {"op": list("abcd"), "dtype": ["f32", "bf16", "f16"], "size": [1, 2]}


def rows_by_tier(**selections):
    tiers = {"quick": set(), "slow": set(), "full": set()}
    for row in sweep(**AXES, **selections).args[1]:
        tiers[row.marks[0].name if row.marks else "quick"].add(row.values)
    assert set().union(*tiers.values()) == set(itertools.product(*AXES.values()))
    return tiers


def test_the_axes_that_are_not_named_take_their_values_in_turn():
    tiers = rows_by_tier(quick="op")
    assert tiers["quick"] == {("a", "f32", 1), ("b", "bf16", 2), ("c", "f16", 1), ("d", "f32", 2)}
    assert not tiers["slow"]


def test_a_row_that_both_tiers_select_is_quick():
    tiers = rows_by_tier(quick={"op": "a", "size": 1}, slow=["dtype size", {"op": "d", "size": 2}])
    assert tiers["quick"] == {("a", dtype, 1) for dtype in AXES["dtype"]}
    pairs = {("b", "f32", 2), ("b", "bf16", 1), ("c", "bf16", 2), ("c", "f16", 1)}
    assert tiers["slow"] == pairs | {("d", dtype, 2) for dtype in AXES["dtype"]}


def test_a_selection_of_no_row_is_an_error():
    with pytest.raises(AssertionError, match="no row has"):
        rows_by_tier(quick={"op": "z"})
