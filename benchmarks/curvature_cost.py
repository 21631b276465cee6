"""What the curvature costs: beside a tuned fit and a prediction, and at large sizes.

    python benchmarks/curvature_cost.py [--only overhead rows resnet]

It runs on one core. Run `rows` and `resnet` each alone to see its own peak memory.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
from contenders import timed
from sklearn.datasets import load_digits, make_friedman1
from speed import peak_memory

import pyro_mcd as mcd


def overhead() -> None:
    x, y = make_friedman1(5000, 13, noise=1.0, random_state=0)
    images, digits = load_digits(return_X_y=True)
    cases = {
        "400 rows": (x[:400], y[:400], None),
        "1,000 rows, four members": (x[:1000], y[:1000], 4),
        "5,000 rows": (x, y, None),
        "1,797 rows, ten classes": (images, digits.astype(str), None),
    }
    mcd.fit(x[:30], y[:30], steps=500)  # The compiler's wait belongs to neither.
    print("| | fit | predict, 100 rows | 5,000 rows |\n|---|---|---|---|")
    for name, (x, y, members) in cases.items():
        seconds = []
        for guide in ("dropout", "dropout+curvature"):
            start = time.perf_counter()
            posterior = mcd.fit(x, y, guide=guide, ensemble=members, progress=False)
            seconds.append([time.perf_counter() - start])
            for rows in (100, 5000):
                predict = partial(_spread, posterior, np.resize(x, (rows, x.shape[1])))
                # A new seed each time, so that no draws of the curvature are kept.
                seconds[-1].append(min(timed(partial(predict, seed)) for seed in range(3)))
        added = np.divide(seconds[1], seconds[0]) - 1
        print("", name, *(f"{share:+.0%}" for share in added), "", sep=" | ", flush=True)


def _spread(posterior: mcd.Posterior, x: np.ndarray, seed: int) -> np.ndarray:
    return posterior.predict(x, seed=seed).std


def rows() -> None:
    x, y = make_friedman1(1_000_000, 13, noise=1.0, random_state=0)
    options = {"hidden": (64, 64), "drop_rate": 0.01, "lengthscale": 1.0, "likelihood": "gaussian"}
    for count in (100_000, 1_000_000):
        pure = mcd.fit(x[:count], y[:count], guide="dropout", steps=1000, **options)
        with peak_memory("cpu") as peak:
            seconds = timed(partial(pure.with_curvature, x[:count], y[:count]))
        print(f"{count:,} rows: {seconds:.1f} s, {peak[0]:.0f} MB above the data and the fit")


def resnet() -> None:
    import resource

    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    net = ResNetForImageClassification(ResNetConfig(**sizes, num_labels=10))
    x, y = torch.randn(128, 3, 64, 64), np.arange(128) % 10
    options = {"drop_rate": 0.005, "lengthscale": 1.0, "steps": 4, "likelihood": "categorical"}
    pure, start = mcd.fit(x, y, net=net, batch_size=16, **options), time.perf_counter()
    posterior = pure.with_curvature(x, y, curvature_prior="evidence")
    seconds = time.perf_counter() - start
    information = posterior.predict(x[:16], draws=16).mutual_information.mean()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{posterior.model.weight_count:,} weights: {posterior.curvature}, in {seconds:.0f} s")
    print(f"mutual information {information:.3f}; the process's peak was {peak:.1f} GB")


def main() -> None:
    parts = {part.__name__: part for part in (overhead, rows, resnet)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    torch.set_num_threads(1)
    for part in parser.parse_args().only:
        parts[part]()


if __name__ == "__main__":
    main()
