"""Choosing the units in which a network gets its inputs and targets."""

import torch
from torch import Tensor, nn

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.scaling import compressing, robust, scaling_of
from pyro_mcd.data.tables.table_inputs import TableInputs
from pyro_mcd.likelihoods.base import Likelihood, as_likelihood
from pyro_mcd.models.layout import Layout, is_observed
from pyro_mcd.models.probe import Probe
from pyro_mcd.models.units import Scaling, Units

# A table is unlike what a network starts out for if its mean or spread is beyond these.
LARGE_SCALE, SMALL_SCALE = 10.0, 0.02
# See `robust`. An outlying target is compressed only so that its square stays finite.
INPUT_KNEE, TARGET_KNEE = 2.0, 1e6
# The largest error, in standard deviations of the targets, at which outputs are in their units.
# Weights must have learned something to count. The part that needs none may be a naive forecast.
WITH_WEIGHTS, WITHOUT_WEIGHTS = 0.7, 2.0


def units_for(
    data: Dataset,
    net: nn.Module | None,
    likelihood: str | Likelihood | None,
    standardise: bool | None,
) -> Units:
    if standardise is False:
        return Units()
    y_scaling = target_scaling(data, as_likelihood(likelihood or "gaussian"))
    follows = likelihood is None and data.targets.kind == "real"
    return Units(input_scaling(data, net, standardise), y_scaling, follows)


def resumed_units(data: Dataset, earlier: Units) -> Units:
    """Those of an earlier fit, which stay the same for its rows, and meet others as `fit` would.

    So a column that was constant gets a unit once it varies, and new outliers are compressed.
    """
    if (old := earlier.x_scaling) is None or (fresh := input_scaling(data, None, True)) is None:
        return earlier
    scaling = Scaling(old.centre, fresh.unit.where(old.unit.isinf(), old.unit), old.compression)
    return Units(compressing(scaling, data.input_outliers, data.x, INPUT_KNEE), earlier.y_scaling)


def answers_in_own_units(probe: Probe, y: Tensor, layout: Layout | None, scaling: Scaling) -> bool:
    """Whether a network's outputs are near these targets, and nearer than to standardised ones.

    Its outputs show if it was trained on them. Those without weights show what it adds by itself,
    such as the mean of its window.
    """
    y = y[: len(probe.outputs)]
    whole, bare = (
        (each if layout is None else layout.by_element(each))[..., : y.shape[-1]].double()
        for each in (probe.outputs, probe.bare_outputs)
    )

    def size(errors: Tensor) -> float:
        return float(errors[is_observed(y)].square().mean().sqrt())

    def are_nearer(outputs: Tensor, tolerance: float) -> bool:
        limit = min(size(y - outputs), WITHOUT_WEIGHTS)
        is_near = size((y - outputs) / scaling.unit) < tolerance
        return is_near and size(scaling.apply(y) - outputs) > limit

    adds = bool(bare.norm() > 1e-6 * whole.norm())
    return whole.shape == y.shape and (  # Another shape is refused when the model is built.
        are_nearer(whole, WITH_WEIGHTS) or (adds and are_nearer(bare, WITHOUT_WEIGHTS))
    )


def input_scaling(data: Dataset, net: nn.Module | None, standardise: bool | None) -> Scaling | None:
    """Left to itself, it gives a user's network the arrays that it was given."""
    if not data.inputs.are_real:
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
    scaling = scaling_of("x", moments)
    if isinstance(data.inputs, TableInputs):
        # Dividing a rare category's indicator by its spread would make it the largest input.
        spare = torch.tensor(data.inputs.bounded) & scaling.unit.isfinite()
        scaling = Scaling(scaling.centre, scaling.unit.masked_fill(spare, 1.0))
    return robust(scaling, data.input_outliers, data.x, data.weights, INPUT_KNEE)


def target_scaling(data: Dataset, likelihood: Likelihood) -> Scaling:
    if data.targets.kind != "real" or not likelihood.standardises_targets:
        return Scaling.unchanged()
    outliers = data.target_outliers if likelihood.tolerates_outliers else ()
    return robust(scaling_of("y", data.target_moments), outliers, data.y, data.weights, TARGET_KNEE)
