"""Where a draw gets its randomness."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

GOLDEN_RATIO = (1 + 5**0.5) / 2


class Noise(Protocol):
    """A source of independent standard variates, on the device and of the type of `like`."""

    def uniform(self, shape: Sequence[int], like: Tensor) -> Tensor: ...

    def normal(self, shape: Sequence[int], like: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class TorchNoise:
    """Noise from a generator or, without one, from torch's global random state.

    It is drawn on the generator's device, so a CPU generator gives every device the same numbers.
    """

    generator: torch.Generator | None = None

    def uniform(self, shape: Sequence[int], like: Tensor) -> Tensor:
        # Half precision is too coarse to compare with a small rate.
        dtype = torch.promote_types(like.dtype, torch.float32)
        return self._draw(torch.rand, shape, dtype, like.device)

    def normal(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return self._draw(torch.randn, shape, like.dtype, like.device)

    def _draw(
        self,
        sample: Callable[..., Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        to: torch.device,
    ) -> Tensor:
        if self.generator is None:
            return sample(shape, dtype=dtype, device=to)
        device = self.generator.device
        return sample(shape, generator=self.generator, dtype=dtype, device=device).to(to)


class EvenNoise:
    """Values that are spread as the variates are, and are the same on every machine."""

    def uniform(self, shape: Sequence[int], like: Tensor) -> Tensor:
        places = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64)
        return (places * GOLDEN_RATIO % 1).view(tuple(shape)).to(like)

    def normal(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return torch.special.ndtri(self.uniform(shape, torch.empty(0).double())).to(like)
