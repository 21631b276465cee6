"""Knowing a loader's rows again, in whatever order and under whatever augmentation they come."""

import hashlib
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.stream import Stream, joined, loader_of

# So many rows are read again, to see whether they come out the same.
REPEATED_ROWS = 1000


def row_hashes(tensors: Sequence[Tensor]) -> Array:
    rows = zip(*(tensor.numpy() for tensor in tensors), strict=True)
    digests = (hashlib.sha256(b"".join(part.tobytes() for part in row)).digest() for row in rows)
    return np.frombuffer(b"".join(digest[:8] for digest in digests), np.int64)


def digest_of(tensors: Sequence[Tensor]) -> str:
    digest = hashlib.sha256(repr([tuple(tensor.shape) for tensor in tensors]).encode())
    for tensor in tensors:
        digest.update(np.ascontiguousarray(tensor.numpy()).data)
    return digest.hexdigest()


def fingerprint_of(
    stream: Stream, encode: Callable[[Any, Any], list[Tensor]]
) -> tuple[str, list[Tensor]]:
    """A digest of the rows, and a batch that is the same in every run. `encode` gives y last.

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

    def hashes(batches: Any, most: float) -> tuple[Array, list[Tensor]]:
        """Of whole rows, and of their targets."""
        found, first, count = [], None, 0
        _seed(0)
        for batch in loader_of(loader, batches, **changes):
            tensors = encode(*stream.split(batch))
            found.append([row_hashes(tensors), row_hashes(tensors[-1:])])
            first = first or tensors
            if (count := count + len(tensors[-1])) >= most:
                break
        return np.hstack(found), first or []

    states = np.random.get_state(), random.getstate()
    try:
        with seeded(0):
            (whole, first), (some, other) = hashes(batches, np.inf), hashes(again, REPEATED_ROWS)
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
    repeats = [np.isin(second, each).all() for each, second in zip(whole, some, strict=True)]
    if not repeats[0] or (batches is None and digest_of(first) != digest_of(other)):
        first = [*map(_made_up, first[:-1]), torch.ones_like(first[-1])]
    return digest_of([torch.tensor(np.sort(whole[repeats]))]), first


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
