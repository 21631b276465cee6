"""The prediction along one feature."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_mcd._utils.checks import check_choice
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.data.arrays import Array, check_same_rows, index_of
from pyro_mcd.data.pairing import labelled
from pyro_mcd.data.tables.table_inputs import TableInputs
from pyro_mcd.plotting.style import SIZE, add_legend
from pyro_mcd.posterior.posterior import Posterior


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
    if (
        targets.classes is not None
        or targets.layout
        or not (numeric := numeric_features(posterior))
    ):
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
    inner = [pick(end) for end in prediction.interval(level, noise=False)]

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
    add_legend(axes)
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    return figure


def numeric_features(posterior: Posterior) -> list[int]:
    """The places of the columns that `plot_bands` can move along."""
    inputs = posterior.inputs
    if isinstance(inputs, TableInputs):
        return [place for place, column in enumerate(inputs.columns) if column.kind == "number"]
    return list(range(inputs.parts[0].shape[0])) if inputs.is_table else []


def _typical(column: "pd.Series[Any]") -> Any:
    if column.dtype.kind in "iufM" and column.nunique() > 2:
        return column.median()
    return column.value_counts(dropna=False).index[0]
