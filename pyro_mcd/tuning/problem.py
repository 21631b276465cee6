"""Training data on the scale that the network sees."""

import math
from dataclasses import dataclass
from typing import Literal, Self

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
    def of(cls, name: Literal["x", "y"], values: Tensor, enabled: bool) -> Self:
        """By column. A constant input is ignored; a constant target's unit is its own size."""
        if not enabled:
            return cls(torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64))
        rounding = 4 * torch.finfo(values.dtype).eps
        values = values.double()
        size = values.abs().amax(0)
        constant = values.amax(0) - values.amin(0) <= rounding * size
        unit = values.std(0, correction=0)
        if not (constant | (unit.isfinite() & (unit > 0))).all():
            raise ValueError(f"{name} has values too large or small to standardise; rescale them")
        # Training never sees a constant input's weights, so a new value there must not reach them.
        fallback = math.inf if name == "x" else torch.where(size > 0, size, 1.0)
        return cls(values.mean(0), torch.where(constant, fallback, unit))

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
