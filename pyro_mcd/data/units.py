"""The units in which a network gets its inputs and targets."""

import torch
from torch import Tensor, nn

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.scaling import Scaling
from pyro_mcd.data.tables.table_inputs import TableInputs
from pyro_mcd.likelihoods.base import Likelihood

# A table is unlike what a network starts out for if its mean or spread is beyond these.
LARGE_SCALE, SMALL_SCALE = 10.0, 0.02
# See `Scaling.robust_to`. An outlying target is compressed only so that its square stays finite.
INPUT_KNEE, TARGET_KNEE = 2.0, 1e6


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
