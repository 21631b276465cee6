"""Where a draw gets its randomness."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Noise(Protocol):
    """A source of independent standard variates, on the device and of the type of `like`."""

    def uniform(self, shape: Sequence[int], like: Tensor) -> Tensor: ...

    def normal(self, shape: Sequence[int], like: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class TorchNoise:
    """Noise from a generator or, without one, from torch's global random state."""

    generator: torch.Generator | None = None

    def uniform(self, shape: Sequence[int], like: Tensor) -> Tensor:
        # Half precision is too coarse to compare with a small rate.
        dtype = torch.promote_types(like.dtype, torch.float32)
        return torch.rand(shape, generator=self.generator, dtype=dtype, device=like.device)

    def normal(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=like.dtype, device=like.device)
