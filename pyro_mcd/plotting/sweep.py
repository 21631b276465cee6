"""One column of the user's table as an axis, with the other columns held still."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes

from pyro_mcd._utils.checks import check_choice
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Inputs
from pyro_mcd.data.outliers import ordinary_span
from pyro_mcd.data.tables.columns import CYCLES
from pyro_mcd.data.tables.table_inputs import TableInputs, match_columns
from pyro_mcd.plotting.style import label_ticks

POINTS, POINTS_PER_CYCLE, MAX_LABELS = 200, 6, 20
# How far the axis runs past the rows, as a share of their range.
MARGIN = 0.25
_DAY = pd.Timedelta(days=1)


class NoAxisError(ValueError):
    """This column cannot be drawn along an axis."""


@dataclass(frozen=True)
class Sweep:
    """The `rows` to predict, and the places on the axis of those and of the user's own.

    Dates are placed by Matplotlib's date numbers, and labels at 0, 1, 2 and so on.
    """

    name: str
    kind: str
    rows: pd.DataFrame
    places: Array
    own_places: Array
    ticks: tuple[str, ...] = ()
    skips_cycles: bool = False

    @classmethod
    def of(cls, inputs: Inputs, x: Any, table: pd.DataFrame, column: int) -> Self:
        """`table` is `x` as `inputs` reads it."""
        cells, kind = table.iloc[:, column], _kinds(inputs, table)[column]
        name = str(cells.name)
        if cells.isna().all():
            raise NoAxisError(f"the feature {name!r} is missing in every row of x")
        ticks: tuple[str, ...] = ()
        unit, skips_cycles = _unit(x, name), False
        values: Any
        if kind == "number":
            own = places_of(cells)
            values = places = _range(own)
        elif kind == "date":
            assert isinstance(inputs, TableInputs)
            values, skips_cycles = _dates(cells, inputs.columns[column].cycles)
            places, own = places_of(values), places_of(cells)
            if skips_cycles:
                days = round(places[1] - places[0])
                unit = f"{unit}, " * bool(unit) + ("daily" if days == 1 else f"every {days} days")
        else:
            codes, values = pd.factorize(cells, sort=True)
            if len(values) > MAX_LABELS:
                raise NoAxisError(
                    f"the feature {name!r} has {len(values)} labels in x, and an axis has room "
                    f"for {MAX_LABELS}: pass only the rows with the labels to show"
                )
            places, own = np.arange(len(values)), np.where(codes < 0, np.nan, codes)
            ticks = tuple(map(str, values))
        typical = {place: [_typical(table.iloc[:, place])] for place in range(table.shape[1])}
        rows = pd.DataFrame(typical).iloc[[0] * len(places)].reset_index(drop=True)
        rows[column] = values
        label = f"{name} ({unit})" if unit else name
        rows = rows.set_axis(table.columns, axis=1)
        return cls(label, kind, rows, places, own, ticks, skips_cycles)

    def set_ticks(self, axes: Axes) -> None:
        if self.kind == "date":
            axes.xaxis_date()
            axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        elif self.ticks:
            label_ticks(axes, self.ticks)


def find_column(inputs: Inputs, table: pd.DataFrame, feature: int | str) -> int:
    names = list(map(str, table.columns))
    if isinstance(inputs, TableInputs) and feature in set(inputs.given) - set(names):
        raise NoAxisError(f"the fit left out the column {feature!r}, so nothing changes along it")
    check_choice("feature", feature, names if isinstance(feature, str) else range(len(names)))
    return names.index(feature) if isinstance(feature, str) else feature


def default_column(inputs: Inputs, table: pd.DataFrame, predicted: Array) -> int:
    """The number most correlated with the predictions; else such a date; else the fewest labels."""
    kinds = _kinds(inputs, table)
    known = [place for place in range(len(kinds)) if table.iloc[:, place].notna().any()]

    def strength(place: int) -> float:
        with np.errstate(invalid="ignore", divide="ignore"):
            pair = pd.DataFrame({0: places_of(table.iloc[:, place]), 1: predicted})
            return float(np.nan_to_num(abs(pair.corr().to_numpy()[0, 1])))

    for kind in ("number", "date"):
        if found := [place for place in known if kinds[place] == kind]:
            return max(found, key=strength)
    return min(known, key=lambda place: table.iloc[:, place].nunique(), default=0)


def places_of(cells: Any) -> Array:
    """Where numbers or dates lie on an axis."""
    if cells.dtype.kind == "M":
        return np.asarray(dates.date2num(cells.to_numpy("datetime64[us]")))
    return np.asarray(cells.to_numpy(np.float64, na_value=np.nan))


def _kinds(inputs: Inputs, table: pd.DataFrame) -> list[str]:
    if isinstance(inputs, TableInputs):
        return [column.kind for column in inputs.columns]
    return ["number"] * table.shape[1]


def _unit(x: Any, name: str) -> str:
    """That into which reading the table has turned the column."""
    if not isinstance(x, pd.DataFrame) or not any(dtype.kind in "mM" for dtype in x.dtypes):
        return ""
    dtype = x.dtypes.iloc[match_columns(x, [name])[0]]
    return "seconds" if dtype.kind == "m" else "UTC" * isinstance(dtype, pd.DatetimeTZDtype)


def _range(places: Array) -> Array:
    low, high = ordinary_span(places)
    margin = MARGIN * (high - low or 1.0)
    return np.linspace(low - margin, high + margin, POINTS)


def _dates(cells: "pd.Series[Any]", cycles: tuple[str, ...]) -> tuple[pd.DatetimeIndex, bool]:
    """Evenly spaced dates, and whether they step over any cycle.

    A cycle that so few points cannot follow would show as a slow wave that is not there. The step
    is then a whole number of its periods, which holds it at one phase.
    """
    first = cells.min().as_unit("us")
    days = np.unique(((cells.dropna() - first) / _DAY).to_numpy(np.float64))
    grid, skips = _range(days), False
    if cycles and len(days) > 1:
        # Daily rows say nothing of the hours between them.
        spacing = float(np.median(np.diff(days)))
        step = spacing * math.ceil((grid[1] - grid[0]) / spacing)
        for period in sorted(CYCLES[cycle] for cycle in cycles):
            if step > max(spacing, period / POINTS_PER_CYCLE):
                step, skips = period * math.ceil(step / period), True
        grid = step * np.arange(math.floor(grid[0] / step), math.ceil(grid[-1] / step) + 1)
    offsets = (grid * (_DAY / pd.Timedelta(microseconds=1))).round().astype("timedelta64[us]")
    return pd.DatetimeIndex(first.to_datetime64() + offsets, tz=first.tz), skips


def _typical(cells: "pd.Series[Any]") -> Any:
    if cells.dtype.kind in "iufM" and cells.nunique() > 2:
        # Between two dates lies a time of day that no row may have.
        return cells.quantile(0.5, "lower" if cells.dtype.kind == "M" else "linear")
    return cells.value_counts(dropna=False).index[0]
