"""Sees each PyTorch call of a trace, and mends or notes those that `torch.export` gets wrong."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

# A trace can't branch on data. These are the conditions that models test in training, by the calls
# that make them, and the way that each goes: LayerDrop's, and guards against overflow.
_BRANCHES = {
    ("rand", "lt 0"): False,
    ("rand", "lt"): False,
    ("isfinite", "all"): True,
    ("isinf", "any"): False,
    ("isnan", "any"): False,
}
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_KEEPS_VALUES = ("detach_", "requires_grad_")

HOOK_CAVEAT = "backward hooks don't run"


class Calls(torch.overrides.TorchFunctionMode):
    """Does nothing unless `is_active`, so that it leaves the exporter's own calls alone."""

    def __init__(self, is_training: bool, before_each: Callable[[], None]) -> None:
        super().__init__()
        self.is_active = False
        self.caveats: list[str] = []
        #: The ids of the tensors that batch norms were given.
        self.normed: set[int] = set()
        self._is_training, self._before_each = is_training, before_each
        #: The calls that made each tensor, while they are the start of one of `_BRANCHES`.
        self._conditions: dict[torch.Tensor, tuple[str, ...]] = WeakIdKeyDictionary()
        #: The tensors that share their memory with an activation that has a gradient.
        self._detached: dict[torch.Tensor, bool] = WeakIdKeyDictionary()

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not self.is_active:
            return function(*args, **kwargs)
        self._before_each()
        name, first = getattr(function, "__name__", ""), next(iter(args), None)
        tensor = first if isinstance(first, torch.Tensor) else None
        if function == torch.Tensor.data.__get__:  # `torch.export` can't follow `.data`.
            function, name = torch.Tensor.detach, "detach"
        elif function == torch.Tensor.data.__set__:
            self._check_write(tensor, is_hidden=True)
            function = _set_data
        elif function is functional.instance_norm:
            function = _instance_norm
        elif name == "batch_norm":
            self.normed.update(map(id, (*args, *kwargs.values())))
        elif name == "register_hook":
            self.caveats.append(HOOK_CAVEAT)
        elif tensor is not None and _writes(name):
            self._check_write(tensor, is_hidden=not torch.is_grad_enabled())
        earlier = self._conditions.get(tensor, ()) if tensor is not None else ()
        if name == "__bool__" and earlier in _BRANCHES:
            if earlier == ("rand", "lt"):
                self.caveats.append("LayerDrop, or another branch on torch.rand, is never taken")
            return _BRANCHES[earlier]
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            if tensor is not None and (
                (name == "detach" and tensor.grad_fn is not None)
                or (tensor in self._detached and result._is_view())
            ):
                self._detached[result] = True
            if self._is_training:
                self._follow_condition(result, earlier, name.strip("_"), args)
        return result

    def _check_write(self, tensor: torch.Tensor, is_hidden: bool) -> None:
        """Autograd passes a gradient straight through a change that it doesn't see."""
        if tensor in self._detached or (is_hidden and tensor.grad_fn is not None):
            self.caveats.append(
                "an activation that is changed in place, through .data or under no_grad, "
                "doesn't pass its gradient straight through; write x + (y - x).detach()"
            )

    def _follow_condition(
        self, result: torch.Tensor, earlier: tuple[str, ...], name: str, args: Sequence[object]
    ) -> None:
        is_never = name == "lt" and isinstance(args[-1], int | float) and args[-1] <= 0
        calls = (*earlier, "lt 0" if is_never else name)
        if any(x[: len(calls)] == calls for x in _BRANCHES):
            self._conditions[result] = calls


def _writes(name: str) -> bool:
    is_method = name.endswith("_") and not name.endswith("__")
    return name in _IN_PLACE_OPERATORS or (is_method and name not in _KEEPS_VALUES)


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        raise RuntimeError("it gives .data another shape or type, which a graph can't do")
    tensor.detach().copy_(value.detach())


def _instance_norm(
    x: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    """The exporter neither reads nor updates an instance norm's running statistics."""
    if running_mean is not None and running_var is not None:
        if not use_input_stats:
            return functional.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
        rows = x.detach().flatten(2)
        running_mean.lerp_(rows.mean(2).mean(0), momentum)
        running_var.lerp_(rows.var(2).mean(0), momentum)
    return functional.instance_norm(x, weight=weight, bias=bias, eps=eps)
