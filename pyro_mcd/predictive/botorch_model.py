"""Draws of the function as a BoTorch model. Only `Posterior.to_botorch` loads this file."""

import copy
from typing import Any, NoReturn

import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor, nn

# Rows go through the draws in blocks of this many rows × draws.
BLOCK = 2**14
# Added to each variance, as a share of it, since there may be more points than draws.
JITTER = 1e-6


class DrawsModel(Model):
    """At any set of points, the Gaussian with the draws' mean and covariance.

    The draws themselves would put kinks in an acquisition function, on which L-BFGS fails.
    """

    def __init__(self, functions: nn.Module, draws: int, outputs: int) -> None:
        super().__init__()
        self.functions, self._draws, self._outputs = functions, draws, list(range(outputs))

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def subset_output(self, idcs: list[int]) -> "DrawsModel":
        subset = copy.copy(self)
        subset._outputs = [self._outputs[index] for index in idcs]
        return subset

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: Any = False,
        posterior_transform: Any = None,
    ) -> Any:
        if observation_noise is not False:
            raise NotImplementedError("these draws are of the function; predict has the noise")
        blocks = X.reshape(-1, X.shape[-1]).split(max(1, BLOCK // self._draws))
        values = torch.cat([self.functions(block) for block in blocks], 1)
        values = values.reshape(self._draws, *X.shape[:-1], -1)[..., self._outputs]
        values = values[..., output_indices or slice(None)]
        mean = values.mean(0)
        gaps = (values - mean).flatten(-2).movedim(0, -1)
        covariance, precision = gaps @ gaps.mT / self._draws, torch.finfo(X.dtype).eps
        jitter = max(JITTER, 1000 * precision) * covariance.diagonal(0, -2, -1)
        floor = (precision * mean.detach().flatten(-2)).square() + precision**2
        covariance = covariance + torch.diag_embed(jitter + floor)
        if mean.shape[-1] == 1:
            posterior = GPyTorchPosterior(MultivariateNormal(mean.squeeze(-1), covariance))
        else:
            posterior = GPyTorchPosterior(MultitaskMultivariateNormal(mean, covariance))
        return (
            posterior
            if posterior_transform is None
            else posterior_transform(posterior=posterior, X=X)
        )

    def fantasize(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "a network's draws cannot be conditioned on imagined observations, as fantasize and "
            "condition_on_observations do for the knowledge gradient and other look-ahead "
            "acquisition functions. Use qLogNoisyExpectedImprovement or qUpperConfidenceBound."
        )

    condition_on_observations = fantasize
