"""A run, described so that any process can carry it out."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rpd_plugin import registry
from rpd_plugin.cache.store import get_default_cache_directory
from rpd_plugin.datasets.loading import get_default_data_directory, get_default_dataset_name
from rpd_plugin.errors import UsageError
from rpd_plugin.execution.context import ExperimentContext
from rpd_plugin.execution.executor import execute_plans
from rpd_plugin.execution.pipeline import Pipeline
from rpd_plugin.execution.progress import ProgressCallback
from rpd_plugin.execution.specs import RuntimeConfig
from rpd_plugin.execution.tasks import Plan
from rpd_plugin.models.base import Backbone
from rpd_plugin.packs.archive import AttackPack, read_pack
from rpd_plugin.protocols.base import EvaluationProtocol
from rpd_plugin.protocols.config import ComponentConfig, ProtocolConfig, list_bundled_protocols
from rpd_plugin.protocols.config_loading import load_protocol_config
from rpd_plugin.protocols.leaderboard_defaults import find_committed_counts, list_committed_packs
from rpd_plugin.protocols.local_objects import name_local_objects
from rpd_plugin.protocols.pack_export import serialize_pack, validate_export
from rpd_plugin.protocols.pack_usage import PlannedAttack, list_planned_attacks, prepare_imports
from rpd_plugin.protocols.provenance import create_provenance
from rpd_plugin.protocols.resolution import resolve_dataset, resolve_detectors, resolve_experiments
from rpd_plugin.results.io import Results
from rpd_plugin.utils.atomic_io import write_with_backup
from rpd_plugin.utils.devices import enforce_float32, resolve_device

logger = logging.getLogger(__name__)


class RunOutput(NamedTuple):
    """A run's result and its attack pack. The caller writes both, as a worker may be killed."""

    results: Results
    pack_content: bytes | None


@dataclass(frozen=True)
class RunRequest:
    """Everything that a process needs for a run. Workers receive it.

    Attributes:
        local_objects: The caller's detector classes and backbones, which `config` names and no
            other process has.
        export_pack_file: Where to write the run's attack pack.
    """

    config: ProtocolConfig
    runtime: RuntimeConfig
    plugins: tuple[Path, ...] = ()
    export_directory: Path | None = None
    local_objects: tuple[Any, ...] = ()
    export_pack_file: Path | None = None

    @property
    def protocol_class(self) -> type[EvaluationProtocol]:
        """The class of the protocol's kind."""
        return registry.get_entry("protocol", self.config.kind).cls

    @torch.inference_mode(False)
    @enforce_float32()
    def execute(self, report_progress: ProgressCallback, device: str | None = None) -> RunOutput:
        """Run all pending tasks in this process, on `device` if one is given."""
        start_time = time.monotonic()
        runtime = replace(self.runtime, device=device or self.runtime.device)
        protocols = replace(self, runtime=runtime).create_protocols()
        plans = [protocol.plan_tasks() for protocol in protocols]
        attacks = self.prepare_packs(plans)
        counters = set().union(*(protocol.pipeline.list_pass_counters() for protocol in protocols))
        passes_before = sum(counter.passes for counter in counters)
        output = execute_plans(
            plans,
            report_progress,
            lambda: RunOutput(self._load_results(protocols), self.serialize_pack(attacks)),
        )
        output.results.provenance = create_provenance(
            self.config,
            [protocol.context for protocol in protocols],
            attacks,
            passes=sum(counter.passes for counter in counters) - passes_before,
            seconds=time.monotonic() - start_time,
        )
        return output

    def prepare_packs(self, plans: Sequence[Plan]) -> list[PlannedAttack]:
        """Return the attacks of `plans`, after validating the packs to import and to export."""
        attacks = list_planned_attacks(plans)
        if self.runtime.packs:
            prepare_imports(self.runtime.packs, attacks)
        if self.export_pack_file is not None:
            validate_export(self.export_pack_file, attacks)
        return attacks

    def serialize_pack(self, attacks: Sequence[PlannedAttack]) -> bytes | None:
        """Return the attack pack of the finished `attacks`, if one is to be exported."""
        return None if self.export_pack_file is None else serialize_pack(attacks)

    def save_pack(self, content: bytes | None) -> None:
        """Write the result of `serialize_pack`, keeping an existing file as `STEM.old-N.EXT`."""
        if self.export_pack_file is not None and content is not None:
            file = write_with_backup(self.export_pack_file, content)
            logger.info("Saved the attack pack to %s", file)

    def create_protocols(self) -> list[EvaluationProtocol]:
        """Return a protocol for each experiment, with all datasets and models loaded.

        So a mistake in the last experiment is reported before the first one runs.
        """
        _load_plugins(self.plugins)
        config, detectors, protocols = self.config, resolve_detectors(self.config.detectors), []
        resolve_device(self.runtime.device)
        for source in config.datasets:
            dataset = resolve_dataset(source, config, self.runtime.data_dir)
            components = self.protocol_class.resolve_components(config, detectors, dataset)
            for spec in resolve_experiments(
                config, source, components, self.protocol_class.target_fpr
            ):
                pipeline = Pipeline(ExperimentContext(spec, self.runtime, dataset), detectors)
                for attack in components.attacks + components.train_attacks:
                    if not pipeline.attacks.imports.get_attempts(attack):
                        pipeline.attacks.get_surrogate(attack)
                protocols.append(self.protocol_class(config, components, pipeline))
        return protocols

    def validate_components(self) -> None:
        """Download the datasets and resolve all components, without loading a model."""
        detectors = resolve_detectors(self.config.detectors)
        for source in self.config.datasets:
            dataset = resolve_dataset(source, self.config, self.runtime.data_dir)
            self.protocol_class.resolve_components(self.config, detectors, dataset)

    def _load_results(self, protocols: Sequence[EvaluationProtocol]) -> Results:
        results = Results()
        for protocol in protocols:
            results.rows += protocol.load_rows(results)
            if self.config.example and results.example is None:
                results.example = protocol.load_example()
            if self.export_directory is not None:
                protocol.export_images(self.export_directory)
        return results


def make_request(
    protocol: str | Path,
    overrides: Mapping[str, Any],
    *,
    plugins: Sequence[str | Path] | str | Path = (),
    data_dir: str | Path | None = None,
    cache_dir: str | Path | None = None,
    device: str | torch.device | None = None,
    export: str | Path | None = None,
    packs: Sequence[str | Path] | str | Path | None = None,
    export_pack: str | Path | None = None,
) -> RunRequest:
    """Return the request for `protocol` with the settings `overrides`. See `run` for the rest."""
    plugin_files = [plugins] if isinstance(plugins, str | Path) else list(plugins or ())
    plugin_detector_names = _load_plugins(plugin_files)
    overrides, local_objects = name_local_objects(overrides, device)
    config = load_protocol_config(protocol, overrides)
    protocol_class = registry.get_entry("protocol", config.kind).cls
    if export is not None and not (
        protocol_class.supports_export and config.threat_model.is_quantized
    ):
        raise UsageError("only adaptive_attack, in the realistic threat model, exports images.")
    if export_pack is not None:
        _require_pack_support(config, "--export-pack")
    backbone_devices = (each.device for each in local_objects if isinstance(each, Backbone))
    device = device or next(backbone_devices, None)
    runtime = RuntimeConfig(
        data_dir=Path(data_dir or get_default_data_directory()).expanduser().absolute(),
        cache_dir=Path(cache_dir or get_default_cache_directory()).expanduser().absolute(),
        device=None if device is None else str(device),
        packs=_read_packs(packs, config),
    )
    # A plugin's detectors join the protocol's own, unless the caller has selected detectors.
    added_names = plugin_detector_names if overrides.get("detectors") is None else []
    listed_names = {detector.name for detector in config.detectors}
    detectors = config.detectors + [
        ComponentConfig(name=name)
        for name in (*added_names, *protocol_class.control_detectors)
        if name not in listed_names
    ]
    datasets = _select_datasets(config, runtime.data_dir)
    config = config.model_copy(update={"detectors": detectors, "datasets": datasets})
    is_bundled = str(protocol) in list_bundled_protocols()
    if config.size == "leaderboard" and is_bundled and protocol_class.supports_packs:
        counts = find_committed_counts(config)
        config = config.model_copy(
            update={key: count for key, count in counts.items() if overrides.get(key) is None}
        )
    return RunRequest(
        config=config,
        runtime=runtime,
        plugins=tuple(Path(file).absolute() for file in plugin_files),
        export_directory=None if export is None else Path(export),
        local_objects=local_objects,
        export_pack_file=None if export_pack is None else Path(export_pack).expanduser().absolute(),
    )


def _read_packs(
    files: Sequence[str | Path] | str | Path | None, config: ProtocolConfig
) -> tuple[AttackPack, ...]:
    """Return the packs in `files`, or for None the committed ones at the leaderboard size."""
    if files is None:
        if config.size != "leaderboard" or _explain_unsupported_packs(config):
            return ()
        return tuple(read_pack(file, is_required=False) for file in list_committed_packs())
    paths = [files] if isinstance(files, str | Path) else files
    if not isinstance(paths, Sequence) or not all(isinstance(each, str | Path) for each in paths):
        raise UsageError(f"packs must be a list of files, or [] for none; got {files!r}.")
    if paths:
        _require_pack_support(config, "--pack")
    return tuple(read_pack(Path(path).expanduser()) for path in dict.fromkeys(paths))


def _explain_unsupported_packs(config: ProtocolConfig) -> str | None:
    """Return why a run of `config` can neither import nor export a pack, or None if it can."""
    if not config.threat_model.is_quantized:
        return f"attack packs hold 8-bit images; got the {config.threat_model} threat model"
    if not registry.get_entry("protocol", config.kind).cls.supports_packs:
        return f"{config.kind} measures this machine's attacks"
    return None


def _require_pack_support(config: ProtocolConfig, option: str) -> None:
    if reason := _explain_unsupported_packs(config):
        raise UsageError(f"{reason}. Drop {option}.")


def _load_plugins(files: Sequence[str | Path]) -> list[str]:
    """Load the plugin `files`, and return the names of their detectors."""
    entries = [entry for file in files for entry in registry.load_plugin(file)]
    return [entry.name for entry in entries if entry.kind == "detector"]


def _select_datasets(config: ProtocolConfig, data_dir: Path) -> list[Any]:
    """Return the configured datasets, or else a default that needs no download."""
    if config.datasets:
        return [str(each) if isinstance(each, Path | int) else each for each in config.datasets]
    name = get_default_dataset_name(data_dir)
    summary = registry.get_entry("dataset", name).summary
    logger.info("No dataset was named, so this uses %s. %s", name, summary)
    return [name]
