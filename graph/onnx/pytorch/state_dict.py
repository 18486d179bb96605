"""A module's tensors by name, and trained weights under those names."""

from collections.abc import Mapping

import numpy as np
import torch
from jax.typing import ArrayLike

from ...ir.signature import unknown_weights
from ...op.values import is_float
from ...passes.naming import listing


def to_state_dict(
    module: torch.nn.Module, params: Mapping[str, ArrayLike], state: Mapping[str, ArrayLike]
) -> dict[str, torch.Tensor]:
    """The weights of `from_torch(module, ...)`, for `module.load_state_dict`.

    Each has the type and the device that it has in the module, and a tied weight has each of its
    names. One that isn't given, as after `cut`, has the module's value.
    """
    weights, names = {**state, **params}, first_names(module)
    problems = unknown_weights(weights, names)
    state_dict = module.state_dict()
    for name, old in state_dict.items():
        if (given := weights.get(name, weights.get(names.get(name, name)))) is None:
            continue
        array = np.array(given)
        if array.shape != old.shape:
            problems.append(f"{name} has shape {array.shape}, but must be {tuple(old.shape)}")
        elif is_float(array.dtype) and array.dtype.itemsize < 4:
            array = array.astype(np.float32)  # PyTorch can't read NumPy's bfloat16.
        state_dict[name] = torch.from_numpy(array).to(old) if not problems else old
    if problems:
        advice = "\nmerge_lora adds adapters to their matrices." * ("lora_" in "".join(problems))
        raise ValueError(f"The weights do not fit the module:{listing(problems)}{advice}")
    return state_dict


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, under each of their names."""
    named = (module.named_parameters, module.named_buffers)
    return {name: x for members in named for name, x in members(remove_duplicate=False)}


def first_names(module: torch.nn.Module) -> dict[str, str]:
    """For each name of a tensor, the one that `named_parameters` or `named_buffers` gives it."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(x), name) for name, x in named_tensors(module).items()}
