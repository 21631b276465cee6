"""Plain `fit` against a tuned ARD Gaussian process, on small and awkward synthetic data.

    python benchmarks/awkward.py --jobs 2

Each case has 200 training and 2,000 test rows. Seeds start at 100: lower ones shaped the defaults.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from scipy.stats import norm
from sklearn.datasets import make_friedman1
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel
from sklearn.preprocessing import StandardScaler

import pyro_mcd as mcd

TRAIN, ROWS = 200, 2200
CASES = "5 of 20 columns matter", "20 linear columns", "pure noise", "heavy tails", "skewed inputs"


def make(case: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(ROWS, 20)), rng.normal(size=ROWS)
    match case:
        case "5 of 20 columns matter":
            return make_friedman1(ROWS, 20, noise=1.0, random_state=seed)
        case "20 linear columns":
            return x, 0.3 * x @ rng.normal(size=20) + noise
        case "pure noise":
            return x[:, :10], noise
        case "heavy tails":
            return x[:, :5], np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + 0.3 * rng.standard_t(2.5, ROWS)
    skewed = np.exp(1.2 * x[:, :6])
    return skewed, np.log(skewed[:, 0]) + 0.5 * np.sqrt(skewed[:, 1]) + 0.3 * noise


def gp_log_density(x: np.ndarray, y: np.ndarray) -> float:
    """With whichever of two ARD kernels has the higher marginal likelihood."""
    x = StandardScaler().fit(x[:TRAIN]).transform(x)
    scales = {"length_scale": np.full(x.shape[1], 3.0), "length_scale_bounds": (1e-2, 1e3)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Irrelevant inputs reach the bound.
        fits = [
            GaussianProcessRegressor(
                ConstantKernel() * kernel + WhiteKernel(0.1), normalize_y=True
            ).fit(x[:TRAIN], y[:TRAIN])
            for kernel in (RBF(**scales), Matern(**scales, nu=2.5))
        ]
    best = max(fits, key=lambda gp: gp.log_marginal_likelihood_value_)
    return norm.logpdf(y[TRAIN:], *best.predict(x[TRAIN:], return_std=True)).mean()


def run(case: str, seed: int) -> dict[str, str | float]:
    torch.set_num_threads(1)
    x, y = make(case, seed)
    prediction = mcd.fit(x[:TRAIN], y[:TRAIN], progress=False).predict(x[TRAIN:])
    ours, gp = prediction.log_prob(y[TRAIN:]).mean(), gp_log_density(x, y)
    return {"case": case, "fit": ours, "GP": gp, "difference": ours - gp}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    jobs = (delayed(run)(case, 100 + seed) for case in CASES for seed in range(args.seeds))
    results = pd.DataFrame(Parallel(args.jobs)(jobs))
    by_case = results.groupby("case", sort=False)
    print(by_case.mean().assign(worst=by_case.difference.min()).round(2).to_string())
    print(f"mean difference: {results.difference.mean():.3f}")


if __name__ == "__main__":
    main()
