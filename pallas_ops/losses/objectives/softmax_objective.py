"""The base of every loss of one softmax, which then needs to define only its `values`."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from ...core.dispatch import Backend, Forms, kernel
from ...core.partition import MeshAxes, PyTree, vary_over, varying_axes
from ...core.reducer import AcrossDevices
from ...xla import cross_entropy as xla
from . import softmax as reference
from .interface import Objective
from .softmax import RowStats, Softmax, given
from .targets import Targets, fill_dropped, first_class, local_labels

_FORWARD = Forms(
    reference=reference.forward, xla=xla.forward, kernel=kernel("cross_entropy", "forward")
)
_BACKWARD = Forms(
    reference=reference.backward, xla=xla.backward, kernel=kernel("cross_entropy", "backward")
)


def _local(targets: Targets, first: Array | int, vocab: int) -> Targets:
    """What a pass over the `vocab` classes from `first` on reads."""
    return Targets(
        local_labels(targets.labels, first, vocab),
        inverse_temperature=targets.inverse_temperature,
        class_weights=targets.class_weights,
    )


@dataclasses.dataclass(frozen=True)
class SoftmaxObjective(Objective[RowStats]):
    """Its `values` come from `tempered(targets)`: its `label_loss`, `logsumexp` or `row_entropy`.

    A dropped row's statistics are all 1, on which those are finite.
    """

    softmax: Softmax

    def tempered(self, targets: Targets) -> Softmax:
        return self.softmax.tempered(targets.inverse_temperature)

    def forward(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> RowStats:
        first = first_class(vocab := logits[0].shape[1], axis_name)
        part = _FORWARD(backend, logits[0], _local(targets, first, vocab), softmax=self.softmax)
        part = fill_dropped(targets.labels, part, 1)
        if not axis_name:
            return part
        if part.argmax is not None:
            part = part._replace(argmax=part.argmax + first)
        whole = self.tempered(targets).merge(AcrossDevices(axis_name), part)
        return vary_over(varying_axes(logits), whole)

    def backward(
        self,
        backend: Backend,
        logits: Sequence[Array],
        targets: Targets,
        stats: RowStats,
        d_stats: RowStats,
        first: Array | int,
    ) -> Array:
        local, d = (
            _local(targets, first, logits[0].shape[1]),
            self.softmax.cotangent(stats, d_stats),
        )
        return _BACKWARD(backend, logits[0], local, d, softmax=self.softmax)

    def d_targets(
        self, logits: PyTree, targets: Targets, stats: RowStats, d_stats: RowStats, direct: Targets
    ) -> Targets:
        if targets.inverse_temperature is None:
            return direct
        through_sums = self.tempered(targets).d_inverse_temperature(stats, d_stats)
        return direct._replace(inverse_temperature=through_sums + given(direct.inverse_temperature))
