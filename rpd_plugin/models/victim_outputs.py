"""Reading logits from what a classifier returns."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, override

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rpd_plugin.errors import UsageError

_ACTIVATION_NAMES = ("softmax", "log_softmax", "sigmoid")
_PROBABILITY_TOLERANCE = 2**-7  # the rounding error of bfloat16


class OutputType(Enum):
    """How the logits are obtained from a classifier's output."""

    LOGITS = auto()  # the output itself
    ACTIVATION = auto()  # the input of the final softmax, log-softmax or sigmoid
    PROBABILITIES = auto()  # the logarithm of the output


class ActivationRecorder(TorchFunctionMode):
    """Keeps the input and output of the last softmax, log-softmax or sigmoid in its block.

    A saturated activation cannot be inverted, and has no gradient.
    """

    def __init__(self) -> None:
        super().__init__()
        self.last_input = self._last_output = torch.empty(0)
        self._output_shapes: list[torch.Size] = []

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **kwargs or {})
        if getattr(func, "__name__", None) in _ACTIVATION_NAMES:
            self.last_input, self._last_output = args[0] if args else kwargs["input"], output
            self._output_shapes.append(output.shape)
        return output

    def has_produced(self, scores: Tensor) -> bool:
        """Return whether `scores` (N, K) are the last activation's output, or its logarithm."""
        output = self._last_output
        # Several activations of one shape are an ensemble, whose members may agree on `scores`.
        if output.numel() != scores.numel() or self._output_shapes.count(output.shape) > 1:
            return False
        predictions = self.last_input.reshape_as(scores).argmax(dim=1, keepdim=True)
        return torch.equal(scores.gather(1, predictions)[:, 0], scores.amax(dim=1)) and any(
            torch.equal(values.reshape_as(scores).to(scores.dtype), scores)
            for values in (output, output.log())
        )


def unwrap_output(output: Any, image_count: int) -> Tensor:
    """Return the class scores in `output`, of shape (`image_count`, K), in their own dtype.

    Args:
        output: A tensor, a sequence that starts with one, or a mapping or object with `logits`.
        image_count: The number of images that the classifier received.

    Raises:
        UsageError: If `output` holds no floating-point tensor with at least 2 scores per image.
    """
    if isinstance(output, Mapping):
        scores = output.get("logits")
    elif isinstance(output, Sequence) and output and not hasattr(output, "logits"):
        scores = output[0]
    else:
        scores = getattr(output, "logits", output)
    if not isinstance(scores, Tensor):
        keys = f" with keys {list(output)}" if isinstance(output, Mapping) else ""
        raise UsageError(
            "the victim must return a tensor, a tuple that starts with one, or a dict or object "
            f"with `logits`; got {type(output).__name__}{keys}."
        )
    # A final pooling leaves trailing axes of length 1, and `squeeze` drops a batch axis of 1.
    logits = scores[None] if scores.ndim == 1 and image_count == 1 else scores
    logits = logits.squeeze(tuple(range(2, logits.ndim)))
    has_valid_shape = logits.ndim == 2 and logits.shape[0] == image_count and logits.shape[1] > 1
    if not has_valid_shape or not logits.is_floating_point():
        raise UsageError(
            f"the victim must return floating-point logits of shape ({image_count}, K), one for "
            f"each of K ≥ 2 classes; got dtype {scores.dtype} and shape {tuple(scores.shape)}."
        )
    return logits


def infer_output_type(scores: Tensor, recorder: ActivationRecorder) -> OutputType:
    """Return the type of `scores` (N, K), which a classifier returned under `recorder`.

    Raises:
        UsageError: If `scores` are saturated probabilities whose logits were not recorded.
    """
    if recorder.has_produced(scores):
        return OutputType.ACTIVATION
    if scores.min() < 0 or (scores.sum(dim=1) - 1).abs().max() > _PROBABILITY_TOLERANCE:
        return OutputType.LOGITS
    if (runner_up := scores.topk(2, dim=1).values[:, 1].min()) < torch.finfo(scores.dtype).tiny:
        raise UsageError(
            "the victim must return logits; got saturated probabilities (the second largest is "
            f"{runner_up:.3g}), which have no gradient. Remove its final softmax."
        )
    return OutputType.PROBABILITIES
