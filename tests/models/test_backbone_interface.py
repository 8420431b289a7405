"""Behavior that `Backbone` implements for all model libraries."""

import torch
from support import CLASSES, TINY_RESNET, make_smooth_images

from rpd_plugin import Batch, load_classifier
from rpd_plugin.transforms import Blur, Flip, Shift


def test_on_encode_reports_one_pass_for_all_views(models, monkeypatch):
    batch = Batch(make_smooth_images(3), models)
    pass_sizes = []
    with monkeypatch.context() as patch:
        patch.setattr(models.backbone, "on_encode", pass_sizes.append)
        for _ in range(2):
            views = batch.resized.views([Flip(), Blur(), Shift()])
            _ = [view.embedding for view in views], batch.logits, batch.resized.embedding
    assert pass_sizes == [12]
    flipped_batch = Batch(batch.resized.images.flip(3), models)
    torch.testing.assert_close(views[0].embedding, flipped_batch.embedding)


def test_backbone_stays_in_evaluation_mode():
    classifier = load_classifier(TINY_RESNET, CLASSES, device="cpu").train()
    images = make_smooth_images(4)
    torch.testing.assert_close(classifier(images)[:1], classifier(images[:1]), atol=1e-3, rtol=0)
