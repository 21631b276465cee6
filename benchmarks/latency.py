"""How long a caller waits for one row, and for the interval of a count as the count grows.

    python benchmarks/latency.py

Each figure is a ratio of CPU times that are taken in turns, on one thread.
"""

import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd

Work = Callable[[], object]
TURNS, SECONDS_PER_TURN, DRAWS = 7, 0.03, 30
COUNTS = 20, 2e3, 2e5, 2e7, 2e9


def ratios(works: dict[str, Work]) -> dict[str, float]:
    """The time of each over that of the first, as a median over the turns."""

    def seconds(work: Work) -> float:
        work()
        start, calls = time.process_time(), 0
        while (spent := time.process_time() - start) < SECONDS_PER_TURN:
            for _ in range(3):
                work()
            calls += 3
        return spent / calls

    times = np.array([[*map(seconds, works.values())] for _ in range(TURNS)])
    return dict(zip(works, np.median(times / times[:, :1], 0), strict=True))


def one_row_works() -> dict[str, Work]:
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    settings = {"lengthscale": 1.0, "drop_rate": 0.1, "steps": 100, "compile": False}
    own = mcd.fit(x, y, net=start, likelihood="categorical", **settings)
    built_in = mcd.fit(
        x, y, guide="dropout", hidden=(64,), ensemble=1, likelihood="categorical", **settings
    )
    net, row = own.mean_network().eval(), x[:1]
    last = mcd.adopt(net, x, y, loss="cross-entropy", curvature=True, layers="last")
    dropping = nn.Sequential(nn.Dropout(0.1), net[0], net[1], nn.Dropout(0.1), net[2])
    works: dict[str, Work] = {
        "one forward pass": lambda: net(row).softmax(-1),
        f"{DRAWS} draws by hand": lambda: dropping(row.expand(DRAWS, -1)).softmax(-1).mean(0),
        f"{DRAWS} draws of your own network": lambda: own.predict(row, DRAWS).probs,
        f"{DRAWS} draws of the built-in network": lambda: built_in.predict(row, DRAWS).probs,
        "last-layer curvature, 500 draws": lambda: last.predict(row).probs,
    }
    try:
        from laplace import Laplace
    except ImportError:
        return works
    peer = Laplace(net, "classification", "last_layer", "kron")
    peer.fit(DataLoader(TensorDataset(x, y), 200))
    return works | {"laplace-torch, last layer, probit": lambda: peer(row)}


def one_row() -> None:
    works = one_row_works()
    print("| one row of digits, 64-64-10 | forward passes |\n|---|---|")
    with torch.no_grad():
        for name, ratio in ratios(works).items():
            print(f"| {name} | {ratio:.1f} |")


def counts() -> None:
    families = {
        "Poisson": lambda size, share: dist.Poisson(size * share),
        "negative binomial": lambda size, share: dist.NegativeBinomial(
            20.0, logits=(size * share / 20).log()
        ),
        "binomial": dist.Binomial,
    }
    print("\n| interval, over that of counts near 20 |", *(f"{size:g} |" for size in COUNTS))
    print("|---" * (1 + len(COUNTS)) + "|")
    shares = np.random.default_rng(0).normal(0.5, 0.002, 99)
    for name, family in families.items():

        def model(x: torch.Tensor, y: torch.Tensor | None = None) -> None:
            share = pyro.sample("share", dist.Beta(1.0, 1.0))
            with pyro.plate("rows", len(x)):
                pyro.sample("y", family(x[:, 0], share), obs=y)  # noqa: B023

        posterior = mcd.as_posterior(model, {"share": shares}, np.full((2, 1), 40.0), [19, 22])
        rows = {str(size): 2 * size * np.arange(1.0, 21)[:, None] for size in COUNTS}
        works = {size: partial(posterior.predict(x, 99).interval, 0.9) for size, x in rows.items()}
        print(f"| {name} |", *(f"{ratio:.1f} |" for ratio in ratios(works).values()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mcd.Notice)
    one_row()
    counts()
