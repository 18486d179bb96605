"""How a graph is to be trained, as opposed to what it computes."""

import dataclasses
import re

import numpy as np


@dataclasses.dataclass(frozen=True)
class Policy:
    """What the training passes and the loaders leave on a graph for the compiler.

    The compiler acts on it last, after its own patterns and with real shapes and types. So it
    holds for nodes that are recorded later too, and the order of the passes doesn't matter.
    """

    #: Whether blocks of nodes are computed again in the backward pass.
    recompute: bool = False
    #: Finds the scopes that are those blocks. Without it they are chosen by size.
    blocks: re.Pattern[str] | None = None
    #: Finds the scopes that are the steps of a scan.
    scanned: re.Pattern[str] | None = None
    #: The type that matmuls and convolutions run in.
    compute_dtype: np.dtype | None = None
    #: The weights that are in `state` although their ops would train them.
    frozen: frozenset[str] = frozenset()
    #: The weights that `cut` left out. The dicts of the whole graph still fit its part.
    dropped: frozenset[str] = frozenset()
    #: Why gradients differ from those of the module that the graph was exported from.
    caveats: tuple[str, ...] = ()
    #: The same, for `training=True` alone.
    training_caveats: tuple[str, ...] = ()
