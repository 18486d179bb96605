"""Traces a model, and runs all of it but the head."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array

from ...core.partition import PyTree
from .formula import Formula
from .logits import LazyLogits, wrap
from .nnx_state import Loan
from .plan import NotFollowed, Plan
from .program import Evaluation, Scope, Value
from .search import follow

OP = "lazy_logits"


class _Traced(NamedTuple):
    root: Scope
    tree: PyTree  # The structure of the results, and of the changes to NNX variables.
    leaves: list[object]  # Those that the trace computes are a `Value`.
    logits: list[Value]


def without_head(
    function: Callable[[], PyTree], where: Callable[[PyTree], PyTree] | None, reaches: object
) -> PyTree:
    """`function()` with lazy logits. It may change the NNX modules that are in `reaches`."""
    loan = Loan(reaches)
    try:
        traced = _trace(function, where or _default_logits, loan)
    except Exception as error:
        if type(error).__name__ == "TraceContextError":
            error.add_note(f"If {OP} didn't find this module, pass it as an argument.")
        raise
    finally:
        loan.claim()
    try:
        found = _evaluate(traced)
    except NotFollowed as error:
        place = f"through {error.node}" if error.node else "to a matmul"
        raise ValueError(f"{OP}: can't follow the logits back {place}: {error.reason}.") from None
    leaves = [found[x] if isinstance(x, Value) else x for x in traced.leaves]
    results, changes = jax.tree.unflatten(traced.tree, leaves)
    if any(isinstance(x, LazyLogits) for x in jax.tree.leaves(changes, _is_lazy)):
        raise ValueError(f"{OP}: the model keeps its logits in a variable, so it needs them all.")
    loan.update(changes)
    return results


def _is_lazy(x: object) -> bool:
    return isinstance(x, LazyLogits)


def _default_logits(results: PyTree) -> PyTree:
    if isinstance(results, Array | LazyLogits):
        return results
    if isinstance(results, Mapping) and "logits" in results:
        return results["logits"]
    if hasattr(results, "logits"):
        return results.logits
    if isinstance(results, tuple | list) and results:
        return _default_logits(results[0])
    raise TypeError(
        f"{OP}: can't tell which part of a {type(results).__name__} is the logits. Say so, as in "
        f'{OP}(f, where=lambda results: results["scores"]).'
    )


def _trace(
    function: Callable[[], PyTree], where: Callable[[PyTree], PyTree], loan: Loan
) -> _Traced:
    """The arguments are closed over, so those that aren't arrays reach the function as they are."""
    seen: list[PyTree] = []

    def flat() -> list[Array]:
        results, changes = loan.call(function)
        leaves, tree = jax.tree.flatten((results, changes))
        chosen = jax.tree.leaves(where(results), _is_lazy)
        _check_chosen(chosen, leaves)
        # Each traced array is returned once, and is known from then on by its position.
        tracers = {id(x): x for x in leaves if isinstance(x, jax.core.Tracer)}
        positions = {key: _Position(i) for i, key in enumerate(tracers)}
        logits = [positions[id(x)] for x in chosen if not _is_lazy(x)]
        seen.extend((tree, [positions.get(id(x), x) for x in leaves], logits))
        return [*tracers.values()]

    closed = jax.make_jaxpr(flat)()
    root, (tree, leaves, logits) = Scope(closed.jaxpr, closed.consts), seen
    values = root.results
    leaves = [values[x] if isinstance(x, _Position) else x for x in leaves]
    return _Traced(root, tree, leaves, [values[x] for x in logits])


class _Position(int):
    """Of a result of the jaxpr."""


def _check_chosen(chosen: Sequence[object], leaves: Sequence[object]) -> None:
    if not chosen:
        raise ValueError(f"{OP}: the results have no logits where they are looked for.")
    for x in filter(lambda x: not _is_lazy(x), chosen):
        if not isinstance(x, Array) or not x.ndim:
            raise TypeError(
                f"{OP}: the logits must be an array with a last axis of classes, but are "
                f"{x!r:.60}. Use where= to say which result they are."
            )
        if not any(x is leaf for leaf in leaves):
            raise ValueError(
                f"{OP}: the logits must be a leaf of the results, which must be a pytree. where= "
                "may only pick them."
            )
        if not isinstance(x, jax.core.Tracer):
            raise ValueError(f"{OP}: the logits were not computed by the function.")


def _evaluate(traced: _Traced) -> dict[Value, Array | LazyLogits]:
    plans: dict[Value, Plan[Formula]] = {x: follow(x, len(x.shape) - 1) for x in traced.logits}
    others = [x for x in traced.leaves if isinstance(x, Value) and x not in plans]
    wanted = others + [x for plan in plans.values() for x in plan.values()]
    evaluation = Evaluation(traced.root, wanted)
    replaced = {node for plan in plans.values() for node in plan.replaced()}
    for value, reader in evaluation.uses:
        node = value.origin(enter=False)[1]
        if node in replaced and reader not in replaced:
            is_returned = any(x.origin(enter=False)[0] == value for x in others)
            use = "the function also returns" if is_returned else f"{reader or 'the head'} reads"
            raise ValueError(
                f"{OP}: {use} the result of {node}, which is as large as the logits and would have "
                "to be computed. Leave out of the results whatever needs it."
            )
    arrays = dict(zip(wanted, evaluation.run(), strict=True))
    found: dict[Value, Array | LazyLogits] = {x: jax.numpy.asarray(arrays[x]) for x in others}
    return found | {x: wrap(plan.run(arrays)) for x, plan in plans.items()}
