"""The wrapper through which attacks and detectors call a victim other than the zero-shot one."""

from contextlib import nullcontext
from itertools import chain

import torch
from torch import Tensor, nn

from rpd_plugin.errors import UsageError, format_exception
from rpd_plugin.models.victim_outputs import ActivationRecorder, OutputType, unwrap_output
from rpd_plugin.utils.gradients import call_with_isolated_backward


class VictimAdapter(nn.Module):
    """Maps float32 images to the float32 logits of `module`. `probe_victim` sets its attributes.

    Attributes:
        output_type: How the logits are obtained from the module's output.
        columns: The output index of each class. With None, all outputs are returned.
        attack_scale: The factor that gives the logits an ordinary scale. Only attacks apply it.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        # As a submodule, it would be modified by `eval`, `to` and `requires_grad_` on the adapter.
        self._call_module = module.__call__
        tensors = chain(module.parameters(), module.buffers())
        self._input_dtype = next(
            (tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32
        )
        self.output_type = OutputType.LOGITS
        self.columns: list[int] | None = None
        self.attack_scale = 1.0

    @property
    def changes_attacks(self) -> bool:
        """Whether attacks get anything other than the module's own output."""
        return self.output_type is not OutputType.LOGITS or self.attack_scale != 1

    def forward(self, images: Tensor) -> Tensor:
        """Return logits of shape (N, K) for `images` of shape (N, 3, H, W), in [0, 1]."""
        return call_with_isolated_backward(self._compute_logits, images)

    def compute_scores(self, images: Tensor, recorder: ActivationRecorder | None) -> Tensor:
        """Return the module's own class scores, of shape (N, K), running it under `recorder`.

        Raises:
            UsageError: If the module raises an exception or returns no class scores.
        """
        module_input = images.to(self._input_dtype, copy=True)  # the module may write to it
        try:
            with recorder or nullcontext():
                output = self._call_module(module_input)
        except torch.OutOfMemoryError, UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"the victim failed on images of {images.shape[2]}×{images.shape[3]} px, in a "
                f"{module_input.dtype} tensor of shape {tuple(images.shape)} "
                f"({format_exception(error)}). If its input size is fixed, resize the images or "
                "resize in its forward pass."
            ) from error
        return unwrap_output(output, images.shape[0])

    def _compute_logits(self, images: Tensor) -> Tensor:
        recorder = ActivationRecorder() if self.output_type is OutputType.ACTIVATION else None
        logits = self.compute_scores(images, recorder).float()
        if recorder:
            logits = recorder.last_input.float().reshape_as(logits)
        elif self.output_type is OutputType.PROBABILITIES:
            logits = logits.clamp_min(torch.finfo(logits.dtype).tiny).log()
        return logits if self.columns is None else logits[:, self.columns]
