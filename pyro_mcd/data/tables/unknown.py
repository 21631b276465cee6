"""Cells that the model cannot read, which each draw fills with another possible value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.tables.cells import Cells, as_text
from pyro_mcd.data.tables.columns import Column
from pyro_mcd.data.tables.spellings import label_key

CANDIDATES = 16


class Filled(NamedTuple):
    """Versions of some rows' inputs, of shape (versions, rows, inputs).

    Attributes:
        by_draw: one version for each draw.
        candidates: a few whose values span those that training had, and so include no new label.
    """

    by_draw: Tensor
    candidates: Tensor


@dataclass(frozen=True, eq=False)
class _Cells:
    """Some of one column's. A row takes the `fills` in turn, from the one at its `start`."""

    inputs: slice
    are_unknown: Array
    starts: Array
    fills: Array
    candidates: Array


class UnknownCells:
    """Those of a typed `table`, under so many `draws`. `rows` are the positions that have any.

    A row's turn comes from its content, so that rows are filled independently, and yet in the same
    way among any companions. Rows with the same new label share their turn, as they do its effect.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        table: pd.DataFrame,
        encode: Callable[[pd.DataFrame], Tensor],
        draws: int,
        seed: int,
    ) -> None:
        unknown = np.array([column.unknown(table[column.name]) for column in columns])
        self.rows, self._draws = np.flatnonzero(unknown.any(0)), draws
        table, unknown = table.iloc[self.rows], unknown[:, self.rows]
        self.x = encode(table).numpy() if len(table) else np.empty((0, 0))
        # In float32, so that a number counts as the same after it has been written to a file.
        by_row = _hashes(pd.Series([row.tobytes() for row in self.x.astype(np.float32)]), draws)
        ends = np.cumsum([0, *(len(column.bounded) for column in columns)])
        self._cells = []
        for place in np.flatnonzero(unknown.any(1)).tolist():
            column, cells = columns[place], table[columns[place].name]
            inputs, is_new = slice(*ends[place : place + 2]), column.new_labels(cells)
            for new, own in ((False, unknown[place] & ~is_new), (True, is_new)):
                if own.any():
                    keys = as_text(cells).fillna("").map(label_key) if new else None
                    starts = by_row if keys is None else _hashes(keys, draws)
                    rng = np.random.default_rng(spawn_seed(seed, place))
                    fills = column.fills(draws, rng, new), column.fills(CANDIDATES, rng, False)
                    self._cells.append(_Cells(inputs, own, starts, *fills))

    def filled(self, some: slice) -> Filled:
        """`some` of the `rows`."""
        x, candidates = (np.repeat(self.x[None, some], n, 0) for n in (self._draws, CANDIDATES))
        turns = np.arange(self._draws)[:, None]
        for cells in self._cells:
            own = cells.are_unknown[some]
            x[:, own, cells.inputs] = cells.fills[(turns + cells.starts[some][own]) % self._draws]
            candidates[:, own, cells.inputs] = cells.candidates[:, None]
        return Filled(torch.from_numpy(x), torch.from_numpy(candidates))


def _hashes(keys: Cells, count: int) -> Array:
    """Whole numbers below `count`, which are the same in every process."""
    return (pd.util.hash_array(keys.to_numpy(object)) % count).astype(int)
