"""`Silu` times anything becomes one `SiluGate`."""

from ... import ops
from ...ir import Node
from ...op.values import is_float
from ..matcher import Is, Match, replaces
from ..rewriter import Replacement


def _promotes_alike(silu: Node) -> bool:
    """False if `Silu` reads an integer or a Python number, which a gate would promote otherwise."""
    [(index, result)] = filter(None, silu.inputs)
    given = silu.graph.result_types(index)[result]
    return given.dtype is None or (is_float(given.dtype) and not given.weak_type)


_SILU = Is(ops.Silu, "gate", where=_promotes_alike, absorb=True)


@replaces(Is(ops.Mul, _SILU, "value", commutative=True))
def silu_gate(match: Match) -> Replacement:
    return match.becomes(ops.SiluGate(), "gate", "value")
