"""The moments of columns, and the scalings that standardise them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from pyro_mcd.data.outliers import Outliers
from pyro_mcd.models.units import Scaling as Scaling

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


def scaling_of(name: Literal["x", "y"], moments: Moments) -> Scaling:
    """A constant input is ignored; a constant target's unit is its own size."""
    size, unit = moments.low.abs().maximum(moments.high.abs()), moments.std
    constant = moments.high - moments.low <= moments.rounding * size
    if not (constant | (unit.isfinite() & (unit > 0))).all():
        raise ValueError(f"{name} has values too large or small to standardise; rescale them")
    # Training never sees a constant input's weights, so a new value there must not reach them.
    fallback = math.inf if name == "x" else torch.where(size > 0, size, 1.0)
    return Scaling(moments.mean, torch.where(constant, fallback, unit))


def robust(
    scaling: Scaling, found: Sequence[Outliers], table: Tensor, weights: Tensor | None, knee: float
) -> Scaling:
    """Set by the ordinary cells, with a knee `knee` times as far out as those go."""
    centre, unit = scaling.centre.clone(), scaling.unit.clone()
    for column, _, low, high in found:
        values = table[:, column].double()
        kept = (values >= low) & (values <= high)
        others = Moments.of(values[kept, None], None if weights is None else weights[kept])
        centre[column], unit[column] = others.mean[0], others.std[0]
    return compressing(Scaling(centre, unit), found, table, knee)


def compressing(scaling: Scaling, found: Sequence[Outliers], table: Any, knee: float) -> Scaling:
    if not found:
        return scaling
    none = scaling.unit.new_tensor([[1.0], [0.0], [0.0]]).repeat(1, len(scaling.unit))
    compression = none if scaling.compression is None else scaling.compression.clone()
    for column, rows, low, high in found:
        mean, spread = scaling.centre[column], scaling.unit[column]
        near, far = (table[rows, column].double() - mean).abs().aminmax()
        bend = knee * max(high - mean, mean - low)
        compression[:, column] = torch.stack([bend, near / MARGIN, far * MARGIN]) / spread
    return Scaling(scaling.centre, scaling.unit, compression)
