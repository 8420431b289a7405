"""Text embeddings that skip padding, compared with unmodified open_clip."""

import open_clip
import pytest
import torch

from rpd_plugin.models.open_clip.text_encoder import embed_tokens


@pytest.mark.parametrize("options", [{}, {"no_causal_mask": True}, {"pool_type": "last"}], ids=str)
@pytest.mark.parametrize("word_count", [1, 14, 15, 100])  # 14 words and 2 special tokens are 16
def test_text_embeddings_match_open_clip(options, word_count):
    vision_config = {"width": 16, "layers": 2, "head_width": 16, "image_size": 16}
    text_config = {"width": 16, "layers": 2, "heads": 2, **options}
    clip = open_clip.CLIP(8, vision_config, text_config).eval()
    token_ids = open_clip.tokenize(["a " * word_count, "cat"])
    expected = clip.encode_text(token_ids, normalize=True)
    torch.testing.assert_close(embed_tokens(clip, token_ids), expected)
