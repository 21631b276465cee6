"""A column's cells as text: tidying them, finding their gaps, and naming a faulty one."""

import re
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from pyro_mcd._utils.checks import check_choice
from pyro_mcd._utils.rows import row_name

Cells = Any  # A Series. Its stubs cannot follow the nullable types.

TEXT = "string[pyarrow]"
MISSING = {"", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "\\n", "."}
MISSING |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # A spreadsheet's errors.
# These are gaps too among numbers and dates, but among labels they are labels.
NONE, DASHES = {"none", "nil"}, {"-", "--", "–", "—"}
ANY_MISSING = MISSING | NONE | DASHES | {"missing", "?"}
# A column with no more values than this may be a list of labels, whatever they look like.
FEW_VALUES = 20
LIMIT = r"[<>≤≥]=? ?[-+]?[\d.,]+.{0,16}"
IF_LABELS = "If the column holds labels, make it categorical (--categorical)."


@dataclass(frozen=True)
class Spelling:
    """What a table's own cells may leave in doubt. `semicolons` says that they part its columns."""

    decimal: str | None = None
    date_order: str | None = None
    semicolons: bool = False

    def __post_init__(self) -> None:
        check_choice("decimal", self.decimal, (".", ",", None))
        check_choice("date_order", self.date_order, ("dmy", "mdy", None))


def as_text(cells: Cells) -> Cells:
    """Without stray spaces, and with whole numbers written alike whatever their type."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object).infer_objects()
    text = cells.astype(TEXT)
    if cells.dtype.kind == "f":
        return text.str.removesuffix(".0")
    tidy = replaced(text, "[\\x00\u00a0\u202f\u2009]", " ").str.strip()
    return text if tidy.equals(text) else tidy  # A long file's cells are then not held twice.


def replaced(text: Cells, pattern: str, new: str) -> Cells:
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


def refuse_unread(text: Cells, unread: Cells, wanted: str) -> None:
    if not (stray := text.notna() & unread).any():
        return
    first = text[stray].iloc[0]
    if re.fullmatch(LIMIT, first):
        raise ValueError(
            f"{where(text, stray)}, which is a limit and not a measurement. Put a number in its "
            f"place, such as the limit or half of it. {IF_LABELS}"
        )
    advice = f"If it marks a missing value, pass missing={first!r} (--missing {first!r})."
    if any(map(str.isalnum, first)):
        advice += " If the row holds units, a note or a summary, delete it."
    raise ValueError(f"{where(text, stray)}, which is not {wanted}. {advice} {IF_LABELS}")


def matches(text: Cells, pattern: str) -> Cells:
    return text.str.fullmatch(f"(?:{pattern})", na=False).astype(bool)
