"""Rows that come from a `DataLoader`, which is judged by the indices that it draws."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.inputs import ArrayInputs, refuse_graphs

# From one process's value to those of all the processes.
Gather = Callable[[Any], list[Any]]
DEFAULT_KEY = "labels"
# A sampler has shown all its rows once so many draws for each bring no new one.
PATIENCE = 20
# The search for them would take too long if an epoch had under one in so many.
MOST_EPOCHS = 100


@dataclass(frozen=True, eq=False)
class Stream:
    """A loader whose batches are (x, y), (x₁, x₂, ..., y), or dicts with y under `key`.

    `distinct` has batches of indices that hold each row once, unless the data set has no indices.
    The stream `is_sharded` if each process draws rows of its own.
    """

    loader: DataLoader[Any]
    key: str
    distinct: list[Array] | None
    is_sharded: bool

    @classmethod
    def of(cls, loader: DataLoader[Any], key: Any, gather: Gather | None = None) -> Self:
        if not isinstance(key, str | None):
            raise ValueError("a DataLoader holds its own targets: leave y out, or give its key")
        with seeded(0):
            if not (own := drawn_indices(loader, 0)):
                return cls(loader, key or DEFAULT_KEY, None, False)
            each = gather(own) if gather else [own]
            distinct = _distinct(loader, list(itertools.chain(*each)))
        is_sharded = any(np.setxor1d(joined(own), joined(other)).size for other in each)
        return cls(loader, key or DEFAULT_KEY, distinct, is_sharded)

    @property
    def is_ordered(self) -> bool:
        return self.distinct is not None and bool((np.diff(joined(self.distinct)) > 0).all())

    def epoch(self, number: int) -> Iterator[tuple[Any, Any]]:
        _set_epoch(self.loader, number)
        return map(self.split, self.loader)

    def each_row_once(self) -> Iterator[tuple[Any, Any]]:
        """With those of the other processes, and the last ones that `drop_last` would hide."""
        return map(self.split, loader_of(self.loader, self.distinct))

    def split(self, batch: Any) -> tuple[Any, Any]:
        refuse_graphs(batch)
        if isinstance(batch, Mapping):
            if self.key not in batch:
                raise ValueError(
                    f"the loader's batches have the keys {list(batch)}; "
                    "pass the target's key as y, as in fit(loader, 'label')"
                )
            return {key: part for key, part in batch.items() if key != self.key}, batch[self.key]
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise ValueError("each of the loader's batches must be a pair (x, y), or a dict")
        x = batch[0] if len(batch) == 2 else batch[:-1]
        return tuple(x) if isinstance(x, list) else x, batch[-1]


def array_inputs(inputs: Any) -> ArrayInputs:
    if not isinstance(inputs, ArrayInputs):
        raise ValueError("the model was fitted on a DataFrame, so it cannot take a DataLoader")
    return inputs


def drawn_indices(loader: Any, epoch: int) -> list[Array] | None:
    """One epoch's batches, with no row loaded. None if the data set is not read by position."""
    if isinstance(loader.dataset, IterableDataset) or not isinstance(loader.dataset, Sized):
        return None
    _set_epoch(loader, epoch)
    is_batched, size = loader.batch_sampler is not None, len(loader.dataset)
    sampler = loader.batch_sampler if is_batched else loader.sampler
    if loader.drop_last:
        sampler = BatchSampler(loader.sampler, loader.batch_size, drop_last=False)
    batches, count = [], 0
    for batch in map(np.asarray, sampler):
        if batch.dtype.kind not in "iu" or batch.ndim > 1 or batch.max() >= size:
            return None
        batches.append(batch)
        if (count := count + batch.size) >= PATIENCE * size:  # A sampler may have no end.
            break
    return batches


def loader_of(loader: Any, batches: Sequence[Array] | None, **changes: Any) -> DataLoader[Any]:
    """A copy that loads just these batches, or for None every row that the data set yields."""
    changes |= {"drop_last": False, "in_order": True, "persistent_workers": False}
    if batches is None:  # Several workers would mix their rows, and may each yield them all.
        changes["num_workers"] = min(1, loader.num_workers)
    else:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        changes[name] = [batch.tolist() for batch in batches]
    # A new loader would lose what a subclass does, and torch refuses to set these attributes.
    own: DataLoader[Any] = copy.copy(loader)
    vars(own).update(changes, generator=None)
    return own


def joined(batches: Sequence[Array]) -> Array:
    return np.concatenate([np.arange(0), *map(np.ravel, batches)], dtype=np.int64)


def _distinct(loader: Any, first: list[Array]) -> list[Array]:
    """Batches only lose rows, since rows from different ones may not be of one shape."""
    seen, epoch = np.zeros(len(loader.dataset), bool), first
    distinct, found, idle, number, length = [], 0, 0, 0, len(joined(first))
    while epoch and found < len(seen) and idle <= PATIENCE * found:
        if found > MOST_EPOCHS * length:
            raise ValueError(
                f"the loader draws {length} rows in an epoch, from over {found}, so its rows "
                "cannot be counted. Let its sampler draw as many as there are."
            )
        drawn = joined(epoch)
        idle = idle + len(drawn) if seen[drawn].all() else 0
        for batch in () if idle else epoch:
            if len(new := pd.unique(batch[~seen[batch]])):
                distinct.append(new if batch.ndim else batch)
                seen[new], found = True, found + len(new)
        epoch = drawn_indices(loader, number := number + 1) or []
    return distinct


def _set_epoch(loader: DataLoader[Any], number: int) -> None:
    batches = loader.batch_sampler
    for sampler in (loader.sampler, batches, getattr(batches, "sampler", None)):
        getattr(sampler, "set_epoch", lambda _: None)(number)
