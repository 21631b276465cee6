"""The units in which a network gets its inputs and targets."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pyro_mcd.models.batch import standardised


@dataclass(frozen=True, eq=False)
class Scaling:
    """value = centre + unit · standardised value, in float64 so that offsets lose no digits.

    With a `compression`, values like the outliers are compressed; see `standardised`.
    """

    centre: Tensor
    unit: Tensor
    compression: Tensor | None = None

    @classmethod
    def unchanged(cls) -> Self:
        return cls(torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64))

    def apply(self, values: Tensor) -> Tensor:
        return standardised(values, self.centre, self.unit, self.compression)

    def copied_to(self, device: torch.device | str) -> Self:
        parts: Any = (t if t is None else t.to(device, copy=True) for t in vars(self).values())
        return type(self)(*parts)


class Units(NamedTuple):
    x_scaling: Scaling | None = None
    y_scaling: Scaling = Scaling.unchanged()
    # Whether the targets' units follow a likelihood that is yet to be chosen.
    follows_likelihood: bool = False
    # Whether the targets are left as they are because the network answers in their units.
    in_own_units: bool = False

    def left_to_network(self) -> "Units":
        return Units(self.x_scaling, in_own_units=True)
