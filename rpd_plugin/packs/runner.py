"""An attack runner whose candidates come from attack packs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from rpd_plugin.attacks.projection import project_to_threat_model
from rpd_plugin.attacks.runner import AttackRunner
from rpd_plugin.attacks.verification import VerificationResult
from rpd_plugin.errors import UsageError
from rpd_plugin.packs.archive import AttackPack
from rpd_plugin.packs.encoding import Encoding
from rpd_plugin.packs.schema import Attempt, Block, PackEntry
from rpd_plugin.utils.image_tensors import array_to_images, compute_image_id, images_to_array
from rpd_plugin.utils.precision import Precision

# Absolute and relative. It covers the rounding errors of float32 logits on other hardware.
_MARGIN_TOLERANCE = 0.01


class PackedAttempt(NamedTuple):
    """The location of one attempt in a pack."""

    pack: AttackPack
    entry: PackEntry
    block: Block
    row: int

    @property
    def attempt(self) -> Attempt:
        """What the exporting run recorded."""
        return self.block.attempts[self.row]


@dataclass(frozen=True, kw_only=True)
class PackRunner(AttackRunner):
    """Imports the attempts that packs have, attacks the other images, and verifies them all.

    `source_model` is the victim, even for a transfer attack.

    Attributes:
        attempts: The attempts to import, by image id.
        imported_precision: The precision in which they were made.
        create_local_runner: Returns the runner for the other images, loading its surrogate.
    """

    projects_candidates: ClassVar[bool] = False  # it would hide an import that exceeds the budget

    attempts: Mapping[str, PackedAttempt]
    imported_precision: Precision
    create_local_runner: Callable[[], AttackRunner]
    _last_block: dict[str, np.ndarray] = field(default_factory=dict)  # by digest and shape

    @property
    def precision(self) -> Precision:
        return self.imported_precision

    def generate_candidates(
        self, image_ids: Sequence[str], clean_images: Tensor, labels: Tensor
    ) -> Tensor:
        """Return the imported outputs, and the projected local outputs for the other images."""
        imports, pixels = self._get_imports(image_ids), images_to_array(clean_images)
        if rows := [
            row
            for row in range(len(image_ids))
            if row not in imports or imports[row].entry.encoding is Encoding.RESIDUE
        ]:
            local_ids = [image_ids[row] for row in rows]
            pixels[rows] = self._attack_locally(local_ids, clean_images[rows], labels[rows])
        for row, packed in imports.items():
            pixels[row] = self._restore_output(packed, pixels[row])
        return array_to_images(pixels, clean_images.device)

    def attack_and_verify(
        self,
        image_ids: Sequence[str],
        clean_images: Tensor,
        labels: Tensor,
        clean_predictions: Tensor,
        classify: Callable[[Tensor], Tensor],
    ) -> VerificationResult:
        """As in the base class. Raises `UsageError` if an import contradicts its record."""
        verified = super().attack_and_verify(
            image_ids, clean_images, labels, clean_predictions, classify
        )
        is_valid, success, margin = (
            each.tolist() for each in (verified.is_valid, verified.success, verified.margin)
        )
        for row, packed in self._get_imports(image_ids).items():
            self._compare_with_record(packed, is_valid[row], success[row], margin[row])
        return verified

    def _get_imports(self, image_ids: Sequence[str]) -> dict[int, PackedAttempt]:
        """Return the attempts to import, by their index in `image_ids`."""
        return {
            row: self.attempts[each] for row, each in enumerate(image_ids) if each in self.attempts
        }

    def _attack_locally(self, image_ids: list[str], images: Tensor, labels: Tensor) -> np.ndarray:
        """Return the attack's projected outputs for the clean `images`, as uint8."""
        runner = self.create_local_runner()
        candidates = runner.generate_candidates(image_ids, images, labels)
        for warning in runner.warnings:
            self._add_warning(warning)
        self._check_precision(runner.precision)
        return images_to_array(
            project_to_threat_model(self.attack, candidates, images, self.threat_model)
        )

    def _restore_output(self, packed: PackedAttempt, reference: np.ndarray) -> np.ndarray:
        """Return the output of `packed`, of shape (H, W, 3). See `Encoding` for `reference`."""
        block = packed.block
        if block.shape[1:] != reference.shape:
            raise self._make_error(
                packed, f"has the shape {block.shape[1:]}; expected {reference.shape}"
            )
        if (key := f"{block.digest}{block.shape}") not in self._last_block:
            self._last_block.clear()
            self._last_block[key] = packed.pack.read_block(block)
        output = packed.entry.encoding.decode_output(self._last_block[key][packed.row], reference)
        if (output_id := compute_image_id(output)) != packed.attempt.output_id:
            raise self._make_error(
                packed, f"is restored with the id {output_id}; expected {packed.attempt.output_id}"
            )
        for warning in block.warnings:
            self._add_warning(warning)
        self._check_precision(packed.entry.precision)
        return output

    def _compare_with_record(
        self, packed: PackedAttempt, is_valid: bool, success: bool, margin: float
    ) -> None:
        """Raise `UsageError` unless the verifier's result agrees with the exporting run's."""
        recorded = packed.attempt
        # No projection enforces an L0 budget, so a failed attempt may exceed it.
        if not is_valid and (recorded.success or self.attack.norm != "l0"):
            raise self._make_error(
                packed, f"exceeds the {self.attack.norm} budget {self.attack.budget:g}"
            )
        if not math.isclose(
            margin, recorded.margin, rel_tol=_MARGIN_TOLERANCE, abs_tol=_MARGIN_TOLERANCE
        ):
            raise self._make_error(
                packed,
                f"has the margin {margin:.4g} on this victim; expected {recorded.margin:.4g}",
            )
        if success != recorded.success:  # as rounding errors can cause on a decision boundary
            self._add_warning(
                f"image {recorded.image_id} has success={success} here and "
                f"success={recorded.success} in the attack pack. The former counts."
            )

    def _check_precision(self, precision: Precision) -> None:
        if precision is not self.precision:
            self._add_warning(
                f"some images were attacked in the precision {precision}, and not in the attack "
                f"pack's {self.precision}."
            )

    def _add_warning(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def _make_error(self, packed: PackedAttempt, problem: str) -> UsageError:
        return UsageError(
            f"{packed.pack.file} fails verification: the output of {self.name} for image "
            f"{packed.attempt.image_id} {problem}. The pack was edited, or this machine computes "
            "other values. Export it again, or run with --no-pack."
        )
