"""The rows and the provenance of a result. Stored names are the serialization aliases."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import ConfigDict, Field, field_validator

from rpd_plugin.results.stored_model import Metric, Omittable, StoredModel
from rpd_plugin.utils.precision import Precision
from rpd_plugin.utils.threat_model import ThreatModel

type Status = Literal["ok", "undefined", "error"]
type Verdict = Literal["broken", "unreliable", "partly broken", "robust"]


class ResultRow(StoredModel):
    """The fields of every row. Rates are fractions, and `*_id` fields index `Results.scores`.

    `images_id` indexes `Results.images` instead.
    """

    protocol: str
    kind: str
    table_layout: str  # the name of the layout in `reporting` that displays the row
    dataset: str
    victim: str
    backbone: str
    detector: str
    detector_label: str
    detector_version: int | None
    detector_digest: str
    is_control: bool = Field(serialization_alias="control")
    options: dict[str, Any]  # with a sweep, those of the selected candidate
    sweep: Omittable[list[dict[str, Any]]] = None  # each candidate's options and validation_auc
    seed: int
    size: Literal["quick", "leaderboard", "paper"]
    status: Status = "ok"
    reason: str | None = None  # why the row, or one of its metrics, is undefined
    threat_model: ThreatModel
    train_attacks: list[str]
    train_digest: str
    setup_digest: str = Field(serialization_alias="setup")  # of the images, labels and weights
    train_count: int = Field(serialization_alias="n_train")
    validation_count: int = Field(serialization_alias="n_val")
    test_count: int = Field(serialization_alias="n_test")
    # Unset in format 1, whose thresholds came from the validation images.
    calibration_count: Omittable[int] = Field(default=None, serialization_alias="n_calibration")
    clean_accuracy: Metric  # undefined if the victim's predictions serve as labels
    # The split that the sources of the row's scores index.
    images_id: Omittable[str] = Field(default=None, serialization_alias="images")

    @property
    def is_retrieval(self) -> bool:
        """Whether the victim returns an image of a gallery, and not a class."""
        return self.victim == "retrieval"

    @property
    def is_from_format_1(self) -> bool:
        """Whether release 0.1.0 measured this row, even if a later release saved it again."""
        return self.calibration_count is None


class AttackRow(ResultRow):
    """The fields of every row that evaluates one detector against one attack."""

    attack: str
    attack_label: str
    attack_version: Omittable[int] = None
    attack_warnings: Omittable[list[str]] = None
    attack_settings: Omittable[dict[str, Any]] = None
    attack_family: Omittable[str] = Field(default=None, serialization_alias="family")
    norm: str | None
    eps: float | None
    precision: Omittable[Precision] = Field(default=None, serialization_alias="path")
    attack_success_rate: Metric = Field(default=Metric(), serialization_alias="attack_success")
    positive_count: int | None = Field(default=None, serialization_alias="n_adversarial")
    source_count: Omittable[int] = Field(default=None, serialization_alias="n_sources")
    median_distortion: Omittable[float] = None
    auroc: Metric = Field(default=Metric(), serialization_alias="auc")
    tpr_at_5fpr: Metric = Metric()
    negative_count: int | None = Field(default=None, serialization_alias="n_clean")
    threshold: Omittable[float] = None
    false_positive_rate: Omittable[Metric] = Field(
        default=None, serialization_alias="false_alarm_rate"
    )
    negative_score_ids: Omittable[list[str]] = Field(default=None, serialization_alias="negatives")
    positive_score_id: Omittable[str] = Field(default=None, serialization_alias="positives")


class DetectionRow(AttackRow):
    """A detector against an attack that is oblivious to it."""

    table_layout: Literal["auroc", "worst_case", "precision_comparison", "paper_table"]
    median_margin: float | None = None
    true_positive_rate: Omittable[Metric] = Field(
        default=None, serialization_alias="detection_rate"
    )
    # The keys are "clean" and the labels of the benign transforms.
    false_positive_rates: Omittable[dict[str, float | None]] = Field(
        default=None, serialization_alias="false_alarms"
    )
    # The paired differences from the float32 attack, by stored field name.
    differences: Omittable[dict[str, Metric]] = None


class AblationRow(DetectionRow):
    """A detection row with accuracy and F1 at the threshold of the best validation F1."""

    table_layout: Literal["ablation"] = "ablation"  # type: ignore[assignment]
    accuracy: Omittable[Metric] = None
    f1: Omittable[Metric] = None
    feature_count: Omittable[int] = Field(default=None, serialization_alias="dimension")


class SelfCheck(StoredModel):
    """One sanity check of an adaptive attack. `advice` is None if the check passed."""

    name: str
    passed: bool
    observation: str = Field(serialization_alias="found")
    advice: str | None = None


class AdaptiveRow(AttackRow):
    """A detector against a detector-aware attack at one budget."""

    table_layout: Literal["adaptive"] = "adaptive"
    undetected_success_rate: Metric = Field(
        default=Metric(), serialization_alias="undetected_success"
    )
    evaded_score_id: Omittable[str] = Field(default=None, serialization_alias="evaded")
    mean_encoder_passes: Omittable[float] = Field(default=None, serialization_alias="mean_passes")
    # The remaining fields are set only for the ensemble at its largest budget.
    verdict: Omittable[Verdict] = None
    self_checks: Omittable[list[SelfCheck]] = Field(default=None, serialization_alias="checks")
    gradient_mode: Omittable[str] = Field(default=None, serialization_alias="gradient")
    is_randomized: Omittable[bool] = Field(default=None, serialization_alias="random")
    evasion_counts: Omittable[dict[str, int]] = Field(default=None, serialization_alias="evaded_by")
    passes_to_evade_id: Omittable[str] = Field(default=None, serialization_alias="passes_to_evade")

    @field_validator("self_checks", mode="before")
    @classmethod
    def _parse_self_checks(cls, checks: Any) -> Any:
        return checks and [SelfCheck.from_dict(check) for check in checks]


class LatencyRow(ResultRow):
    """A guard's latency at one precision and batch size."""

    table_layout: Literal["latency"] = "latency"
    precision: Precision = Field(serialization_alias="path")
    batch_size: int
    device: str
    ms_per_image: Metric = Metric()  # the median and the quartiles
    encoder_passes: int | None = Field(default=None, serialization_alias="passes")  # per image


class Provenance(StoredModel):
    """The configuration, inputs and environment of a run. Unknown keys are preserved."""

    model_config = ConfigDict(extra="allow")

    date: str | None = None
    config: dict[str, Any] = Field(default_factory=dict, serialization_alias="settings")
    notes: list[str] = Field(default_factory=list)
    dataset_digests: dict[str, str] = Field(default_factory=dict, serialization_alias="data")
    weight_digests: dict[str, str] = Field(default_factory=dict, serialization_alias="weights")
    device: str | None = None
    precision_policy: str | None = Field(default=None, serialization_alias="precision")
    encoder_passes: Omittable[int] = None  # unset for a run on workers
    seconds: float | None = None
    versions: dict[str, str] = Field(default_factory=dict)
    worker_count: Omittable[int] = Field(default=None, serialization_alias="workers")
    attack_packs: Omittable[dict[str, Any]] = None  # unset if nothing was imported


_ROW_CLASSES: dict[str, type[ResultRow]] = {
    layout_name: row_class
    for row_class in (DetectionRow, AblationRow, AdaptiveRow, LatencyRow)
    for layout_name in get_args(row_class.model_fields["table_layout"].annotation)
}


def parse_row(stored: Mapping[str, Any]) -> ResultRow:
    """Validate a mapping with stored names as the row class that its `table_layout` selects."""
    return _ROW_CLASSES[stored["table_layout"]].from_dict(stored)
