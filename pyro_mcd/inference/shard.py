"""Data-parallel training: each process scores its part of every batch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed

from pyro_mcd.family.noise import Noise
from pyro_mcd.models.batch import Batch, take

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    """This process among `count`. If `presharded`, its batches are already its own part."""

    rank: int
    count: int
    presharded: bool = False

    @classmethod
    def join(cls, device: torch.device) -> Self:
        """Use the default process group, and start it from `torchrun`'s variables if need be."""
        if device.type == "cuda":  # NCCL gathers objects on the current device.
            torch.cuda.set_device(device)
        if not distributed.is_initialized():
            if "RANK" not in os.environ:
                raise ValueError("distributed=True needs a script that was started by torchrun")
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        return cls(distributed.get_rank(), distributed.get_world_size())

    def cut(self, x: Batch, y: Tensor, noise: Noise) -> tuple[Batch, Tensor, Noise, float]:
        """This process's examples, the noise that they would get alone, and their share."""
        examples = y.shape[0]
        if self.presharded:
            return (
                x,
                y,
                _ExamplesOf(noise, self.rank * examples, self.count * examples),
                1 / self.count,
            )
        start, stop = (rank * examples // self.count for rank in (self.rank, self.rank + 1))
        own = slice(
            start, max(stop, start + 1)
        )  # With no example of its own, one counts for nothing.
        return take(x, own), y[own], _ExamplesOf(noise, start, examples), (stop - start) / examples

    def add_up(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            distributed.all_reduce(tensor)

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            distributed.broadcast(tensor, 0)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value)
        return values


@dataclass(frozen=True)
class _ExamplesOf:
    """Noise for some examples, cut from that of a whole batch of `total`."""

    noise: Noise
    start: int
    total: int

    def uniform(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return self.noise.uniform(self._whole(shape), like).narrow(0, self.start, shape[0])

    def normal(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return self.noise.normal(self._whole(shape), like).narrow(0, self.start, shape[0])

    def _whole(self, shape: Sequence[int]) -> tuple[int, ...]:
        return max(self.total, self.start + shape[0]), *shape[1:]
