"""The validated configuration of a protocol. Field names are the keys of its YAML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rpd_plugin import _bundled
from rpd_plugin.utils.precision import PrecisionPolicy
from rpd_plugin.utils.threat_model import ThreatModel

DEFAULT_BACKBONE = "ViT-B-32:openai"
COMPONENT_KEYS = ("detectors", "attacks", "train_attacks", "harmless")

RunSize = Literal["quick", "leaderboard", "paper"]
Task = Literal["classification", "retrieval"]
_ImageCount = Annotated[int, Field(ge=4)]
_Text = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, Path | int) else value)
]


def list_bundled_protocols() -> dict[str, Path]:
    """Return the YAML file of each bundled protocol, by name."""
    return {file.stem: file for file in sorted((_bundled.ROOT / "protocols").glob("*.yaml"))}


class ComponentConfig(BaseModel):
    """A detector, attack or benign transform: a name, or a mapping whose other keys are options.

    Attributes:
        test_only: Keeps an attack out of the default training attacks of `worst_case`.
        limit: The number of images of a split to attack.
        sweep: For a detector, a list of values for each option to select on validation images.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    label: _Text | None = None
    test_only: bool = False
    limit: _ImageCount | None = None
    options: dict[str, Any] = {}
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        """Convert a name, an .npz path or a flat mapping to a mapping of the fields."""
        if isinstance(value, str | Path) and str(value).lower().endswith(".npz"):
            value = {"name": "brought", "file": str(value)}
        if not isinstance(value, Mapping):
            return {"name": value}
        fields, options = {}, {}
        for key, item in value.items():
            if str(key).lower() in cls.model_fields:
                fields[key.lower()] = item
            else:
                options[key] = item
        if fields.get("name") == "brought" and "file" in options:
            fields.setdefault("label", Path(str(options["file"])).stem)
        if options:
            fields["options"] = options | dict(fields.get("options") or {})
        return fields

    @property
    def display_name(self) -> str:
        """The label, or else the name with the options."""
        options = ", ".join(f"{key}={value}" for key, value in (self.options | self.sweep).items())
        return self.label or (f"{self.name}({options})" if options else self.name)


class ProtocolConfig(BaseModel):
    """The settings of one run. docs/protocols.md describes the keys.

    Attributes:
        kind: The registry name of the protocol class.
        datasets: Names, paths or `Dataset` objects.
        has_explicit_split_sizes: Whether the user set a split size, which then must not shrink.
    """

    model_config = ConfigDict(frozen=True)

    name: _Text
    kind: str
    description: str = ""
    datasets: list[Any] = []
    classes: Any = None
    templates: list[str] = []
    task: Task = "classification"
    gallery: Annotated[int, Field(ge=2)] | None = None
    backbones: Annotated[list[str], Field(min_length=1)] = [DEFAULT_BACKBONE]
    victim: Any = None
    detectors: Annotated[list[ComponentConfig], Field(min_length=1)]
    attacks: list[ComponentConfig] = []
    train_attacks: list[ComponentConfig] = []
    harmless: list[ComponentConfig] = []
    eps: Any = None
    threat_model: ThreatModel = ThreatModel.REALISTIC
    precision: PrecisionPolicy = PrecisionPolicy.AUTO
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)] = [0]
    size: RunSize = "quick"
    train: _ImageCount | None = None
    val: _ImageCount | None = None
    test: _ImageCount | None = None
    calibration: Annotated[int, Field(ge=1)] | None = None
    has_explicit_split_sizes: bool = Field(default=False, exclude=True)
    reference: _Text | None = None
    example: bool = False
    curve: list[Any] = []
    steps: Annotated[int, Field(ge=2)] = 20
    queries: Annotated[int, Field(ge=1)] = 50
