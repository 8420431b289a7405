"""The encodings of an attack pack's blocks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from rpd_plugin.packs.encoding import Encoding, compress_array, decompress_array

SHAPE = (2, 3, 4, 3)
IMAGES = arrays(np.uint8, SHAPE)


@given(IMAGES, IMAGES)
def test_difference_restores_any_output(clean, output):
    content = compress_array(Encoding.DIFFERENCE.encode_output(output, clean))
    restored = Encoding.DIFFERENCE.decode_output(decompress_array(content, SHAPE), clean)
    assert restored.dtype == np.uint8 and (restored == output).all()


@given(IMAGES, IMAGES, arrays(np.int16, SHAPE, elements=st.integers(-1, 1)))
def test_residue_corrects_rounding_errors_of_one_level(clean, output, errors):
    values = Encoding.RESIDUE.encode_output(output, clean)
    local_output = (output + errors).clip(0, 255).astype(np.uint8)
    assert values.max() < 4
    assert (Encoding.RESIDUE.decode_output(values, local_output) == output).all()


@pytest.mark.parametrize("value_count", [71, 73, 10**6])
def test_stream_of_another_length_is_rejected(value_count):
    with pytest.raises(ValueError, match="does not hold an array of shape"):
        decompress_array(compress_array(np.zeros(value_count, np.uint8)), SHAPE)
