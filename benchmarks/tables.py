"""Test scores and CPU time on tables, beside CatBoost, a linear model and published results.

    python benchmarks/tables.py --data FOLDER --short          # the first splits of every table
    python benchmarks/tables.py --data FOLDER --jobs 2         # every split
    python benchmarks/tables.py --suites uci gaps --methods dropout mean-field NGBoost
    python benchmarks/tables.py --data FOLDER --validate --methods plain "plain without length"

Each finished split is appended to --results, so a stopped run carries on where it was. The last
form takes one stage or rule out of the search, and never reads a test row. docs/results.md says
what the folder holds.
"""

import argparse
import os
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from boosters import BOOSTERS, catboost_classes
from peers import PEERS
from resumable import results_of
from scipy.stats import norm
from sklearn.impute import SimpleImputer
from sklearn.linear_model import BayesianRidge, LogisticRegressionCV
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from table_data import SUITES, Table, tables
from uci_data import PUBLISHED, PUBLISHED_ON_GAPS, SETS

import pyro_mcd as mcd
from pyro_mcd.tuning import numbers, stages

DRAWS = 1000
SCORES = "log-likelihood", "RMSE", "90% coverage", "seconds"
# The short form takes two splits of each table, or one if it has this many rows.
LARGE_ROWS = 4000
# The methods that take no labels.
REGRESSORS = "NGBoost", *PEERS
# What would take the place of the long run, in no more time: short chains, alone or in a mixture.
SHORT_CHAINS = {"chains": 4, "samples": 50, "thinning": 60}
HIGH_CHAINS = {"lengthscale": "learned", "activation": "silu", "likelihood": "heteroscedastic-t"}
FITS: dict[str, dict[str, Any]] = {
    "plain": {},
    "high": {"effort": "high"},
    "short-chains": {"guide": "mclmc", **HIGH_CHAINS, **SHORT_CHAINS},
    "short-mixture": {"effort": "high", "steps": 1000, **SHORT_CHAINS},
}
# The numbers that switch off each of the search's rules.
RULES = {
    "ensemble": {"ENSEMBLE": 1},
    "doubt": {"CURVATURE_DOUBT": 1.0},
    "saturation": {"SATURATED_RATE": np.inf},
    "coverage bound": {"MOST_COVERED": 1.0},
    "offset bound": {"MOST_OFFSET": np.inf},
    "tolerances": {"CURVATURE_TOLERANCE": 0.0, "LABEL_TOLERANCE": 0.0, "NOISE_TOLERANCE": 0.0},
}


def run(
    folder: Path | None, suite: str, name: str, method: str, split: int, validate: bool
) -> dict[str, Any]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    table = next(tables(suite, folder, [name]))
    train, test = table.splits[split]
    if validate:
        train, test = train_test_split(train, test_size=0.2, random_state=split)
    score = _theirs if method in (*REGRESSORS, "CatBoost", "linear") else _ours
    return score(method, table, train, test, split)


def _ours(method: str, table: Table, train: Any, test: Any, seed: int) -> dict[str, Any]:
    guide, _, left_out = method.partition(" without ")
    # A named guide gets the classic network of the published protocol.
    classic = {"guide": guide, "hidden": (100 if table.name == "protein" else 50,), "ensemble": 1}
    options = FITS.get(guide, classic)
    start, y = time.process_time(), table.y[test]
    with _search_without(left_out):
        posterior = mcd.fit(
            table.x.iloc[train], table.y[train], seed=seed, progress=False, **options
        )
    found = {"seconds": time.process_time() - start, "settings": repr(posterior.settings)}
    prediction = posterior.predict(table.x.iloc[test], draws=DRAWS)
    if posterior.classes is not None:
        return found | {"log-likelihood": prediction.log_prob(y).mean()}
    return found | _of_numbers(prediction.log_prob(y), prediction.mean - y, prediction.pit(y))


def _search_without(name: str) -> Any:
    if name in RULES:
        return patch.multiple(numbers, **RULES[name])
    kept = tuple(stage for stage in stages.STAGES if stage.name != name)
    if name and len(kept) == len(stages.STAGES):
        raise ValueError(f"the search has no stage or rule {name!r}")
    return patch.object(stages, "STAGES", kept)


def _theirs(method: str, table: Table, train: Any, test: Any, seed: int) -> dict[str, Any]:
    # A booster holds out the first rows, and some splits are in the file's order.
    train, start = np.random.default_rng(seed).permutation(train), time.process_time()
    x, y, truth = pd.get_dummies(table.x).to_numpy(float), table.y[train], table.y[test]
    if method not in BOOSTERS:
        x = make_pipeline(SimpleImputer(), StandardScaler()).fit(x[train]).transform(x)
    if table.suite == "classes":
        if method == "linear":
            model = LogisticRegressionCV(scoring="neg_log_loss", max_iter=300).fit(x[train], y)
            probs = model.predict_proba(x[test])
        else:
            probs = catboost_classes(x[train], y, x[test])
        right = probs[np.arange(len(test)), np.searchsorted(np.unique(y), truth)]
        return {"seconds": time.process_time() - start, "log-likelihood": np.log(right).mean()}
    normal = _normal(method, x[train], y, x[test], seed)
    found = {"seconds": time.process_time() - start}
    return found | _of_numbers(normal.logpdf(truth), normal.mean() - truth, normal.cdf(truth))


def _normal(method: str, x: np.ndarray, y: np.ndarray, x_new: np.ndarray, seed: int) -> Any:
    if method in BOOSTERS:
        _, (mean, variance) = BOOSTERS[method](x, y, x_new)
        return norm(mean, np.sqrt(variance))
    standard = (y - y.mean()) / y.std()
    if method == "linear":
        mean, std = BayesianRidge().fit(x, standard).predict(x_new, return_std=True)
    else:
        mean, variance = PEERS[method](*map(torch.tensor, (x, standard, x_new)), seed)
        mean, std = mean.numpy(), variance.sqrt().numpy()
    return norm(y.mean() + y.std() * mean, y.std() * std)


def _of_numbers(log_density: np.ndarray, errors: np.ndarray, pit: np.ndarray) -> dict[str, float]:
    return {
        "log-likelihood": log_density.mean(),
        "RMSE": np.sqrt(np.mean(errors**2)),
        "90% coverage": np.mean(abs(pit - 0.5) <= 0.45),
    }


def report(results: pd.DataFrame) -> str:
    """A Markdown table for each suite and score: the mean ± its standard error over the splits."""
    parts = []
    for suite, rows in results.groupby("suite", sort=False):
        published = {"uci": PUBLISHED, "gaps": PUBLISHED_ON_GAPS}.get(suite, {})
        groups = rows.groupby(["name", "method"])
        for score in (score for score in SCORES if score in rows and rows[score].notna().any()):
            cells = groups[score].agg(_cell).unstack()
            for label, values in published.get(score, {}).items():
                cells[label] = pd.Series(values.split(), index=list(SETS))
            parts.append(_markdown(f"{suite}: {score}", cells))
        parts.append(_markdown(f"{suite}: splits", groups.size().astype(str).unstack()))
    if (ablated := results[results.method.str.contains(" without ")]).size:
        parts.append(_markdown("what each gains", _gains(results, ablated)))
    return "\n\n".join(parts)


def _gains(results: pd.DataFrame, ablated: pd.DataFrame) -> pd.DataFrame:
    """Each fit's score with a stage, less that of the same split and seed without it."""
    whole = ablated.assign(stage=ablated.method, method=ablated.method.str.split().str[0])
    pairs = whole.merge(results, on=["suite", "name", "method", "split"], suffixes=(" without", ""))
    gains = (pairs["log-likelihood"] - pairs["log-likelihood without"]).rename("gain")
    by_set = gains.groupby([pairs["name"], pairs.stage]).agg(_cell).unstack()
    return pd.concat([by_set, gains.groupby(pairs.stage).agg(_cell).to_frame("all").T])


def _cell(values: pd.Series) -> str:
    if values.name == "seconds":
        return f"{values.mean():.1f}"
    digits = max(0, 2 - int(np.floor(np.log10(values.mean())))) if values.name == "RMSE" else 3
    error = f" ± {values.sem():.{digits}f}" if len(values) > 1 else ""
    return f"{values.mean():.{digits}f}{error}".replace("-", "−")


def _markdown(title: str, cells: pd.DataFrame) -> str:
    rows = [[title, *cells], ["---"] * (cells.shape[1] + 1), *cells.fillna("").itertuples()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=os.environ.get("PYRO_MCD_DATA"))
    parser.add_argument("--results", type=Path, default=Path("results/tables.jsonl"))
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--sets", nargs="+", help="the names of some tables")
    others = f"{', '.join((*FITS, 'linear', 'CatBoost', *REGRESSORS))}, or any guide's name"
    parser.add_argument(
        "--methods", nargs="+", default=["plain", "CatBoost", "linear"], help=others
    )
    parser.add_argument("--short", action="store_true", help="only the first splits")
    parser.add_argument("--splits", type=int, help="at most this many of each table")
    parser.add_argument("--validate", action="store_true", help="score a fifth of training rows")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    jobs = []
    for table in (t for suite in args.suites for t in tables(suite, args.data, args.sets)):
        count = (1 if len(table.y) >= LARGE_ROWS else 2) if args.short else args.splits
        job = {"suite": table.suite, "name": table.name, "validate": args.validate}
        jobs += [
            job | {"method": method, "split": split}
            for method in args.methods
            if table.suite != "classes" or method not in REGRESSORS
            for split in range(len(table.splits))[:count]
        ]
    print(report(results_of(partial(run, args.data), jobs, args.results, args.jobs)))


if __name__ == "__main__":
    main()
