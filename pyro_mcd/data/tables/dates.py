"""Dates, times of day and durations as people write them."""

import numpy as np
import pandas as pd

from pyro_mcd.data.tables.cells import Cells, Spelling, is_missing, matches, refuse_unread, where

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_YEAR_LAST = r"\d{1,2}[-/.] ?\d{1,2}[-/.] ?\d{4}|\d{1,2}[-/]\d{1,2}[-/]\d\d|\d\d\.\d\d\.\d\d"
_COMPACT = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_DATE = (
    rf"(?:\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}|\d{{4}}-(?:0[1-9]|1[0-2])|{_YEAR_LAST}"
    rf"|(?:[a-z]+,? )?(?:{_DAY}[ /-]?{_MONTH},?[ /-]?\d{{2,4}}|{_MONTH} {_DAY},? \d{{4}}))"
    r"(?:(?:t|,? )\d{1,2}:.*)?"
)
_ZONED = r".*:\d\d(?:[.,]\d+)? ?(?:[ap]m ?)?(?:z|utc|gmt|[+-]\d).*"
# A time of day or a duration, as clocks, spreadsheets, Python and pandas write them.
_TIME = (
    r"(?:(-?\d+) days?,? \+?)?(-?)(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?: ?([ap])\.?m\.?)?"
)


def are_dates(lower: Cells) -> Cells:
    return matches(lower, _DATE)


def are_compact(text: Cells) -> Cells:
    """Such as 20240131, which could be a number too."""
    return matches(text, _COMPACT)


def has_zone(times: Cells) -> bool:
    return any(getattr(time, "tzinfo", None) for time in times.dropna().iloc[:1])


def read_seconds(text: Cells) -> Cells | None:
    """Only if every cell is a time, since 1:20 beside 1:100 is a ratio."""
    if not text.str.contains(":", regex=False, na=False).any():
        return None
    # Only seconds have a fraction, so 9:40.5 is minutes and seconds.
    lower = text.mask(is_missing(text)).str.lower()
    lower = lower.str.replace(r"^(\d\d?:\d\d[.,]\d+)$", r"0:\1", regex=True)
    lower = lower.str.replace(r"^0:(\d:)", r"0:0\1", regex=True)
    if not matches(lower.dropna(), _TIME).all():
        return None
    parts = lower.str.replace(r"(\d),(\d)", r"\1.\2", regex=True).str.extract(_TIME)
    days, sign, hours, minutes, seconds, half = (part for _, part in parts.items())
    if seconds.notna().any() and (short := hours.notna() & seconds.isna() & half.isna()).any():
        raise ValueError(
            f"{where(text, short)} beside {text[seconds.notna()].iloc[0]!r}, so it could be hours "
            "and minutes, or minutes and seconds. Write every time with all three."
        )
    days, hours, minutes, seconds = (p.astype("Float64") for p in (days, hours, minutes, seconds))
    hours = hours.where(half.isna(), hours % 12 + np.where(half.isin(["p"]), 12, 0))
    clock = 3600 * hours + 60 * minutes + seconds.fillna(0)
    total = 86400 * days.fillna(0) + clock.where(sign == "", -clock)
    return total.astype(float).rename(text.name)


def read_dates(text: Cells, spelling: Spelling) -> Cells:
    lower = text.str.lower()
    year_last = matches(lower, rf"(?:{_YEAR_LAST})(?:\D.*)?")
    iso = text.copy()
    if year_last.any():
        # Rewritten with the month's place fixed, since a parser would swap what does not fit.
        order = r"\3-\2-\1" if _is_day_first(text[year_last], spelling) else r"\3-\1-\2"
        turned = text[year_last].str.replace(r"^(\d+)\D+(\d+)\D+(\d+)", order, regex=True)
        # Two-digit years run from 1969 to 2068, as in POSIX.
        turned = turned.str.replace(r"^((?:69|[7-9]\d)-)", r"19\1", regex=True)
        iso[year_last.to_numpy()] = turned.str.replace(r"^(\d\d-)", r"20\1", regex=True).to_numpy()
    shaped = iso.where(matches(lower, f"{_DATE}|{_COMPACT}"))
    dates = pd.to_datetime(shaped, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    swappable = matches(shaped, r"\d{4}\D(?:1[3-9]|[2-9]\d)\D.*")
    if (others := (dates.isna() & shaped.notna() & ~swappable).to_numpy()).any():
        parsed = pd.to_datetime(shaped[others], format="mixed", errors="coerce", utc=True)
        dates[others] = parsed.dt.as_unit("us").array
    refuse_unread(text, dates.isna(), "a date")
    zoned = matches(lower, _ZONED)
    if zoned.any() and (local := text.notna() & ~zoned).any():
        raise ValueError(
            f"{where(text, local)}, which has no time zone, beside {text[zoned].iloc[0]!r}, which "
            "has one. Give a zone to all of them, or to none."
        )
    return dates if zoned.any() else dates.dt.tz_localize(None)


def _is_day_first(text: Cells, spelling: Spelling) -> bool:
    if spelling.date_order is not None:
        return spelling.date_order == "dmy"
    first, second = text.str.extract(r"(\d+)\D+(\d+)").to_numpy(int).T
    if (first > 12).any() or (second > 12).any():
        return bool((first > 12).sum() >= (second > 12).sum())
    # No country writes the month first with full stops.
    if (doubtful := (first != second) & ~matches(text, r"\d+\..*")).any():
        raise ValueError(
            f"{where(text, doubtful)}, which could have the day or the month first; say which, "
            "with --date-order dmy or --date-order mdy (in Python, use pandas.to_datetime)"
        )
    return True
