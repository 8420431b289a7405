"""A registered detector with its options."""

import inspect
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from operator import attrgetter
from typing import Any

from torch import nn

from rpd_plugin import registry
from rpd_plugin.detectors.base import Detector
from rpd_plugin.detectors.error_handling import wrap_detector_errors
from rpd_plugin.detectors.serialization import find_module_class
from rpd_plugin.errors import UsageError
from rpd_plugin.models.base import Backbone
from rpd_plugin.utils.hashing import find_named_paths, hash_values
from rpd_plugin.utils.options import parse_options
from rpd_plugin.utils.plugin_importer import get_importer
from rpd_plugin.utils.seeding import seed_global_generators

_MAX_SWEEP_CANDIDATES = 1000


@dataclass(frozen=True)
class DetectorSpec:
    """A registered detector with its options, and its `label` in tables and messages."""

    name: str
    label: str
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    identity: str = ""  # stored in results: name, version and the non-default options
    cache_digest: str = ""  # in cache keys: the identity, and a plugin's source
    candidates: tuple[DetectorSpec, ...] = ()  # of a sweep: one spec for each combination

    @classmethod
    def from_options(
        cls, name: str, options: dict[str, Any], label: str | None = None
    ) -> DetectorSpec:
        """Return the spec of the detector `name`, with `options` parsed against its constructor.

        Raises:
            UsageError: The name or an option is unknown, or a float option is not a number.
        """
        entry = registry.get_entry("detector", name)
        parameters = inspect.signature(entry.cls).parameters
        accepts_any = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        defaults = {key: parameter.default for key, parameter in parameters.items()}
        parsed_options = parse_options(name, options, defaults, accepts_any, strict=False)
        config = {
            key: value
            for key, value in parsed_options.items()
            if key not in parameters or repr(value) != repr(parameters[key].default)
        }
        if entry.source_digest is not None:  # a plugin's default may name a file too
            for key, parameter in parameters.items():
                if find_named_paths(parameter.default, entry.option_directories):
                    config[key] = parsed_options.get(key, parameter.default)
        identity = entry.compute_identity(config)
        cache_digest = entry.compute_cache_digest(config)
        return cls(name, label or name, parsed_options, identity, cache_digest)

    @classmethod
    def from_sweep(
        cls, name: str, options: dict[str, Any], sweep: dict[str, list[Any]], label: str
    ) -> DetectorSpec:
        """Return a spec with a candidate for each combination of the values in `sweep`.

        Raises:
            UsageError: As `from_options`, or if there are too many combinations.
        """
        if (count := math.prod(map(len, sweep.values()))) > _MAX_SWEEP_CANDIDATES:
            raise UsageError(
                f"the sweep of {label} must have at most {_MAX_SWEEP_CANDIDATES} combinations; "
                f"got {count:,}."
            )
        if fixed := options.keys() & sweep.keys():
            raise UsageError(f"{label} both sets and sweeps {', '.join(sorted(fixed))}. Keep one.")
        candidates = tuple(
            cls.from_options(name, options | dict(zip(sweep, values, strict=True)), label)
            for values in product(*sweep.values())
        )
        return replace(
            candidates[0],
            identity=hash_values([candidate.identity for candidate in candidates]),
            cache_digest=hash_values([candidate.cache_digest for candidate in candidates]),
            candidates=candidates,
        )

    @property
    def version(self) -> int | None:
        """The version that the detector's class declares, if any."""
        return registry.get_entry("detector", self.name).version

    @property
    def cls(self) -> type[Detector]:
        """The registered class."""
        return registry.get_entry("detector", self.name).cls

    def list_candidates(self) -> list[DetectorSpec]:
        """Return the specs to fit: the candidates of a sweep, or else this one."""
        return list(self.candidates) or [self]

    def find_module_class(self, module_name: str, class_name: str) -> type[nn.Module]:
        """Return a class that a stored state names, preferring the detector's own plugin."""
        entry = registry.get_entry("detector", self.name)
        importer = get_importer(entry.cls)
        if importer and entry.source and module_name in entry.source.module_names:
            with suppress(AttributeError):
                return attrgetter(class_name)(importer.import_module(module_name))
        return find_module_class(module_name, class_name)

    def build(self, backbone: Backbone, seed: int = 0) -> Detector:
        """Return an unfitted detector, constructed with seeded generators on `backbone.device`."""
        with (
            wrap_detector_errors(self.label),
            seed_global_generators(seed, backbone.device),
            backbone.device,
        ):
            detector = self.cls(**self.options)
        # `setattr` would register the backbone as a submodule of a detector that is an nn.Module.
        vars(detector).update(_initial_attributes=dict(vars(detector)), backbone=backbone)
        return detector
