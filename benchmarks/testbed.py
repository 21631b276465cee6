"""The Neural Testbed (Osband et al., arXiv 2110.04629): joint predictions where the truth is known.

    python benchmarks/testbed.py            # six problems at temperature 0.1
    python benchmarks/testbed.py --full     # the whole sweep, which takes many hours

A method's error is the truth's log-likelihood minus its own, on batches that repeat two random
inputs ten times in all. The table divides it by that of the point estimate "map".
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from resumable import results_of
from scipy.special import expit
from scipy.stats import bernoulli, truncnorm

import pyro_mcd as mcd
from pyro_mcd.guides.named import TRAINED

HIDDEN, BATCHES, BATCH, ANCHORS, DRAWS = (50, 50), 500, 10, 2, 1000
SHORT = {"inputs": (2, 10), "rows_per_input": (3, 10, 30), "temperature": (0.1,)}
FULL = {
    "inputs": (2, 10, 100),
    "rows_per_input": (1, 10, 100, 1000),
    "temperature": (0.01, 0.1, 0.5),
}
TRUE_PRIOR = "mclmc, true prior"
METHODS = [*TRAINED, "dropout+curvature", "laplace", "mclmc", TRUE_PRIOR, "plain"]


def random_truth(inputs: int, temperature: float, rng: np.random.Generator) -> Callable:
    """From rows to the probability of class 1, by a random ReLU network."""
    sizes = itertools.pairwise([inputs, *HIDDEN, 2])
    first, second, last = (truncnorm(-2, 2).rvs((n, m), rng) / n**0.5 for n, m in sizes)
    bias = rng.normal(0, inputs**-0.5, HIDDEN[0])
    return lambda x: expit(
        np.diff(((x @ first + bias).clip(0) @ second).clip(0) @ last)[:, 0] / temperature
    )


def true_prior(inputs: int, temperature: float) -> dict[str, float]:
    """The length-scales of the Gaussians nearest to those that made the truth."""
    fan_ins = {"net.0": inputs, "net.2": HIDDEN[0], "net.4": HIDDEN[1] * temperature**2}
    weights = {f"{name}.weight": n**0.5 / truncnorm(-2, 2).std() for name, n in fan_ins.items()}
    return weights | {"net.0.bias": inputs**0.5, "net.2.bias": 10.0, "net.4.bias": 10.0}


def run(
    method: str, inputs: int, rows_per_input: int, temperature: float, seed: int
) -> dict[str, Any]:
    rng = np.random.default_rng([seed, inputs, rows_per_input])
    y = np.zeros(1)
    while y.min() == y.max():  # No classifier can be fitted to one class.
        truth, x = (
            random_truth(inputs, temperature, rng),
            rng.normal(size=(inputs * rows_per_input, inputs)),
        )
        y = rng.random(len(x)) < truth(x)
    anchors, batch = rng.normal(size=(BATCHES, ANCHORS, inputs)), np.arange(BATCHES).repeat(BATCH)
    x_new = anchors[batch, rng.integers(ANCHORS, size=len(batch))]
    y_new = rng.random(len(x_new)) < truth(x_new)

    options: dict[str, Any] = {"guide": method, "hidden": HIDDEN, "activation": "relu"}
    options |= {"guide": "mclmc", "thinning": 20} if "mclmc" in method else {"ensemble": 1}
    if method == TRUE_PRIOR:
        options |= {"lengthscale": true_prior(inputs, temperature), "standardise": False}
    start = time.process_time()
    try:
        posterior = mcd.fit(x, y, seed=seed, progress=False, **{} if method == "plain" else options)
    except ValueError as refusal:  # The largest problems are past the sampler's limit.
        return {"refused": str(refusal)}
    seconds, prediction = time.process_time() - start, posterior.predict(x_new, DRAWS)
    best = bernoulli(truth(x_new)).logpmf(y_new).sum()
    return {
        "single": (best - prediction.log_prob(y_new).sum()) / len(y_new),
        "joint": (best - prediction.joint_log_prob(y_new, batch).sum()) / BATCHES,
        "seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path("results/testbed.jsonl"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mcd.Notice)

    sweep = {"seed": range(args.seeds), **(FULL if args.full else SHORT)}
    axes = sweep | {"method": dict.fromkeys(["map", *args.methods])}
    jobs = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    table = results_of(run, jobs, args.results).dropna(subset="joint")
    errors = table.pivot(index=list(sweep), columns="method")[["single", "joint", "seconds"]]
    errors = errors.astype(float).dropna()  # Only the problems that every method took.
    single, joint = errors["single"], errors["joint"]
    summary = {
        "single": single.mean() / single["map"].mean(),
        "joint": joint.mean() / joint["map"].mean(),
        "joint, median problem": joint.div(joint["map"], axis=0).median(),
        "seconds": errors["seconds"].mean(),
    }
    print(f"{pd.DataFrame(summary).round(2).to_string()}\nFrom {len(errors)} problems.")


if __name__ == "__main__":
    main()
