"""Puts the cases of a parametrized test in tiers. A case is quick unless it is `slow` or `full`."""

import itertools

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def implementations(*names):
    """The values of the `implementation` fixture. A name may be wrapped in `slow` or `full`."""
    return pytest.mark.parametrize("implementation", names, indirect=True)


def sweep(*, quick=(), slow=(), **axes):
    """Parametrizes a test by the product of `axes`. Rows that aren't selected are `full`.

    An axis is a list, or a dict from ids to values. One named `implementation` goes through that
    fixture. `quick` and `slow` are each a selection, or a list of them:

    - `{"dtype": "float32"}` is every row with those values.
    - `"dtype size"` is a row for each combination of the named axes. The other axes take their
      values in turn: the row of the i-th dtype and the j-th size has their (i + j)-th, cyclically.
    """
    values = {
        name: axis if isinstance(axis, dict) else {_id(x): x for x in axis}
        for name, axis in axes.items()
    }
    for name, axis in axes.items():
        assert len(values[name]) == len(axis), f"two values of {name} print alike; use a dict"
    ids = {name: list(axis) for name, axis in values.items()}
    marks = dict.fromkeys(_selected(ids, slow), pytest.mark.slow)
    marks |= dict.fromkeys(_selected(ids, quick), ())

    def parameter(row):
        arguments = [values[name][key] for name, key in zip(axes, row, strict=True)]
        return pytest.param(*arguments, id="-".join(row), marks=marks.get(row, pytest.mark.full))

    rows = map(parameter, itertools.product(*ids.values()))
    indirect = [name for name in axes if name == "implementation"]
    return pytest.mark.parametrize(list(axes), list(rows), indirect=indirect)


def _id(value):
    return getattr(value, "__name__", None) or str(value)


def _selected(ids, selection):
    if isinstance(selection, dict):
        fixed = {name: [_id(x)] for name, x in selection.items()}
        assert all(x in ids[name] for name, (x,) in fixed.items()), f"no row has {selection}"
        yield from itertools.product(*(ids | fixed).values())
    elif isinstance(selection, str):
        names = selection.split()
        for positions in itertools.product(*(range(len(ids[name])) for name in names)):
            named = dict(zip(names, positions, strict=True))
            yield tuple(x[named.get(name, sum(positions)) % len(x)] for name, x in ids.items())
    else:
        for one in selection:
            yield from _selected(ids, one)
