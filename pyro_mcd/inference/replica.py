"""One independent fit, and the record of its training."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_mcd.guides.base import RowGuide
from pyro_mcd.guides.foreign import ForeignGuide
from pyro_mcd.models.batch import Batch
from pyro_mcd.models.bnn import BNN

# Pyro's handler stack belongs to the process, so workers that are threads have to take turns.
PYRO_LOCK = threading.RLock()

# Given its number, one pass over data that is not held in memory.
Epochs = Callable[[int], Iterator[tuple[Batch, Tensor]]]


@dataclass(frozen=True, eq=False)
class Replica:
    """A model, its guide, and the data (or the given `rows` of it) that they are trained on.

    With `epochs` the batches come from there, and `x` is only the first of them.
    """

    model: BNN
    guide: RowGuide | ForeignGuide
    x: Batch
    y: Tensor
    seed: int
    rows: Tensor | None = None
    epochs: Epochs | None = None

    @property
    def size(self) -> int:
        return len(self.y if self.rows is None else self.rows)


@dataclass(frozen=True, eq=False)
class Record:
    """What happened to a replica. `terms` holds each step's log-likelihood and KL."""

    terms: NDArray[np.float64]
    mode: str
    seconds: float
    compile_seconds: float
    interrupted: bool = False
    failure: str | None = None
    per_example: tuple[str, ...] = ()


def spawn_seed(seed: int, *path: int) -> int:
    """A seed for one part of a job, unrelated to that of any other part."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0])


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators for code that takes none, and restore them afterwards."""
    devices = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        for cuda in devices:
            with torch.cuda.device(cuda):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """Run on `count` CPU threads, or on as many as now if it is None."""
    before = torch.get_num_threads()
    if count in (None, before):
        yield
        return
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
