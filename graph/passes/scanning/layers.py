"""The pass itself, and the runs of blocks that it finds."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence

from ...ir import Edge, Graph, Node
from ...ir.evaluation import Schedule
from ..blocks import named_blocks, require_blocks, scope_of
from ..modes import depends_on_mode, in_mode
from ..naming import compile_pattern, listing
from ..patterns import prepare_for_compiling
from ..rewriter import with_policy
from .pairing import Difference, Kind, Pairer, Pairing


def scan_layers(graph: Graph, blocks: str | re.Pattern[str]) -> Graph:
    """A graph that runs repeated blocks as one `lax.scan`, so that they are compiled once.

    No value, gradient or random draw changes. The model's `params` and `state` hold one stack for
    each weight of the block, under a name such as `layers.0-31.up.weight`. `Model.load` takes a
    checkpoint with a name for each layer, and `Model.unstack` gives one back.

    Each run of consecutive blocks that are alike is a scan, and other blocks stay as they are.

    Args:
        graph: Recorded or loaded.
        blocks: A regular expression, such as `r"layers\\.\\d+"`. Each outermost name scope or
            module path in which `re.search` finds it is a block, as for `checkpoint`.

    Raises:
        ValueError: No block repeats the one before it. The message says how they differ.
    """
    pattern = compile_pattern("scan_layers: blocks", blocks)
    result = with_policy(graph, scanned=pattern)
    require_blocks("scan_layers", graph, pattern)
    if graph.outputs:
        has_modes = graph.origin == "onnx" and depends_on_mode(graph)
        compiled = prepare_for_compiling(in_mode(graph, training=True) if has_modes else graph)
        runs, differences = _find_runs(Schedule(compiled), pattern)
        if not runs:
            reason = f"no two alike:{listing(differences)}" if differences else "only one block."
            raise ValueError(f"scan_layers: {pattern.pattern!r} finds {reason}")
    return result


@dataclasses.dataclass
class Layers:
    """Consecutive blocks that are alike. The last one is traced, as the body of their scan.

    Attributes:
        scopes: The name of each block.
        rows: The nodes of each block, in corresponding order.
        inputs: For what the body reads from outside itself, its kind, and what each block reads.
        sizes: Results of the body, each with a value that must be equal: see `Pairing.sizes`.
        start, stop: The positions of the rows among the steps.
    """

    scopes: list[str]
    rows: list[list[Node]]
    inputs: dict[Edge, tuple[Kind, list[Edge]]]
    sizes: list[tuple[Edge, Edge]]
    start: int = 0
    stop: int = 0

    @property
    def body(self) -> range:
        """The positions of the last row."""
        return range(self.stop - len(self.rows[0]), self.stop)

    @property
    def columns(self) -> list[tuple[Node, ...]]:
        """Each node of the body, after those that it stands for."""
        return list(zip(*self.rows, strict=True))

    def reads(self, kind: Kind) -> dict[Edge, list[Edge]]:
        return {edge: edges for edge, (found, edges) in self.inputs.items() if found is kind}

    @property
    def carried(self) -> dict[Edge, Edge]:
        """For each input of the body that is carried, the result that the next step gets for it."""
        twins = {a.index: b.index for a, b in zip(*self.rows[-2:], strict=True)}
        return {edge: edge._replace(node=twins[edge.node]) for edge in self.reads(Kind.CARRIED)}

    @property
    def weights(self) -> list[tuple[str, ...]]:
        """The names of each weight of the body, in every block."""
        nodes = self.rows[0][0].graph.nodes
        free = [[nodes[x.node] for x in edges] for edges in self.reads(Kind.WEIGHT).values()]
        names = (
            zip(*(node.weight_names.values() for node in column), strict=True)
            for column in (*self.columns, *free)
        )
        return list(dict.fromkeys(itertools.chain(*names)))

    def results(self, schedule: Schedule) -> list[list[Edge]]:
        """The results of the body that are read after the scan in any block, in every block."""
        found = (zip(*(node.results for node in column), strict=True) for column in self.columns)
        return [
            list(edges)
            for edges in itertools.chain(*found)
            if any(schedule.last_use.get(edge, -1) >= self.stop for edge in edges)
        ]


def scanned_schedule(graph: Graph) -> tuple[Schedule, list[Layers]]:
    """The graph's runs of blocks, and a schedule in which nothing else comes between their rows."""
    schedule = Schedule(graph)
    if graph.policy.scanned is None:
        return schedule, []
    runs, _ = _find_runs(schedule, graph.policy.scanned)
    steps, positions = list(schedule.steps), {x: i for i, x in enumerate(schedule.steps)}
    for layers in runs:
        first = (a for a, b in zip(*layers.rows[:2], strict=True) if a is not b)
        inside = dict.fromkeys(itertools.chain(first, *layers.rows[1:]))
        start, stop = min(map(positions.__getitem__, inside)), positions[layers.rows[-1][-1]] + 1
        steps[start:stop] = [*(x for x in steps[start:stop] if x not in inside), *inside]
        layers.start, layers.stop = stop - len(inside), stop
    schedule.reorder(steps)
    for layers in runs:  # The body must give what any of the blocks gives.
        results = (edges[-1] for edges in layers.results(schedule))
        for edge in (*layers.carried.values(), *results, *(edge for edge, _ in layers.sizes)):
            if schedule.last_use.get(edge, -1) < layers.stop:
                schedule.last_use[edge] = len(steps)
    return schedule, runs


def _find_runs(schedule: Schedule, pattern: re.Pattern[str]) -> tuple[list[Layers], list[str]]:
    """The runs, and a line for each block that doesn't repeat the one before."""
    steps, pairer = schedule.steps, Pairer(schedule)
    # An exporter may leave one block's arithmetic on sizes in the middle of another.
    is_moved = _among_later_blocks(steps, pattern)
    named = named_blocks(steps, pattern, ignored=is_moved & pairer.sizes)
    scopes = [scope_of(steps[block.start], pattern) or "" for block in named]
    blocks = list(_with_what_follows(named, steps))
    runs, differences, run = list[_Run](), list[str](), None
    for i, (before, block) in enumerate(itertools.pairwise(blocks)):
        try:
            current = run or _Run(scopes[i], schedule.graph)
            current.extend(
                scopes[i + 1], pairer.pair(before, block), steps[before.start : block.stop]
            )
        except Difference as difference:
            differences.append(f"{scopes[i + 1]} differs from {scopes[i]}: {difference}")
            run = None
        else:
            runs += [current] * (run is None)
            run = current
    return [run.finish() for run in runs], differences


def _among_later_blocks(steps: Sequence[Node], pattern: re.Pattern[str]) -> set[int]:
    """The nodes that come after the start of a later block than their own."""
    order, found = dict[str, int](), set[int]()
    for node in steps:
        scope = scope_of(node, pattern)
        if scope and order.setdefault(scope, len(order)) < len(order) - 1:
            found.add(node.index)
    return found


def _with_what_follows(blocks: Sequence[range], steps: Sequence[Node]) -> Iterator[range]:
    """The blocks, with the steps that follow each outside its scope, such as a residual sum."""
    limits = [*(block.start for block in blocks[1:]), len(steps)]
    followers = []
    for block, limit in zip(blocks, limits, strict=False):
        reached, found = {steps[i].index for i in block}, []
        for position in range(block.stop, limit):
            if not reached.isdisjoint(steps[position].producers):
                reached.add(steps[position].index)
                found.append(position)
        followers.append(found)
    usual = min(statistics.multimode(map(len, followers[:-1])), default=0)
    for block, found in zip(blocks, followers, strict=True):
        yield range(block.start, max([block.stop - 1, *found[:usual]]) + 1)


class _Run:
    """A run that is still growing."""

    def __init__(self, scope: str, graph: Graph) -> None:
        self.scopes, self.graph = [scope], graph
        self.pairings: list[Pairing] = []
        self.inside: set[int] = set()
        self.weights: set[Edge] = set()

    def extend(self, scope: str, pairing: Pairing, steps: Sequence[Node]) -> None:
        """Adds a block, or raises `Difference`. `steps` run from the block before to its end."""
        if self.pairings:
            self._require_same_wiring(pairing)
        has_weights = any(node.weight_names for node in pairing.nodes)
        if not has_weights and {Kind.CARRIED, Kind.WEIGHT}.isdisjoint(pairing.kinds.values()):
            raise Difference("it has no weights, and reads nothing from that block")
        inside = self.inside | {x.index for pair in pairing.nodes.items() for x in pair}
        for node in steps:
            if node.index not in inside and not inside.isdisjoint(node.producers):
                raise Difference(f"{node.name} ({node.op.kind}) is in only one of them")
        for edge, kind in pairing.kinds.items():
            sources = [edge] if self.pairings else [edge, pairing.inputs[edge]]
            for source in sources[kind is Kind.CARRIED :]:
                if source.node in inside or source in self.weights:
                    name = self.graph.nodes[source.node].name
                    raise Difference(f"it reads {name}, which belongs to an earlier block")
        weights = (x for x, kind in pairing.kinds.items() if kind is Kind.WEIGHT)
        self.weights.update(x for edge in weights for x in (edge, pairing.inputs[edge]))
        self.inside = inside
        self.scopes.append(scope)
        self.pairings.append(pairing)

    def _require_same_wiring(self, pairing: Pairing) -> None:
        """That the new block follows the last one as that followed the one before."""
        last = self.pairings[-1]
        if pairing.sizes:
            raise Difference("it works out a size that the block before is given")
        if odd := last.nodes.keys() ^ set(pairing.nodes.values()):
            raise Difference(f"{min(x.name for x in odd)} repeats in only some blocks")
        for edge, other in pairing.inputs.items():
            kind, source = pairing.kinds[edge], self.graph.nodes[edge.node]
            # Layers may take turns with two masks, so that only some neighbours share one.
            kinds = {kind, last.kinds.get(other)}
            is_same = len(kinds) == 1 or kinds == {Kind.SHARED, Kind.OWN}
            if is_same and kind is Kind.CARRIED:
                is_same = other == edge._replace(node=last.nodes[source].index)
            if not is_same:
                raise Difference(f"it reads {source.name} as {kind.value}, unlike those before")

    def finish(self) -> Layers:
        last = self.pairings[-1]
        rows = [list(last.nodes)]
        rows[0].sort(key=lambda node: node.index)
        inputs = {edge: (kind, [edge]) for edge, kind in last.kinds.items()}
        for pairing in reversed(self.pairings):
            rows.append([pairing.nodes[node] for node in rows[-1]])
            for edge, (kind, edges) in inputs.items():
                kind = pairing.kinds[edges[0]] if kind is Kind.SHARED else kind
                inputs[edge] = kind, [pairing.inputs[edges[0]], *edges]
        in_body = {a.index: b.index for a, b in zip(rows[-2], rows[0], strict=True)}
        sizes = [(x._replace(node=in_body[x.node]), given) for x, given in self.pairings[0].sizes]
        return Layers(self.scopes, rows[::-1], inputs, sizes)
