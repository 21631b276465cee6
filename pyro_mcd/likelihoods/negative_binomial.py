"""Counts that vary more than Poisson's do."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_mcd.likelihoods.poisson import Poisson

# Beyond these bounds on log r, the log-gamma terms lose their digits in float32.
LOG_SHAPES = -7.0, 9.0


class NegativeBinomial(Poisson):
    """Counts with mean μ = exp(f) and variance μ + μ²/r, where r is learned for each column."""

    logarithms = ("log_shape",)

    def __init__(self) -> None:
        super().__init__()
        self.log_shape = nn.Parameter(torch.zeros(1))

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        super().adapt(y, unit)
        self.log_shape = nn.Parameter(y.new_ones(y.shape[-1]))

    def forward(self, output: Tensor) -> Any:
        log_shape = self.log_shape.clamp(*LOG_SHAPES).to(output.dtype)
        return dist.NegativeBinomial(log_shape.exp(), logits=self.log_mean(output) - log_shape)
