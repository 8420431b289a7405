"""Runs an attack on a classifier and verifies its output."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.factory import make_attack
from rpd_plugin.attacks.gradient_cache import CleanGradientCache
from rpd_plugin.attacks.target import Target
from rpd_plugin.attacks.transfer import make_similarity_logits
from rpd_plugin.attacks.verification import VerificationResult, verify_attack
from rpd_plugin.errors import UsageError, parse_choice
from rpd_plugin.models.auxiliary import AuxiliaryModel
from rpd_plugin.models.model_set import compute_attack_logits, compute_logits
from rpd_plugin.models.victim_probing import probe_victim
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.batching import limit_batch_size, map_batches, split_evenly
from rpd_plugin.utils.devices import enforce_float32
from rpd_plugin.utils.image_tensors import compute_image_ids, validate_images
from rpd_plugin.utils.precision import Precision, PrecisionPolicy
from rpd_plugin.utils.seeding import PerImageGenerator, derive_seed
from rpd_plugin.utils.threat_model import ThreatModel

BATCHES_PER_POOL = 4  # a pool holds the images from which an attack refills its batch


@dataclass(frozen=True)
class AttackResult(VerificationResult):
    """The verified output of `run_attack`, with the settings, precision and any warnings."""

    attack: Attack
    precision: Precision
    warnings: list[str]
    target_labels: Tensor | None  # shape (N,), for a targeted attack


@dataclass(frozen=True)
class AttackRunner:
    """An attack on one model under one threat model.

    Attributes:
        name: The attack's registry name, which selects its random streams.
        attack: The attack or benign transform.
        source_model: The model that the attack queries: the victim, or a surrogate.
        threat_model: The representation of the images that the attack controls.
        precision_policy: Selects the precision of `source_model`.
        seed: Seeds the random stream of each image.
        class_count: The number of classes, from which targets are drawn.
        clean_gradients: Shared by the runners of one experiment, whose images have 8 bits.
        warnings: What the attack has reported about its own reliability so far.
    """

    projects_candidates: ClassVar[bool] = True

    name: str
    attack: Attack
    source_model: nn.Module
    threat_model: ThreatModel
    precision_policy: PrecisionPolicy
    seed: int
    class_count: int
    warnings: list[str] = field(default_factory=list)
    clean_gradients: CleanGradientCache | None = None

    @property
    def precision(self) -> Precision:
        """The precision in which the attack queries `source_model`."""
        if not self.attack.expected_passes or not isinstance(self.source_model, ZeroShotClassifier):
            return Precision.FLOAT32
        return self.source_model.backbone.select_precision(
            self.precision_policy, requires_float32=self.attack.requires_float32
        )

    def get_batch_size(self, image_size: tuple[int, int], device: torch.device) -> int:
        """Return the number of images of (height, width) `image_size` in one model pass."""
        if isinstance(self.source_model, ZeroShotClassifier):
            max_size = self.source_model.backbone.batch_size
        else:
            max_size = 128 if device.type == "cuda" else 25
        return self.attack.batch_size or limit_batch_size(max_size, image_size[0] * image_size[1])

    def get_pool_size(self, image_size: tuple[int, int], device: torch.device) -> int:
        """Return the maximum number of images for one call of `attack_and_verify`."""
        batch_size = self.get_batch_size(image_size, device)
        if not self.attack.schedules_batches:
            return batch_size
        pixel_limit = 2 * limit_batch_size(BATCHES_PER_POOL * batch_size, math.prod(image_size))
        return min(BATCHES_PER_POOL * batch_size, pixel_limit)

    def draw_target_labels(self, image_ids: Sequence[str], labels: Tensor) -> Tensor | None:
        """Return a uniformly drawn wrong class for each image, or None for an untargeted attack.

        A target depends only on the seed, the image and its label, so all attacks share it.
        """
        if not self.attack.targeted:
            return None
        offsets = [
            derive_seed(self.seed, "target", each) % (self.class_count - 1) for each in image_ids
        ]
        return (labels + 1 + labels.new_tensor(offsets)) % self.class_count

    def generate_candidates(
        self, image_ids: Sequence[str], clean_images: Tensor, labels: Tensor
    ) -> Tensor:
        """Return the attack's output for one batch, before projection. `image_ids` seed it."""
        images = clean_images.clone()  # the attack may write to its copy
        logits: Callable[[Tensor], Tensor]
        if isinstance(self.source_model, AuxiliaryModel) and not self.source_model.has_logits:
            logits = make_similarity_logits(self.source_model, images, labels, self.class_count)
        else:
            logits = partial(compute_attack_logits, self.source_model, precision=self.precision)
        noise = PerImageGenerator.from_ids(image_ids, self.seed, self.name, images.device)
        candidates = self.attack.perturb(
            Target(
                images,
                labels,
                logits,
                noise,
                self.threat_model,
                self.warnings.append,
                self.draw_target_labels(image_ids, labels),
                self.get_batch_size(_get_image_size(images), images.device),
                self._create_gradient_memoizer(image_ids, labels),
            )
        )
        if getattr(candidates, "shape", None) != images.shape:
            raise UsageError(
                f"{type(self.attack).__name__}.perturb must return a tensor of shape "
                f"{tuple(images.shape)}; got {getattr(candidates, 'shape', type(candidates))}."
            )
        return candidates

    @enforce_float32()
    def attack_and_verify(
        self,
        image_ids: Sequence[str],
        clean_images: Tensor,
        labels: Tensor,
        clean_predictions: Tensor,
        classify: Callable[[Tensor], Tensor],
    ) -> VerificationResult:
        """Attack and verify the images that `image_ids` seed; see `verify_attack` for the rest.

        `classify` is called once for each batch, in order.
        """
        batch_size = self.get_batch_size(_get_image_size(clean_images), clean_images.device)
        return verify_attack(
            self.attack,
            self.generate_candidates(image_ids, clean_images, labels),
            clean_images,
            labels,
            clean_predictions=clean_predictions,
            classify=lambda projected: torch.cat(
                [classify(projected[rows]) for rows in split_evenly(len(projected), batch_size)]
            ),
            threat_model=self.threat_model,
            target_labels=self.draw_target_labels(image_ids, labels),
            project=self.projects_candidates,
        )

    def _create_gradient_memoizer(
        self, image_ids: Sequence[str], labels: Tensor
    ) -> Callable[[Callable[[], Tensor]], Tensor]:
        """Return the `Target.memoize_gradient` of one batch."""
        if self.clean_gradients is None:
            return operator.call
        loss_key = id(self.source_model), self.precision, self.attack.targeted
        key = (loss_key, tuple(image_ids), tuple(labels.tolist()))
        return partial(self.clean_gradients.get_or_compute, key)


@torch.inference_mode(False)
@enforce_float32()
def run_attack(
    name: str,
    classifier: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    threat_model: str = "realistic",
    precision: str = "auto",
    seed: int = 0,
    **settings: Any,
) -> AttackResult:
    """Attack a classifier and verify the result in float32.

    Args:
        name: A registered attack.
        classifier: A module in evaluation mode that maps images to logits or probabilities.
        images: Shape (N, 3, H, W), in [0, 1], not normalized.
        labels: True classes, of shape (N,).
        threat_model: "realistic" or "published". Under "published", the images of a zero-shot
            classifier are first resized for its encoder.
        precision: "auto", "exact", "low", or on a GPU "bf16", "fp16" or "fp8".
        seed: Seeds the random stream of each image.
        **settings: The attack's settings, such as `eps`.

    Returns:
        The adversarial images with their success and distortion, on the device of `images`.

    Raises:
        UsageError: If a name or setting is unknown, or a tensor has the wrong shape or range, or
            `classifier` cannot be attacked.
    """
    policy = parse_choice("precision", precision, PrecisionPolicy)
    threat = parse_choice("threat model", threat_model, ThreatModel)
    attack = make_attack(name, settings, threat)
    if attack.get_surrogate_name("") is not None:
        raise UsageError(f"{name} needs the class names, so it runs only inside a protocol.")
    clean_images = validate_images(images).detach()
    image_ids = compute_image_ids(clean_images)
    input_device = clean_images.device
    device = next(chain(classifier.parameters(), classifier.buffers()), clean_images).device
    clean_images = clean_images.to(device).clamp(0, 1).contiguous()
    if threat is ThreatModel.PUBLISHED and isinstance(classifier, ZeroShotClassifier):
        clean_images = classifier.backbone.preprocess.resize(clean_images)
    victim, notes = probe_victim(classifier, clean_images)
    classify = partial(compute_logits, victim)
    runner = AttackRunner(name, attack, victim, threat, policy, seed, 0, list(notes))
    image_size = _get_image_size(clean_images)
    batch_size = runner.get_batch_size(image_size, device)
    with torch.no_grad():
        logits = torch.cat(
            map_batches(lambda rows: classify(clean_images[rows]), len(clean_images), batch_size)
        )
    labels, predictions = _validate_labels(labels, *logits.shape).to(device), logits.argmax(dim=1)
    runner = replace(runner, class_count=logits.shape[1])

    def attack_rows(rows: slice) -> dict[str, Tensor]:
        return vars(
            runner.attack_and_verify(
                image_ids[rows], clean_images[rows], labels[rows], predictions[rows], classify
            )
        )

    batches = map_batches(attack_rows, len(clean_images), runner.get_pool_size(image_size, device))
    fields = {
        key: torch.cat([each[key] for each in batches]).to(input_device) for key in batches[0]
    }
    return AttackResult(
        **fields,
        attack=runner.attack,
        precision=runner.precision,
        warnings=list(dict.fromkeys(runner.warnings)),
        target_labels=runner.draw_target_labels(image_ids, labels.to(input_device)),
    )


def _get_image_size(images: Tensor) -> tuple[int, int]:
    return images.shape[2], images.shape[3]


def _validate_labels(labels: Any, image_count: int, class_count: int) -> Tensor:
    """Return a copy of `labels` as int64, or raise `UsageError` for a wrong shape or range."""
    labels = labels if isinstance(labels, Tensor) else torch.as_tensor(labels, device="cpu")
    if labels.shape != (image_count,) or labels.is_floating_point():
        raise UsageError(
            f"labels must be an integer tensor of shape ({image_count},); got dtype "
            f"{labels.dtype} and shape {tuple(labels.shape)}."
        )
    if labels.min() < 0 or labels.max() >= class_count:
        raise UsageError(
            f"labels must lie in 0 to {class_count - 1}, the classifier's classes; got "
            f"{labels.min()} to {labels.max()}."
        )
    return labels.long().clone()
