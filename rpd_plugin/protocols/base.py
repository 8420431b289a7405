"""The interface of every kind of protocol."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rpd_plugin.attacks.factory import takes_shared_eps
from rpd_plugin.datasets.base import Dataset
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import UsageError
from rpd_plugin.execution.pipeline import Pipeline
from rpd_plugin.execution.specs import AttackSpec, FitSpec
from rpd_plugin.execution.tasks import Plan
from rpd_plugin.protocols.config import ComponentConfig, ProtocolConfig
from rpd_plugin.protocols.resolution import ResolvedComponents, resolve_attacks
from rpd_plugin.results.estimators import estimate_rate
from rpd_plugin.results.image_list import ImageList
from rpd_plugin.results.io import Results
from rpd_plugin.results.schema import ResultRow
from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.threat_model import ThreatModel

type RowFields = dict[str, Any]  # some of the constructor arguments of a `ResultRow`


class EvaluationProtocol(ABC):
    """One kind of protocol on one experiment. It plans tasks and loads their results as rows.

    Attributes:
        table_layout: The layout in `reporting` that displays the rows.
        control_detectors: Detectors that every run includes.
        requires_attacks: Whether `attacks` must not be empty.
        target_fpr: The false positive rate of its thresholds, or None if it sets none.
        supports_workers: Whether several processes can share the run.
        supports_export: Whether `export_images` is implemented.
        supports_packs: Whether attacks from another machine may replace this machine's.
    """

    registry_kind: ClassVar[str] = "protocol"
    table_layout: ClassVar[str]
    control_detectors: ClassVar[tuple[str, ...]] = ()
    requires_attacks: ClassVar[bool] = True
    target_fpr: ClassVar[float | None] = 0.05
    supports_workers: ClassVar[bool] = True
    supports_export: ClassVar[bool] = False
    supports_packs: ClassVar[bool] = True

    def __init__(
        self, config: ProtocolConfig, components: ResolvedComponents, pipeline: Pipeline
    ) -> None:
        self.config = config
        self.components = components
        self.pipeline = pipeline
        self.context = pipeline.context
        self._image_lists: dict[str, ImageList] = {}

    @abstractmethod
    def plan_tasks(self) -> Plan:
        """Return the tasks whose results `load_rows` reads. Their costs sum to the run's."""

    @abstractmethod
    def load_rows(self, results: Results) -> Iterator[ResultRow]:
        """Yield the rows, and add the per-image values that they refer to to `results`."""

    def load_example(self) -> dict[str, Any] | None:
        """Return one clean and one adversarial image with a detector's features, for `report`."""
        return None

    def export_images(self, output_directory: Path) -> None:
        """Write the adversarial images as files."""
        raise NotImplementedError

    @classmethod
    def derive_defaults(cls, file_config: ProtocolConfig) -> dict[str, Any]:
        """Return default settings that follow from the protocol's file, before any override."""
        return {}

    @classmethod
    def validate_config(cls, config: ProtocolConfig) -> None:
        """Raise `UsageError` if the settings contradict each other."""
        if config.size == "paper" and config.has_explicit_split_sizes:
            raise UsageError("the paper size is the whole dataset. Drop --train, --val and --test.")
        if config.threat_model is ThreatModel.PUBLISHED and config.victim is not None:
            raise UsageError(
                "the published threat model needs the zero-shot victim. Drop --victim."
            )
        if config.task == "retrieval":
            for key in ("classes", "templates", "victim"):
                if getattr(config, key):
                    raise UsageError(f"a retrieval task searches with the backbone. Remove {key}.")
            if config.size == "paper":
                raise UsageError("a retrieval task has no paper size. Use quick or leaderboard.")
        elif config.gallery:
            raise UsageError("only a retrieval task has a gallery. Add --task retrieval.")
        if cls.requires_attacks and not config.attacks:
            raise UsageError("there are no attacks to test. List some under `attacks`.")

    @classmethod
    def resolve_components(
        cls, config: ProtocolConfig, detectors: tuple[DetectorSpec, ...], dataset: Dataset
    ) -> ResolvedComponents:
        """Return the validated specs of `config`, with the default settings of `dataset`."""
        components = ResolvedComponents(
            detectors=detectors,
            attacks=resolve_attacks(cls._list_test_attacks(config), config, dataset),
            train_attacks=resolve_attacks(cls._list_train_attacks(config), config, dataset),
            benign_transforms=resolve_attacks(config.harmless, config, dataset, benign=True),
        )
        cls._validate_components(config, components)
        return components

    @classmethod
    def _list_test_attacks(cls, config: ProtocolConfig) -> Sequence[ComponentConfig]:
        return config.attacks

    @classmethod
    def _list_train_attacks(cls, config: ProtocolConfig) -> Sequence[ComponentConfig]:
        return config.train_attacks

    @classmethod
    def _validate_components(cls, config: ProtocolConfig, components: ResolvedComponents) -> None:
        """Raise `UsageError` for an attack or a budget that this protocol cannot use."""
        reject_precomputed_attacks(components.train_attacks)
        specs = components.attacks + components.train_attacks
        if config.eps is not None and not any(takes_shared_eps(spec.attack) for spec in specs):
            raise UsageError(
                "eps is an L∞ budget, which none of these attacks has. Set theirs in YAML."
            )

    def _get_common_fields(self, fit: FitSpec) -> RowFields:
        """Return the fields that every row of `fit` has."""
        detector = fit.detector
        training_configs = [
            (spec.name, spec.attack.get_config(), spec.image_limit)
            for spec in fit.attacks + fit.benign_transforms
        ]
        fields = self._experiment_fields | {
            "detector": detector.name,
            "detector_label": detector.label,
            "detector_version": detector.version,
            "detector_digest": detector.identity[:12],
            "is_control": detector.cls.control,
            "options": detector.options,
            "train_attacks": [spec.label for spec in fit.attacks],
            "train_digest": hash_values(training_configs)[:12],
        }
        if detector.candidates and fit not in self.pipeline.fits.failures:
            fitted = self.pipeline.fits.load(fit)
            fields["options"] = fitted.spec.options
            fields["sweep"] = [
                {"options": spec.options, "validation_auc": auroc}
                for spec, auroc in zip(detector.candidates, fitted.validation_aurocs, strict=True)
            ]
        return fields

    def _add_image_list(self, split: str, results: Results) -> str:
        """Add the ids and labels of the images of `split` to `results`, and return their id."""
        if split not in self._image_lists:
            images = self.context.splits[split]
            self._image_lists[split] = ImageList(
                ids=[image.id for image in images],
                labels=[image.label for image in images],
                classes=list(self.context.classes or ()),
            )
        return results.add_images(self._image_lists[split])

    @cached_property
    def _experiment_fields(self) -> RowFields:
        context, test_count = self.context, len(self.context.splits["test"])
        return {
            "protocol": self.config.name,
            "kind": self.config.kind,
            "table_layout": self.table_layout,
            "dataset": context.dataset_name,
            "victim": context.victim.name,
            "backbone": context.spec.backbone,
            "seed": context.spec.seed,
            "size": self.config.size,
            "threat_model": context.spec.threat_model,
            "setup_digest": context.setup_digest[:12],
            "train_count": len(context.splits["train"]),
            "validation_count": len(context.splits["val"]),
            "test_count": test_count,
            "calibration_count": len(context.splits["calibration"]),
            "clean_accuracy": estimate_rate(*self.pipeline.features.count_labeled_correct()),
        }


def reject_precomputed_attacks(specs: Sequence[AttackSpec]) -> None:
    """Raise `UsageError` if one of `specs` reads its images from a file."""
    if any(spec.attack.get_source_file() is not None for spec in specs):
        raise UsageError("precomputed adversarial images can only be tested on. Use cross_attack.")


def get_attack_fields(spec: AttackSpec) -> RowFields:
    """Return the fields that identify an attack."""
    return {
        "attack": spec.name,
        "attack_label": spec.label,
        "attack_version": spec.version,
        "attack_settings": spec.attack.get_config(),
        "attack_family": spec.attack.family,
        "norm": spec.attack.norm,
        "eps": spec.attack.eps,
    }


def get_error_fields(error: Exception) -> RowFields:
    """Return the fields of a row whose detector failed with `error`."""
    return {"status": "error", "reason": str(error)}


def compute_median(values: np.ndarray) -> float | None:
    """Return the median, or None if `values` is empty."""
    return float(np.median(values)) if len(values) else None
