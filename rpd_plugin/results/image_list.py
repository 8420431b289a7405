"""The identities and labels of the images that scores refer to."""

from typing import Self

from pydantic import model_validator
from pydantic.dataclasses import dataclass

UNLABELED = -1


@dataclass(frozen=True)
class ImageList:
    """The images of one split, in the order that `ScoreSet.sources` indexes.

    Attributes:
        ids: The digest of each image's decoded pixels.
        labels: Each image's index in `classes`, or `UNLABELED`.
        classes: The class names.
    """

    ids: list[str]
    labels: list[int]
    classes: list[str]

    @model_validator(mode="after")
    def _validate_labels(self) -> Self:
        if len(self.labels) != len(self.ids):
            raise ValueError(f"expected {len(self.ids)} labels, one per id; got {len(self.labels)}")
        for label in self.labels:
            if not UNLABELED <= label < len(self.classes):
                raise ValueError(f"labels must be in [-1, {len(self.classes)}); got {label}")
        return self
