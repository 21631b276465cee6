"""How often 90% intervals hold: away from the training rows, in groups, in time and on few rows.

python benchmarks/away.py                  # each finished case is kept in results/away.jsonl
python benchmarks/away.py --cases digits   # telling unseen digits from seen ones
"""

import argparse
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from resumable import results_of
from scipy.signal import lfilter
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import pyro_mcd as mcd

Rows = tuple[np.ndarray, np.ndarray]
# Cases with few rows vary the most between seeds, and cost the least.
SEEDS, FEW_ROW_SEEDS = 5, 20


def sine_gap(rng: np.random.Generator, noise: float = 0.1) -> tuple[Rows, Rows]:
    """200 rows of sin 2x with 1 < |x| < 3, tested between them."""
    x = np.r_[rng.uniform(1, 3, 200) * rng.choice([-1, 1], 200), rng.uniform(-1, 1, 500)]
    y = np.sin(2 * x) + noise * rng.normal(size=len(x))
    return (x[:200, None], y[:200]), (x[200:, None], y[200:])


def mauna_loa(rng: np.random.Generator) -> tuple[Rows, Rows]:
    """Monthly CO₂ from 1958 to 1991 against the date, tested on the next ten years."""
    from statsmodels.datasets import co2

    monthly = co2.load_pandas().data.co2.resample("MS").mean().dropna()
    x = (monthly.index.year + (monthly.index.month - 0.5) / 12).to_numpy()
    y, past = monthly.to_numpy(), x < 1992
    return (x[past, None], y[past]), (x[~past, None], y[~past])


def few_rows(rng: np.random.Generator, rows: int, copies: int = 1) -> tuple[Rows, Rows]:
    """A curved function of three inputs, tested on 500 more rows like them."""
    x = rng.normal(size=(rows + 500, 3))
    y = np.sin(2 * x[:, 0]) + x[:, 1] + 0.3 * rng.normal(size=len(x))
    return (x[:rows].repeat(copies, 0), y[:rows].repeat(copies)), (x[rows:], y[rows:])


def groups(
    rng: np.random.Generator, count: int, size: int, fixed: int, varying: int, effect: float
) -> tuple[Rows, Rows]:
    """Shuffled groups of about `size` rows, which share `fixed` inputs and a hidden `effect`.

    The test rows are of new groups.
    """
    group = np.r_[rng.integers(count, size=count * size), count + np.arange(600)]
    own, hidden = rng.normal(size=(count + 600, fixed)), rng.normal(size=count + 600)
    x = np.c_[own[group], rng.normal(size=(len(group), varying))]
    y = x[:, 0] + 2 * np.tanh(x[:, -1]) + effect * hidden[group] + 0.3 * rng.normal(size=len(x))
    return (x[:-600], y[:-600]), (x[-600:], y[-600:])


def sensors(
    rng: np.random.Generator, rows: int, inputs: int, memory: float, drift: float
) -> tuple[Rows, Rows]:
    """Inputs and a hidden `drift` that each keep this share of their last value, tested later."""
    shocks = np.sqrt(1 - memory**2) * rng.normal(size=(rows + 6000, inputs + 1))
    shocks[0] = rng.normal(size=inputs + 1)
    series = lfilter([1], [1, -memory], shocks, axis=0)
    x, hidden = series[:, 1:], series[:, 0]
    y = x[:, 0] + np.sin(x[:, 1]) + drift * hidden + 0.1 * rng.normal(size=len(x))
    return (x[:rows], y[:rows]), (x[rows::10], y[rows::10])


def wide(
    rng: np.random.Generator, rows: int, columns: int, used: int, factors: int = 0
) -> tuple[Rows, Rows]:
    """The target is the sum of a few columns. They all share some hidden `factors`."""
    x = rng.normal(size=(rows + 400, columns))
    x += rng.normal(size=(len(x), factors)) @ rng.normal(size=(factors, columns))
    y = x[:, :used].sum(1) + 0.5 * rng.normal(size=len(x))
    return (x[:rows], y[:rows]), (x[rows:], y[rows:])


REGRESSIONS = {
    "sine gap": sine_gap,
    "clean sine gap": partial(sine_gap, noise=0.05),
    "Mauna Loa": mauna_loa,
    "5 rows": partial(few_rows, rows=5),
    "1 row": partial(few_rows, rows=1),
    "10 rows, 30 times": partial(few_rows, rows=10, copies=30),
    "40 groups of 10": partial(groups, count=40, size=10, fixed=3, varying=1, effect=1),
    "20 groups of 30": partial(groups, count=20, size=30, fixed=5, varying=4, effect=0.7),
    "150 groups of 5": partial(groups, count=150, size=5, fixed=8, varying=2, effect=1),
    "groups with no effect": partial(groups, count=30, size=15, fixed=4, varying=2, effect=0),
    "slow sensors": partial(sensors, rows=400, inputs=5, memory=0.98, drift=1),
    "quick sensors": partial(sensors, rows=1000, inputs=10, memory=0.9, drift=0.7),
    "slight drift": partial(sensors, rows=600, inputs=3, memory=0.99, drift=0.2),
    "2,000 columns": partial(wide, rows=200, columns=2000, used=5),
    "500 columns": partial(wide, rows=100, columns=500, used=2),
    "related columns": partial(wide, rows=60, columns=1000, used=20, factors=5),
}


def regression(case: str, guide: str | None, seed: int) -> dict[str, Any]:
    train, (x, y) = REGRESSIONS[case](np.random.default_rng(seed))
    posterior = mcd.fit(*train, guide=guide, seed=seed, progress=False)
    prediction = posterior.predict(x)
    lower, upper = prediction.interval(0.9)
    return {
        "coverage": np.mean((lower <= y) & (y <= upper)),
        "log density": prediction.log_prob(y).mean(),
        "settings": repr(posterior.settings),
    }


def digits(case: str, guide: str | None, seed: int) -> dict[str, Any]:
    """Trained on two thirds of the images of five digits, which the seed picks."""
    (x, y), rng = load_digits(return_X_y=True), np.random.default_rng(seed)
    seen, held_out = np.isin(y, rng.permutation(10)[:5]), rng.random(len(y)) < 1 / 3
    train = seen & ~held_out
    posterior = mcd.fit(x[train], y[train].astype(str), guide=guide, seed=seed, progress=False)
    prediction, unseen = posterior.predict(x[held_out]), ~seen[held_out]
    known = seen & held_out
    return {
        "log density": posterior.predict(x[known]).log_prob(y[known].astype(str)).mean(),
        "AUROC, entropy": roc_auc_score(unseen, prediction.entropy),
        "AUROC, information": roc_auc_score(unseen, prediction.mutual_information),
        "settings": repr(posterior.settings),
    }


def run(case: str, guide: str, seed: int) -> dict[str, Any]:
    score = digits if case == "digits" else regression
    return score(case, None if guide == "plain" else guide, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cases = [*REGRESSIONS, "digits"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--guides", nargs="+", default=["dropout", "plain"])
    parser.add_argument("--results", type=Path, default=Path("results/away.jsonl"))
    args = parser.parse_args()
    warnings.simplefilter("ignore", mcd.Notice)

    jobs = [
        {"case": case, "guide": guide, "seed": seed}
        for case, guide in product(args.cases, args.guides)
        for seed in range(FEW_ROW_SEEDS if "row" in case else SEEDS)
    ]
    rows = results_of(run, jobs, args.results)
    scores = rows.drop(columns=["seed", "settings"]).groupby(["case", "guide"])
    print(scores.agg(["mean", "sem"]).round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
