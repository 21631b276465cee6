"""Where each guide wins and loses: on random folds, in gaps, and on the three known weaknesses.

    python benchmarks/choosing.py [--data FOLDER] [--sets yacht] [--jobs 2]

Each finished set is kept in --out, so a stopped run carries on where it was.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pandas as pd
from uci_data import SETS, load

import pyro_mcd as mcd

GUIDES = "dropout", "mean-field", "map", "gp"
# One network and one kind of noise, so that only the posterior differs. The rest is tuned.
MODEL = {"hidden": (50,), "ensemble": 1, "likelihood": "gaussian"}


def measure(table: np.ndarray, jobs: int) -> pd.DataFrame:
    x, y = table[:, :-1], table[:, -1]
    parts = []
    for name, splits in (("folds", 5), ("gaps", mcd.GapSplit())):
        scores = mcd.compare(x, y, GUIDES, splits=splits, n_jobs=jobs, **MODEL).table
        parts.append(scores[["log_density", "log_density_se", "coverage"]].add_prefix(f"{name}: "))
    spread = [guide for guide in GUIDES if guide != "map"]
    checks = mcd.check_uncertainty(x, y, spread, n_jobs=jobs, **MODEL)
    cells = checks.ratio.map("{:.2f}".format) + checks.passed.map({True: "", False: " (fails)"})
    return pd.concat([*parts, cells.unstack(sort=False)], axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=os.environ.get("PYRO_MCD_UCI"))
    parser.add_argument("--out", type=Path, default=Path("results/choosing"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["yacht", "energy", "concrete"])
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.sets:
        path = args.out / f"{name}.csv"
        if not path.exists():
            measure(load(name, args.data), args.jobs).to_csv(path)
        print(f"\n{name}\n{pd.read_csv(path, index_col=0).round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
