"""Fourier transforms, windows and mel filters.

A signal's last axis has size 1 if it is real, or 2 for the real and imaginary parts.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from ...op import Array, DType, OnnxNode, OnnxOp, Op, Static, canonical
from ...op.limits import require_table_fits
from ..common import require_positive, require_shape, scalar, widened


def _numbers(signal: Array) -> Array:
    if signal.ndim < 2 or signal.shape[-1] not in (1, 2):
        raise ValueError("a signal needs a last axis of size 1 (real) or 2 (complex)")
    parts = jnp.unstack(widened(signal), axis=-1)
    return lax.complex(*parts) if len(parts) == 2 else parts[0]


def _parts(numbers: Array, dtype: np.dtype) -> Array:
    parts = [numbers.real, numbers.imag] if jnp.iscomplexobj(numbers) else [numbers]
    return jnp.stack(parts, axis=-1).astype(dtype)


def _spectrum(numbers: Array, length: int, axis: int, onesided: bool) -> Array:
    if jnp.iscomplexobj(numbers) and not onesided:
        return jnp.fft.fft(numbers, length, axis)
    half = jnp.fft.rfft(numbers, length, axis)
    if onesided:
        return half
    # The spectrum of a real signal is symmetric, so only half of it is computed.
    mirrored = jnp.flip(lax.slice_in_dim(half, 1, (length + 1) // 2, axis=axis), axis)
    return jnp.concatenate([half, mirrored.conj()], axis)


def _positive(value: np.ndarray, name: str) -> Any:
    number = scalar(value, name)
    require_positive(**{name: number})
    return number


class Dft(OnnxOp):
    """The discrete Fourier transform along `axis`, by default the last one of the signal.

    The signal is cut or padded to `dft_length`. With `onesided`, a real signal gives half a
    spectrum, and the inverse takes half a spectrum to a real signal.
    """

    inverse: bool = False
    onesided: bool = False

    onnx_name = "DFT"

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        if node.version < 20:
            node.attributes.setdefault("axis", 1)
            node.attribute_to_input("axis", 2, np.int64)
        return super().from_onnx(node)

    def apply(
        self, x: Array, dft_length: Static | None = None, axis: Static | None = None
    ) -> Array:
        numbers = _numbers(x)
        dim = normalize_axis_index(-2 if axis is None else scalar(axis, "axis"), x.ndim)
        if dim == x.ndim - 1:
            raise ValueError("axis can't be the last, which holds the real and imaginary parts")
        length = None if dft_length is None else _positive(dft_length, "dft_length")
        if self.inverse:
            transform = jnp.fft.irfft if self.onesided else jnp.fft.ifft
            return _parts(transform(numbers, length, dim), x.dtype)
        length = x.shape[dim] if length is None else length
        return _parts(_spectrum(numbers, length, dim, self.onesided), x.dtype)


class Stft(OnnxOp):
    """The Fourier transform of the windowed frames of `[batch, length, 1 or 2]`.

    The result is `[batch, frames, bins, 2]`. A frame is as long as `frame_length`, or the window,
    or else the signal.
    """

    onesided: bool = True

    onnx_name = "STFT"

    def apply(
        self,
        signal: Array,
        frame_step: Static,
        window: Array | None = None,
        frame_length: Static | None = None,
    ) -> Array:
        # Exporters also write a real signal without its last axis.
        numbers = _numbers(signal[..., None] if signal.ndim == 2 else signal)
        step, samples = _positive(frame_step, "frame_step"), numbers.shape[-1]
        length = samples if window is None else window.size
        length = length if frame_length is None else _positive(frame_length, "frame_length")
        if numbers.ndim != 2 or length > samples:
            raise ValueError(f"signal must be [batch, at least {length}, 1 or 2]")
        require_shape("window", window, (length,))
        starts = step * jnp.arange((samples - length) // step + 1)
        frames = numbers[:, starts[:, None] + jnp.arange(length)]
        frames = frames if window is None else frames * window
        return _parts(_spectrum(frames, length, 2, self.onesided), signal.dtype)


class CosineWindow(OnnxOp, abstract=True):
    """A sum of cosines over `size` points. A `periodic` one is a longer one without its end."""

    periodic: bool = True
    output_datatype: DType = "float32"

    differentiable = False
    coefficients: ClassVar[tuple[float, ...]]

    def apply(self, size: Static) -> Array:
        count, dtype = _positive(size, "size"), canonical(self.output_datatype)
        period = count if self.periodic or count == 1 else count - 1
        angles = jnp.arange(count, dtype=float) / period * (2 * np.pi)
        terms = [c * jnp.cos(k * angles) for k, c in enumerate(self.coefficients)]
        return sum(terms[1:], terms[0]).astype(dtype)


class HannWindow(CosineWindow, coefficients=(0.5, -0.5)):
    """The Hann window, `0.5 - 0.5 cos θ`, of `size` points. It is symmetric unless `periodic`."""


class BlackmanWindow(CosineWindow, coefficients=(0.42, -0.5, 0.08)):
    """The Blackman window, `0.42 - 0.5 cos θ + 0.08 cos 2θ`, of `size` points, as `HannWindow`."""


class HammingWindow(CosineWindow):
    """The Hamming window, `alpha - beta cos θ`, of `size` points, as `HannWindow`."""

    alpha: float = 0.54
    beta: float = 0.46

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        if node.version < 29:
            node.attributes.update(alpha=25 / 46, beta=21 / 46)
        return super().from_onnx(node)

    @property
    def coefficients(self) -> tuple[float, ...]:  # type: ignore[override]
        return self.alpha, -self.beta


class MelWeightMatrix(OnnxOp):
    """Triangular filters from a one-sided spectrum to the mel scale: `[bins, num_mel_bins]`."""

    output_datatype: DType = "float32"

    differentiable = False

    def apply(
        self,
        num_mel_bins: Static,
        dft_length: Static,
        sample_rate: Static,
        lower_edge_hertz: Static,
        upper_edge_hertz: Static,
    ) -> Array:
        filters = _positive(num_mel_bins, "num_mel_bins")
        length, rate = _positive(dft_length, "dft_length"), _positive(sample_rate, "sample_rate")
        low = scalar(lower_edge_hertz, "lower_edge_hertz")
        high = scalar(upper_edge_hertz, "upper_edge_hertz")
        if not 0 <= low <= high:
            raise ValueError(f"the edges must be in order and not negative, got {low} and {high}")
        require_table_fits(filters)
        mels = np.linspace(np.log1p(low / 700), np.log1p(high / 700), filters + 2, endpoint=False)
        edges = (length + 1) * 700 * np.expm1(mels) // rate
        if edges[-1] > length // 2 + 1:
            raise ValueError(f"upper_edge_hertz {high} is too high for a sample rate of {rate}")
        left, centre, right = edges[:-2], edges[1:-1], edges[2:]
        bins = jnp.arange(length // 2 + 1)[:, None]
        # If a side of the triangle has no width, only the centre bin remains on that side.
        widths = jnp.maximum(jnp.where(bins < centre, centre - left, right - centre), 1)
        weights = jnp.maximum(1 - jnp.abs(bins - centre) / widths, 0)
        return weights.astype(canonical(self.output_datatype))
