"""Fitting a likelihood's own parameters, such as its noise, to a trained network's outputs."""

import copy
import math
from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_mcd._utils.notices import notify
from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.likelihoods.heteroscedastic import READINGS, Heteroscedastic
from pyro_mcd.likelihoods.location_scale import NOISE_FLOOR, LocationScale
from pyro_mcd.models.layout import is_observed

# The targets may have any units, so the noise is first looked for among these logarithms.
LOG_NOISES = range(-26, 27, 2)
# A network's own noise, if it is read rightly, needs a factor whose logarithm is about this small.
LOG_FACTOR_STD, READING_DRAWS = 0.3, 8
# What should be the noise is the mean if its squared error is under this share of the mean's.
SWAPPED_SHARE = 0.5


def fitted_to(likelihood: Likelihood, outputs: Tensor, y: Tensor) -> Likelihood:
    """A copy under which `y` is likeliest, given `outputs` of the shape (draws, rows, width)."""
    if isinstance(likelihood, Heteroscedastic):
        likelihood = _read_rightly(likelihood, outputs[:: 1 + len(outputs) // READING_DRAWS], y)
    return _optimised(likelihood, outputs, y)[0]


def _read_rightly(likelihood: Heteroscedastic, outputs: Tensor, y: Tensor) -> Likelihood:
    """Networks state their noise in many ways, and only its fit to the rows tells them apart."""
    _check_means_come_first(likelihood, outputs, y)
    own, merits = copy.deepcopy(likelihood), {}
    is_positive = bool((outputs.chunk(2, -1)[1] > 0).all())
    for name, reading in READINGS.items():
        if is_positive or not reading[1]:
            own.reading = torch.tensor(reading)
            fitted, log_density = _optimised(own, outputs, y)
            merit = log_density - (fitted.log_noise / LOG_FACTOR_STD).square().sum() / 2
            merits[name] = merit.nan_to_num(-math.inf).item()
    best = max(merits, key=merits.__getitem__)
    notify(f"The network's noise is read as {best}, under which these rows are likeliest.")
    own.reading = torch.tensor(READINGS[best])
    return own


def _check_means_come_first(likelihood: Heteroscedastic, outputs: Tensor, y: Tensor) -> None:
    wanted = y if likelihood.location_is_mean else y.log()
    first, second = ((half - wanted).square().nansum() for half in outputs.mean(0).chunk(2, -1))
    if second < SWAPPED_SHARE * first:
        raise ValueError(
            "the outputs must be means and then their noise, but the second half is much nearer "
            "to y than the first. Swap them."
        )


@torch.enable_grad()
@pyro.validation_enabled(False)
def _optimised(likelihood: Likelihood, outputs: Tensor, y: Tensor) -> tuple[Any, Tensor]:
    """And the log density that it gives `y`."""
    fitted: Any = copy.deepcopy(likelihood).to("cpu", torch.float64)
    known = is_observed(y)
    y = y.where(known, 1)

    def log_densities() -> Tensor:
        """For each column."""
        return fitted(outputs).log_prob(y).logsumexp(0).where(known, 0).sum(0)

    for name, parameter in fitted.named_parameters():
        if name in fitted.logarithms and parameter.requires_grad and parameter.shape == (1,):
            parameter.data = parameter.data.repeat(y.shape[1:] or 1)
    if isinstance(fitted, LocationScale) and fitted.learns_noise and fitted.log_noise.requires_grad:
        logs, found = fitted.log_noise.data, []
        fitted.floor = torch.zeros_like(logs)
        for value in LOG_NOISES:
            logs.fill_(value)
            found.append(log_densities().detach().nan_to_num(-math.inf))
        logs.copy_(torch.tensor(LOG_NOISES)[torch.stack(found).argmax(0)])
        fitted.floor = NOISE_FLOOR * logs.exp()
    free = [parameter for parameter in fitted.parameters() if parameter.requires_grad]
    optimiser = torch.optim.LBFGS(free, max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = -sum(fitted.log_priors(), log_densities().sum()) / len(y)
        value.backward()
        return value

    optimiser.step(loss)
    optimiser.zero_grad()
    return fitted, log_densities().sum().detach()
