"""`skip_padding`: runs the row-wise stretches of a graph on the kept positions alone.

A loaded graph's shapes are certain only when it is traced, so the pass just marks the mask. While
the model is traced, `steps` says what each node does with rows, `flow` follows them through the
graph, `plan` finds the nodes whose padded rows nothing needs, `needed` widens the mask to every row
that attention or a loss reads, and `stretches` gives those nodes to `pallas_ops.masked_map`.
"""

from .marking import skip_padding
from .stretches import SAVED, skipping_padding

__all__ = ["SAVED", "skip_padding", "skipping_padding"]
