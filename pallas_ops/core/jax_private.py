"""The one module that uses private parts of JAX. A CPU needs no Pallas, so that is loaded late."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array, lax


def is_transpose(matrix: object) -> bool:
    """Whether a traced value is another one's transpose. A hint: False if that can't be told."""
    while hasattr(matrix, "primal"):
        matrix = matrix.primal
    return getattr(getattr(matrix, "parent", None), "primitive", None) is lax.transpose_p


def import_launcher() -> Callable[..., Sequence[Array]]:
    """A kernel launch that can alias its operands. Raises if this JAX lacks what that needs.

    The public way to work in place, `pl.kernel` on a `jax.new_ref`, fails under
    `custom_partitioning` and inside a `shard_map` that has its checks on.
    """
    from jax._src import config
    from jax._src.pallas import mpmd
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    def launch(
        mesh: object,
        kernel: Callable[..., None],
        inputs: Sequence[Array],
        outputs: Sequence[jax.ShapeDtypeStruct],
        *,
        interpret: bool,
        **options: object,
    ) -> Sequence[Array]:
        # A caller's own interpreter settings, such as race detection, come first.
        settings = config.pallas_tpu_interpret_mode_context_manager.value
        options["interpret"] = interpret and (settings or InterpretGPUParams())
        with config._check_vma(False):
            return mpmd._mpmd_map([(mesh, kernel)], tuple(outputs), **options)(*inputs)  # type: ignore

    return launch


def fragmented_array(registers: np.ndarray, layout: object, is_signed: bool | None) -> object:
    """Mosaic GPU's array of these registers. Its constructor has only private arguments."""
    from jax.experimental.mosaic.gpu import FragmentedArray

    return FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)  # type: ignore[arg-type]
