"""Rows that come from a `DataLoader`, and need not fit in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.data.inputs import ArrayInputs, refuse_graphs
from pyro_mcd.models.batch import Batch

DEFAULT_KEY = "labels"
_SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


@dataclass(frozen=True)
class Stream:
    """A loader whose batches are (x, y), (x₁, x₂, ..., y), or dicts with y under `key`."""

    loader: DataLoader[Any]
    key: str = DEFAULT_KEY

    @property
    def is_sharded(self) -> bool:
        """Whether each process is given its own rows."""
        return isinstance(self.loader.sampler, DistributedSampler)

    @property
    def is_ordered(self) -> bool:
        return isinstance(self._sampler, SequentialSampler)

    @property
    def _sampler(self) -> Any:
        return getattr(self.loader.batch_sampler, "sampler", self.loader.sampler)

    def epoch(self, number: int) -> Iterator[tuple[Any, Any]]:
        if isinstance(self.loader.sampler, DistributedSampler):
            self.loader.sampler.set_epoch(number)
        return map(self._split, self.loader)

    def every_row(self) -> Iterator[tuple[Any, Any]]:
        """One epoch, with the last short batch that `drop_last` would hide from a count."""
        return self._through(self.loader.sampler) if self.loader.drop_last else self.epoch(0)

    def whole(self) -> Iterator[tuple[Any, Any]]:
        """The same, with the rows of the other processes too."""
        dataset: Any = self.loader.dataset
        return self._through(RandomSampler(dataset)) if self.is_sharded else self.every_row()

    def _through(self, sampler: Any) -> Iterator[tuple[Any, Any]]:
        loader = self.loader
        whole = DataLoader(
            loader.dataset,
            loader.batch_size,
            sampler=None if isinstance(loader.dataset, IterableDataset) else sampler,
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
        )
        return Stream(whole, self.key).epoch(0)

    def inputs(self, inputs: ArrayInputs) -> Iterator[Batch]:
        """The inputs alone, in their order, whether or not the batches have targets."""
        if isinstance(self._sampler, _SHUFFLERS) or self.is_sharded:
            raise ValueError(
                "the loader shuffles or shares out its rows, so predictions could not be matched "
                "with them; make it with shuffle=False and no sampler"
            )
        if self.loader.drop_last:
            raise ValueError("the loader has drop_last=True, so some rows would get no prediction")
        with seeded(0):  # A loader draws from torch's global generator, even if it is in order.
            batches = iter(self.loader)
        while True:
            with seeded(0):
                batch = next(batches, None)
            if batch is None:
                return
            if isinstance(batch, list | tuple):
                spread = inputs.several and inputs.keys is None and hasattr(batch[0], "shape")
                batch = batch[: len(inputs.parts)] if spread else batch[0]
            yield inputs.encode(batch)

    def _split(self, batch: Any) -> tuple[Any, Any]:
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
