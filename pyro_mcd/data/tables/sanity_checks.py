"""Signs that a table can be read, but does not mean what it seems to."""

import re

import numpy as np

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.tables.cells import Cells, where

# A total is this many times any of its terms, which have at least this many distinct values.
TOTAL_OVER_TERM, FEWEST_TERMS = 3, 6
# Relative. The terms may have been rounded for display after they were summed.
TOTAL_TOLERANCE = 1e-4
FEWEST_QUANTITIES = 10
RANGES_AWAY = 5
# A spreadsheet's numbers for the years 1954 to 2091.
SERIAL_DATES = 20_000, 70_000


def find_total(values: Array) -> int | None:
    """The place of a value that is the sum of all above it, or of all the others."""
    values = np.nan_to_num(values)
    sizes = np.abs(values)
    above = np.cumsum(values) - values
    largest_above = np.concatenate([[0], np.maximum.accumulate(sizes)[:-1]])
    sums = np.isclose(values, above, TOTAL_TOLERANCE, 0) & (sizes > TOTAL_OVER_TERM * largest_above)
    for place in np.flatnonzero(sums):
        if len(np.unique(values[:place])) >= FEWEST_TERMS:
            return int(place)
    top = int(sizes.argmax())
    others = np.delete(values, top)
    if (
        np.isclose(values[top], others.sum(), TOTAL_TOLERANCE, 0)
        and sizes[top] > TOTAL_OVER_TERM * np.abs(others).max(initial=0)
        and len(np.unique(others)) >= FEWEST_TERMS
    ):
        return top
    return None


def check_totals(cells: Cells, *, is_target: bool) -> None:
    """Among many inputs one may match by chance, so only the target's total is an error."""
    if cells.dtype.kind not in "iuf":
        return
    if (place := find_total(cells.to_numpy(float, na_value=np.nan))) is None:
        return
    message = (
        f"{where(cells, np.arange(len(cells)) == place)}, which is the sum of other rows. "
        "Remove any rows of totals."
    )
    if is_target:
        raise ValueError(message)
    notify(message)


def has_na_as_code(text: Cells) -> bool:
    """Whether NA stands among other two-letter codes, as for Namibia or North America."""
    labels = set(text.dropna().unique()) - {""}
    return "NA" in labels and len(labels) > 2 and all(len(c) == 2 and c.isupper() for c in labels)


def check_labels(text: Cells) -> None:
    """Of a column that is about to be read as labels, though nobody said that it holds them."""
    if has_na_as_code(text):
        notify(
            f"In {text.name!r}, NA counts as missing. If it is a code like the others, make the "
            "column categorical (--categorical)."
        )
    counts = text.value_counts()
    numeric = counts[counts.index.str.fullmatch(r"[<>~]? ?[+-]?\d[\d.,]* ?[^\d.,]{0,8}")]
    if len(numeric) > FEWEST_QUANTITIES and numeric.sum() > counts.sum() / 4:
        notify(
            f"{text.name!r} is read as labels, though many look like quantities, such as "
            f"{numeric.index[0]!r}. To use it as a number, remove the units and words."
        )


def check_serial_dates(name: str, values: Array) -> None:
    """They are not converted, since programs count their days from different years."""
    low, high = SERIAL_DATES
    named = re.search(r"(?<![a-z])date|Date|DATE", name)
    if named and low <= np.nanmin(values) and np.nanmax(values) <= high:
        notify(
            f"{name!r} is read as a quantity, though it may hold a spreadsheet's serial dates. "
            "To have seasons and weekdays count, save it formatted as dates."
        )


def check_range(name: str, values: Array, low: float, high: float) -> None:
    reach = RANGES_AWAY * (high - low)
    if (far := (values < low - reach) | (values > high + reach)).any():
        notify(
            f"{name!r} is far outside its training range of {low:g} to {high:g} in {far.sum()} "
            f"row(s), as with {values[far][0]:g}. Is it in the same units?"
        )


def check_per_cent(text: Cells, numbers: Cells, usual: float) -> None:
    """37% is 0.37, which lies within the range of a column that was trained on 37."""
    signed = text.str.contains("%", na=False).to_numpy(bool)
    if usual > 2 and signed.any() and numbers[signed].median() < usual / 10:
        notify(
            f"{where(text, signed)}, which is read as a fraction, but the training values were "
            f"about {usual:g}. If they were per cents too, remove the sign."
        )
