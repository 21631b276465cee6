"""A step that runs in the C++ kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from torch import Tensor

from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.program import Program
from pyro_mcd.inference.engine.noise_buffer import NoiseCounter, NoiseSource
from pyro_mcd.inference.engine.reuse import reused
from pyro_mcd.inference.engine.step import Arguments, Step


@dataclass(frozen=True)
class ReplayedStep(Step):
    """One replica's step is recorded, and then serves any number of them, on several threads."""

    program: Program = field(kw_only=True)

    @classmethod
    def of(cls, step: Step, example: Arguments) -> Self:
        results, inputs, state = example
        own = state if results.shape[1] == 1 else [tensor[0] for tensor in state]
        tensors = [*(part[0, 0] for part in (results, *inputs)), *own]
        record = partial(Program, lambda result, *rest: result.copy_(step.function(*rest)), tensors)
        program = reused("recorded", step.signature, tensors, record)
        return cls(step.function, step.signature, mode="compiled", program=program)

    def take(
        self,
        results: Tensor,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        count: Callable[[int], object] = int,
    ) -> Tensor:
        self.program([results, *inputs, *state], *results.shape[:2])
        count(len(results))
        return results

    def lanes(self, replicas: int, threads: int) -> list[slice]:
        count = min(threads, replicas)
        return [slice(*ends) for ends in pairwise(replicas * n // count for n in range(count + 1))]

    def noise(self, measure: NoiseCounter, seeds: Sequence[int], like: Tensor) -> NoiseSource:
        return NativeNoise(measure, seeds, like)


class NativeNoise(NoiseSource):
    """The kernels draw the same variates, up to rounding."""

    def _fill(self, uniform: Tensor, normal: Tensor) -> None:
        words = np.empty(self._words, np.uint64)
        for index, stream in enumerate(self._streams):
            state: Any = stream.state
            kernels().draw(
                state["state"]["state"].ctypes.data,
                *uniform.shape[:2],
                *(uniform[:, index].data_ptr(), self._uniforms),
                *(normal[:, index].data_ptr(), self._normals),
                words.ctypes.data,
            )
            stream.state = state
