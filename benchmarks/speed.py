"""Training and prediction times, as ratios to hand-written dropout (H) in the same process.

    python benchmarks/speed.py [--device cuda] [--only small replicas large lenet ...]

It runs on one core. Contenders take turns, and each ratio is the median over the turns.
"""

import argparse
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import contenders
import numpy as np
import psutil
import torch
from contenders import Case, Steps, timed
from sklearn.datasets import make_friedman1

import pyro_mcd as mcd
from pyro_mcd.inference.engine.trainer import Engine

TURNS = 21
GUIDES = {"dropout": mcd.AutoDropout, "mean-field": mcd.AutoMeanField}
EAGER, COMPILED, SHARED = Engine(False), Engine(True), Engine(True, share_noise=True)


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


def race(title: str, case: Case, makers: dict[str, Callable[[], Steps]], steps: int) -> None:
    makers = {"H": partial(contenders.hand_written, case), **makers}
    runs, setup = {}, {}
    for name, make in makers.items():
        try:
            with peak_memory(case.device) as peak:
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


def our_rows(case: Case, engines: dict[str, Engine]) -> dict[str, Callable[[], Steps]]:
    return {
        f"{name}, {label}": partial(contenders.ours, case, guide, engine)
        for label, engine in engines.items()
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
    race("13-50-1, batch 128", case, rows | peers(case), steps=60)


def replicas(case: Case) -> None:
    for count in (32, 1000) if case.device == "cuda" else (32,):
        many = replace(case, replicas=count)
        rows = our_rows(many, {"independent noise": COMPILED, "shared noise": SHARED})
        rows["NumPyro, `vmap` in `lax.scan`"] = partial(contenders.numpyro_scan, many)
        race(f"the same, per replica of {count}", many, rows, steps=60)


def large(case: Case) -> None:
    case = replace(case, widths=(784, 512, 512, 10), batch=256)
    engines = {"eager": EAGER, "compiled": COMPILED}
    rows = our_rows(case, engines)
    rows["dropout, compiled, bf16"] = partial(
        contenders.ours, case, mcd.AutoDropout, Engine(True, bf16=True)
    )
    race("784-512-512-10, batch 256", case, rows | peers(case), steps=4)


def lenet(case: Case) -> None:
    case = replace(case, widths=(784, 10), images=True)
    race("LeNet-5, batch 128", case, our_rows(case, {"eager": EAGER}), steps=3)


def _posterior(case: Case) -> mcd.Posterior:
    settings = {"drop_rate": 0.05, "lengthscale": 1.0, "likelihood": "gaussian", "steps": 100}
    return mcd.fit(*case.data(1000), hidden=(50,), device=case.device, **settings)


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
    posterior = _posterior(case)
    for rows in (100_000, 1_000_000):
        x = case.data(rows)[0].cpu()
        with peak_memory(case.device) as peak:
            seconds = timed(lambda: posterior.predict(x, draws=1000).std)  # noqa: B023
        print(f"{rows} rows, 1,000 draws: {seconds:.1f} s, {peak[0]:.0f} MB above the data")


def fit(case: Case) -> None:
    x, y = make_friedman1(1000, 13, noise=1.0, random_state=0)
    first, second = (timed(partial(mcd.fit, x, y, device=case.device)) for _ in range(2))
    stock = timed(partial(contenders.stock_pyro(replace(case, rows=1000)), 4000))
    print(
        f"\nplain fit on 1,000 rows: {second:.1f} s ({second / stock:.2f} of Pyro's {stock:.1f} s "
        f"for 4,000 steps); first call, with compilation, {first:.1f} s ({first / stock:.2f})"
    )


def main() -> None:
    # `fit` is first, so that its first call pays for starting the compiler, as a user's does.
    parts = {part.__name__: part for part in (fit, small, replicas, large, lenet, predict, scale)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.device == "cpu" and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # JAX has no thread setting.
    name = torch.cuda.get_device_name() if args.device == "cuda" else "one CPU core"
    print(f"torch {torch.__version__} on {name}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # Compile times start from nothing.
        for part in args.only:
            parts[part](Case((13, 50, 1), 128, args.device))


if __name__ == "__main__":
    main()
