"""The precision in which an encoder runs, and the policy that selects it."""

from enum import StrEnum


class Precision(StrEnum):
    """A numeric format of the encoder. The values are stored in results and guards."""

    FLOAT32 = "exact"
    BFLOAT16 = "bf16"
    FLOAT16 = "fp16"
    FLOAT8 = "fp8"
    INT8 = "int8"
    INT8_7BIT = "int8/7"  # 8-bit activations and 7-bit weights


class PrecisionPolicy(StrEnum):
    """How `Backbone.select_precision` selects an attack's precision.

    `AUTO` follows the attack's `requires_float32`, and `LOW` is the backbone's `low_precision`.
    Every other member requires the `Precision` that has the same value.
    """

    AUTO = "auto"
    EXACT = "exact"
    LOW = "low"
    BFLOAT16 = "bf16"
    FLOAT16 = "fp16"
    FLOAT8 = "fp8"

    def allows_low_precision(self, requires_float32: bool) -> bool:
        """Return whether an attack with this `requires_float32` may run in a low precision."""
        return not requires_float32 if self is self.AUTO else self is not self.EXACT
