"""Training and prediction times, as ratios within one run. H is a hand-written dropout step.

    python benchmarks/speed.py [--device cuda] [--only small own large lenet ...]

All parts but `cores` run on one core, and together they take about five minutes. Contenders take
turns, and a ratio is the median over them.
"""

import argparse
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

import contenders
import numpy as np
import torch
from boosters import catboost
from contenders import Case, Steps, timed
from pyro.infer.autoguide import AutoNormal
from scipy.stats import norm
from sklearn.datasets import make_friedman1

import pyro_mcd as mcd
from pyro_mcd.inference.run import Run

TURNS = 15
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
GUIDES = {"dropout": mcd.AutoDropout, "mean-field": mcd.AutoMeanField}
DEFAULT, EAGER, COMPILED = Run(), Run(False), Run(True)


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


def our_rows(case: Case, label: str, run: Run, **network: Callable) -> dict[str, Callable]:
    return {
        f"{name}, {label}": partial(contenders.ours, case, guide, run, **network)
        for name, guide in GUIDES.items()
    }


def _against_numpyro(title: str, case: Case, rows: dict[str, Callable]) -> None:
    rows = our_rows(case, "by default", DEFAULT) | rows
    seconds = race(title, case, rows | {"NumPyro": partial(contenders.numpyro_scan, case)}, 60)
    if "NumPyro" in seconds:
        ratio = seconds["mean-field, by default"] / seconds["NumPyro"]
        print(f"\nmean-field over NumPyro in `lax.scan`: {ratio:.2f}")


def small(case: Case) -> None:
    rows = our_rows(case, "eager", EAGER)
    rows["dropout, on your network with LayerNorm and GELU"] = partial(
        contenders.ours, case, mcd.AutoDropout, DEFAULT, contenders.normalised_network
    )
    rows["Pyro's `AutoNormal`, in `fit`"] = partial(contenders.ours, case, AutoNormal, DEFAULT)
    rows["Pyro's `AutoNormal`, in Pyro"] = partial(contenders.stock_pyro, case)
    _against_numpyro("13-50-1, batch 128", case, rows)


def replicas(case: Case) -> None:
    for count in (32, 1000) if case.device == "cuda" else (32,):
        _against_numpyro(f"the same, per replica of {count}", replace(case, replicas=count), {})


def _in_own_loop(case: Case) -> dict[str, Callable]:
    rows = {f"`bayesian`, {name}": partial(contenders.bayesian, case, name) for name in GUIDES}
    return rows | {"bayesian-torch": partial(contenders.bayesian_torch, case)}


def loop(case: Case) -> None:
    race("13-50-1 in your own loop, batch 128", case, _in_own_loop(case), steps=60)


def _own_network(case: Case) -> dict[str, Callable]:
    """By default a large network of the user's runs eagerly."""
    own = partial(contenders.ours, case, mcd.AutoMeanField, network=contenders.plain_network)
    rows = our_rows(case, "by default", DEFAULT, network=contenders.plain_network)
    return rows | {"mean-field, `per_example=True`": partial(own, Run(per_example=True))}


def large(case: Case) -> None:
    case = replace(case, widths=(784, 512, 512, 10), batch=256)
    compiled = our_rows(case, "`compile=True`", COMPILED, network=contenders.plain_network)
    rows = _own_network(case) | compiled | _in_own_loop(case)
    race("your 784-512-512-10, batch 256", case, rows, steps=4)


def lenet(case: Case) -> None:
    case = replace(case, widths=(784, 10), rows=2000, images=True)
    race("LeNet-5, batch 128", case, _own_network(case), steps=2)


def predict(case: Case) -> None:
    settings = {"drop_rate": 0.05, "lengthscale": 1.0, "likelihood": "gaussian", "steps": 100}
    posterior = mcd.fit(
        *case.data(1000), guide="dropout", hidden=(50,), device=case.device, **settings
    )
    x = case.data(100_000)[0]
    first, second = (torch.randn(1000, *shape, device=case.device) for shape in [(50, 13), (1, 50)])

    def bare() -> None:
        """With no bias, activation or result, in the blocks that were found fastest."""
        for block in x.split(2000):
            for a, b in zip(first.split(4), second.split(4), strict=True):
                torch.bmm(b, (a.flatten(0, 1) @ block.T).view(4, 50, -1))

    with peak_memory(case.device) as peak:
        seconds = timed(lambda: posterior.predict(x.cpu(), draws=1000).std)
    print(
        f"\n100,000 rows, 1,000 draws: {seconds:.1f} s, {seconds / timed(bare):.2f} of the bare "
        f"matrix products, {peak[0]:.0f} MB above the data"
    )


def _fits(title: str, results: dict[str, tuple[float, float]]) -> None:
    """Each has its seconds and its held-out log density. The ratios are to the last."""
    *_, (last, (unit, _)) = results.items()
    print(f"\n| {title} | s | × {last} | held-out log density |\n|---|---|---|---|")
    for name, (seconds, density) in results.items():
        print(f"| {name} | {seconds:.1f} | {seconds / unit:.2f} | {density:.3f} |", flush=True)


def _scored(x: np.ndarray, y: np.ndarray, rows: int, **options: object) -> tuple[float, float]:
    fits: list[mcd.Posterior] = []
    seconds = timed(lambda: fits.append(mcd.fit(x[:rows], y[:rows], **options)))
    return seconds, fits[0].predict(x[rows:]).log_prob(y[rows:]).mean()


def fit(case: Case) -> None:
    x, y = make_friedman1(3000, 13, noise=1.0, random_state=0)
    ours = partial(_scored, x, y, 1000, device=case.device)
    results = {"`fit`, a process's first call": ours(), "`fit`": ours()}
    print(f"\nfirst over repeated fit: {np.divide(*results.values())[0]:.2f}")
    with suppress(ImportError):
        seconds, (mean, variance) = catboost(x[:1000], y[:1000], x[1000:])
        results["CatBoost"] = seconds, norm(mean, np.sqrt(variance)).logpdf(y[1000:]).mean()
    _fits("1,000 rows", results)


def digits(case: Case) -> None:
    from shared_draw import digits

    net = contenders.plain_network(replace(case, widths=(784, 100, 100, 10)))
    ours = partial(_scored, *digits(), 4000, net=net, guide="mean-field", device=case.device)
    results = {"tuned": ours(), "fixed": ours(lengthscale="learned", steps=3000)}
    _fits("mean-field on your 784-100-100-10, 4,000 digits", results)


def cores(case: Case) -> None:
    """A tuned fit on two cores, over the same fit on one."""
    x, y = make_friedman1(1000, 13, noise=1.0, random_state=0)
    work, seconds = partial(mcd.fit, x, y, device=case.device), []
    for count in (2, 2, 1, 2, 1):  # The first may have to record its steps.
        _use_cores(count)
        seconds.append(timed(work))
    two, one = np.reshape(seconds[1:], (2, 2)).mean(0)
    print(f"\na tuned fit: {one:.1f} s on one core, {two:.1f} s on two, {two / one:.2f}")


def _use_cores(count: int) -> None:
    torch.set_num_threads(count)
    if CORES:
        os.sched_setaffinity(0, CORES[:count])  # JAX has no thread setting.


def main() -> None:
    # `fit` is first, so that its first call pays all that a user's does.
    every = fit, small, replicas, loop, large, lenet, digits, predict, cores
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    warnings.simplefilter("ignore", mcd.Notice)
    torch.set_num_threads(1)
    if args.device == "cpu":
        _use_cores(1)
    name = torch.cuda.get_device_name() if args.device == "cuda" else "one CPU core"
    print(f"torch {torch.__version__} on {name}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # Inductor's times start from nothing.
        for part in args.only:
            torch.manual_seed(0)
            parts[part](Case((13, 50, 1), 128, args.device))


if __name__ == "__main__":
    main()
