"""A plugin that makes the CPU's int8 encoder the low precision of a GPU, to compare it at scale.

INT8_WEIGHT_BITS=8 rpd run equal_strength --plugin tests/emulated_int8.py --device cuda

Only oneDNN's matrix product is replaced. The provenance's `device` states the emulation.
"""

import os

import torch
import torch.nn.functional as F

from rpd_plugin.models.open_clip.backbone import OpenClipBackbone
from rpd_plugin.models.open_clip.optimized import int8
from rpd_plugin.protocols import provenance
from rpd_plugin.utils.devices import describe_device
from rpd_plugin.utils.precision import Precision

ROW_COUNT_MULTIPLE = 32  # cuBLAS rejects some other row counts


def pack_matrix(matrix):
    """Return the transpose of the int8 `matrix`, and its product with a row of 128s."""
    return matrix.T, 128 * matrix.sum(dim=1, dtype=torch.int32)


def multiply_int8(quantized_rows, scale):
    """Compute `int8.multiply_int8` with torch's signed integer product, which is exact."""
    matrix, offset = int8._packed_weights[scale.data_ptr()]
    signed_rows = (quantized_rows ^ 128).view(torch.int8)
    padded_rows = F.pad(signed_rows, (0, 0, 0, -len(signed_rows) % ROW_COUNT_MULTIPLE))
    return (torch._int_mm(padded_rows.contiguous(), matrix)[: len(signed_rows)] + offset) * scale


def enable_emulation(weight_bits):
    """Make emulated int8 the only low precision for the rest of the process."""
    precision = {8: Precision.INT8, 7: Precision.INT8_7BIT}[weight_bits]
    int8.get_weight_bits = lambda: weight_bits
    int8._pack_matrix = pack_matrix
    int8.multiply_int8.register_kernel("cuda", multiply_int8)
    OpenClipBackbone.low_precisions = (precision,)
    provenance.describe_device = lambda device: f"{describe_device(device)} (emulated {precision})"


if "INT8_WEIGHT_BITS" in os.environ:
    enable_emulation(int(os.environ["INT8_WEIGHT_BITS"]))
