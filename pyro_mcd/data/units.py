"""The units in which a network gets its inputs and targets."""

import pandas as pd
import torch
from torch import Tensor, nn

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.outliers import Outliers
from pyro_mcd.data.scaling import Scaling
from pyro_mcd.data.tables.table_inputs import TableInputs
from pyro_mcd.likelihoods.base import Likelihood

# A table is unlike what a network starts out for if its mean or spread is beyond these.
LARGE_SCALE, SMALL_SCALE = 10.0, 0.02
# See `Scaling.robust_to`. An outlying target is compressed only so that its square stays finite.
INPUT_KNEE, TARGET_KNEE = 2.0, 1e6
NAMED_COLUMNS = 3


def input_scaling(
    data: Dataset, net: nn.Module | None, standardise: bool | None, robust: bool
) -> Scaling | None:
    """Left to itself, it gives a user's network the arrays that it was given."""
    if standardise is False or not data.inputs.are_real:
        return None
    assert isinstance(data.x, Tensor)
    moments = data.input_moments
    if not (standardise or net is None or isinstance(data.inputs, TableInputs)):
        if not SMALL_SCALE < (size := moments.mean.abs().maximum(moments.std).max()) < LARGE_SCALE:
            notify(
                f"Your network gets x as it is, on a scale of {size:.3g}. Unless it was trained on "
                "that scale, pass standardise=True."
            )
        return None
    scaling = Scaling.of("x", moments)
    if isinstance(data.inputs, TableInputs):
        # Dividing a rare category's indicator by its spread would make it the largest input.
        spare = torch.tensor(data.inputs.bounded) & scaling.unit.isfinite()
        scaling = Scaling(scaling.centre, scaling.unit.masked_fill(spare, 1.0))
    return scaling.robust_to(
        data.input_outliers if robust else (), data.x, data.weights, INPUT_KNEE
    )


def target_scaling(data: Dataset, likelihood: Likelihood, robust: bool = True) -> Scaling:
    if data.targets.kind != "real" or not likelihood.standardises_targets:
        return Scaling.unchanged()
    outliers = data.target_outliers if robust and likelihood.tolerates_outliers else ()
    return Scaling.of("y", data.target_moments).robust_to(
        outliers, data.y, data.weights, TARGET_KNEE
    )


def report_outliers(data: Dataset) -> None:
    advice = "The rows are kept. If that is a slip, or a code for a missing value, correct it."
    if data.input_outliers:
        assert isinstance(data.x, Tensor)
        names = getattr(data.inputs, "names", None)
        if isinstance(data.inputs, TableInputs):
            names = tuple(column.name for column in data.inputs.columns for _ in column.bounded)
        notify(f"{_described('x', data.input_outliers, names, data.x, data)} {advice}")
    if data.target_outliers:
        cells = _described("y", data.target_outliers, data.targets.names, data.y, data)
        notify(f"{cells} {advice} Only Student-t noise leaves a fit unmoved by such targets.")


def _described(
    side: str, found: list[Outliers], names: tuple[str, ...] | None, table: Tensor, data: Dataset
) -> str:
    sentences = []
    for column, rows, low, high in found[:NAMED_COLUMNS]:
        name, row = names[column] if names else column, rows[0]
        value, others = f"{table[row, column]:g}", f"the others, from {low:.4g} to {high:.4g}"
        label = data.rows.index[row] if isinstance(data.rows, pd.DataFrame) else data.positions[row]
        if (
            side == "x"
            and isinstance(data.rows, pd.DataFrame)
            and data.rows[name].dtype.kind in "mM"
        ):
            value, others = str(data.rows[name].iloc[row]), "the others"
        unit = (
            "line"
            if isinstance(data.rows, pd.DataFrame) and data.rows.index.name == "line"
            else "row"
        )
        where = f" in column {name!r}" if names or table.shape[1] > 1 else ""
        more = f", and {len(rows) - 1} more such" if len(rows) > 1 else ""
        sentences.append(f"{side} has {value} at {unit} {label}{where}{more}, far from {others}.")
    if (unnamed := len(found) - NAMED_COLUMNS) > 0:
        sentences.append(f"So it is in {unnamed} more column(s).")
    return " ".join(sentences)
