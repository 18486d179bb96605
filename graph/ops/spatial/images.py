"""Decoding images."""

import io
from typing import Literal

import numpy as np

from ...op import OnnxOp, TensorType

# ONNX's list. Pillow has others, and runs an outside program for some.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


class ImageDecoder(OnnxOp):
    """Decodes the bytes of an image file to uint8 `[height, width, channels]`.

    Bytes that aren't an image give a height and width of 0, as ONNX specifies.
    """

    pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB"

    host = True
    differentiable = False

    @property
    def channels(self) -> int:
        return 1 if self.pixel_format == "Grayscale" else 3

    def apply(self, encoded: np.ndarray) -> np.ndarray:
        try:
            from PIL import Image
        except ImportError as error:
            raise ImportError(
                'ImageDecoder needs Pillow: pip install "pallas-ops[onnx]"'
            ) from error

        if encoded.dtype != np.uint8 or encoded.ndim != 1:
            raise TypeError("encoded must be a vector of uint8")
        try:
            image: Image.Image = Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit samples, not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = np.atleast_3d(np.asarray(image.convert("L" if self.channels == 1 else "RGB")))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            return np.zeros((0, 0, self.channels), np.uint8)
        return pixels[..., ::-1] if self.pixel_format == "BGR" else pixels

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType((None, None, self.channels), np.dtype(np.uint8))
