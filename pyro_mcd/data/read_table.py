"""The command line's reader of files, for Python."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from pyro_mcd._utils.writing import PathLike
from pyro_mcd.data.file_roles import TableFile
from pyro_mcd.data.tables.missing import as_codes


def read_table(
    path: PathLike,
    *,
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    missing: Sequence[float | str] = (),
    encoding: str = "utf-8-sig",
    separator: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    r"""Read a file as `pyro-mcd fit` does, without its titles, notes and summary rows.

    Args:
        path: a text file, which may be compressed, a workbook or a Parquet file.
        categorical: the columns that hold labels, even if they look like numbers.
        numeric: the columns that must hold numbers.
        missing: the numbers or words that stand for a missing value, such as `[-200]`. A model
            that is fitted to the result remembers them.
        encoding: that of a text file.
        separator: the character between values. Left out, it is found from the file.
        decimal: the decimal mark, "." or ",", if the file leaves it in doubt.
        date_order: "dmy" or "mdy", if the file leaves it in doubt.
        sheet: the name of a workbook's sheet. Left out, it is the first visible one.

    Returns:
        A DataFrame of numbers, dates, booleans and labels. Unless the file is Parquet, its index
        holds the line of each row.

    Examples:
        >>> import pyro_mcd as mcd
        >>> from pathlib import Path
        >>> _ = Path("cars.csv").write_text("Sales\n\nsold;price\n23 Nov 2007;$1,200.50\n")
        >>> mcd.read_table("cars.csv").price.tolist()
        [1200.5]
    """
    names = ([each] if isinstance(each, str) else each for each in (categorical, numeric))
    file = TableFile(Path(path), encoding, separator, decimal, date_order, sheet, as_codes(missing))
    return file.whole(*names)
