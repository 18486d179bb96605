"""What the head's loops and the backward rule need to know of a loss."""

import abc
import functools
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

import jax
from jax import Array

from ...core.dispatch import Backend, Forms, kernel
from ...core.partition import MeshAxes, PyTree
from .targets import Targets, fill_dropped, first_class

Stats = TypeVar("Stats")


class Objective(abc.ABC, Generic[Stats]):
    """A loss in three steps: from logits to row statistics, from those to values, and back.

    JAX differentiates only `values`. `forward` and `backward` launch kernels or their XLA forms on
    `logits`, one device's `[rows, V]` for each model, of which only the first gets a gradient. A
    loss of one softmax inherits both from `SoftmaxObjective`. An objective is a static argument, so
    it must be hashable.
    """

    is_weighted: ClassVar[bool] = True  # Whether a row's value is a loss, for `Targets.weights`.
    dropped_aux: ClassVar[PyTree] = 0  # The auxiliary results of a row of weight 0.
    kernels: ClassVar[str | None] = None  # A module of `pallas_ops.kernels` that has a `fused`.

    @abc.abstractmethod
    def forward(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> Stats:
        """The statistics of whole rows, of which `axis_name` may split the classes."""

    @abc.abstractmethod
    def values(self, stats: Stats, targets: Targets) -> tuple[PyTree, PyTree]:
        """Each row's value before its weight, and its auxiliary results or None."""

    @abc.abstractmethod
    def backward(
        self,
        backend: Backend,
        logits: Sequence[Array],
        targets: Targets,
        stats: Stats,
        d_stats: Stats,
        first: Array | int,
    ) -> Array:
        """The gradient of logits that are the classes from `first` on, written over them."""

    def is_scalar(self, targets: Targets) -> bool:
        """Whether a row has one value, whose cotangent can then scale its gradient afterwards."""
        return True

    def d_stats(self, stats: Stats, targets: Targets) -> Stats:
        """The gradient of the sum of the weighted values."""
        gradient = jax.grad(
            lambda x: targets.weigh(self.values(x, targets)[0]).sum(), allow_int=True
        )
        return gradient(stats)

    def d_targets(
        self, logits: PyTree, targets: Targets, stats: Stats, d_stats: Stats, direct: Targets
    ) -> Targets:
        """Adds to the `direct` cotangents what comes through the statistics. On whole arrays."""
        return direct

    def fused(
        self, backend: Backend, logits: Sequence[Array], targets: Targets, axis_name: MeshAxes
    ) -> tuple[Stats, Array]:
        """The statistics, and the logits' gradient for the sum of the weighted values."""

        def two_passes(on: Backend, xs: Sequence[Array], targets: Targets) -> tuple[Stats, Array]:
            stats, first = self.forward(on, xs, targets, axis_name), first_class(vocab, axis_name)
            return stats, self.backward(on, xs, targets, stats, self.d_stats(stats, targets), first)

        vocab = logits[0].shape[1]
        if axis_name or not self.kernels:  # Devices exchange their statistics between the passes.
            return two_passes(backend, logits, targets)
        stats, gradient = Forms(
            reference=functools.partial(two_passes, backend._replace(name="reference")),
            xla=functools.partial(two_passes, backend._replace(name="xla")),
            kernel=functools.partial(kernel(self.kernels, "fused"), objective=self),
        )(backend, logits, targets)
        return fill_dropped(targets.labels, stats, 1), gradient
