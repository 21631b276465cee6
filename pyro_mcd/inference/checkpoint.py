"""Keeping a long fit's progress in a file, from which it resumes exactly."""

import time
from typing import Any

import torch
from torch import Tensor

from pyro_mcd.files import PathLike, check_writable, read_file, write_file
from pyro_mcd.inference.trainer import Trainer


class Checkpoint:
    """The state of each of one fit's trainers, by seed, and `notes` on what came before them.

    `identity` stands for the data and the settings. A file with another one is never touched.
    """

    def __init__(self, path: PathLike, identity: str, seconds: float, *, writes: bool) -> None:
        self._path, self._identity = check_writable(path), identity
        self._seconds, self._writes, self._written = seconds, writes, time.monotonic()
        self.notes: dict[str, Any] = {}
        self._tensors: dict[str, Tensor] = {}
        if self._path.exists():
            content, self._tensors = read_file(path, "checkpoint")
            if content["identity"] != identity:
                raise ValueError(
                    f"the checkpoint {path} belongs to a fit with other data, settings or seed. "
                    "Give another path, or delete it to start again."
                )
            self.notes = content["notes"]

    def restore(self, seed: int, trainer: Trainer) -> None:
        if (terms := self._tensors.get(f"{seed}/terms")) is not None:
            count = len(trainer.step.state)
            trainer.resume(terms, [self._tensors[f"{seed}/{index}"] for index in range(count)])

    def record(self, seed: int, trainer: Trainer, *, finished: bool) -> None:
        if finished or time.monotonic() - self._written >= self._seconds:
            self._tensors[f"{seed}/terms"] = torch.from_numpy(trainer.terms())
            self._tensors |= {f"{seed}/{i}": t for i, t in enumerate(trainer.step.state)}
            self.write()

    def write(self) -> None:
        if self._writes:
            content = {"identity": self._identity, "notes": self.notes}
            write_file(self._path, "checkpoint", content, self._tensors)
        self._written = time.monotonic()
