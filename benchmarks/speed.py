"""Training and prediction times, as ratios to hand-written dropout (H) in the same process.

    python benchmarks/speed.py [--device cuda] [--only small replicas large lenet ...]

All parts but `cores` run on one core. Contenders take turns, and a ratio is the median over them.
If PYRO_MCD_RELEASE names a checkout of another release, its tuned fit is timed too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product

import contenders
import numpy as np
import torch
from boosters import BOOSTERS
from contenders import Case, Steps, timed
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoNormal
from scipy.stats import norm
from sklearn.datasets import make_friedman1

import pyro_mcd as mcd
from pyro_mcd.inference.run import Run

TURNS = 21
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
GUIDES = {"dropout": mcd.AutoDropout, "mean-field": mcd.AutoMeanField}
_REPEATED_FIT = """
import timeit, pyro_mcd, sklearn.datasets
x, y = sklearn.datasets.make_friedman1(3000, 13, noise=1.0, random_state=0)
print(timeit.repeat(lambda: pyro_mcd.fit(x[:1000], y[:1000]), number=1, repeat=2)[1])
"""
EAGER, COMPILED, SHARED = Run(False), Run(True), Run(True, share_noise=True)


@contextmanager
def peak_memory(device: str) -> Iterator[list[float]]:
    """Yields a list that ends up holding the most megabytes in use above those at the start."""
    result: list[float] = []
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        yield result
        result.append((torch.cuda.max_memory_allocated() - start) / 1e6)
        return
    import psutil

    process, stop = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not stop.wait(0.005):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield result
    stop.set()
    watcher.join()
    result.append((max(*sizes, process.memory_info().rss) - sizes[0]) / 1e6)


def race(
    title: str, case: Case, makers: dict[str, Callable[[], Steps]], steps: int, weighs: bool = True
) -> dict[str, float]:
    """Prints a table, and returns the seconds of each contender's step. It `weighs` memory too."""
    makers = {"H": partial(contenders.hand_written, case), **makers}
    runs, setup = {}, {}
    for name, make in makers.items():
        try:
            with peak_memory(case.device) if weighs else nullcontext([np.nan]) as peak:
                seconds = timed(lambda: runs.setdefault(name, make())(steps))  # noqa: B023
            setup[name] = seconds, peak[0]
        except ImportError as error:
            print(f"{name} is left out: {error}")
    times = np.array([[timed(partial(run, steps)) for run in runs.values()] for _ in range(TURNS)])
    print(f"\n| {title} | µs | × H | set-up and compile, s | peak MB |\n|---|---|---|---|---|")
    for name, column in zip(runs, times.T, strict=True):
        each = column / (1 if name == "H" else case.replicas)
        seconds, peak = setup[name]
        print(
            f"| {name} | {np.median(each) / steps * 1e6:.0f} | {np.median(each / times[:, 0]):.3f} "
            f"| {max(0, seconds - np.median(column)):.1f} | {peak:.0f} |",
            flush=True,
        )
    return dict(zip(runs, np.median(times, 0) / steps, strict=True))


def our_rows(case: Case, runs: dict[str, Run]) -> dict[str, Callable[[], Steps]]:
    return {
        f"{name}, {label}": partial(contenders.ours, case, guide, run)
        for label, run in runs.items()
        for name, guide in GUIDES.items()
    }


def peers(case: Case) -> dict[str, Callable[[], Steps]]:
    return {
        "Pyro `AutoNormal`": partial(contenders.stock_pyro, case),
        "bayesian-torch": partial(contenders.bayesian_torch, case),
        "NumPyro in `lax.scan`": partial(contenders.numpyro_scan, case),
    }


def small(case: Case) -> None:
    rows = our_rows(case, {"eager": EAGER, "compiled": COMPILED})
    tall = replace(case, rows=10 * case.rows)
    rows["dropout, compiled, ten times the rows"] = partial(
        contenders.ours, tall, mcd.AutoDropout, COMPILED
    )
    seconds = race("13-50-1, batch 128", case, rows | peers(case), steps=60)
    _ratio(seconds, "mean-field, compiled", "NumPyro in `lax.scan`")
    _ratio(seconds, "dropout, eager", "bayesian-torch")


def _ratio(seconds: dict[str, float], ours: str, peer: str) -> None:
    if peer in seconds:
        print(f"\n{ours} over {peer}: {seconds[ours] / seconds[peer]:.2f}")


def replicas(case: Case) -> None:
    for count in (32, 1000) if case.device == "cuda" else (32,):
        many = replace(case, replicas=count)
        rows = our_rows(many, {"independent noise": COMPILED, "shared noise": SHARED})
        rows["NumPyro, `vmap` in `lax.scan`"] = partial(contenders.numpyro_scan, many)
        seconds = race(f"the same, per replica of {count}", many, rows, steps=60)
        _ratio(seconds, "mean-field, independent noise", "NumPyro, `vmap` in `lax.scan`")


def own(case: Case) -> None:
    """Users' networks and guides, by default: a step alone, and a whole fit with its checks."""
    guides = {"mean-field": mcd.AutoMeanField, "`AutoNormal`": AutoNormal}
    guides["`AutoLowRankMultivariateNormal`"] = AutoLowRankMultivariateNormal
    rows = {name: partial(contenders.ours, case, each, Run()) for name, each in guides.items()}
    network = "dropout, with LayerNorm and GELU"
    rows[network] = partial(contenders.ours, case, mcd.AutoDropout, Run(), contenders.own_network)
    seconds = race("13-50-1, batch 128, by default", case, rows, steps=100)
    options = {"lengthscale": 1.0, "likelihood": "gaussian", "noise_scale": 1.0, "ensemble": 1}
    options |= {"steps": 3000, "batch_size": case.batch, "device": case.device}
    asked = {name: {"guide": each, "hidden": (50,)} for name, each in guides.items()}
    asked["mean-field"]["guide"] = "mean-field"
    asked[network] = {"guide": "dropout", "drop_rate": 0.05, "net": contenders.own_network(case)}
    fit_to = partial(mcd.fit, *case.data(1000), **options)
    fits = np.median([[timed(partial(fit_to, **a)) for a in asked.values()] for _ in range(5)], 0)
    print("\n| 3,000 steps | step, × mean-field | `fit`, s | × mean-field | × 3,000 H |")
    print("|---|---|---|---|---|")
    for name, whole in zip(asked, fits, strict=True):
        print(
            f"| {name} | {seconds[name] / seconds['mean-field']:.1f} | {whole:.2f} "
            f"| {whole / fits[0]:.1f} | {whole / 3000 / seconds['H']:.2f} |"
        )


def large(case: Case) -> None:
    case = replace(case, widths=(784, 512, 512, 10), batch=256)
    runs = {"eager": EAGER, "compiled": COMPILED}
    rows = our_rows(case, runs)
    rows["dropout, compiled, bf16"] = partial(
        contenders.ours, case, mcd.AutoDropout, Run(True, bf16=True)
    )
    race("784-512-512-10, batch 256", case, rows | peers(case), steps=4)


def lenet(case: Case) -> None:
    case = replace(case, widths=(784, 10), images=True)
    race("LeNet-5, batch 128", case, our_rows(case, {"eager": EAGER}), steps=3)


def _posterior(case: Case, **options: bool) -> mcd.Posterior:
    settings = {"drop_rate": 0.05, "lengthscale": 1.0, "likelihood": "gaussian", "steps": 100}
    return mcd.fit(
        *case.data(1000), guide="dropout", hidden=(50,), device=case.device, **settings, **options
    )


def predict(case: Case) -> None:
    net, posterior, x = contenders.dropout_network(case), _posterior(case), case.data(128)[0]

    @torch.no_grad()
    def by_hand() -> object:
        return torch.std_mean(torch.stack([net(x) for _ in range(100)]), 0)

    def ours() -> object:
        prediction = posterior.predict(x, draws=100)
        return prediction.mean, prediction.std

    times = np.array([[timed(by_hand), timed(ours)] for _ in range(5 * TURNS)])
    ratio, milliseconds = np.median(times[:, 1] / times[:, 0]), np.median(times[:, 1]) * 1e3
    print(f"\n100 draws on 128 rows: {milliseconds:.1f} ms, {ratio:.2f} of a hand-written loop")


def scale(case: Case) -> None:
    posterior, x = _posterior(case), case.data(100_000)[0]
    first, second = (torch.randn(1000, *shape, device=case.device) for shape in [(50, 13), (1, 50)])

    def bare() -> None:
        """With no bias, activation or result, in the blocks that were found fastest."""
        for block in x.split(2000):
            for a, b in zip(first.split(4), second.split(4), strict=True):
                torch.bmm(b, (a.flatten(0, 1) @ block.T).view(4, 50, -1))

    for rows in (100_000, 1_000_000):
        new = case.data(rows)[0].cpu()
        with peak_memory(case.device) as peak:
            seconds = timed(lambda: posterior.predict(new, draws=1000).std)  # noqa: B023
        ratio = seconds / timed(bare) * len(x) / rows
        print(
            f"{rows} rows, 1,000 draws: {seconds:.1f} s, {ratio:.2f} of the bare matrix products, "
            f"{peak[0]:.0f} MB above the data"
        )


def counts(case: Case) -> None:
    """Intervals of large counts, beside the mean and std of the same prediction."""
    x, rng = case.data(1200)[0].cpu().numpy(), np.random.default_rng(0)
    means = 1e4 * np.exp(x[:1000, 0] / 2)
    targets = {"poisson": means, "negative-binomial": means * rng.gamma(20, 1 / 20, 1000)}
    settings = {"drop_rate": 0.005, "lengthscale": 1.0, "steps": 1000, "ensemble": 1}
    networks = {"50 units": {"guide": "dropout", "hidden": (50,)}}
    networks["64-64, with curvature"] = {"hidden": (64, 64), "curvature_scale": 1.0}
    for (likelihood, rates), (name, network) in product(targets.items(), networks.items()):
        fitted = mcd.fit(x[:1000], rng.poisson(rates), likelihood=likelihood, **settings, **network)
        predict = partial(fitted.predict, x[1000:])
        works = lambda: predict().std, lambda: predict().interval()  # noqa: B023
        times = np.array([[*map(timed, works)] for _ in range(5)])
        ratio = np.median(times[:, 1] / times[:, 0])
        print(f"{likelihood}, {name}: an interval takes {ratio:.1f} times the mean and std")


def cores(case: Case) -> None:
    """A tuned fit on two cores, over the same fit on one."""
    x, y = make_friedman1(1000, 13, noise=1.0, random_state=0)
    _posterior(case, compile=True)  # The compiler's wait belongs to neither.
    seconds = []
    for count in (2, 1, 2, 1):
        _use_cores(count)
        seconds.append(timed(partial(mcd.fit, x, y, device=case.device)))
    two, one = np.reshape(seconds, (2, 2)).mean(0)
    print(f"\na tuned fit: {one:.1f} s on one core, {two:.1f} s on two, {two / one:.2f}")


def _use_cores(count: int) -> None:
    torch.set_num_threads(count)
    if CORES:
        os.sched_setaffinity(0, CORES[:count])  # JAX has no thread setting.


def fit(case: Case) -> None:
    """From `fit` to a held-out density, beside gradient boosting and a release's checkout."""
    x, y = make_friedman1(3000, 13, noise=1.0, random_state=0)
    other = make_friedman1(1100, 11, noise=1.0, random_state=1)
    rows, fits = (x[:1000], y[:1000]), []

    def ours(*data: np.ndarray, **options: str) -> float:
        return timed(lambda: fits.append(mcd.fit(*data, device=case.device, **options)))

    first, second, pure = ours(*rows), ours(*rows), ours(*rows, guide="dropout")
    # Each table gets its own settings, so a new shape is held to a repeat of that very table.
    new_shape, repeated = ours(*other), ours(*other)
    print(f"\nfirst over repeated fit: {first / second:.2f}")
    print(f"another shape over its repeat: {new_shape / repeated:.2f}")
    print("\n| 1,000 rows | s | held-out log density |\n|---|---|---|")
    names = {"`fit`, first call": first, "`fit`": second, '`fit(guide="dropout")`': pure}
    for (name, seconds), posterior in zip(names.items(), fits, strict=False):
        density = posterior.predict(x[1000:]).log_prob(y[1000:]).mean()
        print(f"| {name} | {seconds:.1f} | {density:.3f} |")
    for name, peer in BOOSTERS.items():
        try:
            seconds, (mean, variance) = peer(*rows, x[1000:])
            density = norm(mean, np.sqrt(variance)).logpdf(y[1000:]).mean()
            print(f"| {name} | {seconds:.1f} | {density:.3f} |")
        except ImportError as error:
            print(f"{name} is left out: {error}")
    if release := os.environ.get("PYRO_MCD_RELEASE"):
        earlier = float(subprocess.check_output([sys.executable, "-c", _REPEATED_FIT], cwd=release))
        print(f"\nrepeated fit over that of {release}, {earlier:.1f} s: {second / earlier:.2f}")


def main() -> None:
    # `fit` is first, so that its first call pays for starting the compiler, as a user's does.
    every = fit, small, replicas, own, large, lenet, predict, scale, counts, cores
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.device == "cpu":
        _use_cores(1)
    name = torch.cuda.get_device_name() if args.device == "cuda" else "one CPU core"
    print(f"torch {torch.__version__} on {name}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # Compile times start from nothing.
        for part in args.only:
            parts[part](Case((13, 50, 1), 128, args.device))


if __name__ == "__main__":
    main()
