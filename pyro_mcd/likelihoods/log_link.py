"""Likelihoods whose network gives a logarithm."""

import math

from torch import Tensor

from pyro_mcd.likelihoods.base import Likelihood

# A trend is followed up to this many times the largest training target.
MOST_GROWTH = 10.0


class LogLink(Likelihood):
    """Far from the data, a network's output takes any size, and its exponential an absurd one."""

    # The logarithm of each column's largest training target. Training itself has no limit.
    log_largest: Tensor | None

    def __init__(self, *args: int, **kwargs: int) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("log_largest", None)

    def limit_to(self, y: Tensor) -> None:
        largest = y.reshape(-1, y.shape[-1]).nan_to_num(0).amax(0)
        self.log_largest = largest.where(largest > 0, 1).log()

    def release_units(self) -> None:
        self.log_largest = None

    def limited(self, logs: Tensor) -> Tensor:
        if self.log_largest is None:
            return logs
        return logs.minimum(self.log_largest.to(logs) + math.log(MOST_GROWTH))
