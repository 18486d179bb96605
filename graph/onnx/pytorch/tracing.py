"""Traces a module in both of its modes, and notes what `torch.export` leaves out about training."""

import contextlib
import io
import itertools
import random
import re
import traceback
from collections.abc import Mapping

import jax
import numpy as np
import torch
from torch.export import _patches
from torch.fx.experimental import _config
from torch.utils import _pytree as pytree

from .calls import HOOK_CAVEAT, Calls
from .state_dict import first_names, named_tensors


class Example:
    """The arguments of `torch.export.export`."""

    def __init__(self, inputs: object, dynamic_shapes: object) -> None:
        def own(x: object) -> object:
            # A tensor that is given twice would become one input.
            if isinstance(x, torch.Tensor):
                return x.detach().clone()
            return torch.from_numpy(np.array(x)) if isinstance(x, np.ndarray | jax.Array) else x

        self.args: tuple[object, ...] = ()
        self.kwargs: dict[str, object] = {}
        if isinstance(inputs, Mapping):
            self.kwargs = pytree.tree_map(own, dict(inputs))
        else:
            arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
            self.args = pytree.tree_map(own, arguments)
        self.dynamic_shapes = pytree.tree_map_only(
            str, lambda name: torch.export.Dim.DYNAMIC, dynamic_shapes
        )


def trace_both_modes(module: torch.nn.Module, example: Example) -> list["Trace"]:
    """For evaluation, and for training unless that runs the same program."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        evaluation = Trace(module, example)
        module.train()
        for part, mode in modes.items() if modes[module] else ():
            part.training = mode
        training = _trace_training(module, example, evaluation)
    finally:
        module.train(modes[module])
        for part, mode in modes.items():
            part.training = mode
    return [evaluation] if training.is_same(evaluation) else [evaluation, training]


def _trace_training(module: torch.nn.Module, example: Example, evaluation: "Trace") -> "Trace":
    """A class of modules whose training can't be traced runs as in evaluation, with a caveat."""
    caveats = []
    while True:
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # A failure prints the whole program.
                trace = Trace(module, example, evaluation)
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            # A module is not to blame while PyTorch only runs its hooks.
            callers = (
                frame.f_locals.get("self")
                for frame, _ in frames
                if frame.f_globals.get("__name__") != torch.nn.Module.__module__
            )
            parts = {id(part): part for part in module.modules() if part.training}
            if not (suspects := [parts[id(x)] for x in (module, *callers) if id(x) in parts]):
                raise
            culprit = type(suspects[-1])
            for part in (part for part in parts.values() if type(part) is culprit):
                part.training = False
            reason = str(error).strip().partition("\n")[0]
            caveats.append(f"{culprit.__name__}'s own code runs as in evaluation: {reason}")
        else:
            trace.caveats += caveats
            return trace


class Trace:
    """One call of a module: its program, and what the program doesn't say about training."""

    def __init__(
        self, module: torch.nn.Module, example: Example, evaluation: "Trace | None" = None
    ) -> None:
        self.is_training, self._evaluation = evaluation is not None, evaluation
        self.output_names: list[str] = []
        #: The weights that the call changed. Their next values follow its own outputs.
        self.updated: list[str] = []
        #: The statistics that batch norms update.
        self.statistics: set[str] = set()
        #: The parameters that a gradient reaches.
        self.reached: set[str] = set()
        self.draws_on_host = False
        self._calls = Calls(self.is_training, self._check_host_draws)
        self.caveats = self._calls.caveats
        if any(x._backward_hooks for x in (*module.parameters(), *module.modules())):
            self.caveats.append(HOOK_CAVEAT)
        with contextlib.ExitStack() as stack:
            stack.enter_context(module.register_forward_pre_hook(self._start, prepend=True))
            for part in module.modules():
                stack.enter_context(part.register_forward_pre_hook(self._check_host_draws))
            stack.enter_context(module.register_forward_hook(self._finish))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self._calls)
            # As in `torch.onnx.export`: an axis may vary from an example of 1, and an RNN's length.
            stack.enter_context(_config.patch(backed_size_oblivious=True))
            if example.dynamic_shapes:
                stack.enter_context(_patches.register_lstm_while_loop_decomposition())
                stack.enter_context(_patches.register_gru_while_loop_decomposition())
            self.program = torch.export.export(
                module, example.args, example.kwargs, dynamic_shapes=example.dynamic_shapes
            )
        _keep_detaches(self.program)
        _separate_unused_buffers(self.program)

    def is_same(self, other: "Trace") -> bool:
        def parts(trace: Trace) -> object:
            code = [part.code for part in trace.program.graph_module.modules()]
            return code, trace.updated, trace.caveats, list(trace.program.constants)

        pairs = zip(self.program.constants.values(), other.program.constants.values(), strict=False)
        return parts(self) == parts(other) and all(itertools.starmap(torch.equal, pairs))

    def _start(self, module: torch.nn.Module, arguments: object) -> None:
        self._before = {name: (x, x._version) for name, x in named_tensors(module).items()}
        self._names = {id(self._before[name][0]): name for name in first_names(module).values()}
        self._host_random_state = _host_random_state()
        self._calls.is_active = True

    def _check_host_draws(self, *hook_arguments: object) -> None:
        if self.draws_on_host or _host_random_state() == self._host_random_state:
            return
        self.draws_on_host = True
        if self._evaluation and not self._evaluation.draws_on_host:
            raise RuntimeError("it draws from NumPy or Python, and a trace would repeat one draw")
        if self.is_training:
            self.caveats.append("random numbers from NumPy or Python are the same in every call")

    def _finish(
        self, module: torch.nn.Module, arguments: object, result: object
    ) -> tuple[torch.Tensor, ...]:
        """Takes the place of the module's result, while its weights are still the traced ones."""
        self._calls.is_active = False
        leaves, _ = pytree.tree_flatten_with_path(result)
        outputs = {_output_name(path): x for path, x in leaves if isinstance(x, torch.Tensor)}
        if not outputs:
            raise TypeError(f"from_torch: the module returned {type(result).__name__}, no tensors.")
        self.output_names = list(outputs)
        if self._evaluation and self.output_names != self._evaluation.output_names:
            raise RuntimeError(f"other outputs in training, {', '.join(self.output_names)}")
        self._follow_gradients(list(outputs.values()))
        self.statistics = {name for key, name in self._names.items() if key in self._calls.normed}
        after = named_tensors(module)
        for name in self._names.values():
            x, version = self._before[name]
            if (after[name] is not x or x._version != version) and name not in self.statistics:
                self.updated.append(name)
                if name in self.reached:
                    self.caveats.append(f"{name} trains, and the module also changes it in place")
        return *outputs.values(), *(_next_value(name, after[name]) for name in self.updated)

    def _follow_gradients(self, outputs: list[torch.Tensor]) -> None:
        self.reached.update(self._names[id(x)] for x in outputs if id(x) in self._names)
        pending, seen = [x.grad_fn for x in outputs], {None}
        while pending:
            if (step := pending.pop()) in seen:
                continue
            seen.add(step)
            pending += (earlier for earlier, _ in step.next_functions)
            if name := self._names.get(id(getattr(step, "variable", None))):
                self.reached.add(name)
            custom = getattr(step, "_forward_cls", None)
            if custom and not custom.__module__.startswith("torch."):
                self.caveats.append(
                    f"{custom.__name__} gets the gradient of its forward, and not its own backward"
                )


def _keep_detaches(program: torch.export.ExportedProgram) -> None:
    """Writes `detach_` and each `no_grad` block as `detach`, the one that the exporter records."""
    for part in program.graph_module.modules():
        for node in part.graph.nodes:
            if node.target is torch.ops.aten.detach_.default:
                node.target = torch.ops.aten.detach.default
        part.recompile()
        target = torch.ops.higher_order.wrap_with_set_grad_enabled
        for block in part.graph.find_nodes(op="call_function", target=target):
            is_enabled, body, *_ = block.args
            if is_enabled:
                continue
            inner = part.get_submodule(body.target)
            output = inner.graph.output_node()
            for result in output.all_input_nodes:
                if isinstance(result.meta.get("val"), torch.Tensor):
                    with inner.graph.inserting_before(output):
                        detached = inner.graph.call_function(
                            torch.ops.aten.detach.default, (result,)
                        )
                    detached.meta = dict(result.meta)
                    output.replace_input_with(result, detached)
            inner.recompile()


def _separate_unused_buffers(program: torch.export.ExportedProgram) -> None:
    """The exporter fails on a buffer that changes and has two names, of which one is read."""
    names = program.graph_signature.inputs_to_buffers
    for node in program.graph.find_nodes(op="placeholder"):
        if not node.users and (name := names.get(node.name)) in program.state_dict:
            program.state_dict[name] = program.state_dict[name].clone()


def _next_value(name: str, x: torch.Tensor) -> torch.Tensor:
    # A count of batches fits in 32 bits, so a step needn't check it for overflow.
    return x.int() if name.endswith("num_batches_tracked") else x.clone()


def _host_random_state() -> object:
    _, key, position, *_ = np.random.get_state()
    return key[0], position, random.getstate()


def _output_name(path: pytree.KeyPath) -> str:
    """`logits` for a key or a field, `output.0` for an index, and `output` for the only result."""
    name = ".".join(re.findall(r"\w+", pytree.keystr(path)))
    return name if name[:1].isalpha() else f"output.{name}".rstrip(".")
