"""Cells that lie far from all the others in their column, as a slip or a code like 9999 does."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pyro_mcd.data.arrays import Array

# Outliers are further from the median than any other by this factor, which grows with their
# share of the rows, since many cells are more likely to be the column's own tail.
GAP, GAP_PER_SHARE = 5.0, 250.0
MOST_SHARE = 0.2
# So many more of the others must be off the median, or a column of zeros would set the scale.
FEWEST_OTHERS = 10
# A code for a missing value comes this often, and this many deviations beyond all other values.
FEWEST_REPEATS, CODE_GAP = 3, 2.0


class Outliers(NamedTuple):
    """The outlying `rows` of a `column`, and the span of its other cells."""

    column: int
    rows: Array
    low: float
    high: float


def find_outliers(table: Tensor) -> list[Outliers]:
    """Of a table of shape (rows, columns)."""
    columns = (np.ascontiguousarray(column) for column in table.detach().cpu().numpy().T)
    return [found for place, values in enumerate(columns) if (found := _of_column(place, values))]


def repeated_far_values(values: Array) -> list[float]:
    """The lowest or the highest of a column without gaps, if it looks like a code.

    Zero is too often real for that, as in the product of a flag and a height.
    """
    found = []
    for end in (values.min(), values.max()) if len(values) else ():
        others = values[values != end].astype(float)
        if len(values) - len(others) < FEWEST_REPEATS or len(others) < FEWEST_OTHERS:
            continue
        is_far = np.abs(others - end).min() > CODE_GAP * others.std()
        if end and is_far and len(np.unique(others)) >= FEWEST_OTHERS:
            found.append(float(str(end)))  # With the digits that it has in its own precision.
    return found


def ordinary_span(values: Array) -> tuple[float, float]:
    """The lowest and highest of the cells that are neither outliers nor missing."""
    known = values[~np.isnan(values)]
    found = _of_column(0, known)
    return (found.low, found.high) if found else (float(known.min()), float(known.max()))


def _of_column(place: int, values: Array) -> Outliers | None:
    if not (count := int((~np.isnan(values)).sum())):
        return None
    distances = np.abs(values - np.float64(np.nanmedian(values)))
    ordered = np.sort(distances[distances > 0])[::-1]
    counts = np.arange(1, min(int(MOST_SHARE * count), (len(ordered) - FEWEST_OTHERS) // 2) + 1)
    apart = ordered[counts - 1] / (GAP + GAP_PER_SHARE * counts / count) > ordered[counts]
    if not apart.any():
        return None
    is_outlier = distances > ordered[counts[apart][-1]]
    others = values[~is_outlier]
    return Outliers(
        place, np.flatnonzero(is_outlier), float(np.nanmin(others)), float(np.nanmax(others))
    )
