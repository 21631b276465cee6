"""Training data on the scale that the network sees."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.likelihoods import Kind, LocationScale


@dataclass(frozen=True, eq=False)
class Scaling:
    """value = centre + unit · standardised value, in float64 so that offsets lose no digits."""

    centre: Tensor
    unit: Tensor

    @classmethod
    def of(cls, name: str, values: Tensor, enabled: bool) -> Self:
        """By column for a table, and over all elements for rows with more axes."""
        values = values.double().reshape(len(values), -1)
        if not enabled:
            return cls(values.new_zeros(1), values.new_ones(1))
        # Rounding gives a constant column a tiny spread, so ask its range.
        constant = values.amax(0) == values.amin(0)
        unit = torch.where(constant, 1.0, values.std(0, correction=0))
        if not (unit.isfinite() & (unit > 0)).all():
            raise ValueError(f"{name} has values too large or small to standardise; rescale them")
        return cls(torch.where(constant, values[0], values.mean(0)), unit)

    def apply(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.unit


@dataclass(frozen=True, eq=False)
class Problem:
    """Standardised training rows, on the device. `columns` is as in `Targets`."""

    x: Tensor
    y: Tensor
    kind: Kind
    columns: int
    x_scaling: Scaling
    y_scaling: Scaling

    @classmethod
    def of(
        cls,
        x: Tensor,
        y: Tensor,
        kind: Kind,
        columns: int,
        *,
        scale_x: bool,
        scale_y: bool,
        like: Tensor,
    ) -> Self:
        x_scaling = Scaling.of("x", x if x.dim() == 2 else x.reshape(-1, 1), scale_x)
        y_scaling = Scaling.of("y", y, scale_y)
        y = y.to(like.device) if kind == "class" else y_scaling.apply(y).to(like)
        return cls(x_scaling.apply(x).to(like), y, kind, columns, x_scaling, y_scaling)

    @property
    def log_jacobian(self) -> float:
        """What to add to a standardised row's log density to have it in the user's units."""
        return -float(self.y_scaling.unit.log().sum())

    def restore_units(self, model: BNN) -> None:
        """Make a model that was trained on these rows take and give the user's units."""
        device = self.x.device
        model.input_centre = self.x_scaling.centre.to(device, copy=True)
        model.input_unit = self.x_scaling.unit.to(device, copy=True)
        if isinstance(model.likelihood, LocationScale):
            model.likelihood.centre = self.y_scaling.centre.to(device, copy=True)
            model.likelihood.unit = self.y_scaling.unit.to(device, copy=True)
