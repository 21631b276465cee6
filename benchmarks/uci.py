"""Test scores on nine UCI regression sets, on the standard splits, beside published results.

    python benchmarks/uci.py --jobs 2                  # downloads and checks the data
    python benchmarks/uci.py --data FOLDER --sets yacht energy --methods dropout

Each finished split is appended to --results, so a stopped run carries on where it was.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from uci_data import PUBLISHED, SETS, load, split

import pyro_mcd as mcd

METHODS = "plain", "dropout", "mean-field"
DRAWS = 1000


def options(method: str, name: str) -> dict[str, Any]:
    if method == "plain":
        return {}
    # The classic network of the published protocol.
    return {"guide": method, "hidden": (100 if name == "protein" else 50,), "ensemble": 1}


def run(method: str, name: str, index: int, table: np.ndarray) -> dict[str, Any]:
    torch.set_num_threads(1)
    train, test = (table[rows] for rows in split(len(table), index))
    start = time.perf_counter()
    posterior = mcd.fit(
        train[:, :-1], train[:, -1], seed=index, progress=False, **options(method, name)
    )
    seconds = time.perf_counter() - start
    prediction, y = posterior.predict(test[:, :-1], draws=DRAWS), test[:, -1]
    pit = prediction.pit(y)
    return {
        "method": method,
        "set": name,
        "split": index,
        "log-likelihood": prediction.log_prob(y).mean(),
        "RMSE": np.sqrt(np.mean((prediction.mean - y) ** 2)),
        "90% coverage": np.mean((pit >= 0.05) & (pit <= 0.95)),
        "seconds": seconds,
        "settings": repr(posterior.settings),
    }


def report(results: pd.DataFrame) -> str:
    """One Markdown table per score: mean ± standard error over splits."""
    lines = []
    for score, published in PUBLISHED.items():
        rows = {}
        for method, group in results.groupby("method"):
            summary = group.groupby("set")[score].agg(["mean", "sem"])
            rows[f"**{method}**"] = {n: _cell(score, *row) for n, row in summary.iterrows()}
        rows |= {label: dict(zip(SETS, v.split(), strict=True)) for label, v in published.items()}
        lines += _markdown(score, rows)
    counts = results.groupby(["method", "set"]).size()
    rows = {m: counts[m].astype(str).to_dict() for m in counts.index.unique("method")}
    return "\n".join(lines + _markdown("splits", rows))


def _cell(score: str, mean: float, error: float) -> str:
    digits = {"log-likelihood": 2, "90% coverage": 3}.get(score)
    digits = digits or max(2, 1 - int(np.floor(np.log10(mean))))
    return f"{mean:.{digits}f} ± {error:.{digits}f}".replace("-", "−")


def _markdown(title: str, rows: dict[str, dict[str, str]]) -> list[str]:
    table = [[title, *SETS], ["---"] * (len(SETS) + 1)]
    table += [[label, *(cells.get(name, "") for name in SETS)] for label, cells in rows.items()]
    return [*(f"| {' | '.join(row)} |" for row in table), ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=os.environ.get("PYRO_MCD_UCI"))
    parser.add_argument("--results", type=Path, default=Path("results/uci.jsonl"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--splits", type=int, default=20, help="at most this many per set")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    done = [json.loads(line) for line in args.results.read_text().splitlines()]
    finished = {(row["method"], row["set"], row["split"]) for row in done}
    tables = {name: load(name, args.data) for name in args.sets}
    jobs = [
        delayed(run)(method, name, index, tables[name])
        for name in args.sets
        for method in args.methods
        for index in range(min(args.splits, SETS[name].splits))
        if (method, name, index) not in finished
    ]
    for row in Parallel(args.jobs, batch_size=1, return_as="generator_unordered")(jobs):
        done.append(row)
        with args.results.open("a") as file:
            print(json.dumps(row), file=file)
    print(report(pd.DataFrame(done)))


if __name__ == "__main__":
    main()
