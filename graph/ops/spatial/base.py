"""What the ops on channels-first data, `[batch, channels, *spatial]`, have in common."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import lax

from ...op import Array, OnnxOp

#: One size for every spatial axis, or one each.
Sizes = int | tuple[int, ...]
#: For each axis, how much to add before it and after it.
Pads = Sequence[tuple[Any, Any]]


def is_known(size: Any) -> bool:
    """False for the symbolic dimensions that an op sees while it is recorded."""
    return isinstance(size, int)


def has_unknown_sizes(*types: Any) -> bool:
    """Whether, of these inputs to `infer`, all have a known rank and some an unknown size."""
    shapes = [given.shape for given in types if given is not None]
    return None not in shapes and not all(is_known(size) for shape in shapes for size in shape)


def per_axis(name: str, sizes: Sizes, rank: int, minimum: int | None = 1) -> tuple[int, ...]:
    """The argument `name` as a tuple of `rank` ints."""
    values = (sizes,) * rank if isinstance(sizes, int) else sizes
    if len(values) != rank:
        raise ValueError(f"{name} must have {rank} values, got {sizes}.")
    if minimum is not None and any(value < minimum for value in values):
        raise ValueError(f"{name} must be at least {minimum}, got {sizes}.")
    return values


def require_layout(x: Array, rank: int | None = None, channels: int | None = None) -> None:
    """Checks that `x` has `rank` spatial axes and `channels` channels, where those are given."""
    if len(x.shape) < 2 or rank not in (None, len(x.shape) - 2):
        axes = "any" if rank is None else rank
        raise ValueError(f"needs a batch axis, a channel axis and {axes} spatial axes")
    if channels is not None and x.shape[1] != channels:
        raise ValueError(f"needs {channels} channels on axis 1, got {x.shape[1]}")


def along_channels(values: Any, x: Array) -> Any:
    """Per-channel `values`, shaped to broadcast against `x`. `None` stays `None`."""
    if values is None:
        return None
    return values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim))


def cast_back(y: Array, dtype: Any) -> Array:
    """Floats as `dtype`, rounded to the nearest value if it is an integer type."""
    if jnp.issubdtype(dtype, jnp.integer):
        y = jnp.clip(jnp.round(y), float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max))
    return y.astype(dtype)


def root(x: Array, p: float) -> Array:
    """`x ** (1 / p)`, whose gradient at 0 is 0 and not infinite."""
    return x if p == 1 else jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** (1 / p))


@dataclasses.dataclass(frozen=True)
class Window:
    """A window that slides over the spatial axes."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    @classmethod
    def of_layer(
        cls, rank: int, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
    ) -> "Window":
        """From PyTorch's arguments."""
        return cls(
            per_axis("kernel_size", kernel_size, rank),
            per_axis("stride", stride, rank),
            per_axis("dilation", dilation, rank),
            [(pad, pad) for pad in per_axis("padding", padding, rank, minimum=0)],
        )

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def extents(self) -> tuple[int, ...]:
        """The kernel's sizes once dilated."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def with_pads(self, pads: Pads) -> "Window":
        return dataclasses.replace(self, pads=pads)

    def rounded_up(self) -> "Window":
        """`ceil_mode` as padding: a last, partial window counts if it starts inside the input."""
        axes = zip(self.pads, self.strides, self.extents, strict=True)
        return self.with_pads([(lo, min(hi + s - 1, extent - 1)) for (lo, hi), s, extent in axes])

    def output_sizes(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        """How many places the window takes on each axis. It must take at least one."""
        axes = zip(sizes, self.pads, self.extents, self.strides, strict=True)
        places = tuple((n + lo + hi - extent) // s + 1 for n, (lo, hi), extent, s in axes)
        if any(is_known(count) and count < 1 for count in places):
            raise ValueError(f"a window of {self.extents} does not fit in the padded input")
        return places

    def taps(self, sizes: Sequence[Any]) -> list[Array]:
        """For each axis, the input positions that are read, broadcastable to `[*kernel, *output]`.

        Those in the padding are negative or past the end.
        """
        taps = []
        for axis, count in enumerate(self.output_sizes(sizes)):
            offsets = jnp.arange(self.kernel[axis]) * self.dilations[axis]
            starts = jnp.arange(count) * self.strides[axis] - self.pads[axis][0]
            others = [a for a in range(2 * self.rank) if a % self.rank != axis]
            taps.append(jnp.expand_dims(offsets[:, None] + starts, others))
        return taps

    def patches(self, x: Array, fill: Any = 0) -> Array:
        """What the window sees in each place, as `[batch, channels, *kernel, *output]`."""
        taps = self.taps(x.shape[2:])
        return x.at[:, :, *taps].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


class WindowOp(OnnxOp, abstract=True):
    """An ONNX op with the attributes that describe a sliding window. Empty means the default."""

    kernel_shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""] = "NOTSET"

    @property
    def pads_to_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def stated_window(self, kernel: tuple[int, ...]) -> Window:
        """The window with the padding that `pads` states."""
        rank = len(kernel)
        if self.kernel_shape not in ((), kernel):
            raise ValueError(f"kernel_shape is {self.kernel_shape}, but the weight's is {kernel}")
        stated = () if self.auto_pad == "VALID" else self.pads
        pads = per_axis("pads", stated or 0, 2 * rank, minimum=0)
        return Window(
            per_axis("kernel_shape", kernel, rank),
            per_axis("strides", self.strides or 1, rank),
            per_axis("dilations", self.dilations or 1, rank),
            list(zip(pads[:rank], pads[rank:], strict=True)),
        )

    def window(self, x: Array, kernel: tuple[int, ...]) -> Window:
        """The window over `x`, with `auto_pad` worked out."""
        window = self.stated_window(kernel)
        require_layout(x, window.rank)
        if not self.pads_to_same:
            return window
        style = "SAME" if self.auto_pad == "SAME_UPPER" else "SAME_LOWER"
        pads = lax.padtype_to_pads(x.shape[2:], window.extents, window.strides, style)
        return window.with_pads(pads)
