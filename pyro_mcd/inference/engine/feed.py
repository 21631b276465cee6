"""The inputs of steps: their batches, noise and rates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_mcd.inference.engine.batches import Batches, StreamedBatches
from pyro_mcd.inference.engine.noise_buffer import NoiseSource
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.schedule import Schedule
from pyro_mcd.models.batch import parts

# Noise and batches are drawn for several steps at once, in about this many numbers: enough to
# spread the cost of the calls, and on a CPU few enough to stay in its cache.
BLOCK_NUMBERS = {"cpu": 2**19, "cuda": 2**26}


class Feed:
    """On a CPU, what a replica gets does not depend on which others share its feed."""

    def __init__(
        self,
        replicas: Sequence[Replica],
        schedules: Sequence[Schedule],
        batch_size: int,
        noise: NoiseSource,
        like: Tensor,
    ) -> None:
        first, streams = replicas[0], replicas[0].epochs is not None
        self._batches = StreamedBatches(first) if streams else Batches(replicas, batch_size)
        self._noise = noise
        distinct = list(dict.fromkeys(schedules))
        self._rates = torch.stack([each.table() for each in distinct], 1).to(like)
        self._which = torch.tensor([distinct.index(each) for each in schedules]).to(like.device)
        row = sum(part[0].numel() for part in parts(first.x))
        numbers = noise.count * noise.width + len(replicas) * batch_size * row
        # Replicas take their steps in turn, so a few of them need not share the cache.
        budget = BLOCK_NUMBERS.get(like.device.type, 1) * (
            min(noise.count, 4) if like.is_cpu else 1
        )
        self._block = 1 if streams else max(1, budget // numbers)
        self._inputs: list[Tensor] = []
        self._drawn = 0

    def inputs(self, start: int, stop: int) -> list[Tensor]:
        """For the first few of these steps, as (steps, replicas or 1, ...). It only goes on."""
        while self._drawn + self._block <= start:
            self._batches.skip(self._block)
            self._noise.skip(self._block)
            self._drawn += self._block
        if self._drawn <= start:
            rates = self._rates[self._drawn : self._drawn + self._block]
            self._drawn += len(rates)
            (x, y), noise = self._batches.draw(len(rates)), self._noise.draw(len(rates))
            self._inputs = [*parts(x), y, *noise, rates.index_select(1, self._which)]
        first = len(self._inputs[0]) - (self._drawn - start)
        return [part[first : first + stop - start] for part in self._inputs]
