"""Runs a few rows of a Cartesian product, chosen so that nothing in it goes untested."""

import itertools
import zlib

import pytest


def covering(*, quick=None, slow=(), always=None, always_slow=None, **axes):
    """Parametrizes a test by the product of `axes`, most of which is marked `exhaustive`.

    `quick` and `slow` say what must have appeared by that tier: "dtype" asks for every dtype, and
    "dtype implementation" for every pair of the two. By default each value of each axis is quick.
    Rows that agree with the dict `always` are quick too, and with `always_slow`, slow at the
    latest. An axis is a list, or a dict from ids to values, and one named `implementation` goes
    through that fixture.

    The choice depends on the values' ids, not on their order.
    """
    values = {
        name: axis if isinstance(axis, dict) else {_id(x): x for x in axis}
        for name, axis in axes.items()
    }
    for name, axis in axes.items():
        assert len(values[name]) == len(axis), f"two values of {name} print alike; use a dict"
    rows = [dict(zip(axes, ids, strict=True)) for ids in itertools.product(*values.values())]
    in_quick = _cover(rows, axes if quick is None else quick, _agreeing(rows, always))
    in_slow = _cover(rows, slow, in_quick + _agreeing(rows, always_slow))

    def parameter(row):
        later = pytest.mark.slow if row in in_slow else pytest.mark.exhaustive
        arguments = [values[name][key] for name, key in row.items()]
        return pytest.param(
            *arguments, id="-".join(row.values()), marks=() if row in in_quick else later
        )

    indirect = [name for name in axes if name == "implementation"]
    return pytest.mark.parametrize(list(axes), list(map(parameter, rows)), indirect=indirect)


def _id(value):
    return getattr(value, "__name__", None) or str(value)


def _agreeing(rows, wanted):
    fixed = {(name, _id(x)) for name, x in (wanted or {}).items()}
    found = [row for row in rows if fixed and fixed <= row.items()]
    assert found or not fixed, f"no row has {wanted}"
    return found


def _cover(rows, groups, chosen):
    """`chosen`, then whichever row shows the most that is new, until all has been shown."""

    def shown_by(row):
        return {tuple((name, row[name]) for name in group.split()) for group in groups}

    shuffled = sorted(rows, key=lambda row: zlib.crc32(repr(sorted(row.items())).encode()))
    candidates = [(row, shown_by(row)) for row in shuffled]
    chosen, shown = list(chosen), set().union(*map(shown_by, chosen))
    while candidates := [(row, new) for row, items in candidates if (new := items - shown)]:
        row, shown = max(candidates, key=lambda pair: len(pair[1]))
        chosen.append(row)
    return chosen


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def only_on(*names):
    """Narrows the `implementation` fixture. A name may be wrapped in `slow` or `exhaustive`."""
    return pytest.mark.parametrize("implementation", names, indirect=True)
