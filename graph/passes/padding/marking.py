"""The pass itself, and its check that there is something to skip."""

import contextlib

import jax
import jax.numpy as jnp

from ...ir import Edge, Graph, Tensor
from ...ir.evaluation import Evaluation, Schedule
from ...ir.graph import PADDING_MASK
from ...op import Context, canonical, limits
from ...op.sources import Input
from ...op.values import NodeError
from ..patterns import prepare_for_compiling
from ..rewriter import Rewriter, require_graph
from .plan import Plan

# Sizes for the trial, where an input leaves them open: for its first axis, and for the others.
_BATCH, _LENGTH = 3, 13


def skip_padding(graph: Graph, mask: str | Tensor) -> Graph:
    """A graph whose norms, linear maps, adapters, gates and residual sums skip padded positions.

    Kept positions keep their values and gradients, and so does all that is computed from them. An
    output's padded positions hold finite numbers with no meaning. A part of the graph whose padded
    positions reach kept ones, as through a convolution or an unmasked mean, is left alone. A padded
    position that attention doesn't hide, or that a loss counts, is computed after all.

    Args:
        graph: Recorded or loaded.
        mask: An input's name, or any tensor of `graph` or its name. It is nonzero where a position
            is kept, and its axes, such as `[batch, length]`, lead those of the inputs.
    """
    require_graph(graph)
    tensor = graph.tensor(mask) if isinstance(mask, str) else mask
    if not isinstance(tensor, Tensor) or tensor.graph is not graph:
        raise TypeError(
            f"skip_padding: mask must be a name or a tensor of this graph, got {mask!r}."
        )
    if not graph.outputs:
        raise ValueError("skip_padding: the graph has no outputs; mark them with g.output.")
    rewriter = Rewriter(graph)
    result = rewriter.run()
    result.value_names[PADDING_MASK] = rewriter.value(tensor.edge).edge
    compiled = prepare_for_compiling(result)
    if (trial := trial_plan(compiled, compiled.value_names[PADDING_MASK])) is not None:
        trial.require_work()
    return result


def trial_plan(graph: Graph, mask: Edge) -> Plan | None:
    """The plan at made-up sizes, or `None` if the graph doesn't run at those."""
    inputs, found = {}, list[Plan]()
    for node in graph.inputs:
        assert isinstance(node.op, Input)
        if node.op.shape is None or node.op.dtype is None or node.op.dtype.kind in "OSU":
            return None
        shape = [
            size if isinstance(size, int) else _LENGTH if axis else _BATCH
            for axis, size in enumerate(node.op.shape)
        ]
        inputs[Edge(node.index)] = jax.ShapeDtypeStruct(shape, canonical(node.op.dtype))

    def trace(values: dict[Edge, jax.Array]) -> None:
        weights = {name: jnp.empty(x.shape, canonical(x.dtype)) for name, x in declared.items()}
        context = Context(implementation="xla", model_key=jax.random.key(0))
        found.append(Plan(Evaluation(schedule, context, weights, dict(values)), mask, 0))

    schedule, declared = Schedule(graph), graph.weights()
    with contextlib.suppress(NodeError), limits.spending(limits.Budget(list(inputs.values()))):
        jax.eval_shape(trace, inputs)
    return next((plan for plan in found if plan.stop == len(schedule.steps)), None)
