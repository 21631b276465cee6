"""Checks and times the library on a GPU, and writes one report that names the card.

    scripts/gpu-check [--out results/gpu.md]
    scripts/gpu-check --device cpu       # the same checks at a small size, as CI runs them

A part that fails does not stop the others. One that would start after --minutes counts as failed.
"""

import argparse
import contextlib
import copy
import io
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import contenders
import numpy as np
import pyro
import torch
from contenders import Case
from sklearn.datasets import load_diabetes, make_friedman1
from speed import COMPILED, EAGER, race

import pyro_mcd as mcd
from pyro_mcd.family.noise import TorchNoise
from pyro_mcd.guides.named import TRAINED, guide_class
from pyro_mcd.inference.elbo import elbo_terms
from pyro_mcd.inference.layer_uses import per_example_uses
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.likelihoods.named import LIKELIHOODS
from pyro_mcd.models.mlp import MLP

TOLERANCE = 1e-3


def require(holds: bool, claim: str) -> None:
    if not holds:
        raise AssertionError(f"it is not so that {claim}")


def cuda_tests(device: str) -> None:
    """Only their own files are collected, since others import packages that these do not need."""
    files = [path for path in Path("tests").rglob("*.py") if b"mark.cuda" in path.read_bytes()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "--tb=short", *map(str, files)]
    command += ["--cuda-stand-in"] * (device == "cpu")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(f"```\n{done.stdout[-4000:]}{done.stderr[-1000:]}```")
    require(done.returncode == 0, "the tests pass")
    require("skipped" not in done.stdout, "every test ran")


def _loss_and_gradient(pair: torch.nn.ModuleList, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    model, guide = pair
    noise, uses = TorchNoise(torch.Generator().manual_seed(0)), per_example_uses(model, guide, x)
    terms = elbo_terms(model, guide, x, y, noise=noise, per_example=uses)
    leaves = [parameter for parameter in pair.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(terms.kl - terms.log_likelihood, leaves)
    return torch.cat([tensor.detach().flatten() for tensor in (*terms, *gradients)]).cpu()


def loss_and_gradient(device: str) -> None:
    """Each against the CPU's, for the same noise, which is drawn on the CPU."""
    errors = {}
    for guide, name in product(TRAINED, LIKELIHOODS):
        torch.manual_seed(0)
        likelihood, x = as_likelihood(name), torch.randn(32, 5)
        y = (x[:, 0] > 0).long() if likelihood.kind == "class" else (x[:, :1] > 0).float()
        y = y + 1 if likelihood.kind == "real" else y  # Some take only positive targets.
        net = MLP([5, 16, 2 if likelihood.kind == "class" else likelihood.width(1)], "silu", True)
        model = mcd.BNN(net, 1.0, likelihood, data_size=100)
        pair = torch.nn.ModuleList([model, guide_class(guide)(model)])
        with pyro.validation_enabled(False):
            moved = _loss_and_gradient(copy.deepcopy(pair).to(device), x.to(device), y.to(device))
            own = _loss_and_gradient(pair, x, y)
        errors[guide, name] = float(((moved - own).abs() / (1 + own.abs())).nan_to_num(1).max())
    worst = max(errors, key=errors.__getitem__)
    print(f"{len(errors)} pairs; the largest relative error is {errors[worst]:.1e}, for {worst}.")
    require(errors[worst] < TOLERANCE, f"every error is below {TOLERANCE}")


def main_comparison(device: str) -> None:
    """With nothing left to tune, since a GPU compiles a step for each shape in a search."""
    x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    guides = ["dropout", "mean-field", "dropout+curvature"]
    options = {"hidden": (50,), "likelihood": "gaussian", "drop_rate": 0.05, "lengthscale": 3.0}
    options |= {"splits": 3, "away": "bmi", "steps": 1000, "progress": False}
    there, here = (mcd.compare(x, y, guides, device=d, **options) for d in (device, "cpu"))
    modes = {name: fits[0].records[0].mode for name, fits in there.posteriors.items()}
    print(f"```\n{there}\n```\nThe steps were {modes}.")
    gap = (there.table.log_density - here.table.log_density).abs().max(skipna=False)
    require(gap < 0.1, f"the log densities are within 0.1 of the CPU's; they differ by {gap:.3f}")


def curvature_and_files(device: str) -> None:
    x, y = make_friedman1(1000, 8, noise=1.0, random_state=0)
    options = {"hidden": (50, 20), "drop_rate": 0.01, "lengthscale": 1.0, "likelihood": "gaussian"}
    fitted = mcd.fit(x, y, guide="dropout", steps=500, device=device, progress=False, **options)
    with tempfile.TemporaryDirectory() as folder:
        fitted.save(path := Path(folder, "model"))
        on_cpu = mcd.load(path, device="cpu")
        for structure in ("full", "low-rank", "diagonal"):
            curved = fitted.with_curvature(x, y, curvature=structure)
            require(curved.curvature.scale.device.type == device, "it is on the fit's device")
            curved.save(path)
            others = on_cpu.with_curvature(x, y, curvature=structure), mcd.load(path, device="cpu")
            own, made, loaded = (p.predict(2 * x[:200]).epistemic_std for p in (curved, *others))
            errors = np.abs([made / own - 1, loaded / own - 1]).max(1)
            print(
                f"- {structure}: {errors[0]:.1e} from the CPU's, {errors[1]:.1e} once loaded there."
            )
            require(errors[0] < 0.02 and errors[1] < TOLERANCE, "the spreads agree")
    require(fitted.mean_network()(fitted.encode(x)).isfinite().all(), "the mean network runs")


def sampler(device: str) -> None:
    """MCLMC on a linear model, whose posterior has a closed form."""
    x, y = make_friedman1(50, 5, noise=1.0, random_state=0)
    options = {"hidden": (), "standardise": False, "likelihood": mcd.Gaussian(tau=1.0)}
    options |= {"chains": 64 if device == "cuda" else 8, "thinning": 10, "progress": False}
    posterior = mcd.fit(x, y, guide="mclmc", device=device, **options)
    design = np.c_[x, np.ones(len(x))]
    covariance = design @ np.linalg.inv(design.T @ design + np.eye(6)) @ design.T
    exact = np.random.default_rng(0).multivariate_normal(covariance @ y, covariance, 10_000)
    found = mcd.distance(posterior.predict(x, 2000), exact)
    print(f"```\n{found.to_string()}\n```\nIt took {posterior.records[0].seconds:.1f} s.")
    require(found.mean_error < 0.05 and abs(found.spread_ratio - 1) < 0.05, "it is the posterior")


def step_times(device: str) -> None:
    small, on_gpu = Case((13, 50, 1), 128, device), device == "cuda"
    cases = {f"13-50-1, per replica of {n}": replace(small, replicas=n) for n in (1, 32)}
    many = replace(small, replicas=1000 if on_gpu else 4)
    cases[f"13-50-1, per replica of {many.replicas}"] = many
    large = (784, 512, 512, 10) if on_gpu else (64, 32, 32, 10)
    cases["-".join(map(str, large))] = Case(large, 256, device)
    seconds = []
    for title, case in cases.items():
        rows = {"dropout, compiled": partial(contenders.ours, case, mcd.AutoDropout, COMPILED)}
        if case.replicas == 1:
            rows["dropout, eager"] = partial(contenders.ours, case, mcd.AutoDropout, EAGER)
            rows["Pyro `AutoNormal`"] = partial(contenders.stock_pyro, case)
        seconds.append(
            race(title, case, rows, 30 if on_gpu else 2, weighs=on_gpu)["dropout, compiled"]
        )
    print(
        f"\n{many.replicas} replicas take {seconds[2] / seconds[0]:.2f} times one replica's step."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("results/gpu.md"))
    parser.add_argument("--minutes", type=float, default=7.0)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU; --device cpu runs without one")
    card = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU, with no GPU"
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    report, failed, start = f"# pyro_mcd on {card}\n\n{versions}\n", [], time.monotonic()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    checks = loss_and_gradient, curvature_and_files, main_comparison, sampler, cuda_tests
    for part in (*checks, step_times):
        title, began, output = part.__name__.replace("_", " "), time.monotonic(), io.StringIO()
        try:
            require(began - start < 60 * args.minutes, "there is time left")
            with contextlib.redirect_stdout(output):
                part(args.device)
        except Exception:  # Whatever it is belongs in the report.
            failed.append(title)
            output.write(f"```\n{traceback.format_exc()}```\n")
        outcome = f"{'FAILED' if title in failed else 'passed'} in {time.monotonic() - began:.0f} s"
        print(section := f"\n## {title.capitalize()}: {outcome}\n\n{output.getvalue()}", flush=True)
        args.out.write_text(report := report + section, encoding="utf-8")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}. See {args.out}")


if __name__ == "__main__":
    main()
