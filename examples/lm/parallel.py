"""How the decoder is split over devices: by rows, for FSDP, and for tensor parallelism."""

import re

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from graph import Model

from . import llama

#: Devices that share the weights by FSDP still take different rows.
BY_ROWS = P(("data", "fsdp"))
# As in Megatron-LM, a pair of matmuls is split along the axis between them: heads, or the MLP's.
_OUTPUTS, _INPUTS = r"(q|k|v|gate|up)_proj\.", r"(o|down)_proj\."
_RULES = {
    _OUTPUTS + "weight": P("tp", "fsdp"),
    _OUTPUTS + "(bias|lora_B)": P("tp"),
    _INPUTS + "weight": P("fsdp", "tp"),
    _INPUTS + "lora_A": P(None, "tp"),
}
_TABLES = r"embed_tokens|lm_head"


def make_mesh(fsdp: int = 1, tp: int = 1) -> Mesh:
    """All devices. Those of a tensor-parallel group are neighbours, since they talk the most."""
    if (devices := jax.device_count()) % (fsdp * tp):
        raise ValueError(
            f"--fsdp {fsdp} with --tp {tp} needs a multiple of {fsdp * tp} devices, "
            f"but there are {devices}."
        )
    grid = np.reshape(jax.devices(), (-1, fsdp, tp))
    return Mesh(grid, ("data", "fsdp", "tp"), (AxisType.Auto,) * 3)


def splits_weights(mesh: Mesh) -> bool:
    return mesh.size > mesh.shape["data"]


def check(config: llama.Config, mesh: Mesh) -> None:
    """Names the flag that doesn't suit the model."""
    sizes = {"tp": ("num_key_value_heads", "intermediate_size"), "fsdp": ("hidden_size",)}
    for axis, names in sizes.items():
        for name in names:
            if (size := getattr(config, name)) % (devices := mesh.shape[axis]):
                raise ValueError(f"--{axis} {devices} must divide the model's {name}, {size}.")


def shardings(model: Model, mesh: Mesh) -> dict[str, NamedSharding]:
    """Weights that no rule names are split for FSDP, if they are matrices."""
    vocabulary = model.weights["model.embed_tokens.weight"].shape[0]
    table = P("tp" if vocabulary % mesh.shape["tp"] == 0 else None, "fsdp")
    rules = {x: spec for x, spec in _RULES.items() if any(re.search(x, w) for w in model.weights)}
    return model.shardings(mesh, rules | {_TABLES: table})


def optimiser_shardings(
    optimiser: optax.GradientTransformation,
    params: optax.Params,
    shardings: dict[str, NamedSharding],
) -> optax.OptState:
    """Each moment is split as its weight is, and the counts of steps are replicated."""
    replicated = next(iter(shardings.values())).update(spec=P())
    return optax.tree.map_params(
        optimiser,
        lambda _, sharding: sharding,
        jax.eval_shape(optimiser.init, params),
        {name: shardings[name] for name in params},
        transform_non_params=lambda _: replicated,
    )


def to_first_host(weights: dict[str, jax.Array]) -> dict[str, np.ndarray]:
    """Every host must call this. One weight is gathered at a time, and only the first keeps it."""
    kept = {}
    for name, weight in sorted(weights.items()):
        whole = multihost_utils.process_allgather(weight, tiled=True)
        if jax.process_index() == 0:
            kept[name] = whole
    return kept
