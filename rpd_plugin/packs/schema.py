"""The manifest of an attack pack. Field names are stored names, described in docs/results.md."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from rpd_plugin.packs.encoding import Encoding
from rpd_plugin.utils.precision import Precision

FORMAT_VERSION = 1
MAX_PIXELS_PER_BLOCK = 2**24  # unless the block has a single image

_Digest = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Attempt(NamedTuple):
    """One attack on one image, as the exporting run verified it."""

    image_id: str
    label: int
    output_id: str
    success: bool
    margin: float


class Block(_Record):
    """Attempts on images of one size. `digest` is the hash and the name of their archive member."""

    digest: _Digest
    height: Annotated[int, Field(ge=1)]
    width: Annotated[int, Field(ge=1)]
    warnings: list[str]
    attempts: Annotated[list[Attempt], Field(min_length=1)]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of the decoded array."""
        return len(self.attempts), self.height, self.width, 3

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        pixel_count = len(self.attempts) * self.height * self.width
        if len(self.attempts) > 1 and pixel_count > MAX_PIXELS_PER_BLOCK:
            raise ValueError(f"expected at most {MAX_PIXELS_PER_BLOCK} pixels; got {pixel_count}")
        return self


class AttackIdentity(_Record):
    """What determines an attack's output for an image.

    Attributes:
        victim: The victim's name, for messages. `victim_digest` identifies it.
        attack_digest: Covers `attack`, `version`, `settings`, their files and a plugin's source.
        surrogate: The name of the model that a transfer attack differentiates.
        allows_low_precision: Whether the precision policy lets the attack leave float32.
    """

    victim: str
    victim_digest: str
    seed: int
    attack: str
    version: int | None
    settings: dict[str, Any]
    attack_digest: str
    surrogate: str | None
    allows_low_precision: bool

    def list_differences(self, actual: AttackIdentity) -> list[str]:
        """Return a phrase for each respect in which the run's `actual` differs from this one."""
        differences = []
        if self.victim_digest != actual.victim_digest:
            differences.append(
                "the victim's weights, preprocessing, classes or prompts differ: the pack has "
                f"{self.victim} ({self.victim_digest[:8]}), the run {actual.victim} "
                f"({actual.victim_digest[:8]})"
            )
        expected_values, actual_values = self._get_named_values(), actual._get_named_values()
        differences += [
            f"{name} is {expected_values.get(name)} in the pack and {actual_values.get(name)} "
            "in the run"
            for name in expected_values | actual_values
            if expected_values.get(name) != actual_values.get(name)
        ]
        if not differences and self.attack_digest != actual.attack_digest:
            differences.append("the attack's source code, or a file that it names, differs")
        return differences

    def _get_named_values(self) -> dict[str, Any]:
        return {
            "the seed": self.seed,
            "the attack": self.attack,
            "the attack's version": self.version,
            **{f"`{name}`": value for name, value in self.settings.items()},
            "the surrogate": self.surrogate,
            "the precision": "low" if self.allows_low_precision else "exact",
        }


class PackEntry(_Record):
    """One attack on one victim.

    Attributes:
        precision: The precision in which the attack ran.
        skipped: The id and label of each image that was misclassified, and so not attacked.
    """

    identity: AttackIdentity
    precision: Precision
    encoding: Encoding
    skipped: list[tuple[str, int]]
    blocks: list[Block]


class Manifest(_Record):
    """The content of `manifest.json`."""

    format_version: Literal[1]
    threat_model: Literal["realistic"]
    entries: list[PackEntry]
