"""The README's picture: three guides beside the exact posterior, on data with a gap.

    python benchmarks/gap_picture.py [--out docs/images/gap.png]

All four fits share one network, one prior and the true noise, so only the inference differs.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pyro_mcd as mcd

NOISE, ROWS_PER_SIDE = 0.1, 20
MODEL: dict[str, Any] = {
    "hidden": (50,),
    "activation": "tanh",
    "lengthscale": 1.0,
    "likelihood": mcd.Gaussian(tau=NOISE**-2),
}
# Dropout's rates are left to the search, as a user would leave them.
TRAINING: dict[str, Any] = {"steps": 10_000, "learning_rate": 0.02, "ensemble": 1}
PANELS: dict[str, dict[str, Any]] = {
    "MC dropout": {"guide": "dropout", **TRAINING},
    "Mean-field": {"guide": "mean-field", **TRAINING},
    "Dropout with curvature": {"guide": "dropout+curvature", **TRAINING},
    "Exact posterior (MCLMC)": {"guide": "mclmc"},
}
GRID = np.linspace(-3, 3, 241)


def rows_with_a_gap() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(-2, -0.8, ROWS_PER_SIDE), rng.uniform(0.8, 2, ROWS_PER_SIDE)]
    return x, np.sin(2 * x) + NOISE * rng.normal(size=len(x))


def draw(axes: Axes, prediction: mcd.Prediction, x: np.ndarray, y: np.ndarray) -> None:
    mean, reach = prediction.mean, 2 * prediction.epistemic_std
    axes.plot(GRID, mean, lw=1, label="predicted mean")
    band = "± 2 epistemic standard deviations"
    axes.fill_between(GRID, mean - reach, mean + reach, alpha=0.35, lw=0, label=band)
    axes.plot(GRID, np.sin(2 * GRID), "--", color="0.4", lw=0.8, label="true function")
    axes.scatter(x, y, 5, "k", zorder=3, label="training rows")
    axes.set(xlabel="input x", xlim=GRID[[0, -1]], ylim=(-2.5, 2.5))
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("docs/images/gap.png"))
    args = parser.parse_args()

    x, y = rows_with_a_gap()
    figure = Figure(figsize=(9.6, 2.9), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (title, settings) in zip(panels, PANELS.items(), strict=True):
        posterior = mcd.fit(x, y, **MODEL, **settings)
        print(f"{title}: {posterior.convergence or posterior.settings}", flush=True)
        draw(axes, posterior.predict(GRID, draws=4000), x, y)
        axes.set_title(title, fontsize="medium")
    panels[0].set_ylabel("target y")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=120)


if __name__ == "__main__":
    main()
