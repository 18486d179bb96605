"""Exports a traced module to ONNX in memory, and loads that with the module's own weights."""

import contextlib
import dataclasses
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch

from ... import ops
from ...ir import Edge, Graph, Tensor
from ...op import Tie, Weight
from ...op.application import as_tuple
from ...passes.modes import merge_modes
from .. import records
from ..errors import OnnxError
from ..load.recorder import Recorder
from ..roles.provenance import Provenance, call_of
from ..roles.table import scaled_embeddings
from ..weights import stored_tensors
from .state_dict import first_names, named_tensors
from .tracing import Example, Trace, trace_both_modes


def from_torch(
    module: torch.nn.Module, example_inputs: object, dynamic_shapes: object = None
) -> Graph:
    """The graph of a PyTorch module, which trains as the module does. The module is left as it is.

    Weights have their `state_dict` names. Those that PyTorch would give a gradient go in `params`,
    and the rest in `state`. `training=False` computes what `module.eval()` does, and
    `training=True` what `module.train()` does; in a module that is already training, the parts
    that were put in `eval()` mode stay so. The outputs are the tensors that the module returns.

    Args:
        module: Anything that `torch.export` can trace.
        example_inputs: A tensor, a tuple of arguments, or a dict of them by name. Arguments that
            are not tensors keep the values that they have here.
        dynamic_shapes: The axes whose sizes may change, as `torch.export.export` takes them, or
            with a string for each such axis: `({0: "batch"},)`.

    Raises:
        OnnxError: With each operator that is not supported.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch: expected a torch.nn.Module, got {type(module).__name__}.")
    with _quietly():
        traces = trace_both_modes(module, Example(example_inputs, dynamic_shapes))
        weights = _weights(module, traces)
        graphs = [_load(module, trace, weights, is_alone=len(traces) == 1) for trace in traces]
    graph = merge_modes(*graphs) if len(graphs) > 1 else graphs[0]
    graph.modules |= {name: name.rpartition(".")[0] for name in weights if "." in name}
    always = dict.fromkeys(traces[0].caveats)
    in_training = dict.fromkeys(x for x in traces[-1].caveats if x not in always)
    graph.policy = dataclasses.replace(
        graph.policy,
        caveats=tuple(f"- {x}" for x in always),
        training_caveats=tuple(f"- {x}" for x in in_training),
    )
    return graph


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides what the exporter says about its own code, and about optional packages."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.filterwarnings("ignore", ".*_flat_weights")  # Every recurrent layer sets it.
            yield
    finally:
        logging.disable(disabled)


def _weights(module: torch.nn.Module, traces: Sequence[Trace]) -> dict[str, Weight]:
    """All of the `state_dict`. Other buffers are constants, unless the module changes them."""
    persistent, names = set(module.state_dict()), first_names(module)
    kept = persistent.union(*({*trace.updated, *trace.statistics} for trace in traces))
    # PyTorch's optimisers don't even decay a parameter that gets no gradient.
    reached = {name for trace in traces for name in trace.reached}
    weights: dict[str, Weight] = {}
    for name, tensor in named_tensors(module).items():
        if name not in kept:
            continue
        if names[name] != name and names[name] in weights:
            weights[name] = dataclasses.replace(weights[names[name]], tie=Tie(names[name]))
            continue
        if tensor.is_complex() or tensor.is_meta:
            kind = "complex" if tensor.is_complex() else "on the meta device"
            raise ValueError(f"from_torch: {name} is {kind}, which is not supported.")
        # A copy, because the module may go on training.
        array = np.array(ir.tensor(tensor.detach().cpu()).numpy())
        is_optional = name not in persistent
        weights[name] = Weight(array.shape, array, name in reached, array.dtype, is_optional)
    return weights


def _load(
    module: torch.nn.Module, trace: Trace, weights: Mapping[str, Weight], is_alone: bool
) -> Graph:
    model = torch.onnx.export(trace.program, dynamo=True, optimize=False, verbose=False).model
    for node in model.graph.all_nodes():
        is_active = node.op_type == "Dropout" or "no_training" not in call_of(node).target
        # A batch norm that follows `training` is one node for both modes.
        follows = node.op_type == "BatchNormalization" and is_active == trace.is_training
        if node.op_type in ("BatchNormalization", "Dropout") and (is_alone or not follows):
            node.metadata_props[records.SETTINGS] = json.dumps({"training_mode": is_active})
    names, initializers = first_names(module), model.graph.initializers
    for name, value in list(initializers.items()):
        if (first := names.get(name, name)) not in weights:
            value.const_value = ir.tensor(np.array(value.const_value.numpy()), name=name)
        elif first != name:  # The exporter names a tied weight after its last owner.
            if first in initializers:
                value.replace_all_uses_with(initializers[first])
                del initializers[name]
            else:
                value.name = first
    provenance = Provenance(model)
    trace.caveats += scaled_embeddings(provenance)
    recorder = Recorder(provenance, stored_tensors(model), follow_training=True)
    graph = recorder.record_model(weights)
    if recorder.problems:
        raise OnnxError(f"can't load {type(module).__name__}", recorder.problems)
    stored = recorder.stored_nodes()
    parameters = {
        name: Tensor(graph, Edge(stored[name].index))
        if name in stored
        else graph.add_node(ops.Parameter(weight), name=name)
        for name, weight in weights.items()
    }
    results, count = as_tuple(graph.pop_outputs()), len(trace.output_names)
    updates = [*(parameters[name] for name in trace.updated), *results[count:]]
    for name, result in zip(trace.output_names, results, strict=False):
        if updates:  # On each output, so that they stay if a user keeps only one.
            result = graph.add_node(ops.Assign(), [result, *updates], name=name, num_outputs=1)
        graph.output(result, names=[name])
    return graph
