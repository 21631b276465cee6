"""Test scores on nine UCI regression sets, beside published results.

    python benchmarks/uci.py --jobs 2                  # downloads and checks the data
    python benchmarks/uci.py --jobs 2 --gaps           # holds out the middle third of each feature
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
from boosters import BOOSTERS
from joblib import Parallel, delayed
from peers import PEERS
from scipy.stats import norm
from sklearn.preprocessing import StandardScaler
from uci_data import PUBLISHED, PUBLISHED_ON_GAPS, SETS, gap_test_rows, load, split

import pyro_mcd as mcd

METHODS = "plain", "dropout", "mean-field"
DRAWS = 1000

Split = tuple[np.ndarray, np.ndarray]


def options(method: str, name: str) -> dict[str, Any]:
    if method == "plain":
        return {}
    # The classic network of the published protocol.
    return {"guide": method, "hidden": (100 if name == "protein" else 50,), "ensemble": 1}


def run(method: str, name: str, index: int, table: np.ndarray, rows: Split) -> dict[str, Any]:
    torch.set_num_threads(1)
    train, test = (table[side] for side in rows)
    start, y = time.perf_counter(), test[:, -1]
    if method in PEERS | BOOSTERS:
        normal = peer_prediction(method, train, test[:, :-1], index)
        seconds, settings = time.perf_counter() - start, ""
        mean, log_density, pit = normal.mean(), normal.logpdf(y), normal.cdf(y)
    else:
        posterior = mcd.fit(
            train[:, :-1], train[:, -1], seed=index, progress=False, **options(method, name)
        )
        seconds, settings = time.perf_counter() - start, repr(posterior.settings)
        prediction = posterior.predict(test[:, :-1], draws=DRAWS)
        mean, log_density, pit = prediction.mean, prediction.log_prob(y), prediction.pit(y)
    return {
        "method": method,
        "set": name,
        "split": index,
        "log-likelihood": log_density.mean(),
        "RMSE": np.sqrt(np.mean((mean - y) ** 2)),
        "90% coverage": np.mean((pit >= 0.05) & (pit <= 0.95)),
        "seconds": seconds,
        "settings": settings,
    }


def peer_prediction(method: str, train: np.ndarray, x_new: np.ndarray, seed: int) -> Any:
    if method in BOOSTERS:
        # They hold out the first rows, and a gap split's rows are in the file's order.
        train = np.random.default_rng(seed).permutation(train)
        _, (mean, variance) = BOOSTERS[method](train[:, :-1], train[:, -1], x_new)
        return norm(mean, np.sqrt(variance))
    scaler, centre, unit = StandardScaler(), train[:, -1].mean(), train[:, -1].std()
    x, y = scaler.fit_transform(train[:, :-1]), (train[:, -1] - centre) / unit
    mean, variance = PEERS[method](*map(torch.tensor, (x, y, scaler.transform(x_new))), seed)
    return norm(centre + unit * mean.numpy(), unit * variance.sqrt().numpy())


def splits(name: str, rows: int, gaps: bool, folder: Path | None) -> list[Split]:
    if not gaps:
        return [split(rows, index) for index in range(SETS[name].splits)]
    return [
        (np.delete(np.arange(rows), test), np.array(test)) for test in gap_test_rows(name, folder)
    ]


def report(results: pd.DataFrame, gaps: bool) -> str:
    """One Markdown table per score: mean ± standard error over splits."""
    lines = []
    for score, published in (PUBLISHED_ON_GAPS if gaps else PUBLISHED).items():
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
    parser.add_argument("--results", type=Path, help="results/uci.jsonl, or results/gaps.jsonl")
    parser.add_argument("--gaps", action="store_true", help="the gap splits, not the standard ones")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, *PEERS, *BOOSTERS])
    parser.add_argument("--splits", type=int, default=20, help="at most this many per set")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    args.results = args.results or Path(f"results/{'gaps' if args.gaps else 'uci'}.jsonl")
    methods = args.methods or [*METHODS, *(PEERS if args.gaps else BOOSTERS)]
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    done = [json.loads(line) for line in args.results.read_text().splitlines()]
    finished = {(row["method"], row["set"], row["split"]) for row in done}
    tables = {name: load(name, args.data) for name in args.sets}
    jobs = [
        delayed(run)(method, name, index, table, rows)
        for name, table in tables.items()
        for method in methods
        for index, rows in enumerate(splits(name, len(table), args.gaps, args.data)[: args.splits])
        if (method, name, index) not in finished
    ]
    for row in Parallel(args.jobs, batch_size=1, return_as="generator_unordered")(jobs):
        done.append(row)
        with args.results.open("a") as file:
            print(json.dumps(row), file=file)
    print(report(pd.DataFrame(done), args.gaps))


if __name__ == "__main__":
    main()
