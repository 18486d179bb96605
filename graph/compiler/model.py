"""A graph as pure `init` and `apply` functions.

`apply` traces nodes under `jit` until one needs a real value: a host op, or a `Static` input that
comes from data. That ends a *segment*. The value is fetched, and the next segment starts there.
Most models are one segment, and so one XLA program.
"""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import pallas_ops
from pallas_ops import Implementation

from ..ir import Edge, Graph, Node
from ..ir.analysis import edges_with_role, shape_deciding
from ..ir.evaluation import Evaluation
from ..ir.signature import (
    checked_input,
    defaults,
    for_jit,
    ordered_inputs,
    unknown_weights,
    warn_if_widened,
    weight_problems,
)
from ..op import Role, Weight, pickling
from ..op.context import Context
from ..op.fields import bits
from ..op.limits import Budget, spending
from ..op.sources import Constant, Input
from ..op.values import (
    FOLD_LIMIT,
    NodeError,
    NotConcreteError,
    Value,
    canonical,
    concrete,
    is_static,
    is_string,
    to_device,
)
from ..passes import prepare_for_compiling, rewrite
from ..passes.adapters import adapter_names, former_names, renamed
from ..passes.checkpointing import recomputed_bodies
from ..passes.modes import depends_on_mode, in_mode
from ..passes.naming import listing
from ..passes.padding import skipping_padding
from ..passes.precision import full_precision_nodes
from ..passes.scanning import Stacks, Unstacked, run_scanned, scanned_schedule
from ..passes.trainability import statistics_problems, warn_of, when_differentiated
from .alike import split_like, splitting_gradients_alike
from .meshes import ModelMesh
from .placement import Axes, Rules, weight_specs
from .weights import Shardings, WeightMaker

Weights = dict[str, Array]

# An input that decides a shape is compiled in by value, unless it is too large to be a shape.
_LARGEST_STATIC_INPUT = 64


class Model:
    """A compiled graph. It holds no trained values: `init` and `load` make those."""

    #: What runs under `training=True`, if that is another graph.
    _for_training: "Model | None" = None
    _warned: frozenset[str] = frozenset()

    def __init__(self, source: Graph, implementation: Implementation | None = None) -> None:
        if not source.outputs:
            raise ValueError("compile: the graph has no outputs; mark them with g.output.")
        if implementation is not None:
            with pallas_ops.default_implementation(implementation):  # Checks the name.
                pass
        self.implementation = implementation
        #: The graph that runs, after the compiler's own rewrites. Where a loaded graph runs other
        #: nodes in training, this is the one for evaluation: see `training_graph`.
        self.graph = prepare_for_compiling(self._choose_mode(source))
        self._source = copy.copy(source)  # The user may go on recording.
        self.input_names = tuple(source.input_names)
        self.output_names = tuple(source.output_names)
        self._inputs = [(n, n.op) for n in self.graph.inputs if isinstance(n.op, Input)]
        self._schedule, self._layers = scanned_schedule(self.graph)
        self._shape_deciding = shape_deciding(self.graph)
        self._on_device: dict[Edge, Array] | None = None

    def _choose_mode(self, source: Graph) -> Graph:
        if not (source.origin == "onnx" and depends_on_mode(source)):
            return source
        self._for_training = Model(in_mode(source, training=True), self.implementation)
        return in_mode(source, training=False)

    @property
    def training_graph(self) -> Graph:
        """The graph that runs under `training=True`."""
        return (self._for_training or self).graph

    @functools.cached_property
    def _statistics_problems(self) -> list[str]:
        return list(dict.fromkeys(statistics_problems(self.graph)))

    @functools.cached_property
    def _former_names(self) -> dict[str, str]:
        return former_names(self._source)

    @functools.cached_property
    def _full_precision(self) -> frozenset[Node]:
        is_mixed = self.graph.policy.compute_dtype is not None
        return frozenset(full_precision_nodes(self.graph) if is_mixed else ())

    @functools.cached_property
    def _recomputed(self) -> frozenset[Graph]:
        return recomputed_bodies(self.graph)

    @functools.cached_property
    def _segment(self) -> Any:
        return jax.jit(self._trace_segment, static_argnames=("start", "training"))

    @functools.cached_property
    def _steps(self) -> jax.stages.Wrapped:
        return jax.jit(self._trace_steps, static_argnames=("start", "training", "splits_alike"))

    def __getstate__(self) -> dict[str, Any]:
        """The recorded graph, which is compiled again on loading."""
        # Recorded anew, since the nodes belong to a graph that may have grown. Lazy, since they
        # are checked already, and a `Custom` op's function may be half unpickled when it compiles.
        source = rewrite(self._source, lambda rewriter, node: None)
        source.lazy = True
        record = pickling.public(vars(self)) | {"graph": source}
        return {name: x for name, x in record.items() if name != "weights"}

    def __setstate__(self, record: dict[str, Any]) -> None:
        vars(self).update(pickling.checked(record))
        Model.__init__(self, record["graph"], record["implementation"])

    @functools.cached_property
    def weights(self) -> dict[str, Weight]:
        """Every weight of the source: a checkpoint doesn't depend on which nodes are dead."""
        return self._source.weights()

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return defaults(self.weights)

    @functools.cached_property
    def _stacks(self) -> Stacks:
        if self._for_training:  # Both modes take the same dicts.
            return self._for_training._stacks
        return Stacks((names for layers in self._layers for names in layers.weights), self.weights)

    @functools.cached_property
    def _held(self) -> dict[str, Weight]:
        return self._stacks.declared(self.weights)

    @property
    def stacks(self) -> dict[str, tuple[str, ...]]:
        """After `scan_layers`: for each stack in `params` and `state`, its layers' weights."""
        return dict(self._stacks.members)

    def shardings(
        self, mesh: Mesh, rules: Rules | None = None, *, fsdp: Axes | None = None
    ) -> dict[str, NamedSharding]:
        """Where each entry of `params` and `state` goes, for `init` and `load`.

        Args:
            mesh: With explicit axes, automatic ones, or both.
            rules: From regular expressions to `PartitionSpec`s. A weight takes the first that
                `re.search` finds in its name. A matrix that an exporter renamed also goes by
                `module.weight`. Rules see a scanned weight as one layer's.
            fsdp: The axis, or axes, that split every other weight along its longest dimension
                that they divide. Vectors stay whole. By default it is the axis called "fsdp", or
                else the mesh's first. With `()` those weights are replicated.
        """
        specs = weight_specs(self._source, mesh, {} if rules is None else rules, fsdp)
        for stack, (first, *others) in self._stacks.members.items():
            for name in (x for x in others if specs[x] != specs[first]):
                raise ValueError(
                    f"shardings: {first} gets {specs[first]} and {name} gets {specs[name]}, but "
                    "scan_layers holds them in one array."
                )
            specs[stack] = PartitionSpec(None, *specs[first])
        return {name: NamedSharding(mesh, specs[name]) for name in self._held}

    def init(
        self, key: Array | None = None, *, shardings: Shardings | None = None
    ) -> tuple[Weights, Weights]:
        """`(params, state)`. A graph that brings its own values, as files do, needs no key.

        With the result of `shardings`, each device makes only its own part of the same values.
        """
        maker = WeightMaker(self.weights, self._stacks, shardings)
        own = (name for name, weight in self.weights.items() if not self._is_copy(weight))
        return self._split({name: maker.initial(name, key) for name in own})

    def load(
        self,
        checkpoint: Mapping[str, Any],
        key: Array | None = None,
        *,
        shardings: Shardings | None = None,
    ) -> tuple[Weights, Weights]:
        """Splits a flat dict of arrays, such as a PyTorch `state_dict`, into `(params, state)`.

        With a `key`, the adapters of `lora` that the dict lacks start as in `init`. With the result
        of `shardings`, each entry is placed before the next is read, so a mapping that reads its
        entries on demand is never in memory as a whole.
        """
        if not isinstance(checkpoint, Mapping):
            raise TypeError(f"load: expected one flat dict, got {type(checkpoint).__name__}.")
        checkpoint = renamed(checkpoint, self._former_names)
        maker = WeightMaker(self.weights, self._stacks, shardings)
        params, state = self._split(maker.loaded(checkpoint, key, adapter_names(self._source)))
        # A running statistic in half precision would stop moving.
        for name in state:
            if self._stacks.members.get(name, [name])[0] not in self.graph.policy.frozen:
                state[name] = state[name].astype(canonical(self._held[name].dtype))
        return params, state

    def unstack(self, weights: Mapping[str, Array]) -> Weights:
        """A dict like `params` or `state` with a name for each layer, as a checkpoint has them.

        It undoes the stacks of `scan_layers`, and each layer's weight stays split as its stack was.
        """
        return self._stacks.unstack(weights)

    def stack(self, weights: Mapping[str, Array]) -> Weights:
        """The inverse of `unstack`, for dicts such as an optimiser's moments."""
        return self._stacks.stack(dict(weights))

    def apply(
        self,
        params: Mapping[str, Array],
        state: Mapping[str, Array],
        /,
        *inputs: Any,
        training: bool = False,
        key: Array | None = None,
    ) -> tuple[Any, Weights]:
        """`(outputs, state)`: one array, or a tuple for several outputs, and the next state."""
        if not isinstance(params, Mapping) or not isinstance(state, Mapping):
            got = f"{type(params).__name__} and {type(state).__name__}"
            raise TypeError(f"apply: params and state must be dicts, got {got}.")
        if isinstance(training, jax.core.Tracer):
            raise TypeError("apply: training must be a Python bool; make it static under jit.")
        if training and self._for_training:
            return self._for_training.apply(params, state, *inputs, training=True, key=key)
        policy, params = self.graph.policy, renamed(params, self._former_names)
        known = self.weights, self._stacks.members, policy.dropped
        if problems := unknown_weights([*params, *state], *known):
            raise ValueError(f"The weights do not fit the model:{listing(problems)}")
        if training and self._statistics_problems:
            raise ValueError(
                f"Batch norms can't update their statistics:{listing(self._statistics_problems)}\n"
                "Pass training=False, or load the file with follow_training=False to keep its "
                "statistics as they are. For a PyTorch module, use graph.from_torch."
            )
        context = self._context(bool(training), key)
        # Exporters reuse a name for sizes that may differ, so theirs are checked only on failure.
        match_names = self.graph.origin != "onnx"
        values = self._input_values(inputs, match_names) | self._constants()
        weights = self._stacked({**self._defaults, **state, **params})
        evaluation = Evaluation(self._schedule, context, Unstacked(weights, self._stacks), values)
        try:
            with spending(Budget(list(values.values()))):
                self._run(evaluation, weights)
        except NodeError as error:
            try:
                self._input_values(inputs, match_names=True)
            except ValueError as mismatch:
                raise NodeError(f"{error} {mismatch}") from None
            raise
        outputs = tuple(to_device(evaluation.read(edge)) for edge in self.graph.outputs)
        if caveats := policy.caveats + policy.training_caveats * bool(training):
            warn = functools.partial(self._warn_once, caveats)
            outputs = when_differentiated(outputs, (params, state, inputs), warn)
        updates = self._stacks.updated(weights, evaluation.updates)
        if not self._stacks.places.keys().isdisjoint(state):
            updates = self.unstack(updates)
        return outputs[0] if len(outputs) == 1 else outputs, {**state, **updates}

    def __repr__(self) -> str:
        return f"Model({', '.join(self.input_names)} -> {', '.join(self.output_names)})"

    def _stacked(self, weights: Weights) -> Weights:
        """`weights`, with stacks in the place of any that are given layer by layer."""
        if not (apart := [name for name in weights if name in self._stacks.places]):
            return weights
        if problems := weight_problems({name: self.weights[name] for name in apart}, weights):
            raise ValueError(f"The weights do not fit the model:{listing(problems)}")
        warnings.warn(
            f"{apart[0]} is given by itself, so each call copies the layers' weights into stacks. "
            "model.load stacks them once.",
            stacklevel=3,
        )
        return self._stacks.stack(weights)

    def _warn_once(self, caveats: tuple[str, ...]) -> None:
        if not self._warned.issuperset(caveats):
            warn_of(caveats)
            self._warned = frozenset(caveats)

    def _is_copy(self, weight: Weight) -> bool:
        return weight.tie is not None and not weight.separate and weight.tie.name in self.weights

    def _context(self, training: bool, key: Array | None) -> Context:
        return Context(
            training,
            self.implementation,
            model_key=key,
            compute_dtype=self.graph.policy.compute_dtype,
            full_precision=self._full_precision,
            recomputed=self._recomputed,
        )

    def _split(self, arrays: Weights) -> tuple[Weights, Weights]:
        arrays = self._stacks.stack(arrays)
        params = {name: x for name, x in arrays.items() if self._held[name].trainable}
        return params, {name: x for name, x in arrays.items() if name not in params}

    def _input_values(self, inputs: tuple[Any, ...], match_names: bool) -> dict[Edge, Value]:
        """`match_names` refuses inputs that give different sizes to one named dimension."""
        values, sizes = {}, dict[str, Any]()
        given = ordered_inputs(self.input_names, inputs)
        for (node, declared), value in zip(self._inputs, given, strict=True):
            value = checked_input(node.name, declared, value, sizes if match_names else {})
            can_be_static = (
                node.index in self._shape_deciding
                and not isinstance(value, jax.core.Tracer | list | None)
                and value.size <= _LARGEST_STATIC_INPUT
            )
            values[Edge(node.index)] = (
                np.array(value) if can_be_static else for_jit(node.name, value)
            )
        return values

    @functools.cached_property
    def _large_values(self) -> dict[Edge, np.ndarray]:
        """Strings and 64-bit values are left to their readers, which check any narrowing."""
        constants = {
            Edge(node.index): node.op.apply()
            for node in self.graph.nodes
            if isinstance(node.op, Constant) and node.index not in self._shape_deciding
        }
        return {
            edge: value
            for edge, value in constants.items()
            if np.size(value) > FOLD_LIMIT and value.dtype.itemsize < 8
        }

    def _constants(self) -> dict[Edge, Array]:
        """Large constants, as arguments of the program: as literals they make XLA slow."""
        if self._on_device is not None:
            return self._on_device
        with jax.ensure_compile_time_eval():
            arrays = {edge: to_device(value) for edge, value in self._large_values.items()}
        if jax.sharding.get_abstract_mesh().empty:  # Or else they would suit only that mesh.
            self._on_device = arrays
        return arrays

    def _run(self, evaluation: Evaluation, weights: Weights) -> None:
        steps = self._schedule.steps
        position = self._run_segment(evaluation, weights, 0)
        while position < len(steps):
            position += _fetch_or_run(evaluation, steps[position])
            if position == len(steps) or not steps[position].op.runs_on_host:
                position = self._run_segment(evaluation, weights, position)

    def _run_segment(self, evaluation: Evaluation, weights: Weights, start: int) -> int:
        """Runs as many steps as one program can, and returns the position of the next."""
        if 0 < start == len(self._schedule.steps):
            return start
        evaluation.values = self._schedule.still_needed(evaluation.values, start)
        # Strings stay outside, or each new text would compile a new program.
        numbers = {
            edge: value
            for edge, value in evaluation.values.items()
            if not any(map(is_string, jax.tree.leaves(value)))
        }
        arrays = weights, dict(evaluation.updates), _wrap_static(numbers)
        key, training = evaluation.context.model_key, evaluation.context.training
        # Outside `jit`, `grad` splits a program in two, and JAX refuses halves with two meshes.
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays))
        is_retyped = is_traced and ModelMesh(arrays).explicit_axes
        segment = self._trace_segment if is_retyped else self._segment
        stop, values, updates = _unwrap_static(segment(*arrays, key, start, training))
        evaluation.values.update(values)
        evaluation.updates = updates
        return stop

    def _trace_segment(
        self,
        weights: Weights,
        updates: Weights,
        given: Any,
        key: Array | None,
        start: int,
        training: bool,
    ) -> Any:
        """`_trace_steps`, between the caller's mesh axes and automatic ones."""
        declared = self._stacks.declared(self.graph.weights())
        if problems := weight_problems(declared, weights):
            raise ValueError("\n  ".join(["The weights do not fit the model:", *problems]))
        if self.graph.origin == "onnx" and self.graph.policy.compute_dtype is None and not start:
            warn_if_widened(declared, weights)
        mesh = ModelMesh((weights, given))
        trace = self._steps if mesh.explicit_axes else self._trace_steps
        with mesh.automatic((weights, updates, given, key)) as operands:
            stop, values, changed = trace(*operands, start, training, mesh.hides_shardings)
        nodes, inputs = self.graph.nodes, list(given.values())
        values = {edge: mesh.result(x, nodes[edge.node], inputs) for edge, x in values.items()}
        originals = Unstacked(weights, self._stacks)
        return stop, values, {name: mesh.like(x, originals[name]) for name, x in changed.items()}

    def _trace_steps(
        self,
        weights: Weights,
        updates: Weights,
        given: Any,
        key: Array | None,
        start: int,
        training: bool,
        splits_alike: bool,
    ) -> Any:
        """The position of the next step, the new values that are still needed, and the updates.

        `splits_alike` has the partitioner split each gradient and each update as its weight.
        """
        held = splitting_gradients_alike(weights) if splits_alike else weights
        context, by_layer = self._context(training, key), Unstacked(held, self._stacks)
        evaluation = Evaluation(self._schedule, context, by_layer, _unwrap_static(given), updates)
        # Under the user's `jit` large constants are literals, which XLA takes seconds to fold.
        for edge in self._large_values:
            if isinstance(value := evaluation.values.get(edge), jax.Array):
                evaluation.values[edge] = jax.lax.optimization_barrier(value)
        stop = run_scanned(skipping_padding(evaluation, start), self._layers, start)
        produced = {edge: value for edge, value in evaluation.values.items() if edge not in given}
        changed = dict(evaluation.updates)
        if stop == len(self._schedule.steps):  # No later step reads a layer's update.
            changed = self._stacks.updated(held, changed)
        if splits_alike:
            changed = {name: split_like(x, by_layer[name]) for name, x in changed.items()}
        return _wrap_static((stop, self._schedule.still_needed(produced, stop), changed))


def _fetch_or_run(evaluation: Evaluation, node: Node) -> bool:
    """Fetches the real values that a node needs, or runs it outside `jit`; true if it ran."""
    try:
        needed = {edge: evaluation.read(edge) for edge in edges_with_role(node, Role.STATIC)}
        unknown = {edge: value for edge, value in needed.items() if not is_static(value)}
        # Only integers are replaced by their values. A float's other readers need its gradient.
        are_integers = (value.dtype.kind in "biu" for value in unknown.values())
        if unknown and not node.op.runs_on_host and all(are_integers):
            evaluation.values.update({edge: concrete(value) for edge, value in unknown.items()})
            return False
        evaluation.step(node)
        return True
    except NotConcreteError:
        advice = "give it a size, or " if hasattr(node.op, "size") else ""
        raise NodeError(
            f"{node.name}: {node.op} needs the values of its inputs, which jit, vmap and scan "
            f"hide; {advice}call model.apply outside them."
        ) from None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A static value on its way into or out of `jit`, as part of the cache's key."""

    key: Hashable
    value: Value = dataclasses.field(compare=False)


def _wrap_static(tree: Any) -> Any:
    return jax.tree.map(lambda x: _Static(bits(x), x) if is_static(x) else x, tree)


def _unwrap_static(tree: Any) -> Any:
    def is_wrapped(x: object) -> bool:
        return isinstance(x, _Static)

    return jax.tree.map(lambda x: x.value if is_wrapped(x) else x, tree, is_leaf=is_wrapped)
