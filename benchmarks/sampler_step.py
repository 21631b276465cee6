"""The sampler's step on its default network, as a ratio to the step's bare matrix products.

    python benchmarks/sampler_step.py [--rows 300 1000 1500]

It runs on one core, and uses only public names, so PYTHONPATH may name any release's checkout.
A step's time is the difference between a long fit and a short one, which leaves out their start.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from sklearn.datasets import make_friedman1

import pyro_mcd as mcd

WIDTHS = 13, 16, 16, 16, 16, 2
CHAINS, SAMPLES, THINNINGS, TURNS = 2, 10, (40, 200), 3
# The warm-up adds half as many steps again.
STEPS = round(1.5 * CHAINS * SAMPLES * (THINNINGS[1] - THINNINGS[0]))
REPEATS = 500


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def bare_products(rows: int) -> Callable[[], None]:
    """Those of `REPEATS` steps. Each takes two gradients, and none with respect to the inputs."""
    units = [torch.randn(rows, width) for width in WIDTHS]
    products = []
    for inputs, outputs in pairwise(units):
        weight = torch.randn(inputs.shape[1], outputs.shape[1])
        products += [(inputs, weight), (inputs.T, outputs)]
        products += [(outputs, weight.T)] * (inputs is not units[0])
    calls = [partial(torch.mm, a, b, out=a @ b) for a, b in products]

    def run() -> None:
        for call in calls * (2 * REPEATS):
            call()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[300, 1000, 1500])
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mcd.Notice)  # Such short chains do not converge.
    print("| rows | step, µs | bare products, µs | ratio |\n|---|---|---|---|")
    for rows in parser.parse_args().rows:
        x, y = make_friedman1(rows, WIDTHS[0], noise=1.0, random_state=0)
        fit = partial(mcd.fit, x, y, guide="mclmc", chains=CHAINS, samples=SAMPLES, progress=False)
        works = [*(partial(fit, thinning=each) for each in THINNINGS), bare_products(rows)]
        works[0]()
        short, long, bare = np.array([[*map(seconds, works)] for _ in range(TURNS)]).T
        step, bare = (long - short) / STEPS * 1e6, bare / REPEATS * 1e6
        print(
            f"| {rows} | {np.median(step):.0f} | {np.median(bare):.0f} "
            f"| {np.median(step / bare):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
