"""The victim of a retrieval task: a search for the most similar gallery image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rpd_plugin.models.base import Backbone
from rpd_plugin.models.zero_shot import ZeroShotClassifier


class Gallery(NamedTuple):
    """The K images that a search ranks.

    Attributes:
        names: The name of each image.
        embeddings: Their unit embeddings, of shape (K, D).
        digest: Identifies their pixels. Only a gallery that has one has cached results.
    """

    names: Sequence[str]
    embeddings: Tensor
    digest: str | None = None


class RetrievalClassifier(ZeroShotClassifier):
    """A zero-shot classifier whose class embeddings are those of the images in `gallery`."""

    def __init__(self, backbone: Backbone, gallery: Gallery) -> None:
        nn.Module.__init__(self)
        self.gallery = gallery
        self.prompts = {}
        with torch.inference_mode(False):
            self._set_classes(backbone, gallery.names, gallery.embeddings.to(backbone.device))
