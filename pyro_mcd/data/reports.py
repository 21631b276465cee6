"""Notices about cells that lie far from the others in their column, or never differ from them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.rows import row_name
from pyro_mcd.data.dataset import Dataset, StreamedDataset
from pyro_mcd.data.outliers import repeated_far_values
from pyro_mcd.data.tables.cells import Cells
from pyro_mcd.data.tables.table_inputs import TableInputs

DESCRIBED_COLUMNS, NAMED_COLUMNS = 3, 50
# A value that is usual in nearly all its columns, as full ink is in pixels, is no code.
LEAST_FAR_SHARE = 0.1


def report_rows(data: Dataset) -> None:
    """Of rows that are about to be trained on. None is set aside."""
    if isinstance(data, StreamedDataset) and data.stream.is_ordered:
        notify("The loader does not shuffle. If its rows are in some order, set shuffle=True.")
    columns = [(name, cells.dropna().to_numpy()) for name, cells in _numeric_columns(data)]
    # A value that is far in one column may be a code in the others too, where it looks usual.
    far_in = Counter(code for _, cells in columns for code in repeated_far_values(cells))
    for code in sorted(far_in):
        names = [name for name, cells in columns if (cells == code).any()]
        if far_in[code] < LEAST_FAR_SHARE * len(names):
            continue
        shown = str(code).removesuffix(".0")
        notify(
            f"{shown} repeats, far from the other values. It stands in {_listed(names)}. If it is "
            f"a code for a missing value, fit with missing=[{shown}]."
        )
    advice = "The rows are kept. If that is a slip, or a code for a missing value, correct it."
    if data.input_outliers:
        notify(f"{_described(data, 'x')} {advice}")
    if data.target_outliers:
        noise = "Only Student-t noise leaves a fit unmoved by such targets."
        notify(f"{_described(data, 'y')} {advice} {noise}")
    # A hand-written model may state its own noise, so a constant target is its own affair.
    if data.targets.kind != "real" or data.targets.as_given or data.epochs or data.y.dim() != 2:
        return
    table = pd.DataFrame(data.y.cpu().numpy(), columns=data.targets.names or None)
    names = [repr(name) for name in table.columns[table.nunique() == 1]]
    if names and len(data.distinct_rows) > 1:
        where = f" in column {_listed(names)}" * (table.shape[1] > 1)
        notify(f"y has only one value{where}, so the width of its intervals means nothing.")


def _described(data: Dataset, side: str) -> str:
    """A sentence for each of the first columns of "x" or "y" that have any."""
    table: Any = data.x if side == "x" else data.y
    found = data.input_outliers if side == "x" else data.target_outliers
    names = data.inputs.names if side == "x" else data.targets.names
    dates: Any = ()
    if side == "x" and isinstance(data.inputs, TableInputs):
        names = tuple(column.name for column in data.inputs.columns for _ in column.bounded)
        dates = [column.name for column in data.inputs.columns if column.kind == "date"]
    shown = [names[each.column] if names else each.column for each in found]
    sentences = []
    for place, (column, (row, *more), low, high) in enumerate(found[:DESCRIBED_COLUMNS]):
        value, others = f"{table[row, column]:g}", f"the others, from {low:.4g} to {high:.4g}"
        if (name := shown[place]) in dates:
            value, others = str(data.rows[name].iloc[row]), "the others"
        where = row_name(data.row_labels, row)
        where += f" in column {name!r}" if names or table.shape[1] > 1 else ""
        where += f", and {len(more)} more such" if more else ""
        sentences.append(f"{side} has {value} at {where}, far from {others}.")
    if rest := shown[DESCRIBED_COLUMNS:]:
        sentences.append(f"So it is in the columns {_listed([*map(repr, rest)])}.")
    return " ".join(sentences)


def _numeric_columns(data: Dataset) -> Iterator[tuple[str, Cells]]:
    """Each by its name in a message. A row that its weight repeats comes once."""
    once = np.unique(data.positions, return_index=True)[1]
    if data.inputs.is_table and data.epochs is None:
        is_frame = isinstance(data.rows, pd.DataFrame)
        table = data.rows if is_frame else pd.DataFrame(data.rows.numpy(), None, data.inputs.names)
        for name, cells in table.iloc[once].select_dtypes("number").items():
            yield repr(name) if isinstance(name, str) else f"column {name}", cells
    if data.targets.classes is None and data.y.dim() == 2:
        for name, cells in pd.DataFrame(data.y[once].numpy(), None, data.targets.names).items():
            yield f"the target {name!r}" if data.targets.names else "the target", cells


def _listed(names: list[str]) -> str:
    more = len(names) - NAMED_COLUMNS
    return ", ".join(names[:NAMED_COLUMNS]) + f" and {more} more" * (more > 0)
