"""Whether the uncertainty pays: bandits, Bayesian optimisation and active learning.

    python benchmarks/decisions.py [--tasks wheel wine branin hartmann digits] [--jobs 2]
    python benchmarks/decisions.py --tasks update       # times a round of refitting

Each finished run is appended to --results, so a stopped benchmark carries on where it was.
"""

import argparse
import json
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from contenders import timed
from joblib import Parallel, delayed
from sklearn.datasets import load_digits, load_wine, make_friedman1
from sklearn.preprocessing import scale

import pyro_mcd as mcd

GUIDES = "dropout", "mean-field", "dropout+curvature"
EPSILON, FIRST_ROUNDS, ROUNDS_PER_FIT = 0.05, 30, 30
# Each task's settings for every network, and for the curvature. They come from trials of
# "dropout+curvature" on seeds 100 to 104, which the benchmark does not use.
SETTINGS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    # Noise learned before the first prize would be tiny, and end all exploration.
    "wheel": (
        {"likelihood": mcd.Gaussian(1.0)},
        {"drop_rate": 0.0, "curvature_prior": 1.0, "curvature_scale": 1.0},
    ),
    "wine": ({}, {"drop_rate": (0.0, 0.01), "curvature_scale": 0.1}),
    "optimise": ({"steps": 1500, "ensemble": 3}, {"drop_rate": 0.0, "curvature_scale": 0.05}),
    "digits": ({}, {}),
}

# From a generator to each round's context, each arm's mean reward, and the rewards' noise.
Bandit = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray, float]]


def fitted(task: str, x: Any, y: Any, guide: str, seed: int, **own: Any) -> mcd.Posterior:
    """One network for every guide, with all its settings given, so that nothing is searched."""
    options: dict[str, Any] = {"hidden": (32, 32), "activation": "silu", "batch_size": 32}
    options |= {"steps": 800, "likelihood": "gaussian" if y.dtype.kind == "f" else "categorical"}
    # On so few rows, mean-field with a learned prior or a short warm-up prunes every unit.
    options |= {"lengthscale": 1.0, "kl_warmup": 1.0 if guide == "mean-field" else 0.5}
    options |= {"drop_rate": (0.0, 0.05)} if "dropout" in guide else {}
    options |= {"curvature_prior": "evidence"} if "curvature" in guide else {}
    shared, curved = SETTINGS[task]
    options |= shared | (curved if "curvature" in guide else {}) | own
    return mcd.fit(x, y, guide=guide, seed=seed, **options)


def wheel(rng: np.random.Generator, rounds: int = 600) -> tuple[np.ndarray, np.ndarray, float]:
    """Riquelme et al. (arXiv 1802.09127), with δ = 0.9. Outside it, each quadrant has a prize."""
    radius, angle = np.sqrt(rng.random(rounds)), 2 * np.pi * rng.random(rounds)
    means, outside = np.tile([1.2, 1.0, 1.0, 1.0, 1.0], (rounds, 1)), radius > 0.9
    means[outside, 1 + (angle[outside] // (np.pi / 2)).astype(int)] = 50.0
    return radius[:, None] * np.c_[np.cos(angle), np.sin(angle)], means, 0.01


def wine(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, float]:
    """scikit-learn's wines, twice each in a random order. Naming the cultivar pays 1."""
    x, y = load_wine(return_X_y=True)
    order = np.r_[rng.permutation(len(y)), rng.permutation(len(y))]
    return scale(x)[order], np.eye(3)[y[order]], 0.0


def regret(bandit: Bandit, method: str, seed: int) -> float:
    """Summed over the rounds after the first, in which every method tries the arms in turn."""
    rng = np.random.default_rng(seed)
    contexts, means, noise = bandit(rng)
    (rounds, count), rewards = means.shape, means + noise * rng.normal(size=means.shape)
    # The network sees the context and which arm it is.
    inputs = np.stack([np.c_[contexts, np.tile(arm, (rounds, 1))] for arm in np.eye(count)], 1)
    arms = np.arange(FIRST_ROUNDS) % count
    while (done := len(arms)) < rounds:
        past, coming = (np.arange(done), arms), slice(done, done + ROUNDS_PER_FIT)
        if method == "linear":
            values = _linear_draws(contexts, arms, rewards[past], coming, rng)
        else:
            guide = "map" if method == "ε-greedy" else method
            posterior = fitted(
                bandit.__name__, inputs[past], rewards[past], guide, seed * 1000 + done
            )
            x = torch.tensor(inputs[coming])
            draws = posterior.sample_functions(len(x), done)(x.flatten(0, 1))
            values = draws.view(len(x), len(x), count).diagonal().T.numpy()  # A draw per round.
        explores = rng.random(len(values)) < EPSILON * (method == "ε-greedy")
        chosen = np.where(explores, rng.integers(count, size=len(values)), values.argmax(1))
        arms = np.r_[arms, chosen]
    return float((means.max(1) - means[np.arange(rounds), arms])[FIRST_ROUNDS:].sum())


def _linear_draws(
    contexts: np.ndarray, arms: np.ndarray, rewards: np.ndarray, coming: slice, rng: Any
) -> np.ndarray:
    """A normal–inverse-gamma regression for each arm, with λ = 0.25 and a = b = 6."""
    design, values = np.c_[contexts, np.ones(len(contexts))], []
    for arm in np.unique(arms):
        x, y, new = design[: len(arms)][arms == arm], rewards[arms == arm], design[coming]
        covariance = np.linalg.inv(x.T @ x + 0.25 * np.eye(x.shape[1]))
        mean = covariance @ x.T @ y
        noise = (6 + (y @ y - mean @ x.T @ y) / 2) / rng.gamma(6 + len(y) / 2, size=len(new))
        spread = np.sqrt(noise * np.einsum("ri,ij,rj->r", new, covariance, new))
        values.append(rng.normal(new @ mean, spread))
    return np.stack(values, 1)


def optimise(name: str, method: str, seed: int) -> float:
    """The best value's distance from the minimum, after 20 random points and 20 chosen ones."""
    from botorch import test_functions
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    problem = getattr(test_functions, name)()
    torch.manual_seed(seed)
    (low, high), cube = problem.bounds, torch.tensor([[0.0], [1]]).double().repeat(1, problem.dim)
    x = torch.rand(40, problem.dim, dtype=torch.float64)
    for done in range(20, 20 if method == "random" else 40):
        y = -problem(low + (high - low) * x[:done])
        if method == "SingleTaskGP":
            model = SingleTaskGP(x[:done], y[:, None])
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        else:
            noiseless = mcd.Gaussian(tau=float(100 / y.std()) ** 2)
            rows, own_seed = (x[:done], y.numpy()), seed * 1000 + done
            model = fitted("optimise", *rows, method, own_seed, likelihood=noiseless).to_botorch(32)
        function = qLogExpectedImprovement(model, y.max())
        x[done] = optimize_acqf(function, cube, 1, 4, 128, options={"maxiter": 25})[0]
    return float(problem(low + (high - low) * x).min() - problem.optimal_value)


def digits(method: str, seed: int) -> float:
    """The test error after 20 labels, two of each digit, and ten rounds of ten more."""
    (x, y), rng = load_digits(return_X_y=True), np.random.default_rng(seed)
    test, pool = np.split(rng.permutation(len(y)), [600])
    guide, _, choice = method.partition(", ")
    known = np.concatenate([pool[y[pool] == digit][:2] for digit in range(10)])
    while len(known) < 120:
        rest = pool[~np.isin(pool, known)]
        if choice != "random":
            posterior = fitted("digits", x[known], y[known], guide, seed * 1000 + len(known))
            rest = rest[posterior.predict(x[rest], 50).most_informative()]
        known = np.r_[known, rest[:10]]
    labels = fitted("digits", x[known], y[known], guide, seed).predict(x[test], 50).labels
    return float(np.mean(labels != y[test]))


def update() -> None:
    x, y = make_friedman1(215, 13, noise=1.0, random_state=0)
    posterior = mcd.fit(x[:200], y[:200])
    ways = {
        "train_further(steps=500)": lambda rows: posterior.train_further(
            x[:rows], y[:rows], steps=500
        ),
        "train_further": lambda rows: posterior.train_further(x[:rows], y[:rows]),
        "fit with its settings": lambda rows: mcd.fit(
            x[:rows], y[:rows], **vars(posterior.settings)
        ),
    }
    print(posterior)
    for name, way in ways.items():
        print(f"{name}: {np.median([timed(partial(way, n)) for n in range(203, 216, 3)]):.2f} s")


TASKS: dict[str, tuple[Callable[[str, int], float], list[str]]] = {
    "wheel": (partial(regret, wheel), [*GUIDES, "ε-greedy", "linear"]),
    "wine": (partial(regret, wine), [*GUIDES, "ε-greedy", "linear"]),
    "branin": (partial(optimise, "Branin"), [*GUIDES, "SingleTaskGP", "random"]),
    "hartmann": (partial(optimise, "Hartmann"), [*GUIDES, "SingleTaskGP", "random"]),
    "digits": (digits, [guide + choice for guide in GUIDES for choice in ("", ", random")]),
}


def run(task: str, method: str, seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):
        return {"task": task, "method": method, "seed": seed, "score": TASKS[task][0](method, seed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, "update"], default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path("results/decisions.jsonl"))
    args = parser.parse_args()
    if "update" in args.tasks:
        update()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    done = [json.loads(line) for line in args.results.read_text().splitlines()]
    finished = {(row["task"], row["method"], row["seed"]) for row in done}
    jobs = [
        delayed(run)(task, method, seed)
        for seed in range(args.seeds)
        for task in TASKS
        for method in TASKS[task][1]
        if task in args.tasks and (task, method, seed) not in finished
    ]
    for row in Parallel(args.jobs, batch_size=1, return_as="generator_unordered")(jobs):
        done.append(row)
        with args.results.open("a") as file:
            print(json.dumps(row), file=file)
    if done:
        scores = pd.DataFrame(done).groupby(["task", "method"]).score
        print(scores.agg(["mean", "sem", "count"]).round(3).to_string())


if __name__ == "__main__":
    main()
