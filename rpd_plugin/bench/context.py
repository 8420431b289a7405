"""The models and synthetic inputs that the benchmarks share."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rpd_plugin.attacks.factory import make_attack
from rpd_plugin.attacks.runner import run_attack
from rpd_plugin.bench.open_clip_baseline import OpenClipBaseline
from rpd_plugin.bench.records import BenchmarkRow
from rpd_plugin.bench.timing import Workload, compare_workloads
from rpd_plugin.datasets.base import UNLABELED, Dataset, LabelledImages
from rpd_plugin.guard.fitting import fit
from rpd_plugin.guard.guard import Guard
from rpd_plugin.models.base import Backbone
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.image_tensors import images_to_array, quantize_images
from rpd_plugin.utils.precision import Precision, PrecisionPolicy

EPS = 8 / 255
_CLASSES = ("aircraft", "bird", "boat", "car", "cat", "dog", "flower", "horse", "house", "tree")


class BenchmarkContext:
    """One backbone at one image size. Temporary files go in `work_directory`.

    Attributes:
        policies: The precision policies to time. Unless it is the only one, `LOW` is left out
            if the backbone has no low precision.
    """

    def __init__(
        self,
        backbone: Backbone,
        image_size: int,
        repeat_count: int,
        policies: Sequence[PrecisionPolicy],
        work_directory: Path,
    ) -> None:
        self.backbone = backbone
        self.device = backbone.device
        self.batch_size = backbone.batch_size
        self.attack_batch_size = self.batch_size // (1 if self.device.type == "cuda" else 2)
        self.image_size = image_size
        self.repeat_count = repeat_count
        self.work_directory = work_directory
        self.classifier = ZeroShotClassifier(backbone, _CLASSES)
        self.baseline = OpenClipBaseline(self.classifier)
        self.policies = [
            policy
            for policy in dict.fromkeys(policies)
            if self.get_pgd_precision(policy) is not Precision.FLOAT32
            or policy is not PrecisionPolicy.LOW
        ] or [PrecisionPolicy.LOW]

    def get_pgd_precision(self, policy: PrecisionPolicy) -> Precision:
        """Return the precision in which `run_pgd` runs under `policy`."""
        requires_float32 = make_attack("pgd", {"eps": EPS}).requires_float32
        return self.backbone.select_precision(policy, requires_float32=requires_float32)

    def run_pgd(
        self, images: Tensor, labels: Tensor, step_count: int, policy: PrecisionPolicy
    ) -> None:
        """Run this package's PGD on `images`, including projection and verification."""
        run_attack(
            "pgd", self.classifier, images, labels, precision=policy, eps=EPS, steps=step_count
        )

    def warm_up_attacks(self) -> None:
        """Compile the encoders and capture their CUDA graphs, so that no timed run does."""
        is_cuda = self.device.type == "cuda"
        for image_count in (1, self.batch_size if is_cuda else 2):  # one image compiles separately
            images, labels = self.make_labeled_images(image_count)
            self.baseline.run_pgd(images, labels, EPS, 1)
            for policy in self.policies:
                self.run_pgd(images, labels, 4 if is_cuda else 1, policy)
                with torch.no_grad():
                    self.backbone.encode(images, precision=self.get_pgd_precision(policy))

    def measure_rows(
        self,
        description: str,
        baseline: Workload,
        candidates: Mapping[PrecisionPolicy, Workload],
        get_precision: Callable[[PrecisionPolicy], Precision] | None = None,
    ) -> list[BenchmarkRow]:
        """Time the workloads. `get_precision` labels a candidate; the default is that of PGD."""
        comparisons = compare_workloads(
            baseline, list(candidates.values()), self.device, self.repeat_count
        )
        return [
            BenchmarkRow(
                workload=description,
                backbone=self.backbone.name,
                image_size=self.image_size,
                precision_policy=policy,
                precision=(get_precision or self.get_pgd_precision)(policy),
                **dict(comparison),
            )
            for policy, comparison in zip(candidates, comparisons, strict=True)
        ]

    def make_images(self, image_count: int) -> Tensor:
        """Return smooth 8-bit noise of shape (N, 3, H, W). Speed does not depend on content."""
        noise = torch.rand(image_count, 3, 6, 6, generator=torch.Generator().manual_seed(0))
        images = F.interpolate(noise, (self.image_size, self.image_size), mode="bilinear")
        return quantize_images(images).to(self.device)

    @torch.no_grad()
    def make_labeled_images(self, image_count: int) -> tuple[Tensor, Tensor]:
        """Return synthetic images and the classifier's predictions for them."""
        images = self.make_images(image_count)
        labels = [self.classifier(batch).argmax(dim=1) for batch in images.split(self.batch_size)]
        return images, torch.cat(labels)

    def make_dataset(self, image_count: int) -> Dataset:
        """Return an unlabeled dataset of synthetic images."""
        images = images_to_array(self.make_images(image_count))
        return Dataset(_CLASSES, LabelledImages(images, np.full(image_count, UNLABELED)))

    @cached_property
    def guards(self) -> dict[PrecisionPolicy, Guard]:
        """A minimally trained RPD guard for each policy. Only `AUTO` and `EXACT` give float32."""
        guard = fit(
            "rpd",
            self.make_dataset(16),
            backbone=self.backbone.name,
            train_attacks=["pgd 10"],
            train=4,
            val=4,
            test=4,
            false_alarm_rate=0.5,
            device=self.device,
            cache_dir=self.work_directory / "cache",
        )
        guards = {}
        for policy in self.policies:
            precision = self.backbone.select_precision(policy, requires_float32=True)
            models = guard.models.with_precision(precision)
            guards[policy] = Guard(
                guard.spec,
                guard.detector,
                models,
                guard.victim,
                guard.classes,
                calibration=guard.calibration,
            )
        return guards
