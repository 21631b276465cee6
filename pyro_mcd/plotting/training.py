"""How training and tuning went."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_mcd.evaluation.results import Results
from pyro_mcd.plotting.style import (
    LETTERS_PER_INCH,
    WIDTH,
    Ax,
    finished,
    label_axes,
    new_axes,
    target_name,
)
from pyro_mcd.posterior.posterior import Posterior

TUNING_RANGE = 2.0


def plot_training(source: Results | Posterior, *, ax: Ax = None) -> Figure:
    """Plot the two terms of the ELBO during training, and any validation score.

    The ELBO is the log-likelihood of the training rows minus the KL divergence from the prior.
    Both are smoothed, and each fit has its own line. Curves that still move at the end call for
    more steps.

    Args:
        source: A `Comparison` or a `Posterior` that was trained by SVI.
        ax: Matplotlib axes, one for each panel. A single one gets the ELBO itself.

    Returns:
        The Matplotlib figure. It has a third panel if the fit was given `validation`.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 60))
        >>> settings = dict(hidden=(8,), drop_rate=0.1, lengthscale=1, likelihood="gaussian")
        >>> posterior = mcd.fit(x, x + noise, guide="dropout", steps=30, **settings)
        >>> [axes.get_ylabel() for axes in mcd.plot_training(posterior).axes]
        ['log-likelihood', 'KL']
    """
    fits: Mapping[str, list[Posterior]] = (
        source.posteriors if isinstance(source, Results) else {"posterior": [source]}
    )
    if not any(len(posteriors[0].history) for posteriors in fits.values()):
        raise ValueError("nothing here was trained by SVI, so there are no curves to draw")
    scored = [
        r.validation for each in fits.values() for p in each for r in p.records if r.validation
    ]
    terms = {"log-likelihood": [1, 0], "KL": [0, 1]}
    if isinstance(ax, Axes):
        terms, scored = {"ELBO": [1, -1]}, []
    panels = new_axes(ax, len(terms) + bool(scored), height=1.7)
    for scores in scored:
        panels[2].plot(list(scores), list(scores.values()), ".-", color="C0", linewidth=0.8)
        label_axes(panels[2], "step", "validation score")
    entries: dict[str, Any] = {}
    for column, (axes, label) in enumerate(zip(panels, terms, strict=False)):
        label_axes(axes, "step", label)
        settled = []
        for colour, (name, posteriors) in enumerate(fits.items()):
            for record in (r for p in posteriors for r in p.records):
                is_point = posteriors[0].settings.traits.is_point  # Which has no finite KL.
                if not (steps := len(record.terms)) or (column and is_point and len(fits) > 1):
                    continue
                curve = pd.Series(record.terms @ terms[label]).rolling(1 + steps // 50, 1).mean()
                (line,) = axes.plot(curve.index + 1, curve, color=f"C{colour}", linewidth=0.8)
                entries.setdefault(name, line)
                settled.append(curve.to_numpy()[steps // 20 :])
        if not settled:
            continue
        # The first steps are far worse than the rest, and would flatten the curves.
        low, high = np.concatenate(settled).min(), np.concatenate(settled).max()
        if high > low:
            axes.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
    reading = (
        "Training raises the log-likelihood minus the KL, in nats. Curves that still move at the "
        "end call for more steps."
    )
    reading += " The validation score is the log density per row." * bool(scored)
    targets = next(iter(fits.values()))[0].targets
    entries = entries if len(fits) > 1 else {}
    return finished(panels[0], ax, entries, f"Training: {target_name(targets)}", reading)


def plot_tuning(posterior: Posterior, *, ax: Ax = None) -> Figure:
    """Plot the held-out log density of every candidate that `fit` tried.

    The candidates run from top to bottom in the order of the search. Each is labelled with the
    settings that differ between them. `posterior.tuning.table` has the same figures.

    Args:
        posterior: A fit that had some setting left to choose.
        ax: The Matplotlib axes to draw in. Their figure gets no title or caption.

    Returns:
        The Matplotlib figure.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 60))
        >>> settings = dict(hidden=(8,), lengthscale=1, likelihood="gaussian", steps=10)
        >>> posterior = mcd.fit(x, x + noise, guide="dropout", **settings)  # It tunes drop_rate.
        >>> mcd.plot_tuning(posterior).axes[0].get_xlabel()
        'held-out log density per row'
    """
    if posterior.tuning is None:
        raise ValueError("nothing was tuned for this posterior")
    table = posterior.tuning.table
    floor = table.log_density.max() - TUNING_RANGE
    reading = "Each row is a candidate, in the order tried. Further right is better, but a "
    reading += "later stage can replace the best, and a far worse RMSE rules a candidate out."
    if (table.log_density < floor).any():
        reading += f" Scores more than {TUNING_RANGE:g} below the best are drawn at that limit."
    table = table.assign(log_density=table.log_density.clip(lower=floor))
    settings = table.drop(
        columns=["stage", "log_density", "rmse", "noise_scale", "chosen"], errors="ignore"
    )
    settings = settings.map(lambda value: "-" if value != value or value is None else str(value))
    header, *labels = _aligned(settings.loc[:, settings.nunique() > 1])
    (axes,) = new_axes(ax, 1, 1 + 0.18 * len(table), WIDTH + 0.9 * len(header) / LETTERS_PER_INCH)
    entries = {
        f"stage: {stage}": axes.scatter(rows.log_density, rows.index, 20)
        for stage, rows in table.groupby("stage", sort=False)
    }
    chosen = table[table.chosen]
    entries["chosen"] = axes.scatter(chosen.log_density, chosen.index, 120, "none", edgecolors="k")
    font: dict[str, Any] = {"family": "monospace", "fontsize": "small"}
    axes.set_yticks(table.index, labels, **font)
    axes.annotate(
        header, (0, 1), (-7, 0), "axes fraction", "offset points", ha="right", weight="bold", **font
    )
    axes.set_ylim(len(table), -1)
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    label_axes(axes, "held-out log density per row", "candidate")
    return finished(axes, ax, entries, f"Tuning: {target_name(posterior.targets)}", reading)


def _aligned(table: pd.DataFrame) -> list[str]:
    """The header and each row, as lines whose columns line up."""
    rows = [list(table.columns), *table.to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]
