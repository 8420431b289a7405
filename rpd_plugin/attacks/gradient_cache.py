"""The loss gradient at clean images, which is the first step of several attacks."""

from collections.abc import Callable, Hashable

from torch import Tensor

_MAX_BYTES = 2**27


class CleanGradientCache:
    """Keeps the first gradients that fit. Attacks scan the batches in order, which defeats LRU."""

    def __init__(self) -> None:
        self._gradients: dict[Hashable, Tensor] = {}
        self._byte_count = 0

    def get_or_compute(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Return a copy of the gradient stored under `key`, or else `compute()`."""
        if key in self._gradients:
            return self._gradients[key].clone()
        gradient = compute()
        if self._byte_count + gradient.nbytes <= _MAX_BYTES:
            self._gradients[key] = gradient.clone()
            self._byte_count += gradient.nbytes
        return gradient
