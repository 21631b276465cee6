"""A private copy of a loader's inputs, which need not fit in memory."""

from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import Any
from weakref import finalize

import numpy as np
import torch

from pyro_mcd.models.batch import Batch, count_examples, each, parts, rebuilt

BYTES_IN_MEMORY = 2**28


class Spool:
    """Gives the same batches on every pass. Beyond 256 MB, they wait in a temporary file."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._file = SpooledTemporaryFile(BYTES_IN_MEMORY)  # noqa: SIM115
        finalize(self, self._file.close)
        self._starts: list[int] = []
        self.rows = 0
        for x in batches:
            self._starts.append(self._file.tell())
            self._like = each(lambda part: torch.empty(0), x)
            self.rows += count_examples(x)
            for part in parts(x):
                np.save(self._file, part.numpy(), allow_pickle=False)

    def __iter__(self) -> Iterator[Batch]:
        for start in self._starts:
            self._file.seek(start)
            tensors = [torch.from_numpy(np.load(self._file)) for _ in parts(self._like)]
            yield rebuilt(self._like, tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (list(self),)
