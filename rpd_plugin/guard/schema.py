"""The typed content of `guard.json`. An alias is the stored name of its field."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from rpd_plugin.guard.model_references import AuxiliaryReference, BackboneReference, VictimReference
from rpd_plugin.utils.precision import Precision

FORMAT_VERSION: Literal[2] = 2
PROBE_IMAGE_COUNT = 8
MAX_PROBE_SIDE = 1024  # in pixels

type _Rate = Annotated[float, Field(ge=0, le=1)]
type _Side = Annotated[int, Field(gt=0, lt=2**31)]  # in pixels
type _ProbeSide = Annotated[int, Field(gt=0, le=MAX_PROBE_SIDE)]
type _ProbeDraw = Annotated[
    list[FiniteFloat], Field(min_length=PROBE_IMAGE_COUNT, max_length=PROBE_IMAGE_COUNT)
]


def _store_as(stored_name: str) -> Any:
    """Return a required field with the alias `stored_name`, which type checkers then ignore."""
    return Field(alias=stored_name)


class _Record(BaseModel):
    """An immutable record that accepts field names and aliases, and serializes by alias."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class CalibrationRecord(_Record):
    """The target of a threshold, and the clean images that set it."""

    false_positive_rate: Annotated[float, Field(gt=0, le=0.5), _store_as("false_alarm_rate")]
    # The 95% interval of the true rate.
    false_positive_interval: Annotated[tuple[_Rate, _Rate], _store_as("false_alarm_interval")]
    image_count: Annotated[PositiveInt, _store_as("images")]
    shorter_side_range: Annotated[tuple[_Side, _Side], _store_as("shorter_side")]
    smallest_image_size: tuple[_Side, _Side] | None = None  # (height, width); None in format 1
    # The images that `calibrate` excluded, which `image_count` does not include.
    fitted_image_count: NonNegativeInt = 0
    duplicate_count: NonNegativeInt = 0

    def get_image_size(self) -> tuple[int, int]:
        """Return the (height, width) of the smallest image, or for format 1 a square."""
        min_side = self.shorter_side_range[0]
        return self.smallest_image_size or (min_side, min_side)


class ProbeRecord(_Record):
    """The scores of the probe images, for each draw. A deterministic detector has one draw."""

    image_size: tuple[_ProbeSide, _ProbeSide]  # (height, width)
    scores: Annotated[list[_ProbeDraw], Field(min_length=1)]


class TrainingRecord(_Record):
    """The data that a detector was fitted on. Attacks and transforms map a label to settings."""

    package_version: Annotated[str, _store_as("rpd_plugin")]
    dataset: str
    note: str | None
    image_counts: Annotated[dict[str, int], _store_as("images")]  # by split
    images_digest: str
    fitted_image_ids: list[str] = []  # training, validation and gallery images; empty in format 1
    seed: int
    attacks: dict[str, dict[str, Any]]
    benign_transforms: Annotated[dict[str, dict[str, Any]], _store_as("harmless")]


class RateEstimate(_Record):
    """A rate with its 95% interval. All three values are None if `image_count` is 0."""

    rate: float | None
    rate_low: float | None
    rate_high: float | None
    image_count: Annotated[int, _store_as("images")]


class AdaptiveRateEstimate(RateEstimate):
    """The undetected success rate of the adaptive attack with the L∞ budget `eps`."""

    eps: float


class ExpectationsRecord(_Record):
    """Rates on held-out images at the guard's threshold, by attack or transform label."""

    detection_rates: Annotated[dict[str, RateEstimate], _store_as("detected")]
    false_positive_rates: Annotated[dict[str, RateEstimate], _store_as("false_alarms")]
    adaptive: AdaptiveRateEstimate | None  # None if the guard was fitted without attacks


class DetectorReference(_Record):
    """A detector's registry name, declared version (None for some plugins) and options."""

    name: str
    version: int | None
    config: dict[str, Any]


class GuardManifest(_Record):
    """The whole of `guard.json`. A migrated manifest keeps the `format_version` of its file."""

    format_version: Literal[1, 2] = FORMAT_VERSION
    detector: DetectorReference
    threshold: Annotated[FiniteFloat, Field(strict=True)]
    backbone: BackboneReference
    precision: Precision
    victim: VictimReference
    classes: list[str]  # for retrieval, the names of the gallery images
    prompts: dict[str, list[str]] | None = None  # by class; None for the default template
    auxiliary_models: dict[str, AuxiliaryReference] = {}  # by alias
    calibration: CalibrationRecord
    training: TrainingRecord | None
    expectations: ExpectationsRecord | None
    probe: ProbeRecord | None = None  # None in format 1
    arrays_sha256: str  # of state.safetensors
    state: Any  # the JSON tree of `encode_state`, which refers to the arrays by key

    @model_validator(mode="after")
    def _validate_prompts(self) -> Self:
        if self.prompts is not None and list(self.prompts) != self.classes:
            raise ValueError("the keys of prompts must be the classes, in order")
        return self

    def get_fit_fields(self) -> dict[str, Any]:
        """Return the fields that neither calibration, a moved model file nor a device changes."""
        fields = self.model_dump(exclude={"threshold", "calibration", "expectations", "probe"})
        del fields["backbone"]["name"], fields["victim"]["name"]
        for reference in fields["auxiliary_models"].values():
            del reference["name"]
        return fields
