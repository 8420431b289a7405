"""The benchmarks that time a whole protocol run against a script with the same attacks."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.cw import CarliniWagner
from rpd_plugin.bench.context import BenchmarkContext
from rpd_plugin.bench.records import BenchmarkRow
from rpd_plugin.bench.timing import Workload
from rpd_plugin.metrics.thresholds import get_min_calibration_size
from rpd_plugin.protocols.config import ComponentConfig
from rpd_plugin.protocols.config_loading import load_protocol_config
from rpd_plugin.protocols.resolution import resolve_attacks
from rpd_plugin.protocols.runner import run
from rpd_plugin.utils.precision import PrecisionPolicy

_SPLITS = ("train", "val", "test", "calibration")


class _ProtocolWorkloads:
    """One protocol on synthetic images. `settings` must give the size of every split."""

    def __init__(self, context: BenchmarkContext, protocol: str, **settings: Any) -> None:
        self._context = context
        self._protocol = protocol
        self._settings = settings | {"backbones": context.backbone.name}
        self._config = load_protocol_config(protocol, self._settings)
        self._split_sizes = [settings[split] for split in _SPLITS]
        self._dataset = context.make_dataset(sum(self._split_sizes))
        self._cache_directories: dict[PrecisionPolicy, Path] = {}

    def create_workload(self, function: Any, *arguments: Any) -> Workload:
        """Return the workload that calls `function(*arguments)` and covers all images."""
        return Workload(partial(function, *arguments), sum(self._split_sizes))

    def compare_with_baseline(self) -> list[BenchmarkRow]:
        """Return one row for each precision policy, of a run from an empty cache."""
        context = self._context
        context.warm_up_attacks()
        return context.measure_rows(
            f"{self._protocol} on {self._config.test:,} test images, from an empty cache",
            self.create_workload(self.run_baseline),
            {
                policy: self.create_workload(self.run_with_empty_cache, policy)
                for policy in context.policies
            },
        )

    def run_baseline(self) -> None:
        """Attack and embed each split with the baseline."""
        config = self._config
        images = self._context.make_images(sum(self._split_sizes))
        train_attacks = self._list_attacks(config.train_attacks)
        attack_lists = [train_attacks, train_attacks, self._list_attacks(config.attacks), []]
        for split_images, attacks in zip(
            images.split(self._split_sizes), attack_lists, strict=True
        ):
            self._context.baseline.attack_and_embed(split_images, attacks)

    def run_with_empty_cache(self, policy: PrecisionPolicy) -> None:
        """Run the protocol with a new cache directory."""
        self._cache_directories[policy] = Path(tempfile.mkdtemp(dir=self._context.work_directory))
        self.run_with_latest_cache(policy)

    def run_with_latest_cache(self, policy: PrecisionPolicy, detector: str | None = None) -> None:
        """Run the protocol, or only `detector`, with the latest cache directory of `policy`."""
        run(
            self._protocol,
            precision=policy,
            datasets=[self._dataset],
            detectors=detector,
            packs=[],
            device=self._context.device,
            cache_dir=self._cache_directories[policy],
            **self._settings,
        )

    def _list_attacks(self, attacks: Sequence[ComponentConfig]) -> list[tuple[Attack, int | None]]:
        """Return `attacks` and the benign transforms, each with its limit on the image count."""
        resolve = partial(resolve_attacks, config=self._config, dataset=self._dataset)
        specs = resolve(attacks) + resolve(self._config.harmless, benign=True)
        return [(_disable_early_stopping(spec.attack), spec.image_limit) for spec in specs]


def benchmark_cross_attack(context: BenchmarkContext) -> Iterator[BenchmarkRow]:
    """Compare an uncached `cross_attack` with a baseline script, then with adding one detector.

    The splits have the leaderboard's proportions, and the attacks have the paper's settings.
    """
    test_count = 128 if context.device.type == "cuda" else 4
    workloads = _ProtocolWorkloads(
        context,
        "cross_attack",
        attacks=["mifgsm", "flow", "cw"],
        size="leaderboard",
        train=4 * test_count,
        val=test_count,
        test=test_count,
        calibration=max(get_min_calibration_size(0.05), 2 * test_count),
    )
    yield from workloads.compare_with_baseline()
    policy = context.policies[-1]
    yield from context.measure_rows(
        "adding a one-pass detector, against the uncached run",
        workloads.create_workload(workloads.run_with_empty_cache, policy),
        {
            policy: workloads.create_workload(
                workloads.run_with_latest_cache, policy, "linear_probe"
            )
        },
    )


def benchmark_worst_case(context: BenchmarkContext) -> Iterator[BenchmarkRow]:
    """Compare an uncached `worst_case`, with all its attacks and detectors, with a baseline script.

    A GPU runs the leaderboard's settings on 1,000 test images, and a CPU the quick ones on 4.
    """
    settings: dict[str, Any]
    if context.device.type == "cuda":
        settings = {"size": "leaderboard", "train": 100, "val": 50, "test": 1000}
    else:
        settings = {"size": "quick", "train": 4, "val": 4, "test": 4}
    settings["calibration"] = max(get_min_calibration_size(0.05), settings["test"] // 2)
    # The backbone is its own surrogate, so that the benchmark needs no second model.
    settings["attacks"] = [
        attack.model_copy(update={"options": {"surrogate": context.backbone.name}})
        if attack.name == "transfer"
        else attack
        for attack in load_protocol_config("worst_case", {}).attacks
    ]
    yield from _ProtocolWorkloads(context, "worst_case", **settings).compare_with_baseline()


def _disable_early_stopping(attack: Attack) -> Attack:
    """Return `attack` as the paper runs it: `cw` takes every step."""
    return replace(attack, patience=0) if isinstance(attack, CarliniWagner) else attack
