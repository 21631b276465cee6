"""Pyro's Normal and Student-t with cheaper `log_prob`s, which shows in a small network's step."""

import math
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.utils import broadcast_all


class LeanNormal(dist.Normal):
    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        z = (value - self.loc) / self.scale
        return -torch.addcmul(self.scale.log() + math.log(2 * math.pi) / 2, z, z, value=0.5)


class LeanStudentT(dist.StudentT):
    """For one `df`, whose log-gamma terms are then worked out once and not for each row."""

    def __init__(self, df: Tensor, loc: Tensor, scale: Tensor) -> None:
        self._one_df = df
        self.df, self.loc, self.scale = broadcast_all(df, loc, scale)
        Distribution.__init__(self, self.loc.shape)

    @property
    def _chi2(self) -> Any:
        """Made only for sampling: it copies a number from the host, for which a GPU waits."""
        return dist.Chi2(self.df)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "LeanStudentT":
        return LeanStudentT(self._one_df, self.loc.expand(batch_shape), self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        df, z = self._one_df, (value - self.loc) / self.scale
        constant = torch.lgamma((df + 1) / 2) - torch.lgamma(df / 2) - (df * math.pi).log() / 2
        return constant - self.scale.log() - (df + 1) / 2 * torch.log1p(z * z / df)
