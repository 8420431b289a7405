"""A plugin whose fitted state holds its own module class. A stored guard refers to this file."""

import torch

from rpd_plugin import Detector, register
from rpd_plugin.transforms import Flip


class Readout(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.register_buffer("mean", features.mean(dim=0))
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(features.shape[1], 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
        )

    def forward(self, features):
        return self.layers(features - self.mean)[:, 0]


@register("readout")
class ReadoutDetector(Detector):
    """An untrained network on the embedding's displacement under a flip."""

    def __init__(self, scale=10.0):
        self.scale = scale

    def compute_features(self, batch):
        return self.scale * (batch.embedding - batch.view(Flip()).embedding)

    def fit(self, train, val):
        self.readout = Readout(train.innocent(self.compute_features))

    def score(self, batch):
        return self.readout(self.compute_features(batch))
