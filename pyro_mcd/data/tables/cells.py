"""What the text in a cell means: a number, a date, a time, yes or no, a label, or nothing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal
from unicodedata import normalize

import numpy as np
import pandas as pd

from pyro_mcd._utils.checks import check_choice
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.rows import row_name
from pyro_mcd.data.arrays import Array

ColumnKind = Literal["number", "boolean", "date", "category"]
Cells = Any  # A Series. Its stubs cannot follow the nullable types.

TEXT = "string[pyarrow]"
MISSING = {"", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "\\n", "."}
MISSING |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # A spreadsheet's errors.
# These are gaps too among numbers and dates, but among labels they are labels.
NONE, DASHES = {"none", "nil"}, {"-", "--", "–", "—"}
ANY_MISSING = MISSING | NONE | DASHES | {"missing", "?"}
# A column with no more values than this may be a list of labels, whatever they look like.
FEW_VALUES = 20
_YES_OR_NO = {"true": True, "yes": True, "false": False, "no": False}
_SHORT_YES_OR_NO = {"y": True, "t": True, "1": True, "n": False, "f": False, "0": False}

_PLAIN = r"[+-]?(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
_GROUPED = r"[+-]?[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{3}})+(?:[{mark}][0-9]*)?"
_GROUP_MARKS = {".": ", '’", ",": ". '’"}
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，－", "0123456789.,-")
# A currency's code or rarer sign, a number, and a unit. Other words in front are labels: Zone 3.
_QUANTITY = re.compile(
    r"^([A-Z]{3} |[A-Z]{1,2}\$ ?|[₠-₫₭-₿] ?)?([-+−]?[\d.,'’ ]*\d)"
    r"( ?(?:[^\W\d]|[°₠-₫₭-₿])\D{0,15}(?:(?<=m)[23])?)?$"
)
_LIMIT = r"[<>≤≥]=? ?[-+]?[\d.,]+.{0,16}"
IF_LABELS = "If the column holds labels, make it categorical (--categorical)."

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


@dataclass(frozen=True)
class Spelling:
    """What a table's own cells may leave in doubt. `semicolons` says that they part its columns."""

    decimal: str | None = None
    date_order: str | None = None
    semicolons: bool = False

    def __post_init__(self) -> None:
        check_choice("decimal", self.decimal, (".", ",", None))
        check_choice("date_order", self.date_order, ("dmy", "mdy", None))


def typed_table(
    table: pd.DataFrame,
    spelling: Spelling = Spelling(),
    kinds: Mapping[Any, ColumnKind] | None = None,
) -> pd.DataFrame:
    """Each column in the type that `kinds` gives it, or that most of its cells call for."""
    kinds = kinds or {}
    columns = {name: _plainly_typed(table[name], kinds.get(name)) for name in table.columns}
    texts = {name: cells for name, cells in columns.items() if cells.dtype == TEXT}
    present = {name: cells.mask(is_missing(cells)) for name, cells in texts.items()}
    present |= {n: _without_unit(c) for n, c in present.items() if kinds.get(n) in (None, "number")}
    found = {name: kinds.get(name) or _kind_of_text(present[name], texts[name]) for name in texts}
    # A number that stands among text as a number has no decimal mark, and takes that of the text.
    floats = {name: _are_floats(table[name]) for name, kind in found.items() if kind == "number"}
    written = (present[name][~own] if own.any() else present[name] for name, own in floats.items())
    mark = spelling.decimal or _decimal_mark([*written], spelling)
    spelling = replace(spelling, decimal=mark)
    for name in floats if mark != "." else ():
        present[name] = present[name].mask(floats[name], present[name].str.replace(".", mark))
    parsers = {"number": _numbers, "boolean": _booleans, "date": _dates}
    for name, kind in found.items():
        parse, text = parsers.get(kind), present.pop(name)  # Its memory serves the next column.
        columns[name] = parse(text, spelling) if parse else texts[name]
        if kind == "number" and name not in kinds:
            _check_no_labels(text, columns[name], mark)
            _check_no_long_codes(text, columns[name])
    return pd.DataFrame(columns, index=table.index)


def kind_of(cells: Cells) -> ColumnKind:
    """That of a column of `typed_table`."""
    kinds: dict[str, ColumnKind] = {"b": "boolean", "M": "date", "i": "number", "u": "number"}
    return "number" if cells.dtype.kind == "f" else kinds.get(cells.dtype.kind, "category")


def has_zone(times: Cells) -> bool:
    return any(getattr(time, "tzinfo", None) for time in times.dropna().iloc[:1])


def spells_numbers(cells: Cells) -> bool:
    return _kind_of_text(text := as_text(cells), text) == "number"


def check_not_censored(cells: Cells) -> None:
    """Measurements with limits among them, such as <0.5, are neither numbers nor classes."""
    if matches(as_text(cells), _LIMIT).any() and spells_numbers(cells):
        spelled_numbers(cells)


def spelled_numbers(cells: Cells) -> Any:
    typed = typed_table(cells.to_frame(), Spelling(), {cells.name: "number"})
    return typed[cells.name].to_numpy(float, na_value=np.nan)


def as_text(cells: Cells) -> Cells:
    """Without stray spaces, and with whole numbers written alike whatever their type."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object).infer_objects()
    text = cells.astype(TEXT)
    if cells.dtype.kind == "f":
        return text.str.removesuffix(".0")
    tidy = _replaced(text, "[\\x00\u00a0\u202f\u2009]", " ").str.strip()
    return text if tidy.equals(text) else tidy  # A long file's cells are then not held twice.


def _replaced(text: Cells, pattern: str, new: str) -> Cells:
    """Most columns have no match, and looking for one is much quicker than replacing."""
    has_match = text.str.contains(pattern, na=False).any()
    return text.str.replace(pattern, new, regex=True) if has_match else text


def is_missing(text: Cells, words: set[str] = ANY_MISSING) -> Cells:
    return text.isna() | text.str.lower().isin(words)


def folded(text: str) -> str:
    """A name or label without what people vary by accident, such as case or a last full stop."""
    return " ".join(normalize("NFKC", text).casefold().split()).removesuffix(".")


def where(cells: Cells, faulty: Any) -> str:
    """The first faulty cell, as the start of a message."""
    place, index = int(np.argmax(faulty)), cells.index
    value, count = cells.iloc[place], int(np.sum(faulty))
    others = f" (and {count - 1} more like it)" * (count > 1)
    value = value.item() if isinstance(value, np.generic) else value
    return f"{row_name(index, place)}: the column {cells.name!r} holds {value!r}{others}"


def _refuse(text: Cells, unread: Cells, wanted: str) -> None:
    if not (stray := text.notna() & unread).any():
        return
    first = text[stray].iloc[0]
    if re.fullmatch(_LIMIT, first):
        raise ValueError(
            f"{where(text, stray)}, which is a limit and not a measurement. Put a number in its "
            f"place, such as the limit or half of it. {IF_LABELS}"
        )
    advice = f"If it marks a missing value, pass missing={first!r} (--missing {first!r})."
    if any(map(str.isalnum, first)):
        advice += " If the row holds units, a note or a summary, delete it."
    raise ValueError(f"{where(text, stray)}, which is not {wanted}. {advice} {IF_LABELS}")


def _check_no_labels(text: Cells, numbers: Cells, mark: str) -> None:
    """As numbers, the versions 3.1 and 3.10 would become one, and so would the codes 07 and 7."""
    # Among many values, 2.50 is only a slip, and so is 3.10 if 3.05 shows a measurement.
    is_few = text.nunique() <= FEW_VALUES
    decimals = r"\d*[1-9]0+" if is_few else "10"
    if not (padded := matches(text, rf"0\d+|\d+[{mark}]{decimals}")).any():
        return
    plain = numbers[matches(text, rf"\d+(?:[{mark}]\d+)?") & ~padded]
    is_measured = not is_few and matches(text, rf"\d+[{mark}]0[1-9]").any()
    if (twins := padded & numbers.isin(plain)).any() and not is_measured:
        _refuse_twins(text, twins, text[~padded & numbers.isin(numbers[twins].iloc[:1])].iloc[0])
    if (codes := matches(text, r"0\d{2,}")).any():
        notify(f"{where(text, codes)}, which is read as a quantity. {IF_LABELS}")


def _check_no_long_codes(text: Cells, numbers: Cells) -> None:
    """Beyond 2**53, a float64 gives several whole numbers one value."""
    if not (are_long := (numbers.abs() >= 2**53).fillna(False)).any():
        return
    are_long &= matches(text, r"-?\d+")
    first = text.where(are_long).groupby(numbers.to_numpy()).transform("first")
    if (twins := are_long & (text != first).fillna(False)).any():
        _refuse_twins(text, twins, first[twins].iloc[0])


def _refuse_twins(text: Cells, twins: Cells, other: str) -> None:
    raise ValueError(
        f"{where(text, twins)} beside {other!r}, which could be two labels or one number. Make "
        "it categorical (--categorical), or convert it to numbers (--numeric)."
    )


def _plainly_typed(cells: Cells, kind: ColumnKind | None) -> Cells:
    """Text, or a type that needs no parsing and agrees with `kind`."""
    if isinstance(cells.dtype, pd.CategoricalDtype) and kind in (None, "category"):
        return cells
    held = pd.api.types.infer_dtype(cells) if cells.dtype == object else ""
    if held in ("floating", "integer", "mixed-integer-float", "decimal"):
        cells = pd.to_numeric(cells)
    elif isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.to_timestamp()
    elif cells.dtype.kind == "m":
        cells = cells.dt.total_seconds()
    elif cells.dtype.kind == "M":
        times = pd.Series(pd.to_datetime(cells, utc=True))
        cells = times if has_zone(cells) else times.dt.tz_localize(None)
    elif cells.dtype.kind == "c":
        raise ValueError(f"the column {cells.name!r} holds complex numbers")
    own = kind_of(cells)
    if own == "number" and (infinite := np.isinf(cells.to_numpy(float, na_value=np.nan))).any():
        raise ValueError(f"{where(cells, infinite)}, which is not finite")
    agrees = kind in (None, own) or (kind, own) == ("number", "boolean")
    if agrees and own != "category":
        return cells
    text = as_text(cells)
    if kind in (None, "number") and (seconds := _seconds(text)) is not None:
        if kind is None:
            notify(f"{cells.name!r} is read as times, in seconds. {IF_LABELS}")
        return seconds
    return text


def _are_floats(cells: Cells) -> Any:
    if cells.dtype != object:
        return np.zeros(len(cells), bool)
    return np.array([isinstance(cell, float) for cell in cells], bool)


def _seconds(text: Cells) -> Cells | None:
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


def _kind_of_text(present: Cells, whole: Cells) -> ColumnKind:
    """`present` lacks whatever in the `whole` column may be a gap."""
    text = present.dropna()
    if text.empty:
        return "category"
    if matches(text, _COMPACT).all():
        return "date"

    def prevail(fitting: Cells) -> Any:
        """In most rows, or in most of the values, since one mark may fill most rows."""
        return fitting.mean() > 1 / 2 or text[fitting].nunique() > 2 * text[~fitting].nunique()

    bare, lower = _bare(text), text.str.lower()
    if prevail(_is_number(bare, ".") | _is_number(bare, ",")):
        return "number"
    if lower.isin(_YES_OR_NO).all() or set(lower.unique()) == {"y", "n"}:
        # Beside gaps, None is a third answer.
        is_third = whole.str.lower().isin(NONE).any() and is_missing(whole, MISSING).any()
        return "category" if is_third else "boolean"
    return "date" if prevail(matches(lower, _DATE)) else "category"


def matches(text: Cells, pattern: str) -> Cells:
    return text.str.fullmatch(f"(?:{pattern})", na=False).astype(bool)


def _without_unit(text: Cells) -> Cells:
    """Only if every cell has the same unit, since 2 kg beside 300 g or 1.2k beside 500 differ."""
    known = text.dropna()
    if known.empty or not (first := _QUANTITY.match(known.iloc[0])) or first[2] == first[0]:
        return text
    before, number, after = (part.str.strip() for _, part in text.str.extract(_QUANTITY).items())
    # A room is like Rooms, but m is not like ms, nor mW like MW.
    units = (before.fillna("") + after.fillna(""))[text.notna()].unique()
    if len({unit.lower().removesuffix("s") if len(unit) > 2 else unit for unit in units}) > 1:
        return text
    notify(f"{text.name!r} is read as numbers in the unit {units[0]!r}. {IF_LABELS}")
    return number.rename(text.name).astype(TEXT)


def _bare(text: Cells) -> Cells:
    """Without a currency or per cent sign, and with one spelling of a minus."""
    if not text.str.contains(r"[$€£¥%−(０-９]|\d-$", na=False).any():
        return text
    text = text.str.translate(_FULL_WIDTH)
    text = text.str.replace(r"^[$€£¥] *-$|^- *[$€£¥]$", "0", regex=True)  # An accountant's zero.
    text = text.str.replace(r" ?[$€£¥%] ?", "", regex=True).str.replace("−", "-")
    return text.str.replace(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", regex=True)


def _is_number(text: Cells, mark: str) -> Cells:
    return matches(text, f"{_PLAIN}|{_GROUPED}".format(mark=mark, groups=_GROUP_MARKS[mark]))


def _decimal_mark(columns: list[Cells], spelling: Spelling) -> str:
    are_plain = (matches(text.dropna(), _PLAIN.format(mark=".")).all() for text in columns)
    if not spelling.semicolons and all(are_plain):  # Most files need no more than this.
        return "."
    columns = [*map(_bare, columns)]
    readable = [(_is_number(text, "."), _is_number(text, ",")) for text in columns]
    if any((point != comma).any() for point, comma in readable):
        return "." if sum(point.sum() - comma.sum() for point, comma in readable) >= 0 else ","
    # Only numbers such as 1.234 are left. A point is a decimal unless semicolons put it in doubt.
    for text, (point, _) in zip(columns, readable, strict=True):
        doubtful = point & text.str.contains("[.,]" if spelling.semicolons else ",", na=False)
        if doubtful.any():
            raise ValueError(
                f"{where(text, doubtful)}, which could have a decimal or a thousands mark; give "
                "--decimal . or --decimal , (in Python, convert the column to numbers)"
            )
    return "."


def _numbers(text: Cells, spelling: Spelling) -> Cells:
    mark, bare = spelling.decimal or ".", _bare(text)
    _refuse(text, ~_is_number(bare, mark), f"a number with {mark!r} as its decimal mark")
    plain = _replaced(bare, rf"^\+|[{_GROUP_MARKS[mark]}]", "").str.replace(mark, ".")
    numbers = plain.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
    numbers = numbers if bare is text else _with_signs(text, numbers)
    known = numbers[~np.isnan(numbers)]
    # A file cannot tell 1 from 1.0.
    whole = np.isfinite(known).all() and ((known % 1 == 0) & (np.abs(known) < 2**53)).all()
    return pd.Series(numbers, text.index, name=text.name).astype("Int64" if whole else float)


def _with_signs(text: Cells, numbers: Array) -> Array:
    """The `numbers` of cells that have per cent or currency signs."""
    per_cent = text.str.contains("%", na=False).to_numpy(bool)
    # Beside 37%, a plain 0.37 is what a spreadsheet holds, but a plain 37 is in doubt.
    if per_cent.any() and (large := ~per_cent & (np.abs(numbers) > 1)).any():
        raise ValueError(f"{where(text, large)}, among values with a % sign; write them all alike")
    currencies = [text.str.contains(sign, regex=False, na=False) for sign in "$€£¥"]
    if len(used := sorted(filter(np.any, currencies), key=np.sum)) > 1:
        raise ValueError(f"{where(text, used[0])}, among amounts in another currency")
    return np.where(per_cent, numbers / 100, numbers)


def _booleans(text: Cells, spelling: Spelling) -> Cells:
    values = (
        text.str.lower().astype("category").map(_YES_OR_NO | _SHORT_YES_OR_NO, na_action="ignore")
    )
    _refuse(text, values.isna(), "yes or no")
    return values.astype(object).astype("boolean")


def _dates(text: Cells, spelling: Spelling) -> Cells:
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
    _refuse(text, dates.isna(), "a date")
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
