"""MCLMC beside NumPyro's NUTS and the bde package, in CPU seconds on one thread.

    python benchmarks/sampling.py distance                 # needs numpyro
    python benchmarks/sampling.py scores --airfoil FILE    # needs sklearn-contrib-bde for "bde"

FILE has airfoil's six columns, with the target last. Finished fits are kept in --results.
"""

import argparse
import os
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from resumable import results_of
from scipy.stats import norm
from sklearn.model_selection import train_test_split
from uci_data import load

import pyro_mcd as mcd

ROWS, UNITS, REFERENCE_DRAWS = 200, 10, 4000
NETWORK = {"hidden": (UNITS,), "activation": "tanh", "lengthscale": 1.0, "likelihood": "gaussian"}
# How long each sampler runs: MCLMC's thinning, and the draws of each of NumPyro's four chains.
LENGTHS = {"mclmc": (30, 100, 300), "numpyro": (100, 250)}
GUIDES = "dropout", "mean-field", "dropout+curvature", "laplace"
# The settings of the benchmark in github.com/scikit-learn-contrib/bde.
MILE = {
    **{"n_members": 10, "hidden_layers": [16] * 4, "epochs": 1000, "patience": 20},
    **{"warmup_steps": 50_000, "n_samples": 1000, "n_thinning": 10},
}


def from_reference(
    table: np.ndarray, folder: Path, method: str, length: int | None, seed: int
) -> dict[str, Any]:
    from numpyro_network import function_draws

    from pyro_mcd.evaluation.distance import FunctionDraws, summarised

    order = np.random.default_rng(0).permutation(len(table))
    x, y, x_new = table[order[:ROWS], :-1], table[order[:ROWS], -1], table[order[ROWS:][:ROWS], :-1]
    if not (kept := folder / "concrete-reference.npy").exists():
        np.save(kept, function_draws(x, y, x_new, UNITS, REFERENCE_DRAWS, seed=0))
    truth, start = FunctionDraws.given(np.load(kept), (ROWS,)), time.process_time()
    if method == "numpyro":
        draws = function_draws(x, y, x_new, UNITS, length, seed=1 + seed)
        seconds, own = time.process_time() - start, FunctionDraws.given(draws, (ROWS,))
    else:
        options = {"thinning": length} if length else {"noise_scale": 1.0, "ensemble": 1}
        posterior = mcd.fit(x, y, guide=method, seed=seed, progress=False, **NETWORK, **options)
        seconds, own = time.process_time() - start, FunctionDraws.of(posterior.predict(x_new, 2000))
    error = summarised([truth.own_differences()])["wasserstein"]
    return summarised([own.differences_from(truth)]) | {"its error": error, "seconds": seconds}


def held_out(tables: dict[str, np.ndarray], name: str, method: str, seed: int) -> dict[str, Any]:
    """One 80/20 split. The scores are in standard deviations of the training targets."""
    train, test = train_test_split(tables[name], test_size=0.2, random_state=0)
    train, test = ((rows - train.mean(0)) / train.std(0) for rows in (train, test))
    start, r_hat = time.process_time(), None
    if method == "bde":
        from bde import BdeRegressor

        regressor = BdeRegressor(**MILE, seed=seed).fit(train[:, :-1], train[:, -1:])
        mean, std = (np.ravel(each) for each in regressor.predict(test[:, :-1], mean_and_std=True))
    else:
        guide = None if method == "plain" else method
        posterior = mcd.fit(train[:, :-1], train[:, -1], guide=guide, seed=seed, progress=False)
        prediction = posterior.predict(test[:, :-1], 1000)
        mean, std = prediction.mean, prediction.std
        r_hat = posterior.convergence and posterior.convergence.r_hat
    return {
        "rmse": float(np.sqrt(np.mean((mean - test[:, -1]) ** 2))),
        "gaussian nll": float(-norm(mean, std).logpdf(test[:, -1]).mean()),
        "r_hat": r_hat,
        "seconds": time.process_time() - start,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["distance", "scores"])
    parser.add_argument("--data", type=Path, default=os.environ.get("PYRO_MCD_UCI"))
    parser.add_argument("--airfoil", type=Path)
    parser.add_argument("--results", type=Path, default=Path("results"))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--methods", nargs="+", help="only these")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mcd.Notice)

    if args.part == "distance":
        run = partial(from_reference, load("concrete", args.data), args.results)
        runs = [(method, length) for method, each in LENGTHS.items() for length in each]
        jobs = [{"method": m, "length": n} for m, n in [*runs, *((guide, 0) for guide in GUIDES)]]
    else:
        tables = {"airfoil": np.loadtxt(args.airfoil)} if args.airfoil else {}
        tables |= {name: load(name, args.data) for name in ("concrete", "energy", "yacht")}
        run = partial(held_out, tables)
        jobs = [{"name": name, "method": m} for name in tables for m in ("mclmc", "plain")]
        jobs += [{"name": "airfoil", "method": "bde"}] * bool(args.airfoil)
    jobs = [job for job in jobs if not args.methods or job["method"] in args.methods]
    seeded = [job | {"seed": seed} for seed in range(args.seeds) for job in jobs]
    table = results_of(run, seeded, args.results / f"sampling-{args.part}.jsonl")
    by_job = table.drop(columns="seed").groupby(list(jobs[0]), sort=False)
    print(by_job.mean().round(3).to_string())


if __name__ == "__main__":
    main()
