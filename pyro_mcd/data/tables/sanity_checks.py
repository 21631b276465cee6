"""Signs that a table can be read, but does not mean what it seems to."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.tables.cells import Cells, as_text, matches, where

# A total is this many times any of its terms, which have at least this many distinct values.
TOTAL_OVER_TERM, FEWEST_TERMS = 3, 6
RANGES_AWAY = 5
_SUMMARY = r"(?:grand |sub[ -]?|overall )?(?:totals?|sum|average|avg|mean|median)[.:]?"
_STATISTIC = rf"{_SUMMARY}|(?:min|max|minimum|maximum|std|sd|stdev|count)[.:]?"
_LIKE_QUANTITY = r"(?!\d+(?:st|nd|rd|th)\b)(?:[<>~] ?|[A-Z]{3} )?[+-]?\d[\d.,:]* ?[^\d.,]{0,16}"


def rows_above_summaries(table: pd.DataFrame, declared: Collection[str] = ()) -> int:
    """How many rows precede last ones that are labelled, as no other is, Total or the like."""
    for name, cells in [("index", table.index.to_series()), *table.items()] if len(table) else ():
        if name in declared or not re.fullmatch(_STATISTIC, str(cells.iloc[-1]).strip(), re.I):
            continue
        labels = as_text(cells).str.lower()
        ordinary = (~matches(labels, _STATISTIC) | labels.duplicated(keep=False)).to_numpy()
        closing = ~np.logical_or.accumulate(ordinary[::-1])[::-1]
        if cells.dtype != "category" and matches(labels[closing], _SUMMARY).any():
            notify(
                f"{where(cells.rename(str(name)), closing)}, so the row is set aside as a summary. "
                "If it is data, make the column categorical (--categorical)."
            )
            return int((~closing).sum())
    return len(table)


def check_totals(cells: Cells) -> None:
    """Only a notice, even for the target, since the match may be chance."""
    if cells.dtype.kind not in "iuf":
        return
    values = np.nan_to_num(cells.to_numpy(float, na_value=np.nan))
    top = np.abs(values).argmax()
    if any(
        np.isclose(values[top], terms.sum(), 1e-4, 0)  # The terms may have been rounded since.
        and len(np.unique(terms)) >= FEWEST_TERMS
        and abs(values[top]) > TOTAL_OVER_TERM * np.abs(terms).max()
        for terms in (values[:top], np.delete(values, top))
    ):
        total = where(cells, np.arange(len(cells)) == top)
        notify(f"{total}, which is the sum of other rows. If it is a total, remove the row.")


def has_na_as_code(text: Cells) -> bool:
    """Whether NA stands among other two-letter codes, as for Namibia or North America."""
    labels = set(text.dropna().unique()) - {""}
    return "NA" in labels and len(labels) > 2 and all(len(c) == 2 and c.isupper() for c in labels)


def check_labels(text: Cells) -> None:
    """Of a column that is about to be read as labels, though nobody said that it holds them."""
    if has_na_as_code(text):
        notify(
            f"NA counts as missing in {text.name!r}. If it is a code, make the column "
            "categorical (--categorical)."
        )
    like = text.isin([t for t in text.dropna().unique() if re.fullmatch(_LIKE_QUANTITY, t)])
    if like.mean() > 1 / 4 and text[like].nunique() > 1:
        notify(
            f"{where(text, like)}. These look like quantities, but are read as labels, because "
            "the column has other units or words too. To use numbers, give them all one unit."
        )
    # An Average that recurs is a grade, but a Total that recurs is a subtotal.
    lower = text.str.lower()
    once = matches(lower, rf"{_SUMMARY}(?: .*)?|.* {_SUMMARY}") & ~text.duplicated(keep=False)
    if (summary := once | matches(lower, r"(?:sub-?)?totals?:?")).any():
        notify(f"{where(text, summary)}. If that row sums up others, remove it.")


def check_range(name: str, values: Array, low: float, high: float) -> None:
    margin = RANGES_AWAY * (high - low)
    if (far := (values < low - margin) | (values > high + margin)).any():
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
