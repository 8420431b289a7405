"""The output of an image encoder."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor


class EncoderOutput(NamedTuple):
    """The result of encoding N images.

    Attributes:
        embedding: Shape (N, D), not normalized.
        layers: The tokens of each requested layer, by index, of shape (N, tokens, channels).
    """

    embedding: Tensor
    layers: dict[int, Tensor]


type Encoder = Callable[[Tensor, Collection[int]], EncoderOutput]  # takes images and layer indices
