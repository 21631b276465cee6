"""A private copy of a loader's inputs, in its data set's order. It need not fit in memory."""

from collections.abc import Iterable, Iterator
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import Any
from weakref import finalize

import numpy as np
import torch

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.data.fingerprint import row_hashes
from pyro_mcd.data.inputs import ArrayInputs
from pyro_mcd.data.stream import drawn_indices, joined, loader_of
from pyro_mcd.models.batch import Batch, count_examples, each, parts, rebuilt

BYTES_IN_MEMORY = 2**28
_UNMATCHED = "so predictions could not be matched with the data set's rows"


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


@seeded(0)  # A loader draws from torch's global generator, even if it is in order.
def spooled(loader: Any, inputs: ArrayInputs) -> Spool:
    """The inputs alone, whether or not the batches have targets."""

    def encode(batch: Any) -> Batch:
        if isinstance(batch, list | tuple):
            spread = inputs.several and inputs.keys is None and hasattr(batch[0], "shape")
            batch = batch[: len(inputs.parts)] if spread else batch[0]
        return inputs.encode(batch)

    batches = drawn_indices(loader, 0)
    if batches and not np.array_equal(joined(batches), np.arange(len(loader.dataset))):
        raise ValueError(
            f"the loader's sampler does not give each row once and in order, {_UNMATCHED}. Make "
            "it with shuffle=False and no sampler, on a Subset if you want only some rows."
        )
    spool = Spool(map(encode, loader_of(loader, batches)))
    if not spool.rows:
        raise ValueError("the loader is empty")
    # The first batch is read again, backwards if its rows are collated one by one.
    is_collated = loader.batch_sampler is not None
    asked = batches and [batches[0][::-1] if is_collated else batches[0]]
    again = map(encode, islice(loader_of(loader, asked), 2))
    first, *others = (row_hashes(parts(x)).tolist() for x in (next(iter(spool)), *again))
    if not batches or len(others) > 1:  # It takes no indices, so it must start the same way.
        if others and others[0] != first:
            raise ValueError(f"the data set shuffles or changes its rows, {_UNMATCHED}")
    elif is_collated:
        is_same = len(first) == len(batches[0]) and sorted(others[0]) == sorted(first)
        if spool.rows < len(loader.dataset) or (is_same and others[0] != first[::-1]):
            raise ValueError(f"the loader's collate_fn sorts or drops rows, {_UNMATCHED}")
    return spool
