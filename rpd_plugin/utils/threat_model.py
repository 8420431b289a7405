"""The image representation that an attacker controls."""

from enum import StrEnum


class ThreatModel(StrEnum):
    """The values are stored in results."""

    REALISTIC = "realistic"  # 8-bit pixels at the image's own resolution
    PUBLISHED = "published"  # floats at the encoder's resolution, as in the paper

    @property
    def is_quantized(self) -> bool:
        """Whether adversarial images are rounded to 8 bits before they are verified."""
        return self is self.REALISTIC
