"""Descriptions of work. They are small and hashable, and can be sent to another process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rpd_plugin import registry
from rpd_plugin.attacks.adaptive.base import AdaptiveAttack, SearchSettings
from rpd_plugin.attacks.adaptive.detector_aware import DetectorAwareAttack
from rpd_plugin.attacks.base import Attack
from rpd_plugin.datasets.splits import SplitSizes
from rpd_plugin.detectors.base import Detector
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.packs.archive import AttackPack
from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.precision import PrecisionPolicy
from rpd_plugin.utils.threat_model import ThreatModel


@dataclass(frozen=True)
class ExperimentSpec:
    """One dataset, backbone, victim, threat model and seed.

    Attributes:
        dataset: A name, a path or a `Dataset`.
        split_sizes: None pools the whole dataset and splits it as the paper did.
        allow_smaller_splits: Whether the splits of a small dataset may shrink in proportion.
        min_calibration_size: The size to which the calibration split may shrink.
        victim: A name or an `nn.Module`. None is the backbone's zero-shot classifier.
        source_files: Files of clean images that attacks use in place of the test split.
        low_precision_detectors: Whether detectors read the low-precision encoder, as a guard may.
        prompts: The whole prompts of each class, in place of `templates`.
    """

    dataset: Any = field(hash=False)
    backbone: str
    split_sizes: SplitSizes | None
    allow_smaller_splits: bool = False
    min_calibration_size: int = 0
    victim: Any = None
    threat_model: ThreatModel = ThreatModel.REALISTIC
    seed: int = 0
    task: str = "classification"
    gallery_size: int | None = None
    templates: tuple[str, ...] | None = None
    prompts: Mapping[str, Any] | None = field(default=None, hash=False)
    source_files: tuple[str, ...] = ()
    low_precision_detectors: bool = False


@dataclass(frozen=True)
class RuntimeConfig:
    """Where a run reads, writes and computes."""

    data_dir: Path
    cache_dir: Path
    device: str | None = None
    packs: tuple[AttackPack, ...] = ()


@dataclass(frozen=True)
class AttackSpec:
    """A configured attack or benign transform.

    Attributes:
        cache_digest: Covers the name, version and settings, and a plugin's source.
        image_limit: The number of images of a split to attack, or None for all.
    """

    name: str
    label: str
    attack: Attack = field(compare=False)
    cache_digest: str
    precision_policy: PrecisionPolicy
    image_limit: int | None = None

    @property
    def version(self) -> int | None:
        """The version that the attack's class declares, if any."""
        return registry.get_entry("attack", self.name).version

    @property
    def test_split(self) -> str:
        """The name of the split on which the attack is tested."""
        return self.attack.get_source_file() or "test"


@dataclass(frozen=True)
class ImageSetSpec:
    """The clean images of a split, or the verified outputs of `attack` on them."""

    split: str
    attack: AttackSpec | None = None

    @property
    def name(self) -> str:
        """The split and the method of `Split` that yields these images, as in "val.pairs"."""
        if self.attack is None:
            return f"{self.split}.clean"
        return f"{self.split}.{'harmless' if self.attack.attack.is_benign else 'pairs'}"


CALIBRATION_SET = ImageSetSpec("calibration")


@dataclass(frozen=True)
class FitSpec:
    """A detector with the attacks and benign transforms that it is trained on."""

    detector: DetectorSpec
    attacks: tuple[AttackSpec, ...]
    benign_transforms: tuple[AttackSpec, ...] = ()

    def list_training_sets(self) -> list[ImageSetSpec]:
        """Return the image sets that fitting can read, including the selection in a sweep."""
        if self.detector.cls.fit is Detector.fit and not self.detector.candidates:
            return []
        attacks = (None, *self.attacks, *self.benign_transforms)
        return [ImageSetSpec(split, attack) for split in ("train", "val") for attack in attacks]

    def list_training_sets_with_views(self) -> list[ImageSetSpec]:
        """Return the training sets of which the detector's `fit` reads the views."""
        names = self.detector.cls.fit_reads_views_of
        return [each for each in self.list_training_sets() if names is None or each.name in names]


@dataclass(frozen=True)
class AdaptiveAttackSpec:
    """An adaptive attack on one fitted detector.

    Attributes:
        name: The registry name of the adaptive attack, or of `base_attack`.
        threshold: None means the threshold for 5% FPR on the calibration split.
        base_attack: An ordinary attack to make detector-aware.
    """

    name: str
    fit: FitSpec
    settings: SearchSettings
    precision_policy: PrecisionPolicy
    threshold: float | None = None
    base_attack: AttackSpec | None = None

    @property
    def label(self) -> str:
        """The attack's name in tables."""
        return self.name if self.base_attack is None else self.base_attack.label

    @property
    def attack(self) -> AdaptiveAttack:
        """The attack to run."""
        if self.base_attack is None:
            return registry.get_entry("adaptive attack", self.name).cls()
        return DetectorAwareAttack(self.base_attack.attack)

    @property
    def cache_digest(self) -> str:
        """The digest of the attack's name, version and settings."""
        if self.base_attack is not None:
            return hash_values(self.attack.version, self.base_attack.cache_digest)
        settings = self.settings
        effort = (settings.budgets, settings.steps, settings.queries, settings.minimize_scores)
        return registry.get_entry("adaptive attack", self.name).compute_cache_digest(
            {"effort": effort}
        )
