"""Encoding of 8-bit outputs, of shape (N, H, W, 3), so that they do not hold the clean images."""

import lzma
import math
from enum import StrEnum

import numpy as np

_RESIDUE_MODULUS = 4
_DECOMPRESSION_MEMORY_BYTES = 2**27
_LZMA_FILTERS = [{"id": lzma.FILTER_LZMA2, "dict_size": 2**16, "lc": 4, "lp": 0, "pb": 0}]


class Encoding(StrEnum):
    """What a pack stores of an output, and from which reference image it is restored.

    Attributes:
        DIFFERENCE: The output minus the clean image, modulo 256. The clean image is the reference.
        RESIDUE: The output modulo 4. The reference is the same transform as computed by the
            importing machine, which may be one level off. The difference that a brightness change
            or a blur makes would show the clean image.
    """

    DIFFERENCE = "difference"
    RESIDUE = "residue"

    def encode_output(self, output: np.ndarray, clean: np.ndarray) -> np.ndarray:
        """Return the uint8 values to store for `output`."""
        return output - clean if self is self.DIFFERENCE else output % _RESIDUE_MODULUS

    def decode_output(self, values: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Return the output for which `encode_output` returned `values`."""
        if self is self.DIFFERENCE:
            return reference + values
        return reference + (values - reference + 1) % _RESIDUE_MODULUS - 1


def compress_array(values: np.ndarray) -> bytes:
    """Return the uint8 array `values` as an XZ stream."""
    return lzma.compress(values.tobytes(), filters=_LZMA_FILTERS)


def decompress_array(content: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """Return the uint8 array in the XZ stream `content`, allocating no more than `shape` needs.

    Raises:
        ValueError: If `content` is not a stream of exactly that many values.
    """
    decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ, _DECOMPRESSION_MEMORY_BYTES)
    try:
        values = decompressor.decompress(content, math.prod(shape) + 1)
    except lzma.LZMAError as error:
        raise ValueError(f"invalid XZ stream: {error}") from error
    if len(values) != math.prod(shape) or not decompressor.eof:
        raise ValueError(f"the XZ stream does not hold an array of shape {shape}")
    return np.frombuffer(values, np.uint8).reshape(shape)
