"""The interface of attacks and benign transforms."""

from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from rpd_plugin.attacks.target import Target


@dataclass(frozen=True)
class Attack:
    """Base class of attacks. A subclass overrides `perturb`, and its fields are its settings.

    The runner projects the output onto the budget and verifies it, so `perturb` need not.

    Attributes:
        version: Raised when the output changes. A subclass does not inherit it.
        norm: The measure of distortion: "linf", "l2" or "l0".
        family: Shared by near-duplicate attacks, which `worst_case` holds out together.
        quick_run_limits: Upper bounds on settings at the `quick` size.
        batch_size: A fixed batch size, for an attack whose output depends on it.
        schedules_batches: Whether `perturb` takes several batches of images, and passes at most
            `Target.batch_size` of the unfinished ones to the classifier at once.
        is_benign: Whether the output is a negative example.
        is_projected: If false, output outside the budget is rejected and not projected.
        supports_targets: Whether `perturb` follows `Target.loss`, `Target.compute_margin_loss`
            or `Target.target_labels`, so that `targeted` can be set.
        eps: The budget, or None if the attack has none.
        targeted: Whether success requires the prediction to be a seeded target class.
    """

    registry_kind: ClassVar[str] = "attack"
    version: ClassVar[int | None] = None
    norm: ClassVar[str] = "linf"
    family: ClassVar[str] = "linf"
    quick_run_limits: ClassVar[dict[str, Any]] = {}
    batch_size: ClassVar[int | None] = None
    schedules_batches: ClassVar[bool] = False
    is_benign: ClassVar[bool] = False
    is_projected: ClassVar[bool] = True
    supports_targets: ClassVar[bool] = True

    eps: float | None = 8 / 255
    targeted: bool = field(default=False, kw_only=True)

    def perturb(self, target: Target) -> Tensor:
        """Return perturbed copies of `target.images`, with the same shape (N, 3, H, W)."""
        raise NotImplementedError(f"{type(self).__name__} does not implement perturb")

    def get_config(self) -> dict[str, Any]:
        """Return the settings in effect, by name. `targeted` is present only if it is set."""
        return {key: value for key, value in asdict(self).items() if key != "targeted" or value}

    def get_surrogate_name(self, backbone_name: str) -> str | None:
        """Return the backbone to differentiate in place of the victim, for a transfer attack."""
        return None

    def get_source_file(self) -> str | None:
        """Return the file of clean images to use in place of the test split, if there is one."""
        return None

    @property
    def budget(self) -> float | None:
        """The largest distortion that the verifier accepts, in `norm`."""
        return self.eps

    @property
    def requires_float32(self) -> bool:
        """Whether to search in float32 by default: true unless `equal_strength` has passed."""
        return True

    @property
    def expected_passes(self) -> float:
        """An estimate of the forward-backward passes for each image, for progress and dry runs."""
        return getattr(self, "steps", 1)


@dataclass(frozen=True)
class Edit(Attack):
    """Base class of benign transforms. An output is a negative if it keeps the prediction.

    Attributes:
        is_platform_dependent: Whether another machine's output may be more than one 8-bit level
            off, as a codec's can. An attack pack then stores its difference from the clean image.
    """

    is_platform_dependent: ClassVar[bool] = False
    family = "harmless"
    is_benign = True
    supports_targets = False

    eps: float | None = None

    @property
    def expected_passes(self) -> float:
        return 0
