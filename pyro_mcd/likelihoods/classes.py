"""Labels."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.likelihoods.densities import LeanCategorical


class _Labels(Likelihood):
    def function_of(self, output: Tensor) -> Tensor:
        return output


class Categorical(_Labels):
    """One class per row. The network gives a logit for each class."""

    kind = "class"

    def forward(self, output: Tensor) -> Any:
        if output.shape[-1] < 2:
            raise ValueError("a categorical likelihood needs two outputs or more; try 'bernoulli'")
        if torch.is_grad_enabled():
            return dist.Categorical(logits=output)
        return LeanCategorical(output)


class Bernoulli(_Labels):
    """Yes or no in each target column. The network gives a logit for each."""

    kind = "binary"

    def forward(self, output: Tensor) -> Any:
        return dist.Bernoulli(logits=output)
