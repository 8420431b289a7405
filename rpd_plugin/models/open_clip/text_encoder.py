"""Text embeddings that skip the padding tokens."""

from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor

# At a multiple of the vector register width, sums have the same order and so the same rounding.
_LENGTH_MULTIPLE = 16


def embed_tokens(clip: Any, token_ids: Tensor) -> Tensor:
    """Return L2-normalized embeddings of shape (P, D) for `token_ids` of shape (P, context).

    A causal tower that pools at the end-of-text token does not depend on later positions, so a
    short prompt needs 16 positions instead of 77.
    """
    is_causal = type(clip) is open_clip.CLIP and clip.attn_mask is not None
    if not is_causal or clip.text_pool_type != "argmax":
        return F.normalize(clip.encode_text(token_ids), dim=1)
    last_position = int(token_ids.argmax(dim=1).max())
    length = (last_position // _LENGTH_MULTIPLE + 1) * _LENGTH_MULTIPLE
    truncated_tensors = {
        "positional_embedding": clip.positional_embedding[:length],
        "attn_mask": clip.attn_mask[:length, :length],
    }
    return torch.func.functional_call(clip, truncated_tensors, (None, token_ids[:, :length]))[1]
