"""`SkipRandomInitialization`."""

import open_clip
import torch

from rpd_plugin.models.initialization import SkipRandomInitialization


def create_clip():
    vision_config = {"layers": 1, "width": 64, "patch_size": 8, "image_size": 16}
    text_config = {"layers": 1, "width": 32, "heads": 2, "vocab_size": 50, "context_length": 6}
    return open_clip.CLIP(16, vision_config, text_config).eval()


def test_loaded_model_equals_one_that_was_initialized():
    expected = create_clip()
    with SkipRandomInitialization():
        model = create_clip()
    model.load_state_dict(expected.state_dict())
    inputs = torch.rand(2, 3, 16, 16), torch.randint(50, (2, 6))
    torch.testing.assert_close(model(*inputs), expected(*inputs), rtol=0, atol=0)


def test_only_parameters_are_skipped():
    state = torch.get_rng_state()
    with SkipRandomInitialization():
        torch.nn.Linear(4, 4), torch.nn.Embedding(4, 4), torch.nn.MultiheadAttention(4, 2)
        assert torch.equal(torch.get_rng_state(), state)
        assert torch.zeros(4).uniform_(1, 2).min() >= 1
