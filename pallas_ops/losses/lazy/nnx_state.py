"""Lets a function change the Flax NNX modules that it can reach while it is being traced.

Flax allows a change only in the trace that an object belongs to. Its own transforms pass copies,
which a closure would not see. So the objects are lent to the new trace as they are, and given back
with the values that it computed. This is the one module that uses private parts of Flax.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax

from ...core.partition import PyTree

_PLAIN = str, bytes, int, float, type, types.ModuleType, jax.Array
_LIBRARIES = {"jax", "flax", "numpy", *sys.stdlib_module_names}


class Loan:
    """The NNX objects that `roots` reach and that may be changed now. Needs no Flax."""

    def __init__(self, roots: object) -> None:
        self._roots, self._nnx = roots, sys.modules.get("flax.nnx")
        self._objects = self._owned()
        self._changed: list[PyTree] = []

    def _owned(self) -> list[PyTree]:
        """The variables, and the modules' records, that belong to the current trace."""
        if (nnx := self._nnx) is None:
            return []
        found = [x for x in _reachable(self._roots) if isinstance(x, nnx.Variable | nnx.Pytree)]
        holders = [x if isinstance(x, nnx.Variable) else x._pytree__state for x in found]
        # JAX itself tracks the changes of a hijax variable.
        return [x for x in holders if not getattr(x, "hijax", False) and x._trace_state.is_valid()]

    def _variables(self) -> list[PyTree]:
        return [x for x in self._objects if self._nnx and isinstance(x, self._nnx.Variable)]

    def claim(self) -> None:
        """Gives the objects to the current trace."""
        for x in self._objects:
            object.__setattr__(x, "_trace_state", type(x._trace_state)())

    def call(self, function: Callable[[], PyTree]) -> tuple[PyTree, list[PyTree]]:
        """Use this inside the new trace. Returns the results, and the values for `update`."""
        before = {id(x): x.get_raw_value() for x in self._variables()}
        self.claim()
        try:
            results = function()
        finally:
            self._objects = [*{id(x): x for x in self._objects + self._owned()}.values()]
            changes = []
            for x in self._variables():
                old = before.get(id(x), ())  # `sow` adds variables.
                if (new := x.get_raw_value()) is not old:
                    self._changed.append(x)
                    changes.append(new)
                    x.set_raw_value(old)  # An error must leave no tracer in the model.
        return results, changes

    def update(self, values: Sequence[PyTree]) -> None:
        for x, value in zip(self._changed, values, strict=True):
            x.set_raw_value(value)


def _reachable(root: object) -> Iterator[object]:
    seen, pending = {}, [root]
    while pending:
        x = pending.pop()
        if id(x) not in seen and not isinstance(x, _PLAIN):
            seen[id(x)] = x  # Keeps its id from being used again.
            yield x
            pending.extend(_parts(x))


def _parts(x: object) -> Iterable[object]:
    if isinstance(x, dict):
        return x.values()
    if isinstance(x, list | tuple | set | frozenset):
        return x
    if isinstance(x, types.MethodType):
        return x.__self__, x.__func__
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if isinstance(x, types.FunctionType):
        return *_closure(x), *_globals(x), x.__defaults__, x.__kwdefaults__
    try:  # Not `vars`, which would run a proxy's `__getattr__`.
        return object.__getattribute__(x, "__dict__").values()
    except AttributeError:
        return ()


def _closure(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It isn't assigned yet.
            yield cell.cell_contents


def _globals(function: types.FunctionType) -> Iterator[object]:
    """Those that it names. A library's own hold no model, and would lead through all of it."""
    if str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES:
        return
    codes = [function.__code__]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        yield from (function.__globals__.get(name) for name in code.co_names)
