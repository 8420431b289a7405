"""Resolves a configuration to specs. Mistakes in it surface here, before any long work."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rpd_plugin import registry
from rpd_plugin.attacks.factory import make_attack
from rpd_plugin.datasets.base import NO_CLASSES, Dataset
from rpd_plugin.datasets.class_names import read_classes
from rpd_plugin.datasets.loading import load_dataset
from rpd_plugin.datasets.splits import SplitSizes
from rpd_plugin.detectors.error_handling import wrap_detector_errors
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import DetectorError, UsageError
from rpd_plugin.execution.specs import AttackSpec, ExperimentSpec, FitSpec
from rpd_plugin.metrics.thresholds import get_min_calibration_size
from rpd_plugin.protocols.config import ComponentConfig, ProtocolConfig

# With 39 or 199 calibration images, the expected FPR is exactly 5%.
_DEFAULT_SPLIT_SIZES = {
    "quick": SplitSizes(75, 25, 25, 39),
    "leaderboard": SplitSizes(400, 100, 100, 199),
}


@dataclass(frozen=True)
class ResolvedComponents:
    """Detector, attack and benign-transform specs resolved for one dataset."""

    detectors: tuple[DetectorSpec, ...]
    attacks: tuple[AttackSpec, ...]
    train_attacks: tuple[AttackSpec, ...]
    benign_transforms: tuple[AttackSpec, ...]

    def make_fit_spec(self, detector: DetectorSpec) -> FitSpec:
        """Return the fit of `detector` on all training attacks and benign transforms."""
        return FitSpec(detector, self.train_attacks, self.benign_transforms)


def resolve_detectors(components: Sequence[ComponentConfig]) -> tuple[DetectorSpec, ...]:
    """Return the spec of each detector, after calling its `validate`.

    Raises:
        UsageError: For invalid options. A bug in one of several detectors fails only its rows.
    """
    specs = tuple(
        DetectorSpec.from_sweep(each.name, each.options, each.sweep, each.display_name)
        if each.sweep
        else DetectorSpec.from_options(each.name, each.options, each.display_name)
        for each in components
    )
    for spec in (candidate for each in specs for candidate in each.list_candidates()):
        try:
            with wrap_detector_errors(spec.label):
                spec.cls(**spec.options).validate()
        except DetectorError as error:
            if isinstance(error.__cause__, UsageError) or len(specs) == 1:
                raise
    return specs


def resolve_attacks(
    components: Sequence[ComponentConfig],
    config: ProtocolConfig,
    dataset: Dataset,
    *,
    benign: bool = False,
) -> tuple[AttackSpec, ...]:
    """Return the spec of each attack, or with `benign` of each benign transform."""
    specs = []
    for component in components:
        name, is_quick = component.name, config.size == "quick"
        attack = make_attack(
            name,
            component.options,
            config.threat_model,
            defaults=dataset.attack_defaults,
            shared_eps=config.eps,
            quick=is_quick,
        )
        if component.sweep:
            raise UsageError(f"`sweep` applies to detectors only; got one for {name}.")
        if attack.is_benign and not benign:
            raise UsageError(f"{name} is a benign transform. List it under `harmless`.")
        if benign and not attack.is_benign:
            raise UsageError(f"{name} is an attack. List it under `attacks`.")
        digest = registry.get_entry("attack", name).compute_cache_digest(attack.get_config())
        specs.append(
            AttackSpec(
                name, component.display_name, attack, digest, config.precision, component.limit
            )
        )
    return tuple(specs)


def resolve_dataset(source: str | Dataset, config: ProtocolConfig, data_dir: Path) -> Dataset:
    """Load `source` with the class names of `config`. Prompts are matched to classes by name."""
    if config.task == "retrieval":
        return load_dataset(source, data_dir, NO_CLASSES)
    classes = None if config.classes is None else read_classes(config.classes)
    if isinstance(classes, dict):
        with suppress(UsageError):  # the dataset may have no names of its own
            dataset = load_dataset(source, data_dir, None, config.victim)
            if set(dataset.classes) == set(classes):
                return dataset
    return load_dataset(source, data_dir, list(classes) if classes else None, config.victim)


def resolve_experiments(
    config: ProtocolConfig,
    source: str | Dataset,
    components: ResolvedComponents,
    target_fpr: float | None,
    default_sizes: SplitSizes | None = None,
) -> list[ExperimentSpec]:
    """Return an experiment on the dataset `source` for each backbone and seed.

    Args:
        config: The protocol's settings.
        source: The dataset.
        components: The specs for that dataset.
        target_fpr: The false positive rate that the calibration split must support, if any.
        default_sizes: Replaces the split sizes of `config.size`.

    Raises:
        UsageError: If `config.calibration` is too small for `target_fpr`.
    """
    min_calibration_size = 0
    if target_fpr is not None:
        required_size = get_min_calibration_size(target_fpr)
        min_calibration_size = config.calibration or required_size
        if min_calibration_size < required_size:
            raise UsageError(
                f"calibration must be at least {required_size} for a false positive rate of "
                f"{target_fpr:g}; got {config.calibration}."
            )
    split_sizes = None
    if defaults := default_sizes or _DEFAULT_SPLIT_SIZES.get(config.size):
        split_sizes = SplitSizes(
            train=config.train or defaults.train,
            val=config.val or defaults.val,
            test=config.test or defaults.test,
            calibration=0 if target_fpr is None else config.calibration or defaults.calibration,
        )
    source_files = filter(None, (spec.attack.get_source_file() for spec in components.attacks))
    classes = None if config.classes is None else read_classes(config.classes)
    unique_source_files = tuple(dict.fromkeys(source_files))
    return [
        ExperimentSpec(
            dataset=source,
            backbone=backbone,
            split_sizes=split_sizes,
            allow_smaller_splits=not config.has_explicit_split_sizes,
            min_calibration_size=min_calibration_size,
            victim=config.victim,
            threat_model=config.threat_model,
            seed=seed,
            source_files=unique_source_files,
            task=config.task,
            gallery_size=config.gallery,
            templates=tuple(config.templates) or None,
            prompts=classes if isinstance(classes, dict) else None,
        )
        for backbone in config.backbones
        for seed in config.seeds
    ]
