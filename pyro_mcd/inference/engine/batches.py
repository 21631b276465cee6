"""Minibatches for every replica, gathered on the device where the data is."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd.inference.replica import Replica
from pyro_mcd.models.batch import Batch, Epochs, each, parts, rebuilt

# Its multiples fill the unit interval more evenly than any other number's.
_GOLDEN = (5**0.5 - 1) / 2


class Batches:
    """Endless epochs of each replica's examples, in its own random order, cut into equal batches.

    A batch may span two epochs, which keeps every step the same shape. Replicas of one size share
    a stream of shuffles, and each applies it to its own permutation of its examples: the cost of
    shuffling then does not grow with their number.
    """

    def __init__(self, replicas: Sequence[Replica], batch_size: int) -> None:
        self.size = min(batch_size, *(replica.size for replica in replicas))
        self._count = len(replicas)
        sources = {(id(replica.x), id(replica.y)): replica for replica in replicas}
        columns = zip(*([*parts(source.x), source.y] for source in sources.values()), strict=True)
        *x, self.y = (_join(list(column)) for column in columns)
        self.x = rebuilt(replicas[0].x, x)
        offsets, total = {}, 0
        for key, source in sources.items():
            offsets[key], total = total, total + len(source.y)

        by_size = defaultdict(dict)  # type: ignore[var-annotated]
        weighted, shares = any(replica.weights is not None for replica in replicas), {}
        for index, replica in enumerate(replicas):
            generator = torch.Generator().manual_seed(replica.seed)
            examples = torch.randperm(replica.size, generator=generator)
            if replica.indices is not None:
                examples = replica.indices[examples]
            if weighted:
                every = torch.ones(len(replica.y)) if replica.weights is None else replica.weights
                shares[index] = every[examples].double().cumsum(0) / every[examples].sum()
            by_size[replica.size][index] = examples + offsets[id(replica.x), id(replica.y)]
        device = self.y.device
        self._groups = [
            (_Shuffles(size), torch.stack(list(examples.values()), 1).to(device))
            for size, examples in by_size.items()
        ]
        self._shares = [
            torch.stack([shares[index] for index in examples]).to(device) if weighted else None
            for examples in by_size.values()
        ]
        self._drawn = 0
        grouped = [index for examples in by_size.values() for index in examples]
        self._ungroup = torch.tensor(grouped).argsort().to(device)

    def draw(self, steps: int) -> tuple[Batch, Tensor]:
        """Inputs and targets of shape (steps, replicas, batch, ...)."""
        picks = []
        for (shuffles, examples), shares in zip(self._groups, self._shares, strict=True):
            places = to_device(shuffles.take(steps * self.size), examples.device)
            if shares is None:
                picks.append(examples.index_select(0, places))
            else:
                picks.append(examples.gather(0, self._by_weight(places, shares)))
        self._drawn += steps * self.size
        index = picks[0] if len(picks) == 1 else torch.cat(picks, 1)[:, self._ungroup]
        index = index.view(steps, self.size, self._count).mT.flatten()
        shape = steps, self._count, self.size
        return (
            each(lambda part: part.index_select(0, index).unflatten(0, shape), self.x),
            self.y.index_select(0, index).unflatten(0, shape),
        )

    def _by_weight(self, places: Tensor, shares: Tensor) -> Tensor:
        """Systematic resampling: an epoch takes evenly spaced points of the summed `shares`."""
        size = shares.shape[1]
        epochs = (self._drawn + torch.arange(len(places), device=places.device)) // size
        points = (places + (epochs.double() * _GOLDEN + 0.5) % 1) / size
        found = torch.searchsorted(shares, points.expand(len(shares), -1).contiguous())
        return found.clamp_max(size - 1).T

    def skip(self, steps: int) -> None:
        self._drawn += steps * self.size
        for shuffles, _ in self._groups:
            shuffles.take(steps * self.size)


class StreamedBatches:
    """The same for one replica whose batches come from a loader, one step at a time."""

    def __init__(self, replica: Replica) -> None:
        assert replica.epochs is not None
        self._seed = replica.seed
        self._batches, self._drawn = self._endless(replica.epochs), 0

    def draw(self, steps: int) -> tuple[Batch, Tensor]:
        assert steps == 1
        # Its shuffles and augmentations then do not depend on the random numbers of training.
        with seeded(spawn_seed(self._seed, self._drawn)):
            x, y = next(self._batches)
        self._drawn += 1
        return each(lambda part: part[None, None], x), y[None, None]

    def skip(self, steps: int) -> None:
        self.draw(steps)

    @staticmethod
    def _endless(epochs: Epochs) -> Iterator[tuple[Batch, Tensor]]:
        for number in itertools.count():
            epoch = epochs(number)
            if (first := next(epoch, None)) is None:
                raise ValueError("the loader is empty on a later pass; it must be re-iterable")
            yield first
            yield from epoch


def trial_batches(
    replicas: Sequence[Replica], size: int, most: int, seed: int
) -> Iterator[list[Tensor]]:
    """The parts of x, and y, in at most this many batches of all the replicas' rows.

    If the rows do not all fit, those with a column's extreme come first, since they are rare.
    """
    sources = list({(id(replica.x), id(replica.y)): replica for replica in replicas}.values())
    share, generator = max(1, most // len(sources)), torch.Generator().manual_seed(seed)
    for source in sources[:most]:
        tensors = [*parts(source.x), source.y]
        order = torch.randperm(len(source.y), generator=generator)
        if 1 < share < len(order) / size:
            ends = (
                find(part, 0).indices.flatten()
                for part in tensors
                for find in (torch.min, torch.max)
            )
            rare = torch.cat(list(ends)).unique().cpu()
            order = torch.cat([rare[: share * size // 2], order])
        for start in range(0, min(len(order), share * size), size):
            rows = order[torch.arange(start, start + size) % len(order)]
            yield [part[rows] for part in tensors]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device's queued work."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class _Shuffles:
    def __init__(self, size: int) -> None:
        self._size = size
        self._generator = torch.Generator().manual_seed(size)
        self._left = torch.empty(0, dtype=torch.long)

    def take(self, count: int) -> Tensor:
        if (missing := count - len(self._left)) > 0:
            epochs = range(-(-missing // self._size))
            fresh = [torch.randperm(self._size, generator=self._generator) for _ in epochs]
            self._left = torch.cat([self._left, *fresh])
        taken, self._left = self._left[:count], self._left[count:]
        return taken


def _join(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
