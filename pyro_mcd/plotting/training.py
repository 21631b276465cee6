"""How training and tuning went."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.figure import Figure

from pyro_mcd.evaluation.results import Results
from pyro_mcd.plotting.style import add_legend, titled
from pyro_mcd.posterior.posterior import Posterior

TUNING_RANGE = 2.0


def plot_training(source: Results | Posterior) -> Figure:
    """The ELBO's two terms, smoothed, and any validation score, with one line for each fit."""
    fits: Mapping[str, list[Posterior]] = (
        source.posteriors if isinstance(source, Results) else {"posterior": [source]}
    )
    if not any(len(posteriors[0].history) for posteriors in fits.values()):
        raise ValueError("nothing here was trained by SVI, so there are no curves to draw")
    scored = [
        r.validation for each in fits.values() for p in each for r in p.records if r.validation
    ]
    count = 3 if scored else 2
    figure, panels = pyplot.subplots(1, count, figsize=(4.5 * count, 3.6), layout="constrained")
    for scores in scored:
        panels[2].plot(list(scores), list(scores.values()), ".-", color="C0", linewidth=0.8)
        panels[2].set(xlabel="step", ylabel="log density per validation row")
    for column, (axes, label) in enumerate(zip(panels, ("log-likelihood", "KL"), strict=False)):
        settled = []
        for colour, (name, posteriors) in enumerate(fits.items()):
            for index, record in enumerate(r for p in posteriors for r in p.records):
                is_point = posteriors[0].settings.traits.is_point  # Which has no finite KL.
                if not (steps := len(record.terms)) or (column and is_point and len(fits) > 1):
                    continue
                curve = pd.Series(record.terms[:, column]).rolling(1 + steps // 50, 1).mean()
                (line,) = axes.plot(curve.index + 1, curve, color=f"C{colour}", linewidth=0.8)
                if index == 0:
                    line.set_label(name)
                settled.append(curve.to_numpy()[steps // 20 :])
        if not settled:
            continue
        # The first steps are far worse than the rest, and would flatten the curves.
        low, high = np.concatenate(settled).min(), np.concatenate(settled).max()
        if high > low:
            axes.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
        axes.set(xlabel="step", ylabel=label)
    if len(fits) > 1:
        add_legend(panels[0])
    return titled(figure, "Training: ELBO = log-likelihood − KL")


def plot_tuning(posterior: Posterior) -> Figure:
    """The held-out log density of every candidate that `fit` tried, in order."""
    if posterior.tuning is None:
        raise ValueError("nothing was tuned for this posterior")
    table = posterior.tuning.table
    floor = table.log_density.max() - TUNING_RANGE
    table = table.assign(log_density=table.log_density.clip(lower=floor))
    settings = table.drop(
        columns=["stage", "log_density", "rmse", "noise_scale", "chosen"], errors="ignore"
    )
    settings = settings.map(str)
    varied = settings.loc[:, settings.nunique() > 1]
    figure, axes = pyplot.subplots(figsize=(10, 1.5 + 0.22 * len(table)), layout="constrained")
    for stage, rows in table.groupby("stage", sort=False):
        axes.scatter(rows.log_density, rows.index, 20, label=str(stage))
    chosen = table[table.chosen]
    axes.scatter(chosen.log_density, chosen.index, 120, "none", edgecolors="k", label="chosen")
    labels = [" | ".join(row).replace("nan", "-") for row in varied.to_numpy()]
    axes.set_yticks(table.index, labels, fontsize="x-small")
    axes.set_ylim(len(table), -1)
    axes.set_title(" | ".join(varied.columns), fontsize="x-small", x=0, ha="right")
    axes.set_xlabel(f"held-out log density per row, shown to {TUNING_RANGE:g} below the best")
    add_legend(axes)
    return titled(figure, "Tuning")
