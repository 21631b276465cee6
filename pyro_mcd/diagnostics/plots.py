"""Plots. Each returns a Matplotlib figure, and shows users' names as plain text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from pyro_mcd.checks import check_choice
from pyro_mcd.data.arrays import Array, check_same_rows, index_of
from pyro_mcd.data.pairing import labelled
from pyro_mcd.data.table_inputs import TableInputs
from pyro_mcd.diagnostics.comparison import Comparison
from pyro_mcd.diagnostics.verdict import CONFIDENCE
from pyro_mcd.notices import collected_notices
from pyro_mcd.posterior import arviz_versions
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.prediction import abstention_curve
from pyro_mcd.predictive.scores import reliability, score_rows

SIZE = 6.0, 4.0
REPLICATIONS = 50
TUNING_RANGE = 2.0


def plot_ppc(data: Any) -> Figure:
    """ArviZ's predictive check: the observed targets over data sets that the model simulates."""
    observed = _observed(data)
    draws = arviz_versions.datasets(data)["posterior_predictive"].sizes["draw"]
    discrete = observed["y"].dtype.kind == "i"
    figure = arviz_versions.predictive_check(data, min(REPLICATIONS, draws), discrete=discrete)
    return _titled(figure, f"Predictive check: {observed.attrs.get('target', 'y')}")


def plot_pit(data: Any) -> Figure:
    """ArviZ's check that the targets' predictive quantiles are uniform, as calibration implies."""
    title = f"PIT: {_observed(data).attrs.get('target', 'y')}"
    return _titled(arviz_versions.pit_check(data), title)


def plot_calibration(source: Comparison | Posterior, x: Any = None, y: Any = None) -> Figure:
    """Coverage against an interval's level or, for classes, accuracy against confidence.

    A comparison uses its held-out rows. A posterior needs some: `x` and `y`.
    """
    scores = _held_out_scores(source, x, y)
    figure, axes = pyplot.subplots(figsize=SIZE, layout="constrained")
    axes.plot([0, 1], [0, 1], color="0.6", linestyle="--", label="calibrated")
    for name, rows in scores.items():
        if "pit" in rows:
            levels = np.linspace(0, 1, 21)
            needed = 2 * np.abs(rows["pit"].ravel() - 0.5)
            axes.plot(levels, [np.mean(needed <= level) for level in levels], label=name)
            axes.set(xlabel="level of the central interval", ylabel="share of targets covered")
        else:
            confidence, accuracy, share = reliability(rows["confidence"], rows["accuracy"])
            (line,) = axes.plot(confidence, accuracy, label=name)
            axes.scatter(confidence, accuracy, 10 + 200 * share, color=line.get_color())
            axes.set(xlabel="confidence (marker area: share of rows)", ylabel="accuracy")
    _legend(axes)
    return _titled(figure, "Calibration")


def plot_abstention(source: Comparison | Posterior, x: Any = None, y: Any = None) -> Figure:
    """A classifier's accuracy on the rest, as it abstains on the rows of highest entropy.

    A comparison uses its held-out rows. A posterior needs some: `x` and `y`.
    """
    scores = _held_out_scores(source, x, y)
    if not all("entropy" in rows for rows in scores.values()):
        raise ValueError("abstention is for classifiers")
    figure, axes = pyplot.subplots(figsize=SIZE, layout="constrained")
    for name, rows in scores.items():
        curve = abstention_curve(rows["entropy"].ravel(), rows["accuracy"].ravel())
        axes.plot(curve.abstained, curve.accuracy, label=name)
    axes.set(xlabel="share of rows abstained on", ylabel="accuracy on the rest")
    _legend(axes)
    return _titled(figure, "Accuracy against abstention")


def plot_training(source: Comparison | Posterior) -> Figure:
    """The ELBO's two terms during training, smoothed, with one line for each fit."""
    fits: Mapping[str, list[Posterior]] = (
        source.posteriors if isinstance(source, Comparison) else {"posterior": [source]}
    )
    if not any(len(posteriors[0].history) for posteriors in fits.values()):
        raise ValueError("nothing here was trained by SVI, so there are no curves to draw")
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for column, (axes, label) in enumerate(zip(panels, ("log-likelihood", "KL"), strict=True)):
        settled = []
        for colour, (name, posteriors) in enumerate(fits.items()):
            for index, record in enumerate(r for p in posteriors for r in p.records):
                is_point = posteriors[0].settings.guide == "map"  # Which has no finite KL.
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
        _legend(panels[0])
    return _titled(figure, "Training: ELBO = log-likelihood − KL")


def plot_bands(
    posterior: Posterior,
    x: Any,
    y: Any = None,
    *,
    feature: int | str | None = None,
    output: int = 0,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Figure:
    """The prediction along one feature and a little beyond, with both kinds of uncertainty.

    The other features are held at their medians or commonest values in `x`. Given `y`, each row
    is drawn at its residual from the curve, which for a single feature is the row itself. By
    default `feature` is the numeric one most correlated with the predictions.
    """
    inputs, targets = posterior.inputs, posterior.targets
    if targets.classes is not None or not (numeric := numeric_features(posterior)):
        raise ValueError("bands are for numeric targets and a table with a numeric column")
    check_choice("output", output, range(targets.columns))
    x, y = labelled(x, y)
    table = inputs.read(x)
    names = list(map(str, table.columns))
    if y is not None:
        check_same_rows(y, len(table), index_of(x))

    def pick(values: Array) -> Array:
        return values.reshape(*values.shape[:1], -1)[:, output]

    with collected_notices():
        fitted = pick(posterior.predict(table).mean)
    if feature is None:
        with np.errstate(invalid="ignore", divide="ignore"):
            related = (
                table.iloc[:, numeric]
                .astype(float)
                .reset_index(drop=True)
                .corrwith(pd.Series(fitted))
            )
        feature = numeric[int(related.abs().fillna(0).argmax())]
    choices: list[Any] = (
        [names[place] for place in numeric] if isinstance(feature, str) else numeric
    )
    check_choice("feature", feature, choices)
    column = names.index(feature) if isinstance(feature, str) else feature
    typical = pd.DataFrame({place: [_typical(table.iloc[:, place])] for place in range(len(names))})

    def predict_along(values: Array) -> Any:
        grid = typical.iloc[[0] * len(values)].copy()
        grid[column] = values
        with collected_notices():
            return posterior.predict(grid.set_axis(table.columns, axis=1))

    along = table.iloc[:, column].to_numpy(np.float64, na_value=np.nan)
    known = ~np.isnan(along)
    along = along[known] if known.any() else np.zeros(1)
    margin = 0.25 * (np.ptp(along) or 1.0)
    grid = np.linspace(along.min() - margin, along.max() + margin, 200)
    prediction = predict_along(grid)
    outer = [pick(end) for end in prediction.interval(level)]
    tails = (1 - level) / 2, (1 + level) / 2
    inner = [pick(end) for end in np.quantile(prediction.mean_draws(), tails, axis=0)]

    axes = ax or pyplot.subplots(figsize=SIZE, layout="constrained")[1]
    for (low, high), alpha, kind in [(outer, 0.2, "with noise"), (inner, 0.4, "epistemic")]:
        axes.fill_between(
            grid, low, high, color="C0", alpha=alpha, lw=0, label=f"{level:.0%}, {kind}"
        )
    axes.plot(grid, pick(prediction.mean), color="C0", label="mean")
    if y is not None and known.any():
        residual = (pick(targets.encode(y).numpy()) - fitted)[known]
        label = "data" if len(names) == 1 else "data, adjusted for other features"
        axes.scatter(along, pick(predict_along(along).mean) + residual, 6, "0.2", label=label)
    axes.set_xlabel(names[column], parse_math=False)
    axes.set_ylabel(targets.names[output] if targets.names else "y", parse_math=False)
    _legend(axes)
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    return figure


def plot_comparison(comparison: Comparison) -> Figure:
    """Each guide's paired difference from the best. A bar that reaches zero is within noise."""
    names, differences = zip(*comparison.differences.items(), strict=True)
    figure, axes = pyplot.subplots(figsize=(6, 1.6 + 0.45 * len(names)), layout="constrained")
    means, places = [d.mean for d in differences], np.arange(len(names))
    axes.axvline(0, color="0.6", linestyle="--")
    axes.errorbar(
        means,
        places,
        xerr=[d.margin if d.margin < np.inf else 0 for d in differences],
        fmt="o",
        capsize=4,
    )
    axes.set_yticks(places, [name.replace("$", r"\$") for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_xlabel(f"nats per row, with a {CONFIDENCE:.0%} confidence interval")
    figure.suptitle("Held-out log density, relative to the best")
    return figure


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
    _legend(axes)
    return _titled(figure, "Tuning")


def numeric_features(posterior: Posterior) -> list[int]:
    """The places of the columns that `plot_bands` can move along."""
    inputs = posterior.inputs
    if isinstance(inputs, TableInputs):
        return [place for place, column in enumerate(inputs.columns) if column.kind == "number"]
    return list(range(inputs.parts[0].shape[0])) if inputs.is_table else []


def _typical(column: "pd.Series[Any]") -> Any:
    if column.dtype.kind in "iufM" and column.nunique() > 2:
        return column.median()
    return next(iter(column.mode(dropna=False)))


def _held_out_scores(source: Comparison | Posterior, x: Any, y: Any) -> dict[str, dict[str, Array]]:
    if isinstance(source, Comparison):
        return {name: source.scores(name) for name in source.posteriors}
    if x is None or y is None:
        raise ValueError("this plot of a posterior needs held-out rows: pass x and y")
    x, y = labelled(x, y)
    return {"posterior": score_rows(source.predict(x), y, source.targets)}


def _observed(data: Any) -> Any:
    groups = arviz_versions.datasets(data)
    if "observed_data" not in groups:
        raise ValueError("this plot needs the observed targets: pass y to to_arviz")
    return groups["observed_data"]


def _legend(axes: Axes) -> None:
    # Given explicitly, because Matplotlib would leave out a name that starts with "_".
    artists = [a for a in (*axes.lines, *axes.collections) if "_child" not in str(a.get_label())]
    legend = axes.legend(artists, [""] * len(artists), frameon=False, fontsize="small")
    for text, artist in zip(legend.get_texts(), artists, strict=True):
        text.set(text=artist.get_label(), parse_math=False)


def _titled(figure: Figure, title: str) -> Figure:
    figure.suptitle(title)
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    return figure
