"""A step's random numbers, drawn ahead of it, so that the step is a pure function."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd.family.noise import TorchNoise

# Maps a 32-bit integer strictly inside (−1, 1), where erfinv is finite.
_TO_UNIT = (1 - 2.0**-24) / 2**31


class NoiseBuffer:
    """Hands out consecutive pieces of one vector of uniform and one of normal variates.

    A batch may need more than the one that was measured, and gets the rest from torch.
    """

    def __init__(self, uniform: Tensor, normal: Tensor) -> None:
        self._vectors = uniform, normal
        self._used = [0, 0]

    def uniform(self, shape: Sequence[int], like: Tensor) -> Tensor:
        piece = self._take(0, shape)
        return TorchNoise().uniform(shape, like) if piece is None else piece

    def normal(self, shape: Sequence[int], like: Tensor) -> Tensor:
        piece = self._take(1, shape)
        return TorchNoise().normal(shape, like) if piece is None else piece

    def _take(self, kind: int, shape: Sequence[int]) -> Tensor | None:
        start, count = self._used[kind], math.prod(shape)
        if start + count > self._vectors[kind].shape[0]:
            return None
        self._used[kind] += count
        return self._vectors[kind].narrow(0, start, count).view(tuple(shape))


class NoiseCounter:
    """A source of constant noise that counts how much of each kind a step takes."""

    def __init__(self) -> None:
        self.uniforms = self.normals = 0

    @property
    def width(self) -> int:
        """Rounded up, since a 64-bit word gives two variates."""
        return (self.uniforms + self.normals + 1) // 2 * 2

    def uniform(self, shape: Sequence[int], like: Tensor) -> Tensor:
        self.uniforms += math.prod(shape)
        return like.new_ones(tuple(shape))

    def normal(self, shape: Sequence[int], like: Tensor) -> Tensor:
        self.normals += math.prod(shape)
        return like.new_zeros(tuple(shape))


class NoiseSource:
    """Draws the noise buffers of several steps at once, one stream for each seed.

    On a CPU a stream depends only on its seed, not on which replicas train beside it, and
    NumPy's SFC64 gives bits three times faster than torch's generator.
    """

    def __init__(self, measure: NoiseCounter, seeds: Sequence[int], like: Tensor) -> None:
        self._uniforms, self._normals = measure.uniforms, measure.normals
        self.width, self._words = measure.width, measure.width // 2
        self.count, self._like = len(seeds), like
        self._memory: tuple[Tensor, Tensor] | None = None
        if like.is_cuda:
            self._generator = torch.Generator(like.device).manual_seed(spawn_seed(0, *seeds))
        else:
            self._streams = [np.random.SFC64(seed) for seed in seeds]

    def draw(self, steps: int) -> tuple[Tensor, Tensor]:
        """Uniform and normal variates of shape (steps, streams, count), until the next call."""
        if self._memory is None or len(self._memory[0]) != steps:
            self._memory = (
                self._like.new_empty(steps, self.count, self._uniforms),
                self._like.new_empty(steps, self.count, self._normals),
            )
        uniform, normal = self._memory
        if self._like.is_cuda:
            generator = self._generator
            return uniform.uniform_(generator=generator), normal.normal_(generator=generator)
        self._fill(uniform, normal)
        return uniform, normal

    def skip(self, steps: int) -> None:
        """Move on as `draw` would."""
        if self._like.is_cuda:
            self.draw(steps)
            return
        for stream in self._streams:
            stream.random_raw(steps * self._words, output=False)

    def _fill(self, uniform: Tensor, normal: Tensor) -> None:
        for index, stream in enumerate(self._streams):
            bits = stream.random_raw((len(uniform), self._words)).view(np.int32)
            uniform.numpy()[:, index] = bits[:, : self._uniforms]
            normal.numpy()[:, index] = bits[:, self._uniforms :][:, : self._normals]
        uniform.mul_(_TO_UNIT / 2).add_(0.5)
        normal.mul_(_TO_UNIT).erfinv_().mul_(math.sqrt(2))
