"""Loading a model: what its tensors are for, and then its graph."""

import dataclasses
import re
from collections.abc import Mapping

from ...ir import Graph
from ...op import Weight
from ..errors import OnnxError
from ..files import ModelFile, Source, describe, read_model
from ..functions import expansion_problems
from ..roles.inference import Roles, TensorRole, Trainable, is_weight_by_type
from ..roles.provenance import Provenance
from ..roles.table import RoleTable, caveats, tabulate
from ..roles.uses import Uses
from ..weights import Stored, stored_tensors
from .recorder import Recorder


def load_onnx(
    source: Source,
    *,
    trainable: Trainable | None = None,
    freeze: str | re.Pattern[str] | None = None,
    tie: bool = True,
    follow_training: bool = True,
) -> Graph:
    """The graph of an ONNX model, from its path, its bytes or its `ModelProto`.

    The compiled model's `init()` returns the file's weights under their own names: parameters in
    `params`, and buffers in `state`. `tensor_roles` shows which is which, and why.

    Args:
        source: The model. External data is found only from a path.
        trainable: Overrules the roles. A dict says, for the tensors that it names, whether they go
            in `params`. A function is asked that with the name of each float initializer, and of
            each weight in a `Constant` node. What it turns down goes in `state`, unless it is a
            constant anyway.
        freeze: A regular expression. A parameter goes in `state` if `re.search` finds it in its
            name, or in the path of its module.
        tie: Whether a matrix and the copy that an exporter made of it are one weight.
        follow_training: Whether `Dropout` and `BatchNormalization` follow `apply`'s `training`.
            If not, they stay in the mode that they were exported in.

    Raises:
        OnnxError: With everything that is wrong or unsupported in the model.
    """
    file = read_model(source)
    graph, roles = _survey(source, file, follow_training)
    rows = roles.decide(trainable, freeze, tie)
    weights = {
        name: _weight(roles.tensors[name], row, rows)
        for name, row in rows.items()
        if row.role != "constant"
    }
    if _roles_of(weights) != _roles_of(graph.weights()):
        recorder = Recorder(roles.provenance, roles.tensors, follow_training)
        graph = recorder.record_model(weights)
        _check(source, recorder.problems)
    graph.policy = dataclasses.replace(graph.policy, caveats=caveats(tabulate(roles, rows)))
    graph.modules.update({name: row.module for name, row in rows.items() if row.module})
    return graph


def tensor_roles(
    source: Source,
    *,
    trainable: Trainable | None = None,
    freeze: str | re.Pattern[str] | None = None,
    tie: bool = True,
) -> RoleTable:
    """What `load_onnx` makes of each float tensor in a model, given the same arguments.

    The result maps each name to its `role`, `module` and `reason`, and prints as a table. Its
    `warnings` say where the exporter has merged or folded weights.
    """
    _, roles = _survey(source, read_model(source), follow_training=False)
    return tabulate(roles, roles.decide(trainable, freeze, tie))


def survey(file: ModelFile, follow_training: bool = False) -> tuple[Graph, Roles, list[str]]:
    """A first recording, which shows what each tensor is used for, and the model's problems."""
    provenance, tensors = Provenance(file.model), stored_tensors(file.model)
    recorder = Recorder(provenance, tensors, follow_training)
    guess = {name: _weight(x) for name, x in tensors.items() if is_weight_by_type(x)}
    graph = recorder.record_model(guess)
    roles = Roles(tensors, recorder.stored_nodes(), Uses(graph), provenance)
    return graph, roles, recorder.problems


def _survey(source: Source, file: ModelFile, follow_training: bool) -> tuple[Graph, Roles]:
    if problems := expansion_problems(file.model):
        _check(source, [*file.problems, *problems])
    graph, roles, problems = survey(file, follow_training)
    _check(source, [*file.problems, *problems])
    return graph, roles


def _check(source: Source, problems: list[str]) -> None:
    if problems:
        raise OnnxError(f"can't load {describe(source)}", problems)


def _weight(
    tensor: Stored, row: TensorRole | None = None, rows: Mapping[str, TensorRole] | None = None
) -> Weight:
    tie = row.tie if row else None
    is_tied = row is not None and row.role == "tied"
    decisive = rows[tie.name] if rows and tie and is_tied else row
    return Weight(
        tensor.array.shape,
        tensor.array,
        trainable=decisive is None or decisive.role == "parameter",
        dtype=tensor.array.dtype,
        # Version 0.1 made constants of these, so its checkpoints lack them.
        optional=not is_weight_by_type(tensor),
        tie=tie,
        separate=tie is not None and not is_tied,
    )


def _roles_of(weights: Mapping[str, Weight]) -> dict[str, object]:
    return {name: (w.trainable, w.tie, w.separate) for name, w in weights.items()}
