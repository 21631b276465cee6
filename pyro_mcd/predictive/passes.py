"""Going through a prediction's rows a block at a time, and joining the blocks' results."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice, zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor

from pyro_mcd.data.arrays import Array
from pyro_mcd.data.tables.unknown import CANDIDATES, Filled, UnknownCells
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.batch import Batch
from pyro_mcd.predictive.draws import Block, Compute
from pyro_mcd.predictive.mixture import Mixture
from pyro_mcd.predictive.ready_block import ReadyBlock

# Up to this many outputs are kept, so that a second result does not run the model again.
KEPT_OUTPUTS = 2**24
# Small results, kept between large temporary ones, fragment the heap. So they are joined early.
BLOCKS_PER_JOIN = 16
# Rows with unknown cells have inputs for each draw, of which a block holds this many.
FILLED_NUMBERS = 2**22


class DrawSource(Protocol):
    """`Draws`, or its counterpart for a method that has no weights."""

    @property
    def count(self) -> int: ...
    def blocks(self, chunks: Iterable[Batch], columns: int, together: bool) -> Iterator[Any]: ...
    def with_own_rows(self, rows: Filled) -> Mixture:
        """Each draw at its own version of some rows."""

    def running(self, rows: int) -> AbstractContextManager[None]: ...
    def chain_of_each(self) -> Array | None: ...


class Passes:
    """Over the `rows` rows in `chunks`, under the same draws each time.

    Those that have `unknown` cells are then gone through again, and get the results of that.
    """

    def __init__(
        self,
        draws: DrawSource,
        chunks: Iterable[Batch],
        rows: int,
        targets: Targets,
        unknown: UnknownCells | None = None,
    ) -> None:
        self.draws, self.rows, self._chunks, self._columns = draws, rows, chunks, targets.columns
        self.keeps = targets.layout is None and draws.count * rows * self._columns <= KEPT_OUTPUTS
        self._unknown = unknown if unknown and len(unknown.rows) else None
        self._kept: dict[str, list[Any]] = {}

    def over(
        self, compute: Callable[[Block], Sequence[Tensor]], together: bool = False
    ) -> list[Tensor]:
        """The results that every block gives, each joined along its first axis."""
        with self.draws.running(self.rows):
            results = _computed(compute, self._blocks(together))
            if (unknown := self._unknown) is None:
                return results
            filled = _computed(compute, self._held("filled", self._filled_blocks(unknown)))
        # Their draws include the curvature's, so they have nothing for what integrates over it.
        pairs = zip_longest(results, filled, fillvalue=torch.zeros(1))
        return [_replaced(whole, unknown.rows, part) for whole, part in pairs]

    def by_element(self, compute: Compute, *targets: Tensor) -> list[Tensor]:
        """See `Block.by_element`."""
        return self.over(lambda b: b.by_element(compute, *(y[b.rows] for y in targets)), True)

    def row_size(self) -> int:
        with self.draws.running(self.rows):
            return next(iter(self._blocks(False))).row_size()

    def _blocks(self, together: bool) -> Iterable[Block]:
        return self._held("all", self.draws.blocks(self._chunks, self._columns, together))

    def _filled_blocks(self, unknown: UnknownCells) -> Iterator[ReadyBlock]:
        width, versions = self.row_size(), self.draws.count + CANDIDATES
        size = 1 + FILLED_NUMBERS // (versions * max(width, unknown.x.shape[1]))
        for some in (slice(start, start + size) for start in range(0, len(unknown.rows), size)):
            mixture = self.draws.with_own_rows(unknown.filled(some))
            yield ReadyBlock(torch.from_numpy(unknown.rows[some]), mixture, width)

    def _held(self, name: str, blocks: Iterable[Any]) -> Iterable[Any]:
        if self.keeps and name not in self._kept:
            self._kept[name] = list(blocks)
        return self._kept.get(name, blocks)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}


def _computed(compute: Callable[[Any], Sequence[Tensor]], blocks: Iterable[Any]) -> list[Tensor]:
    if isinstance(blocks, list) and len(blocks) == 1:
        return [each.cpu() for each in compute(blocks[0])]
    results = ([each.cpu() for each in compute(block)] for block in blocks)
    runs = iter(lambda: list(islice(results, BLOCKS_PER_JOIN)), [])
    return _each_joined([_each_joined(run) for run in runs])


def _replaced(whole: Tensor, rows: Array, part: Tensor) -> Tensor:
    """A result that is the same under every draw may have had only one column for them all."""
    whole = whole.expand(-1, *torch.broadcast_shapes(whole.shape[1:], part.shape[1:])).clone()
    whole[rows] = part.to(whole)
    return whole


def _each_joined(found: list[list[Tensor]]) -> list[Tensor]:
    return [_joined([own.pop(0) for own in found]) for _ in range(min(map(len, found)))]


def _joined(blocks: Sequence[Tensor]) -> Tensor:
    """Blocks of shorter sequences are padded at their ends with NaN."""
    if len({block.shape[1:] for block in blocks}) == 1:
        return blocks[0] if len(blocks) == 1 else torch.cat(list(blocks))
    shape = [max(sizes) for sizes in zip(*(block.shape[1:] for block in blocks), strict=True)]
    dtype = blocks[0].dtype if blocks[0].is_floating_point() else torch.float64
    whole, done = torch.full((sum(map(len, blocks)), *shape), math.nan, dtype=dtype), 0
    for block in blocks:
        whole[(slice(done, done := done + len(block)), *map(slice, block.shape[1:]))] = block
    return whole
