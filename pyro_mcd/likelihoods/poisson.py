"""Counts."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_mcd.likelihoods.log_link import LogLink


class Poisson(LogLink):
    """Counts with rate exp(f). Under `fit`, f is relative to the log of the mean count."""

    kind = "count"
    # Far beyond any real count, and still possible to sample.
    MAX_LOG_RATE = 40.0

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("offset", torch.zeros(1))

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        self.log_largest = None  # It may come from an earlier fit.
        self.offset = y.mean(0).clamp_min(0.5 / len(y)).log()

    def forward(self, output: Tensor) -> Any:
        return dist.Poisson(self.function_of(output))

    def output_offset(self) -> Tensor:
        return self.offset

    def in_users_units(self, output: Tensor) -> Tensor:
        return output + self.offset

    def log_mean(self, output: Tensor) -> Tensor:
        logs = self.limited(self.in_users_units(output))
        return logs.clamp(-self.MAX_LOG_RATE, self.MAX_LOG_RATE)

    def function_of(self, output: Tensor) -> Tensor:
        return self.log_mean(output).exp()
