"""Three hand-written models with default settings, against posteriordb's reference draws.

    python benchmarks/posteriordb.py FOLDER

The folder has kidiq.json and earnings.json, each with the design matrix `x`, the target `y`, and
the reference's `mean` and `sd` by parameter. It also has eight_schools.json, with `data` and lists
of `mean` and `sd` for the effects, their mean and their spread.
"""

import argparse
import functools
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
from pyro.distributions import constraints

import pyro_mcd as mcd

DRAWS = 4000
# None is the default, which samples these models.
GUIDES = {
    "kidiq": (None, "mean-field+curvature", "laplace", "mean-field"),
    "earnings": (None, "mean-field+curvature", "laplace", "mean-field"),
    "eight_schools": (None, "mean-field+curvature"),
}
NOISE_PRIORS = {
    "kidiq": dist.HalfCauchy(2.5),
    "earnings": dist.ImproperUniform(constraints.positive, (), ()),
}


def regression(x: Any, y: Any = None, *, noise_prior: Any) -> None:
    beta = pyro.sample("beta", dist.ImproperUniform(constraints.real, (), x.shape[1:]))
    sigma = pyro.sample("sigma", noise_prior)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def schools(x: Any, y: Any = None) -> None:
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", 8):
        theta = pyro.deterministic("theta", mu + tau * pyro.sample("eta", dist.Normal(0.0, 1.0)))
    with pyro.plate("rows", len(x["school"])):
        pyro.sample("y", dist.Normal(theta[x["school"]], x["error"]), obs=y)


def errors(folder: Path, name: str, guide: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Each parameter's error in its mean, and its sd, both in units of the reference's sd."""
    reference = json.loads((folder / f"{name}.json").read_text())
    if name in NOISE_PRIORS:
        x, y, sites = np.array(reference["x"]), reference["y"], ("beta", "sigma")
        model = functools.partial(regression, noise_prior=NOISE_PRIORS[name])
        mean, sd = (np.array([*reference[key].values()]) for key in ("mean", "sd"))
    else:
        x = {"school": np.arange(8), "error": np.array(reference["data"]["sigma"], float)}
        y, model, sites = reference["data"]["y"], schools, ("theta", "mu", "tau")
        mean, sd = np.array(reference["mean"]), np.array(reference["sd"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*prior is left out")  # A flat prior has no draws.
        posterior = mcd.fit(x, np.array(y, float), model=model, guide=guide)
        found = posterior.to_arviz(x, draws=DRAWS).posterior
    draws = np.dstack([found[site].values for site in sites]).reshape(-1, len(mean))
    return np.abs(draws.mean(0) - mean) / sd, draws.std(0) / sd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, guides in GUIDES.items():
        for guide in guides:
            error, ratios = errors(folder, name, guide)
            spreads = f"{ratios.min():.2f} to {ratios.max():.2f}"
            print(f"| {name} | {guide or 'default'} | {error.max():.2f} | {spreads} |", flush=True)


if __name__ == "__main__":
    main()
