"""A compiled model as a Flax NNX module."""

from collections.abc import Mapping
from typing import Any

from .compiler import Model
from .ir import Graph
from .ops import Dropout

try:
    from flax import nnx
except ImportError as error:
    raise ImportError('graph.nnx needs Flax: pip install "pallas-ops[flax]"') from error

__all__ = ["Module"]


class Module(nnx.Module):
    """Holds a model's weights, by name, as `nnx.Param` in `params` and `nnx.BatchStat` in `state`.

    They come from `checkpoint` if there is one. Without it, and for adapters that it lacks, they
    come from the `params` stream of `rngs`. Random ops draw from its `dropout` stream. Like Flax's
    own layers it starts in training mode; `train()` and `eval()` switch.
    """

    def __init__(
        self,
        model: Model,
        *,
        rngs: nnx.Rngs | None = None,
        checkpoint: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"nnx.Module: expected the result of g.compile(), got {model!r}.")
        if not isinstance(rngs, nnx.Rngs | None):
            raise TypeError(f"nnx.Module: rngs must be like nnx.Rngs(0), got {rngs!r}.")
        if checkpoint is None:
            params, state = model.init(None if rngs is None else rngs.params())
        else:
            is_whole = all(name in checkpoint for name in model.weights)
            key = None if rngs is None or is_whole else rngs.params()
            params, state = model.load(checkpoint, key)
        self.model = model
        self.params = nnx.data({name: nnx.Param(value) for name, value in params.items()})
        self.state = nnx.data({name: nnx.BatchStat(value) for name, value in state.items()})
        is_random = _is_random(model.training_graph, training=True)
        self.rngs = nnx.data(rngs.dropout.fork() if is_random and rngs is not None else None)
        self._is_always_random = _is_random(model.graph, training=False)
        self.deterministic = False  # The attribute that `train()` and `eval()` set.

    def __call__(self, *inputs: Any) -> Any:
        params, state = self.weights()
        training = not self.deterministic
        # Drawing a key changes the module, which `jax.jit` and `jax.grad` forbid.
        draws = training or self._is_always_random
        key = self.rngs() if draws and self.rngs is not None else None
        outputs, updated = self.model.apply(params, state, *inputs, training=training, key=key)
        for name, value in updated.items():
            if value is not state[name]:
                self.state[name][...] = value
        return outputs

    def weights(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """`(params, state)` as plain dicts, for `model.apply` or a checkpoint."""
        params = {name: variable[...] for name, variable in self.params.items()}
        return params, {name: variable[...] for name, variable in self.state.items()}

    def set_view(self, deterministic: bool | None = None, **others: Any) -> dict[str, Any]:
        """Lets `nnx.view` switch the mode."""
        if deterministic is not None:
            self.deterministic = deterministic
        return others


def _is_random(graph: Graph, *, training: bool) -> bool:
    """Whether any node may draw random numbers in this mode."""
    for node in graph.nodes:
        draws = node.op.random
        if isinstance(node.op, Dropout) and node.num_arguments < 3:  # No input sets its mode.
            draws = training if node.op.training_mode is None else node.op.training_mode
        if draws or any(_is_random(body, training=training) for body in node.subgraphs):
            return True
    return False
