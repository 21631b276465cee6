"""Numbers as people write them: with decimal and thousands marks, signs and units."""

import re

import numpy as np
import pandas as pd

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.tables.cells import (
    FEW_VALUES,
    IF_LABELS,
    TEXT,
    Cells,
    Spelling,
    matches,
    refuse_unread,
    replaced,
    where,
)

_PLAIN = r"[+-]?(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
_GROUPED = r"[+-]?[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{3}})+(?:[{mark}][0-9]*)?"
_GROUP_MARKS = {".": ", '’", ",": ". '’"}
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，－", "0123456789.,-")
# A currency's code or rarer sign, a number, and a unit. Other words in front are labels: Zone 3.
_QUANTITY = re.compile(
    r"^([A-Z]{3} |[A-Z]{1,2}\$ ?|[₠-₫₭-₿] ?)?([-+−]?[\d.,'’ ]*\d)"
    r"( ?(?:[^\W\d]|[°₠-₫₭-₿])\D{0,15}(?:(?<=m)[23])?)?$"
)


def are_numbers(text: Cells) -> Cells:
    """With either decimal mark."""
    bare = _bare(text)
    return _is_number(bare, ".") | _is_number(bare, ",")


def check_no_labels(text: Cells, numbers: Cells, mark: str) -> None:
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


def check_no_long_codes(text: Cells, numbers: Cells) -> None:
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


def without_unit(text: Cells) -> Cells:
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


def decimal_mark(columns: list[Cells], spelling: Spelling) -> str:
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


def read_numbers(text: Cells, spelling: Spelling) -> Cells:
    mark, bare = spelling.decimal or ".", _bare(text)
    refuse_unread(text, ~_is_number(bare, mark), f"a number with {mark!r} as its decimal mark")
    plain = replaced(bare, rf"^\+|[{_GROUP_MARKS[mark]}]", "").str.replace(mark, ".")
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
