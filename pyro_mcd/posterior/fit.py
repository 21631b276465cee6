"""`fit`: any network in one call."""

from typing import Any, Literal

import torch
from torch import nn

from pyro_mcd.checks import check_count
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.models.bnn import Lengthscale
from pyro_mcd.models.likelihoods import Likelihood
from pyro_mcd.notices import DivergenceError, notify
from pyro_mcd.posterior.fitter import Fitter, Task
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.tuning.settings import DropRate, Guide, Settings


def fit(
    x: Any,
    y: Any,
    *,
    net: nn.Module | None = None,
    hidden: tuple[int, ...] | None = None,
    activation: str | None = None,
    gate: float | None = None,
    guide: Guide = "dropout",
    drop_rate: DropRate | None = None,
    lengthscale: Lengthscale | None = None,
    likelihood: str | Likelihood | None = None,
    noise_scale: float | None = None,
    ensemble: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    kl_warmup: float | None = None,
    standardise: bool = True,
    seed: int = 0,
    device: str | torch.device = "auto",
    compile: bool | Literal["auto"] = "auto",
    precision: Literal["full", "bf16"] = "full",
    progress: bool | None = None,
) -> Posterior:
    """Fit a Bayesian neural network to the rows of `x` and `y` by minibatch SVI.

        posterior = fit(x, y)
        lower, upper = posterior.predict(x_new).interval(0.9)

    What you set is used as given. The rest is chosen by held-out log density on these rows, and
    `posterior.settings` and `posterior.tuning` show the result.

    Args:
        x: inputs, one row each: an array, a tensor or a pandas object.
        y: targets. Floats regress; strings, booleans and categoricals classify. Integers classify
            if there are two values, or they number up to 20 classes from 0 or 1.
        net: your own network, which is copied. Without it, an MLP is built.
        hidden: the widths of that MLP's hidden layers.
        activation: its "relu", "silu" or "tanh"; "relu" if `hidden` is given.
        gate: if set, that MLP learns a gain for each input, with this prior length-scale. Larger
            values switch off more inputs.
        guide: "dropout", "mean-field", "concrete-dropout", "mixture", or a function from a model
            to a guide, such as Pyro's `AutoNormal`.
        drop_rate: one rate, a pair (input layer, later layers), or rates by site name.
        lengthscale: l of the prior N(0, I / l²), or "learned"; see `BNN`.
        likelihood: "gaussian", "heteroscedastic", "student-t", "heteroscedastic-t",
            "categorical", "bernoulli", "poisson", or a `Likelihood` such as `Gaussian(tau=4.0)`.
        noise_scale: a factor on the learned noise, applied after training.
        ensemble: how many independent fits to mix.
        steps: how many Adam steps to take.
        batch_size: rows per step.
        learning_rate: Adam's starting rate, which decays to zero.
        kl_warmup: the share of the steps over which the KL's weight rises to 1.
        standardise: whether the network sees inputs and real targets with mean 0 and spread 1.
        seed: fixes every random choice. Global random states are left as they were.
        device: "auto" takes CUDA if there is one.
        compile: whether to compile the step; "auto" does when it pays.
        precision: "bf16" runs the network's matrix products in bfloat16.
        progress: whether to show a bar; by default, in terminals and notebooks.
    """
    settings = Settings(
        guide=guide,
        net=net,
        hidden=hidden,
        activation=activation,
        gate=gate,
        noise_scale=noise_scale,
        likelihood=likelihood,
        drop_rate=drop_rate,
        lengthscale=lengthscale,
        ensemble=ensemble,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        kl_warmup=kl_warmup,
    )
    fitter = Fitter(settings, standardise, device, compile, precision, progress)
    (result,) = fitter.fit_each([Task(Dataset.of(x, y, likelihood), check_count("seed", seed, 0))])
    if isinstance(result, DivergenceError):
        raise result
    if result.interrupted:
        notify(f"Interrupted after {len(result.records[-1].terms)} steps: the fit is unfinished.")
    return result
