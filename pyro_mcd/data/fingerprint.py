"""Knowing a loader's rows again, in whatever order and under whatever augmentation they come."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_mcd._utils.global_state import all_seeded
from pyro_mcd._utils.plain import digest
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.stream import Stream, joined, loader_of
from pyro_mcd.models.batch import Batch, each, parts

# So many rows are read again, to see whether they come out the same.
REPEATED_ROWS = 1000
Pair = tuple[Batch, Tensor]


def row_hashes(tensors: Sequence[Tensor]) -> Array:
    rows = zip(*(tensor.numpy() for tensor in tensors), strict=True)
    hashes = (hashlib.sha256(b"".join(part.tobytes() for part in row)).digest() for row in rows)
    return np.frombuffer(b"".join(found[:8] for found in hashes), np.int64)


def fingerprint_of(stream: Stream, encode: Callable[[Any, Any], Pair]) -> tuple[str, Pair]:
    """A digest of the rows, and a batch that is the same in every run.

    What a data set augments from a generator of its own differs between two readings. It is left
    out of the digest, and made up in the batch.
    """
    loader, batches, again, changes = stream.loader, None, None, {}
    if stream.distinct is not None:
        rows, size = np.sort(joined(stream.distinct)), loader.batch_size or 1
        batches = np.split(rows, range(size, len(rows), size)) if stream.distinct[0].ndim else rows
        # Workers start from a copy of such a generator, so it shows only in another order.
        again = [np.flip(batch) for batch in batches[REPEATED_ROWS // size :: -1]]
        changes = {"dataset": _SeededRows(loader.dataset)}

    def read(batches: Any) -> Iterator[Pair]:
        _seed(0)
        return (encode(*stream.split(batch)) for batch in loader_of(loader, batches, **changes))

    with all_seeded(0):
        (x, y), whole = next(read(batches)), _hashes(read(batches))
        some = _hashes(islice(read(again), REPEATED_ROWS // len(y) + 1))
    repeats = [np.isin(second, first).all() for first, second in zip(whole, some, strict=True)]
    if batches is None or not repeats[0]:  # Rows that have no indices may come in any order.
        x, y = each(_made_up, x), torch.ones_like(y)
    return digest("", [torch.tensor(np.sort(whole[repeats]))]), (x, y)


def _hashes(batches: Iterable[Pair]) -> Array:
    """Of whole rows, and of their targets."""
    return np.hstack([[row_hashes([*parts(x), y]), row_hashes([y])] for x, y in batches])


def _made_up(like: Tensor) -> Tensor:
    steps = torch.arange(like.numel()).reshape(like.shape).sin().abs()
    return steps.to(like) if like.is_floating_point() else torch.ones_like(like)


class _SeededRows:
    """A data set that augments each row in the same way, in any process and at any time."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        _seed(int(np.max(index)))
        return self._dataset[index]

    def __getattr__(self, name: str) -> Any:
        """A `worker_init_fn` may look into the data set."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)


def _seed(seed: int) -> None:
    for set_seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
        set_seed(seed)
