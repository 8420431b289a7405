"""Units of work. Each leaves its result in the cache, so that repeating it costs nothing."""

import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rpd_plugin.cache.feature_cache import FeatureRequest
from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import DetectorError
from rpd_plugin.execution.pipeline import Pipeline
from rpd_plugin.execution.sharding import ProcessedShard, Shard
from rpd_plugin.execution.specs import AdaptiveAttackSpec, FitSpec, ImageSetSpec
from rpd_plugin.utils.precision import Precision

logger = logging.getLogger(__name__)

# The cost of a forward-backward pass, in float32 forward passes.
_FLOAT32_STEP_COST = 2.2
_LOW_PRECISION_STEP_COST = 0.8
# The size of one image's features, for a ViT-B.
_FEATURE_BYTES = {
    "embedding": 512 * 4,
    "logits": 1000 * 4,
    "auxiliary": 1000 * 4,
    "layer_stats": 12 * 2 * 768 * 4,
}
_PREDICTED_LABELS_NOTE = (
    "The victim's own predictions serve as labels for unlabeled images, so these have no clean "
    "accuracy, and an attack succeeds on one if it changes the prediction."
)


class TaskCost(NamedTuple):
    """An estimate, for progress and dry runs. A step is one image's forward-backward pass."""

    steps: float = 0
    step_precision: Precision = Precision.FLOAT32
    forward_passes: float = 0
    disk_bytes: float = 0

    @property
    def passes(self) -> float:
        """The number of encoder passes of either kind."""
        return self.steps + self.forward_passes

    @property
    def weight(self) -> float:
        """The time, in float32 forward passes."""
        is_float32 = self.step_precision is Precision.FLOAT32
        step_cost = _FLOAT32_STEP_COST if is_float32 else _LOW_PRECISION_STEP_COST
        return step_cost * self.steps + self.forward_passes


@dataclass(frozen=True)
class Task(ABC):
    """One run of a stage. Any method but `estimate_cost` may raise `CacheMissError`."""

    kind: ClassVar[str | None]  # the heading in a dry run, or None to leave it out

    pipeline: Pipeline

    @abstractmethod
    def describe(self) -> str:
        """Return the text that the progress bar shows."""

    @abstractmethod
    def list_shared_keys(self) -> list[CacheKey]:
        """Return the keys that identify the work, leaving out what other processes cannot use."""

    @abstractmethod
    def is_done(self) -> bool:
        """Return whether the result is stored, or its detector has failed."""

    @abstractmethod
    def estimate_cost(self) -> TaskCost:
        """Return the work that remains."""

    @abstractmethod
    def run(self) -> None:
        """Compute and store the result."""

    def list_input_shards(self) -> Sequence[Shard]:
        """Return the shards whose clean images `run` reads, so that they are decoded in advance."""
        return ()

    @contextmanager
    def _record_failure(self, fit: FitSpec) -> Iterator[None]:
        """Record a `DetectorError` of the block as the failure of `fit`, and suppress it."""
        try:
            yield
        except DetectorError as error:
            self.pipeline.fits.failures[fit] = error


type Plan = list[list[Task]]  # a task depends only on those of earlier lists


@dataclass(frozen=True)
class ShardTask(Task):
    """Attacks and verifies one shard, and encodes the views of it that `detectors` read."""

    kind = "attack and encode"

    image_set: ImageSetSpec
    shard: Shard
    detectors: tuple[DetectorSpec, ...]

    def describe(self) -> str:
        spec = self.image_set.attack
        return f"{spec.label if spec else 'encoding'}, {self.image_set.split} images"

    def list_shared_keys(self) -> list[CacheKey]:
        pipeline, spec = self.pipeline, self.image_set.attack
        if spec is None:
            clean_shard = ProcessedShard.from_clean(self.shard)
            return [pipeline.features.get_key(clean_shard, pipeline.context.models)]
        return [pipeline.attacks.get_key(self.shard, spec)] if spec.version else []

    def is_done(self) -> bool:
        return self._is_attacked() and not self.pipeline.features.list_missing(
            self.pipeline.attacks.load_shard(self.shard, self.image_set.attack), self.detectors
        )

    def estimate_cost(self) -> TaskCost:
        attacks, features, spec = (
            self.pipeline.attacks,
            self.pipeline.features,
            self.image_set.attack,
        )
        image_count = len(self.pipeline.context.select_rows(self.shard, spec))
        is_attacked = self._is_attacked()
        if is_attacked:
            requests = features.list_missing(attacks.load_shard(self.shard, spec), self.detectors)
        else:
            requests = features.list_requests(self.detectors)
        passes = image_count * _count_passes(requests)
        disk_bytes = image_count * sum(_FEATURE_BYTES[request.feature] for request in set(requests))
        if spec is None or is_attacked:
            return TaskCost(forward_passes=passes, disk_bytes=disk_bytes)
        return TaskCost(
            steps=attacks.imports.count_missing(self.shard, spec) * spec.attack.expected_passes,
            step_precision=attacks.create_runner(spec).precision,
            forward_passes=passes,
            disk_bytes=disk_bytes
            + attacks.estimate_pixel_bytes(self.shard) * image_count / len(self.shard),
        )

    def list_input_shards(self) -> Sequence[Shard]:
        return [self.shard] if self.image_set.attack is None or not self._is_attacked() else []

    def run(self) -> None:
        run_shard_tasks([self])

    def _is_attacked(self) -> bool:
        spec = self.image_set.attack
        return spec is None or self.pipeline.attacks.is_done(self.shard, spec)


def run_shard_tasks(tasks: Sequence[ShardTask]) -> None:
    """Run `tasks`, which have one attack and one image size, with batches that span shards."""
    pipeline, spec = tasks[0].pipeline, tasks[0].image_set.attack
    attacks, outputs = pipeline.attacks, {}
    if spec is not None:
        shards = [each.shard for each in tasks]
        shards = [each for each in shards if not attacks.is_done(each, spec, require_pixels=True)]
        if any(attacks.is_done(shard, spec) for shard in shards):
            logger.warning("Running %s again: a new view needs its pixels.", spec.label)
        outputs = attacks.run(shards, spec)
    for task in tasks:
        shard = (
            outputs[task.shard] if task.shard in outputs else attacks.load_shard(task.shard, spec)
        )
        pipeline.features.run(shard, task.detectors)


@dataclass(frozen=True)
class LabelCheckTask(Task):
    """Warns, before any attack, of test labels that are missing or cannot be right."""

    kind = None

    def describe(self) -> str:
        return "checking labels"

    def list_shared_keys(self) -> list[CacheKey]:
        return []

    def is_done(self) -> bool:
        return bool(self.pipeline.context.label_notes)

    def estimate_cost(self) -> TaskCost:
        return TaskCost()

    def run(self) -> None:
        context = self.pipeline.context
        correct_count, labeled_count = self.pipeline.features.count_labeled_correct()
        chance = 1 / len(context.dataset.classes)
        if labeled_count < len(context.splits["test"]) and context.classes is not None:
            context.label_notes.append(_PREDICTED_LABELS_NOTE)
        if labeled_count:
            accuracy = correct_count / labeled_count
            standard_error = math.sqrt(chance * (1 - chance) / labeled_count)
            if accuracy <= chance + min(0.1, 2 * standard_error):
                context.label_notes.append(
                    f"The victim's clean accuracy on {context.dataset_name} is {accuracy:.0%}, and "
                    f"chance is {chance:.0%}. Unless its weights are random, check the class "
                    "names, their order, and the victim's preprocessing."
                )
        for note in context.label_notes:
            logger.warning(note)


@dataclass(frozen=True)
class FitTask(Task):
    """Fits one detector."""

    kind = "fit"

    fit: FitSpec

    def describe(self) -> str:
        return f"fitting {self.fit.detector.label}"

    def list_shared_keys(self) -> list[CacheKey]:
        return [self.pipeline.fits.get_key(self.fit)] if self.fit.detector.version else []

    def is_done(self) -> bool:
        return self.pipeline.fits.is_done(self.fit)

    def estimate_cost(self) -> TaskCost:
        image_count = len(self.pipeline.context.splits["train"])
        return TaskCost(forward_passes=image_count / 20, disk_bytes=2**18)

    def run(self) -> None:
        with self._record_failure(self.fit):
            self.pipeline.fits.run(self.fit)


@dataclass(frozen=True)
class ScoreTask(Task):
    """Scores one image set with several detectors."""

    kind = "score"

    image_set: ImageSetSpec
    fits: tuple[FitSpec, ...]

    def describe(self) -> str:
        return "scoring"

    def list_shared_keys(self) -> list[CacheKey]:
        versioned_fits = [fit for fit in self.fits if fit.detector.version]
        return list(self.pipeline.scores.list_pending(versioned_fits, self.image_set))

    def is_done(self) -> bool:
        return not self.pipeline.scores.list_pending(self.fits, self.image_set)

    def estimate_cost(self) -> TaskCost:
        score_count = len(self.pipeline.context.splits[self.image_set.split]) * len(self.fits)
        return TaskCost(forward_passes=score_count / 500, disk_bytes=16 * score_count)

    def run(self) -> None:
        self.pipeline.scores.run(self.fits, self.image_set)


@dataclass(frozen=True)
class AdaptiveAttackTask(Task):
    """Runs one adaptive attack on one shard of test images."""

    kind = "adaptive attack"

    spec: AdaptiveAttackSpec
    shard: Shard

    def describe(self) -> str:
        return f"{self.spec.label} against {self.spec.fit.detector.label}"

    def list_shared_keys(self) -> list[CacheKey]:
        is_shared = self.pipeline.adaptive.get_store(self.spec) is self.pipeline.context.get_store()
        return [self._get_key()] if is_shared else []

    def is_done(self) -> bool:
        with self._record_failure(self.spec.fit):
            return self._get_key() in self.pipeline.adaptive.get_store(self.spec)
        return True

    def estimate_cost(self) -> TaskCost:
        pipeline, spec = self.pipeline, self.spec
        view_count = _count_passes(pipeline.features.list_requests([spec.fit.detector]))
        return TaskCost(
            steps=spec.attack.estimate_steps(spec.settings) * len(self.shard) * view_count,
            step_precision=pipeline.adaptive.get_precision(spec),
            disk_bytes=pipeline.attacks.estimate_pixel_bytes(self.shard),
        )

    def run(self) -> None:
        with self._record_failure(self.spec.fit):
            self.pipeline.adaptive.run(self.spec, self.shard)

    def _get_key(self) -> CacheKey:
        return self.pipeline.adaptive.get_key(self.spec, self.shard)


@dataclass(frozen=True)
class SanityTask(AdaptiveAttackTask):
    """Runs the sanity attacks that follow the ensemble `spec`. `shard` only sizes its cost."""

    def describe(self) -> str:
        return f"sanity attacks against {self.spec.fit.detector.label}"

    def run(self) -> None:
        with self._record_failure(self.spec.fit):
            self.pipeline.sanity.run(self.spec)

    def _get_key(self) -> CacheKey:
        return self.pipeline.sanity.get_key(self.spec)


def _count_passes(requests: Sequence[FeatureRequest]) -> int:
    """Return the encoder passes that `requests` take for one image."""
    return len({(request.chain, request.model) for request in requests})


def plan_scoring(
    pipeline: Pipeline,
    image_sets_by_fit: Mapping[FitSpec, Sequence[ImageSetSpec]],
    unscored_sets: Sequence[ImageSetSpec] = (),
) -> Plan:
    """Return four lists of tasks: encode the clean images, attack, fit and score.

    Args:
        pipeline: Runs the tasks.
        image_sets_by_fit: The image sets that each fit scores.
        unscored_sets: Further image sets to produce and encode for every detector.
    """
    detectors_by_set: dict[ImageSetSpec, dict[DetectorSpec, None]] = {}
    fits_by_set = defaultdict(list)
    for fit, scored_sets in image_sets_by_fit.items():
        for image_set in [*fit.list_training_sets(), *scored_sets, *unscored_sets]:
            detectors_by_set.setdefault(ImageSetSpec(image_set.split), {})
            detectors_by_set.setdefault(image_set, {})
        for image_set in [*fit.list_training_sets_with_views(), *scored_sets, *unscored_sets]:
            detectors_by_set[image_set][fit.detector] = None
        for image_set in dict.fromkeys(scored_sets):
            fits_by_set[image_set].append(fit)
    detectors_by_set.setdefault(ImageSetSpec("test"), {})  # for the clean accuracy
    shard_tasks = [
        ShardTask(pipeline, image_set, shard, tuple(detectors))
        for image_set, detectors in detectors_by_set.items()
        for shard in pipeline.context.list_shards(image_set)
    ]
    return [
        [task for task in shard_tasks if task.image_set.attack is None],
        [LabelCheckTask(pipeline), *(task for task in shard_tasks if task.image_set.attack)],
        [FitTask(pipeline, fit) for fit in image_sets_by_fit],
        [ScoreTask(pipeline, image_set, tuple(fits)) for image_set, fits in fits_by_set.items()],
    ]
