"""The standard AutoAttack suite, with success verified after each of its attacks."""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pyautoattack import checks
from pyautoattack.autopgd_base import APGDAttack
from pyautoattack.autopgd_base import APGDAttack_targeted as TargetedAPGDAttack
from pyautoattack.fab_pt import FABAttack_PT as FABAttack
from pyautoattack.square import SquareAttack
from torch import Tensor

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.projection import project_to_threat_model
from rpd_plugin.attacks.target import Target
from rpd_plugin.registry import register
from rpd_plugin.utils.batching import split_evenly
from rpd_plugin.utils.seeding import PerImageGenerator, seed_global_generators

_MAX_TARGET_CLASSES = 9
_SQUARE_TILE_ROWS = 5  # of the starting point of Square in L2
# Advice on the library's own interface, and a count that is specific to one batch.
_OMITTED_WARNING_TEXT = re.compile(r' Please use version="rand"\.| See flags_doc.*|\d+ (?=points)')


@register("autoattack")
@dataclass(frozen=True)
class AutoAttack(Attack):
    """The standard AutoAttack suite in L∞ (Croce and Hein 2020).

    With fewer than ten classes it targets every other class. With two or three, where the targeted
    DLR loss is undefined, it omits targeted APGD.

    Attributes:
        iterations: The iteration count of APGD and FAB.
        queries: The query limit of Square.
    """

    version = 3
    supports_targets = False
    schedules_batches = True
    quick_run_limits: ClassVar[dict[str, Any]] = {"iterations": 10, "queries": 100}

    eps: float = 8 / 255
    iterations: int = 100
    queries: int = 5000

    @property
    def expected_passes(self) -> float:
        return self.iterations

    @torch.no_grad()
    def perturb(self, target: Target) -> Tensor:
        images = target.images.clone()
        batch_size = target.batch_size or len(images)
        with seed_global_generators(0, images.device), torch.device("cpu"):
            logits = torch.cat(
                [target.logits(images[rows]) for rows in split_evenly(len(images), batch_size)]
            )
            _check_classifier(target, logits)
            is_remaining = logits.argmax(dim=1) == target.labels
            for run_attack in self._iterate_attacks(class_count=logits.shape[1]):
                remaining = is_remaining.nonzero()[:, 0]
                for rows in split_evenly(len(remaining), batch_size):
                    indices = remaining[rows]
                    subset = target.select(indices)
                    candidates = project_to_threat_model(
                        self, run_attack(subset), subset.images, target.threat_model
                    )
                    is_success = target.logits(candidates).argmax(dim=1) != subset.labels
                    images[indices[is_success]] = candidates[is_success]
                    is_remaining[indices] = ~is_success
                    if run_attack == self._run_square and is_success.any():
                        target.report_warning(
                            "AutoAttack: Square succeeded where the gradient-based attacks failed. "
                            "More queries or an adaptive attack may succeed on more images."
                        )
        return images

    def _iterate_attacks(self, class_count: int) -> Iterator[Callable[[Target], Tensor]]:
        """Yield the suite's attacks in order. A target class is given by its rank, from 2."""
        ranks = range(2, min(_MAX_TARGET_CLASSES + 1, class_count) + 1)
        yield self._run_apgd
        if class_count >= 4:
            yield from (partial(self._run_apgd, target_rank=rank) for rank in ranks)
        yield from (partial(self._run_fab, target_rank=rank) for rank in ranks)
        yield self._run_square

    def _get_options(self, target: Target) -> dict[str, Any]:
        """Return the constructor arguments that the library's attacks share."""
        norm = {"linf": "Linf", "l2": "L2"}[self.norm]
        return {"norm": norm, "eps": self.eps, "device": target.images.device}

    def _run_apgd(self, target: Target, target_rank: int | None = None) -> Tensor:
        """Run APGD on the cross-entropy, or with `target_rank` on the targeted DLR loss."""
        images = target.images.contiguous()
        apgd = (TargetedAPGDAttack if target_rank else APGDAttack)(
            target.logits, self.iterations, logger=_Logger(target), **self._get_options(target)
        )
        if target_rank:
            apgd.y_target = target.logits(images).argsort(dim=1)[:, -target_rank]
        apgd.init_hyperparam(images)
        draw = target.noise.uniform if self.norm == "linf" else target.noise.normal
        start = images + self.eps * apgd.normalize(draw(*images.shape[1:]))
        return apgd.attack_single_run(images, target.labels, x_init=start)[3]

    def _run_fab(self, target: Target, target_rank: int) -> Tensor:
        fab = _FAB(target.logits, n_iter=self.iterations, **self._get_options(target))
        fab.target_class = target_rank
        return fab.attack_single_run(target.images.contiguous(), target.labels, is_targeted=True)

    def _run_square(self, target: Target) -> Tensor:
        height, width = target.images.shape[2:]
        added_rows = _count_padding_rows(height, width) if self.norm == "l2" else 0
        images = F.pad(target.images, (0, 0, 0, added_rows)).contiguous()
        square = _Square(
            lambda padded: target.logits(padded[:, :, :height]),
            n_queries=self.queries,
            resc_schedule=False,
            **self._get_options(target),
        )
        square.start_noise = target.noise
        square.init_hyperparam(images)
        with seed_global_generators(0, images.device):
            return square.attack_single_run(images, target.labels)[1][:, :, :height]


@register("autoattack_l2")
@dataclass(frozen=True)
class AutoAttackL2(AutoAttack):
    """The standard AutoAttack suite in L2."""

    version = 3
    norm = "l2"
    family = "l2"

    eps: float = 0.5


class _FAB(FABAttack):
    """FAB without the call to `backward`, which accumulates `.grad` on the model's parameters."""

    @torch.enable_grad()
    def get_diff_logits_grads_batch_targeted(
        self, images: Tensor, labels: Tensor, target_classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        images = images.clone().requires_grad_()
        logits = self.predict(images)
        differences = logits.gather(1, target_classes[:, None]) - logits.gather(1, labels[:, None])
        (gradient,) = torch.autograd.grad(differences.sum(), images)
        return differences.detach(), gradient[:, None]


class _Square(SquareAttack):
    """Square with a start from each image's own stream, and one sequence of proposals for all."""

    start_noise: PerImageGenerator | None

    def random_choice(self, shape: list[int]) -> Tensor:
        if self.start_noise is not None:
            return self.start_noise.uniform(*shape[1:]).sign()
        return super().random_choice(shape[-3:])  # broadcast over the batch

    def margin_and_loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        self.start_noise = None  # the first query is that of the starting point
        return super().margin_and_loss(images, labels)


@dataclass(frozen=True)
class _Logger:
    """The library's `logger` argument, which sends its warnings to the result."""

    target: Target

    def warning(self, message: str) -> None:
        self.target.report_warning(f"AutoAttack: {_OMITTED_WARNING_TEXT.sub('', message)}")


def _check_classifier(target: Target, clean_logits: Tensor) -> None:
    """Report a classifier that is randomized, returns probabilities or optimizes at inference."""
    logger, images, labels = _Logger(target), target.images[:1], target.labels[:1]
    checks.check_randomized(target.logits, images, labels, logger=logger)
    checks.check_range_output(lambda _: clean_logits, target.images, logger=logger)
    trace_function = sys.gettrace()  # `check_dynamic` clears it, and never resets its call counts
    try:
        checks.check_dynamic(target.logits, images, logger=logger)
    finally:
        sys.settrace(trace_function)
        checks.funcs.update(dict.fromkeys(checks.funcs, 0))


def _count_padding_rows(height: int, width: int) -> int:
    """Return the rows to append so that the tiles of Square's L2 start lie inside the image.

    The library offsets both axes by half the remainder of the height, and fails on a partial tile.
    """
    tile_side, remainder = divmod(height, _SQUARE_TILE_ROWS)
    if tile_side and remainder // 2 <= min(height % tile_side, width % tile_side):
        return 0
    return _SQUARE_TILE_ROWS - remainder
