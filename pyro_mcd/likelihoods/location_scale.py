"""Real targets, as a location and a scale of noise."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pyro_mcd._utils.checks import check_count
from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.likelihoods.densities import LeanNormal

# Relative to the targets' spread. Without a floor, noiseless data has an unbounded likelihood.
NOISE_FLOOR = 1e-4
START_NOISE = 0.3


class LocationScale(Likelihood):
    """The base of likelihoods for real targets that have a location and a learned scale of noise.

    A subclass defines `family(location, scale)`, which returns a Pyro distribution. `fit` trains
    it on standardised targets, and it then answers in your units. The noise is tuned as that of
    the built-in likelihoods is, and the samplers give it the same weak prior.

    Args:
        outputs: how many noise levels a bare `BNN` learns. `fit` learns one for each column.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pyro.distributions as dist
        >>> import torch
        >>> class Laplacian(mcd.LocationScale):
        ...     def family(self, location, scale):
        ...         return dist.Laplace(location, scale)
        >>> Laplacian()(torch.ones(1, 1)).mean
        tensor([[1.]])
    """

    standardises_targets = True
    logarithms: ClassVar[tuple[str, ...]] = ("log_noise",)
    centre: Tensor | None
    unit: Tensor | None
    log_noise: Tensor
    # In place of `NOISE_FLOOR`, for a network that was trained on targets of any spread.
    floor: Tensor | None

    def __init__(self, outputs: int = 1) -> None:
        super().__init__()
        start = torch.full((check_count("outputs", outputs),), math.log(START_NOISE))
        self.log_noise = nn.Parameter(start)
        self.register_buffer("centre", None)
        self.register_buffer("unit", None)
        self.register_buffer("floor", None)

    @property
    def learns_noise(self) -> bool:
        return hasattr(self, "log_noise")

    def restore_units(self, centre: Tensor, unit: Tensor) -> None:
        self.centre, self.unit = centre, unit

    def release_units(self) -> tuple[Tensor, Tensor] | None:
        centre, unit, self.centre, self.unit = self.centre, self.unit, None, None
        return None if centre is None or unit is None else (centre, unit)

    def in_users_units(self, output: Tensor) -> Tensor:
        if self.centre is None or self.unit is None:
            return output
        columns = output.shape[-1] // self.width(1)
        means = (self.centre + self.unit * output[..., :columns]).to(output.dtype)
        return torch.cat([means, output[..., columns:]], -1)

    def function_of(self, output: Tensor) -> Tensor:
        if not self.location_is_mean:
            return self(output).mean
        return self.in_users_units(output)[..., : output.shape[-1] // self.width(1)]

    def scale_noise(self, factor: float | Tensor) -> None:
        if self.learns_noise:
            self.log_noise.data += factor.log() if isinstance(factor, Tensor) else math.log(factor)

    def target_unit(self) -> Tensor | float:
        return 1.0 if self.unit is None else self.unit

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        self.centre = self.unit = self.floor = None  # It may come from an earlier fit.
        if self.learns_noise:
            self.log_noise = nn.Parameter(torch.full((y.shape[-1],), math.log(START_NOISE)))

    def noise(self) -> Tensor:
        return self.log_noise.exp() + (NOISE_FLOOR if self.floor is None else self.floor)

    def location_and_scale(self, output: Tensor) -> tuple[Tensor, Tensor]:
        return output, self.noise()

    def family(self, location: Tensor, scale: Tensor) -> Any:
        return LeanNormal(location, scale)

    def forward(self, output: Tensor) -> Any:
        location, scale = self.location_and_scale(output)
        if self.centre is not None and self.unit is not None:
            unit = self.unit.to(output.dtype)
            location, scale = self.centre.to(output.dtype).addcmul(location, unit), scale * unit
        return self.family(location, scale)
