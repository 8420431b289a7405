"""A detector that combines consistency across two views with high-frequency pixel statistics."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rpd_plugin import Batch, Detector, Split, UsageError, register
from rpd_plugin.transforms import Flip, Pad, Resize

from ._shrunk_covariance import ShrunkCovariance
from ._texture_network import TextureNetwork, train_texture_network

SHRINKAGE = 0.3
SIGNAL_EXPLANATIONS = {
    "label": "the label is unstable in a second view",
    "drift": "the embedding has an atypical drift in a second view",
    "texture": "the pixels have the high-frequency statistics of a perturbation",
}


@register("view_and_texture")
class ViewAndTextureDetector(Detector):
    """Label and embedding consistency in a second view, plus pixel texture; two passes.

    score = Σᵢ softplus((sᵢ − μᵢ) / σᵢ), over the signals sᵢ, with μ and σ from benign validation
    images. The softplus keeps a low signal from canceling a high one. The second view is flipped
    and padded. The signals have no weights, which would overfit the training attacks.

    Source: this package, docs/view-and-texture.md.

    Args:
        signals: One or more of "label", "drift" and "texture".
        steps: The number of training steps of the texture network.
    """

    version = 1
    fit_reads_views_of = ("train.clean", "train.harmless", "val.clean", "val.harmless")
    module_factories: ClassVar = {
        "drift_covariance": ShrunkCovariance.from_state_dict,
        "texture_network": TextureNetwork.from_state_dict,
    }

    def __init__(
        self, signals: Sequence[str] = tuple(SIGNAL_EXPLANATIONS), steps: int = 1000
    ) -> None:
        self.signals = [signals] if isinstance(signals, str) else list(signals)
        self.steps = steps

    @property
    def requires_attacks(self) -> bool:  # type: ignore[override]
        """Only the texture network trains on attacks."""
        return "texture" in self.signals

    def validate(self) -> None:
        if not self.signals or not set(self.signals) <= set(SIGNAL_EXPLANATIONS):
            raise UsageError(
                f"signals must be one or more of {', '.join(SIGNAL_EXPLANATIONS)}; "
                f"got {self.signals}."
            )
        if not isinstance(self.steps, int) or self.steps < 10:
            raise UsageError(f"steps must be an integer of at least 10; got {self.steps!r}.")

    def views(self, batch: Batch) -> Sequence[Batch]:
        return [] if self.signals == ["texture"] else batch.view(Flip()).resized.views([Pad(32)])

    def fit(self, train: Split, val: Split) -> None:
        if "drift" in self.signals:
            drifts = train.innocent(self._compute_drift)
            self.mean_drift = drifts.mean(dim=0)
            self.drift_covariance = ShrunkCovariance.fit(drifts - self.mean_drift)
        if "texture" in self.signals:
            self.texture_network = train_texture_network(train, self.steps)
        std, mean = torch.std_mean(val.innocent(self.compute_signals), dim=0, correction=0)
        self.signal_mean = mean
        self.signal_std = std.clamp_min(1e-6)

    def score(self, batch: Batch) -> Tensor:
        return F.softplus(self._compute_z_scores(batch)).sum(dim=1)

    def explain(self, batch: Batch) -> list[str]:
        """Return, for each image, a description of the signal with the highest z-score."""
        z_scores, indices = self._compute_z_scores(batch).max(dim=1)
        return [
            f"{SIGNAL_EXPLANATIONS[self.signals[index]]} ({z_score:+.1f} σ)"
            for z_score, index in zip(z_scores.tolist(), indices.tolist(), strict=True)
        ]

    def compute_signals(self, batch: Batch) -> Tensor:
        """Return the N×signals values before standardization."""
        signal_functions = {
            "label": self._compute_label_signal,
            "drift": self._compute_drift_signal,
            "texture": self._compute_texture_signal,
        }
        return torch.stack([signal_functions[name](batch) for name in self.signals], dim=1)

    def _compute_z_scores(self, batch: Batch) -> Tensor:
        return (self.compute_signals(batch) - self.signal_mean) / self.signal_std

    def _compute_label_signal(self, batch: Batch) -> Tensor:
        """Return half the prediction's margin in the image minus its margin in the view.

        Both margins are relative to the view's highest other class.
        """
        (view,) = self.views(batch)
        if batch.models.zero_shot is None:  # another victim may accept only one image size
            height, width = batch.images.shape[2:]
            view = view.view(Resize(height, width))
        predictions = batch.logits.argmax(dim=1, keepdim=True)
        runners_up = view.logits.scatter(1, predictions, -torch.inf).argmax(dim=1, keepdim=True)
        combined_logits = batch.logits / 2 - view.logits
        return (combined_logits.gather(1, predictions) - combined_logits.gather(1, runners_up))[
            :, 0
        ]

    def _compute_drift_signal(self, batch: Batch) -> Tensor:
        """Return the log squared Mahalanobis distance from the drifts of benign images."""
        centered_drift = self._compute_drift(batch) - self.mean_drift
        whitened_drift = self.drift_covariance.whiten(centered_drift, SHRINKAGE)
        return (whitened_drift.square().sum(dim=1) + 1e-12).log()

    def _compute_texture_signal(self, batch: Batch) -> Tensor:
        return self.texture_network(batch.images)

    def _compute_drift(self, batch: Batch) -> Tensor:
        """Return the N×D difference between the embeddings of the images and their views."""
        (view,) = self.views(batch)
        return batch.embedding - view.embedding
