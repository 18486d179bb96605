"""A jaxpr with its nested `jit` and `checkpoint` calls: tracing values back, and running a part."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import NamedSharding

from ...core.partition import PyTree
from ..checks import Shape


class Scope:
    """One call of a jaxpr. A nested call gets a scope of its own only if a search enters it."""

    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Array], call: "Node | None" = None) -> None:
        self.jaxpr, self.call = jaxpr, call
        self.consts = dict(zip(jaxpr.constvars, consts, strict=True))
        self.nodes = [Node(self, eqn) for eqn in jaxpr.eqns]
        self.producers = {var: node for node in self.nodes for var in node.eqn.outvars}
        self.arguments = dict(zip(jaxpr.invars, call.operands if call else (), strict=True))

    @property
    def results(self) -> list["Value"]:
        return [Value(self, atom) for atom in self.jaxpr.outvars]

    def lineage(self) -> Iterator["Scope"]:
        """This scope, and those around it."""
        yield self
        if self.call:
            yield from self.call.scope.lineage()

    def all_nodes(self) -> Iterator["Node"]:
        """In the order of the program. A call that has been entered is replaced by its own."""
        for node in self.nodes:
            yield from node.callee.all_nodes() if node.callee else [node]


@dataclasses.dataclass(eq=False)
class Node:
    """An equation in one call of its jaxpr."""

    scope: Scope
    eqn: JaxprEqn
    callee: Scope | None = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> Mapping[str, PyTree]:
        return self.eqn.params

    @property
    def operands(self) -> list["Value"]:
        return [Value(self.scope, atom) for atom in self.eqn.invars]

    @property
    def results(self) -> list["Value"]:
        return [Value(self.scope, var) for var in self.eqn.outvars]

    @property
    def is_checkpoint(self) -> bool:
        return self.name == "remat2" and not self.params["differentiated"]

    def enter(self) -> None:
        """Gives a call its scope. A call with a derivative rule of its own stays closed."""
        if self.callee is None and self.is_checkpoint:
            self.callee = Scope(self.params["jaxpr"], (), self)
        elif self.callee is None and self.name == "jit":
            closed = _with_constraints(self)
            self.callee = Scope(closed.jaxpr, closed.consts, self)

    def __str__(self) -> str:
        """The primitive and its source line, followed by those of the calls that it is in."""
        nodes = [self, *(scope.call for scope in self.scope.lineage() if scope.call)]
        places = []
        for node in nodes:
            function = node.params.get("name") if node.name == "jit" else None
            line = source_info_util.summarize(node.eqn.source_info)
            place = f"`{function or node.name}`" + f" at {line}" * bool(line)
            places += [place] * (node is self or bool(line))
        return ", in ".join(places)


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A variable or a literal in one call of its jaxpr."""

    scope: Scope
    atom: Var | Literal

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and self.scope is other.scope and self.atom is other.atom

    def __hash__(self) -> int:
        return hash((self.scope, id(self.atom)))  # A literal can't be hashed.

    @property
    def aval(self) -> jax.core.ShapedArray:
        assert isinstance(self.atom.aval, jax.core.ShapedArray)
        return self.atom.aval

    @property
    def shape(self) -> Shape:
        return self.aval.shape

    def origin(self, *, enter: bool = True) -> tuple["Value", Node | None]:
        """The same value where it is made, and the node that makes it, unless it is a constant."""
        scope, atom = self.scope, self.atom
        if isinstance(atom, Literal) or atom in scope.consts:
            return self, None
        if atom in scope.arguments:
            return scope.arguments[atom].origin(enter=enter)
        node = scope.producers[atom]
        if enter:
            node.enter()
        if node.callee is None:
            return self, node
        return node.callee.results[node.eqn.outvars.index(atom)].origin(enter=enter)


def _with_constraints(call: Node) -> PyTree:
    """The closed jaxpr of a `jit`, with its `in_shardings` and `out_shardings` as constraints."""
    closed, before, after = (call.params[x] for x in ("jaxpr", "in_shardings", "out_shardings"))
    if not any(isinstance(x, NamedSharding) for x in (*before, *after)):
        return closed

    def constrain(x: Array, sharding: object) -> Array:
        if not isinstance(sharding, NamedSharding):
            return x
        is_explicit = sharding.mesh.explicit_axes
        return (jax.reshard if is_explicit else lax.with_sharding_constraint)(x, sharding)

    def constrained(*xs: Array) -> list[Array]:
        results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *map(constrain, xs, before))
        return list(map(constrain, results, after))

    with _context(call):
        return jax.make_jaxpr(constrained)(*closed.in_avals)


@contextlib.contextmanager
def _context(node: Node) -> Iterator[None]:
    """What was in force when `node` was traced, as `eval_jaxpr` restores it."""
    info = node.eqn.source_info
    names = source_info_util.current_name_stack() + info.name_stack
    with source_info_util.user_context(info.traceback, name_stack=names), node.eqn.ctx.manager:
        yield


class Use(NamedTuple):
    value: Value
    reader: Node | None  # None if the value is one of those that are wanted.


class Evaluation:
    """Computes some values, and runs whatever has an effect. Each node runs at most once.

    A `jit` that has been entered is inlined. A checkpoint is made again round what is left of it.
    """

    def __init__(self, root: Scope, wanted: Sequence[Value]) -> None:
        self.root, self.wanted = root, wanted
        self.live: set[Node] = set()
        self.uses: list[Use] = []
        # For each scope, the values that are made in it and read outside it.
        self.exports: dict[Scope, dict[Value, None]] = collections.defaultdict(dict)

        pending = [Use(value, None) for value in wanted]
        for effectful in (node for node in root.all_nodes() if node.eqn.effects):
            pending += self._make_live(effectful)
        while pending:
            value, reader = pending.pop()
            value, node = value.origin(enter=False)
            if node is None:
                continue
            self.uses.append(Use(value, reader))
            for scope in {*value.scope.lineage()} - {*(reader.scope if reader else root).lineage()}:
                self.exports[scope][value] = None
            pending += self._make_live(node)

    def _make_live(self, node: Node) -> Iterable[Use]:
        if node in self.live:
            return ()
        self.live.add(node)
        return [Use(value, node) for value in node.operands]

    def run(self) -> list[Array]:
        arrays: dict[Value, Array] = {}
        reads_left = collections.Counter(use.value for use in self.uses)

        def read(value: Value) -> Array:
            value, node = value.origin(enter=False)
            if isinstance(value.atom, Literal):
                return value.atom.val
            if node is None:
                return value.scope.consts[value.atom]
            reads_left[value] -= 1  # Outside `jit`, this frees activations as a plain call does.
            return arrays[value] if reads_left[value] else arrays.pop(value)

        def run_scope(scope: Scope) -> None:
            for node in scope.nodes:
                if node.callee:
                    with _context(node):
                        found = _as_called(node, functools.partial(exported, node.callee))()
                    arrays.update(zip(self.exports[node.callee], found, strict=True))
                elif node in self.live:
                    pairs = zip(node.results, _bind(node, [*map(read, node.operands)]), strict=True)
                    arrays.update((value, x) for value, x in pairs if reads_left[value])

        def exported(scope: Scope) -> list[Array]:
            run_scope(scope)
            return [arrays.pop(value) for value in self.exports[scope]]

        run_scope(self.root)
        return [read(value) for value in self.wanted]


def _as_called(call: Node, body: Callable[[], list[Array]]) -> Callable[[], list[Array]]:
    if not call.is_checkpoint:
        return body
    prevent_cse = any(jax.tree.leaves(call.params["prevent_cse"]))  # It may have one an operand.
    return jax.checkpoint(body, policy=call.params["policy"], prevent_cse=prevent_cse)


def _bind(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
    primitive = node.eqn.primitive
    with _context(node):
        results = primitive.bind(*operands, **primitive.get_bind_params(node.eqn.params))
    return results if primitive.multiple_results else [results]
