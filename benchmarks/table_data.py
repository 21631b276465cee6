"""The tables of the broad benchmark, and the rows that each of their splits holds out."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import uci_data
from sklearn.datasets import make_friedman1
from sklearn.model_selection import train_test_split

SUITES = "uci", "gaps", "classes", "others"
RANDOM_SPLITS = 5


class Table(NamedTuple):
    """`splits` has the training rows and the test rows of each split. Labels are text."""

    suite: str
    name: str
    x: pd.DataFrame
    y: np.ndarray
    splits: list[tuple[np.ndarray, np.ndarray]]


def tables(suite: str, folder: Path | None, names: list[str] | None) -> Iterator[Table]:
    """Those of a suite that have one of these `names`. Only the UCI sets can be downloaded."""
    if suite in ("uci", "gaps"):
        for name in uci_data.SETS:
            if not names or name in names:
                yield _uci(suite, name, folder and folder / "uci")
    elif folder is None:
        print(f"The suite {suite!r} is left out, because it needs --data.")
    else:
        found = _classes(folder / "classes") if suite == "classes" else _others(folder)
        yield from (table for table in found if not names or table.name in names)


def _uci(suite: str, name: str, folder: Path | None) -> Table:
    values = uci_data.load(name, folder)
    rows = np.arange(len(values))
    if suite == "gaps":
        gaps = uci_data.gap_test_rows(name, folder)
        splits = [(np.delete(rows, test), np.array(test)) for test in gaps]
    else:
        splits = [uci_data.split(len(rows), index) for index in range(uci_data.SETS[name].splits)]
    return Table(suite, name, pd.DataFrame(values[:, :-1]), values[:, -1], splits)


def _classes(folder: Path) -> Iterator[Table]:
    index = pd.read_csv(folder / "INDEX.csv", dtype=str, keep_default_na=False)
    for name, categories in zip(index["name"], index["categorical_column_indices"], strict=True):
        x = pd.read_csv(folder / f"{name}.csv")
        y = x.pop("target").to_numpy().astype(str)
        for column in x.columns[[int(place) for place in categories.split()]]:
            x[column] = [f"code {code}" for code in x[column]]
        yield Table("classes", name, x, y, _random_splits(len(y), 1 / 3, RANDOM_SPLITS, y))


def _others(folder: Path) -> Iterator[Table]:
    values = np.loadtxt(folder / "sampling/airfoil.data")
    splits = _random_splits(len(values), 0.2, RANDOM_SPLITS)
    yield Table("others", "airfoil", pd.DataFrame(values[:, :-1]), values[:, -1], splits)
    inputs, logs = make_friedman1(1000, noise=1.0, random_state=0)
    splits = _random_splits(len(logs), 0.2, RANDOM_SPLITS)
    yield Table("others", "skewed", pd.DataFrame(inputs), np.exp(logs / 4), splits)
    x = pd.read_csv(folder / "ames.csv", keep_default_na=False).drop(columns="rownames")
    y = x.pop("Sale_Price").to_numpy(float)
    by_age, old = np.argsort(x["Year_Built"].to_numpy(), kind="stable"), round(0.8 * len(y))
    yield Table("others", "ames", x, y, [(np.sort(by_age[:old]), np.sort(by_age[old:]))])


def _random_splits(
    rows: int, share: float, count: int, strata: np.ndarray | None = None
) -> list[tuple[np.ndarray, np.ndarray]]:
    return [
        tuple(train_test_split(np.arange(rows), test_size=share, random_state=i, stratify=strata))
        for i in range(count)
    ]
