"""Training data on the scale that the network sees."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from pyro_mcd.inference.replica import Epochs, Record
from pyro_mcd.models.batch import Batch, floats_as, to_device
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.likelihoods import Kind, LocationScale
from pyro_mcd.models.probes import Survey


@dataclass(frozen=True, eq=False)
class Moments:
    """Of each column, in float64. `rounding` is the relative precision of the values."""

    count: int
    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor
    rounding: float

    @classmethod
    def of(cls, values: Tensor) -> Self:
        rounding, values = 4 * torch.finfo(values.dtype).eps, values.double()
        spread = values.std(0, correction=0)
        return cls(len(values), values.mean(0), spread, values.amin(0), values.amax(0), rounding)

    @classmethod
    def of_inputs(cls, x: Tensor) -> Self:
        """By column for a table. Images and sequences are scaled as a whole."""
        return cls.of(x if x.dim() == 2 else x.reshape(-1, 1))

    def joined(self, other: "Moments | None") -> "Moments":
        if other is None:
            return self
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / count
        variance = torch.lerp(self.std**2, other.std**2, share) + share * (1 - share) * gap**2
        low, high = self.low.minimum(other.low), self.high.maximum(other.high)
        return Moments(count, self.mean + share * gap, variance.sqrt(), low, high, self.rounding)


@dataclass(frozen=True, eq=False)
class Scaling:
    """value = centre + unit · standardised value, in float64 so that offsets lose no digits."""

    centre: Tensor
    unit: Tensor

    @classmethod
    def of(cls, name: Literal["x", "y"], moments: Moments) -> Self:
        """A constant input is ignored; a constant target's unit is its own size."""
        size, unit = moments.low.abs().maximum(moments.high.abs()), moments.std
        constant = moments.high - moments.low <= moments.rounding * size
        if not (constant | (unit.isfinite() & (unit > 0))).all():
            raise ValueError(f"{name} has values too large or small to standardise; rescale them")
        # Training never sees a constant input's weights, so a new value there must not reach them.
        fallback = math.inf if name == "x" else torch.where(size > 0, size, 1.0)
        return cls(moments.mean, torch.where(constant, fallback, unit))

    @classmethod
    def unchanged(cls) -> Self:
        return cls(torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64))

    def apply(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.unit


@dataclass(frozen=True, eq=False)
class Problem:
    """Training rows in the user's units, and as `x` and `y`, standardised and placed as `like`.

    `columns` is as in `Targets`. With `given_epochs`, `given_x` is only the first batch.
    """

    given_x: Batch
    given_y: Tensor
    kind: Kind
    columns: int
    x_scaling: Scaling | None
    y_scaling: Scaling
    like: Tensor
    survey: Survey | None = None
    given_epochs: Epochs | None = None

    @cached_property
    def x(self) -> Batch:
        return self.network_x(self.given_x)

    @cached_property
    def y(self) -> Tensor:
        return self._network_y(self.given_y)

    @property
    def size(self) -> int:
        return len(self.given_y)

    @property
    def epochs(self) -> Epochs | None:
        return None if self.given_epochs is None else self._epoch

    @property
    def log_jacobian(self) -> float:
        """What to add to a standardised row's log density to have it in the user's units."""
        return -float(self.y_scaling.unit.log().sum())

    def in_users_units(self, record: Record) -> Record:
        return replace(record, terms=record.terms + np.array([self.log_jacobian * self.size, 0.0]))

    def network_x(self, x: Batch) -> Batch:
        if self.x_scaling is not None and isinstance(x, Tensor):
            x = self.x_scaling.apply(x)
        return to_device(floats_as(x, self.like.dtype), self.like.device)

    def restore_units(self, model: BNN) -> None:
        """Make a model that was trained on these rows take and give the user's units."""
        device = self.like.device
        if self.x_scaling is not None:
            model.input_centre = self.x_scaling.centre.to(device, copy=True)
            model.input_unit = self.x_scaling.unit.to(device, copy=True)
        if isinstance(model.likelihood, LocationScale):
            model.likelihood.centre = self.y_scaling.centre.to(device, copy=True)
            model.likelihood.unit = self.y_scaling.unit.to(device, copy=True)

    def _network_y(self, y: Tensor) -> Tensor:
        return (
            y.to(self.like.device)
            if self.kind == "class"
            else self.y_scaling.apply(y).to(self.like)
        )

    def _epoch(self, number: int) -> Iterator[tuple[Batch, Tensor]]:
        assert self.given_epochs is not None
        for x, y in self.given_epochs(number):
            yield self.network_x(x), self._network_y(y)


def take_units(model: BNN) -> tuple[Scaling | None, Scaling]:
    """The inverse of `Problem.restore_units`: the scalings of x and y, which the model gives up."""
    x_scaling, y_scaling, likelihood = None, Scaling.unchanged(), model.likelihood
    if model.input_centre is not None and model.input_unit is not None:
        x_scaling = Scaling(model.input_centre.cpu(), model.input_unit.cpu())
        model.input_centre = model.input_unit = None
    if isinstance(likelihood, LocationScale) and likelihood.centre is not None:
        assert likelihood.unit is not None
        y_scaling = Scaling(likelihood.centre.cpu(), likelihood.unit.cpu())
        likelihood.centre = likelihood.unit = None
    return x_scaling, y_scaling
