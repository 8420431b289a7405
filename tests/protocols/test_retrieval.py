"""The retrieval task, compared with a direct nearest-neighbor search."""

import pytest
import torch
import torch.nn.functional as F
from support import TINY_VIT, make_smooth_images, save_images

from rpd_plugin import UsageError
from rpd_plugin.protocols.request import make_request

SETTINGS = {
    "task": "retrieval",
    "detectors": ["msp"],
    "attacks": ["pgd"],
    "train_attacks": ["fgsm"],
}


def test_victim_returns_the_nearest_image_of_a_gallery_outside_the_splits(tmp_path, classifier):
    images = make_smooth_images(80)
    files = save_images(tmp_path / "photos" / "0", images)  # a lone numbered class
    overrides = SETTINGS | {"datasets": [tmp_path / "photos"], "backbones": TINY_VIT}
    (protocol,) = make_request("cross_attack", overrides, device="cpu").create_protocols()
    context = protocol.context
    gallery = images[[list(map(str, files)).index(name) for name in context.dataset.classes]]
    assert len(gallery) == 20 and sum(map(len, context.splits.values())) == 60

    def embed(batch):
        return F.normalize(classifier.backbone.encode(batch).embedding.double())

    expected = classifier.backbone.logit_scale * embed(images) @ embed(gallery).T
    torch.testing.assert_close(context.models.victim(images), expected.float(), atol=1e-4, rtol=0)
    gallery_pixels = {
        (image * 255).round().byte().permute(1, 2, 0).numpy().tobytes() for image in gallery
    }
    shards = [shard for split in context.shards.values() for shard in split]
    assert not gallery_pixels & {
        image.tobytes() for shard in shards for image in shard.load_pixels()
    }


def test_run_ignores_labels_and_encodes_the_gallery_once(run):
    images = make_smooth_images(90)
    results = run(datasets=[images], gallery=10, **SETTINGS)
    (row,) = results.rows
    assert (row["victim"], row["clean_accuracy"]) == ("retrieval", None)
    assert row["n_adversarial"] == round(12 * row["attack_success"]) > 0
    labeled = run(datasets=[(images, torch.arange(90))], gallery=10, **SETTINGS)
    assert labeled.rows == results.rows and labeled.provenance["encoder_passes"] == 0
    assert run(datasets=[images], gallery=11, **SETTINGS).rows[0]["setup"] != row["setup"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"victim": "timm:resnet18"}, "Remove victim"),
        ({"templates": ["a {}"]}, "Remove templates"),
        ({"gallery": 100}, "fewer than the dataset's 100"),
        ({"gallery": 10, "task": "classification"}, "Add --task retrieval"),
    ],
)
def test_contradictory_settings_are_refused(run, settings, message):
    with pytest.raises(UsageError, match=message):
        run(**SETTINGS | settings)
