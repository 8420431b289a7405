"""Which of open_clip's architectures are backbones."""

import open_clip
import pytest

from rpd_plugin import UsageError
from rpd_plugin.models.loading import load_backbone


def test_audio_and_captioning_architectures_are_refused():
    model_types = {"clap": "an audio", "genlap": "an audio", "genlip": "a captioning"}
    for marker, model_type in model_types.items():
        architectures = [name for name in open_clip.list_models() if marker in name.lower()]
        assert architectures
        for architecture in architectures:
            with pytest.raises(UsageError, match=f"got {architecture}, {model_type} model"):
                load_backbone(f"{architecture}:random", "cpu")
