"""The baseline implementation: unmodified open_clip, called as a competent script would call it."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import open_clip
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.target import Target
from rpd_plugin.errors import UsageError
from rpd_plugin.models.open_clip.backbone import OpenClipBackbone
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.rpd.detector import VIEWS
from rpd_plugin.utils.image_tensors import compute_image_ids
from rpd_plugin.utils.seeding import PerImageGenerator


class OpenClipBaseline:
    """Runs the open_clip model of `classifier` with frozen weights, batching and GPU autocast.

    All `images` have shape (N, 3, H, W) and values in [0, 1].
    """

    def __init__(self, classifier: ZeroShotClassifier) -> None:
        backbone = classifier.backbone
        if not isinstance(backbone, OpenClipBackbone):
            raise UsageError(f"--backbone must be an open_clip model; got {backbone.name}.")
        self._clip = backbone.clip
        self._device = backbone.device
        self._batch_size = backbone.batch_size
        self._input_size = backbone.preprocess.size
        self._mean = torch.tensor(backbone.preprocess.mean, device=self._device)[:, None, None]
        self._std = torch.tensor(backbone.preprocess.std, device=self._device)[:, None, None]
        self._class_embeddings = classifier.class_embeddings
        self._generator = torch.Generator(self._device).manual_seed(0)

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the zero-shot logits of `images`, of shape (N, classes)."""
        return self._embed_images(images) @ self._class_embeddings.T

    def run_pgd(self, images: Tensor, labels: Tensor, eps: float, step_count: int) -> Tensor:
        """Run L∞ PGD, and return a mask of shape (N,) that is true where it caused an error."""
        adversarial = self.take_pgd_steps(images, labels, eps, step_count)
        with torch.no_grad():
            return self.compute_logits(adversarial).argmax(dim=1) != labels

    def take_pgd_steps(self, images: Tensor, labels: Tensor, eps: float, step_count: int) -> Tensor:
        """Return the last iterate of L∞ PGD from a random start."""
        noise = torch.empty_like(images).uniform_(-eps, eps, generator=self._generator)
        adversarial = (images + noise).clamp(0, 1)
        for _ in range(step_count):
            loss = F.cross_entropy(self.compute_logits(adversarial.requires_grad_()), labels)
            (gradient,) = torch.autograd.grad(loss, adversarial)
            adversarial = adversarial.detach() + eps / 4 * gradient.sign()
            adversarial = adversarial.clamp(images - eps, images + eps).clamp(0, 1)
        return adversarial

    @torch.no_grad()
    def embed_rpd_views(self, images: Tensor) -> list[Tensor]:
        """Return the four embeddings that RPD reads: those of `images` and of its three views."""
        resized = self._resize_images(images)
        return [self._embed_images(resized), *(self._embed_images(view(resized)) for view in VIEWS)]

    def attack_and_embed(
        self, images: Tensor, attacks: Sequence[tuple[Attack, int | None]]
    ) -> None:
        """Do a protocol's encoder work, running each attack on at most its limit of `images`.

        Omitting fitting, scoring and the views of other detectors than RPD favors the baseline.
        """
        embeddings = [self.embed_rpd_views(batch)[0] for batch in images.split(self._batch_size)]
        all_labels = (torch.cat(embeddings) @ self._class_embeddings.T).argmax(dim=1)
        for attack, limit in attacks:
            batches = (each[:limit].split(self._batch_size) for each in (images, all_labels))
            for batch, labels in zip(*batches, strict=True):
                generator = PerImageGenerator.from_ids(
                    compute_image_ids(batch), 0, "", batch.device
                )
                target = Target(batch, labels, self.compute_logits, generator)
                self.embed_rpd_views(attack.perturb(target))

    @torch.no_grad()
    def embed_files(self, files: Sequence[Path]) -> None:
        """Do a scan's encoder work: decode `files` in batches and embed their RPD views."""
        transform = open_clip.image_transform(
            self._input_size, is_train=False, mean=(0, 0, 0), std=(1, 1, 1)
        )
        for batch_files in batched(files, self._batch_size, strict=False):
            images = torch.stack([transform(Image.open(file)) for file in batch_files])
            self.embed_rpd_views(images.to(self._device))[0].cpu()

    def _resize_images(self, images: Tensor) -> Tensor:
        """Return `images` at the encoder's input size."""
        if images.shape[2:] == self._input_size:
            return images
        return F.interpolate(images, self._input_size, mode="bicubic", antialias=True).clamp(0, 1)

    def _embed_images(self, images: Tensor) -> Tensor:
        """Return the unit-length embeddings of `images`, of shape (N, D)."""
        normalized = (self._resize_images(images) - self._mean) / self._std
        with torch.autocast(self._device.type, enabled=self._device.type == "cuda"):
            return F.normalize(self._clip.encode_image(normalized).float(), dim=1)
