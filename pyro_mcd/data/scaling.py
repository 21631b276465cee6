"""Standardisation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from pyro_mcd.data.outliers import Outliers
from pyro_mcd.models.batch import standardised
from pyro_mcd.models.bnn import BNN

# The window of compressed values extends this factor beyond those that were seen.
MARGIN = 1.25
_BY_COLUMN = "mean", "std", "low", "high"


@dataclass(frozen=True, eq=False)
class Moments:
    """Of each column, in float64. `rounding` is the relative precision of the values."""

    count: Any
    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor
    rounding: float

    @classmethod
    def of(cls, values: Tensor, weights: Tensor | None = None) -> Self:
        rounding, values = 4 * torch.finfo(values.dtype).eps, values.double()
        ends = values.amin(0), values.amax(0)
        if weights is None:
            return cls(len(values), values.mean(0), values.std(0, correction=0), *ends, rounding)
        shares = weights / weights.sum()
        spread = (shares @ (values - shares @ values).square()).sqrt()
        return cls(float(weights.sum()), shares @ values, spread, *ends, rounding)

    @classmethod
    def of_targets(cls, y: Tensor, weights: Tensor | None) -> Self:
        """Of each column's observed elements, over all the rows and positions."""
        table = y.reshape(-1, y.shape[-1])
        if weights is not None:
            weights = weights.repeat_interleave(len(table) // len(y))
        if (known := ~table.isnan()).all():
            return cls.of(table, weights)
        if not known.any(0).all():
            raise ValueError("every element of y is missing, in one of its columns or in all")
        each = [
            cls.of(column[rows, None], None if weights is None else weights[rows])
            for column, rows in zip(table.T, known.T, strict=True)
        ]
        mean, std, low, high = (torch.cat([getattr(m, name) for m in each]) for name in _BY_COLUMN)
        return cls(
            table.new_tensor([m.count for m in each]), mean, std, low, high, each[0].rounding
        )

    @classmethod
    def of_inputs(cls, x: Tensor, weights: Tensor | None = None) -> Self:
        """By column for a table. Images and sequences are scaled as a whole."""
        if weights is not None:
            weights = weights.repeat_interleave(1 if x.dim() == 2 else x[0].numel())
        return cls.of(x if x.dim() == 2 else x.reshape(-1, 1), weights)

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
    """value = centre + unit · standardised value, in float64 so that offsets lose no digits.

    With a `compression`, values like the outliers are compressed; see `standardised`.
    """

    centre: Tensor
    unit: Tensor
    compression: Tensor | None = None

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

    def robust_to(
        self, found: Sequence[Outliers], table: Tensor, weights: Tensor | None, knee_factor: float
    ) -> "Scaling":
        """Set by the ordinary cells, with a knee `knee_factor` times as far out as those go."""
        centre, unit = self.centre.clone(), self.unit.clone()
        for column, _, low, high in found:
            values = table[:, column].double()
            kept = (values >= low) & (values <= high)
            others = Moments.of(values[kept, None], None if weights is None else weights[kept])
            centre[column], unit[column] = others.mean[0], others.std[0]
        return Scaling(centre, unit).compressing(found, table, knee_factor)

    def compressing(self, found: Sequence[Outliers], table: Any, knee_factor: float) -> "Scaling":
        if not found:
            return self
        none = self.unit.new_tensor([[1.0], [0.0], [0.0]]).repeat(1, len(self.unit))
        compression = none if self.compression is None else self.compression.clone()
        for column, rows, low, high in found:
            mean, spread = self.centre[column], self.unit[column]
            near, far = (table[rows, column].double() - mean).abs().aminmax()
            knee = knee_factor * max(high - mean, mean - low)
            compression[:, column] = torch.stack([knee, near / MARGIN, far * MARGIN]) / spread
        return Scaling(self.centre, self.unit, compression)

    def copied_to(self, device: torch.device) -> tuple[Any, Any, Any]:
        parts = self.centre, self.unit, self.compression
        centre, unit, compression = (t if t is None else t.to(device, copy=True) for t in parts)
        return centre, unit, compression

    def apply(self, values: Tensor) -> Tensor:
        return standardised(values, self.centre, self.unit, self.compression)


def take_units(model: BNN) -> tuple[Scaling | None, Scaling]:
    """The inverse of `Problem.restore_units`: the scalings of x and y, which the model gives up."""
    x_scaling = None
    if model.input_centre is not None and model.input_unit is not None:
        compression = None if model.input_compression is None else model.input_compression.cpu()
        x_scaling = Scaling(model.input_centre.cpu(), model.input_unit.cpu(), compression)
        model.input_centre = model.input_unit = model.input_compression = None
    units = model.likelihood.release_units()
    return x_scaling, Scaling(*(part.cpu() for part in units)) if units else Scaling.unchanged()
