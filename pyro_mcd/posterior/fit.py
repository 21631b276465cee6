"""`fit`: any network in one call."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from pyro_mcd.checks import check_count
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.files import PathLike
from pyro_mcd.inference.shard import Shard
from pyro_mcd.models.bnn import Lengthscale
from pyro_mcd.models.likelihoods import Likelihood
from pyro_mcd.models.treatments import Layers
from pyro_mcd.notices import DivergenceError, notify
from pyro_mcd.posterior.fitter import Fitter, Task
from pyro_mcd.posterior.placement import resolve_device
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.tuning.settings import DropRate, Guide, Settings


def fit(
    x: Any,
    y: Any = None,
    *,
    net: nn.Module | None = None,
    layers: Layers | None = None,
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
    chains: int | None = None,
    samples: int | None = None,
    tree_depth: int | None = None,
    standardise: bool | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    compile: bool | Literal["auto"] = "auto",
    precision: Literal["full", "bf16"] = "full",
    distributed: bool = False,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    progress: bool | None = None,
) -> Posterior:
    """Fit a Bayesian neural network to the rows of `x` and `y` by minibatch SVI.

        posterior = fit(x, y)
        lower, upper = posterior.predict(x_new).interval(0.9)

    What you set is used as given. The rest is chosen by held-out log density on these rows, and
    `posterior.settings` and `posterior.tuning` show the result.

    Args:
        x: inputs, one row each: an array, a tensor or a DataFrame; with `net`, also a tuple or
            dict of arrays. Or a `DataLoader` of inputs and targets.
        y: targets. Floats regress; strings, booleans and categoricals classify. Integers classify
            if there are two values, or they number up to 20 classes from 0 or 1. Or the name of the
            target's column in `x`, or of its key in a loader's dicts ("labels" by default).
        net: your own network, which is copied. Without it, an MLP is built.
        layers: which layers are random: "all", "last", or a list of names, patterns and types.
            The others get point estimates, unless you have frozen them.
        hidden: the widths of that MLP's hidden layers.
        activation: its "relu", "silu", "tanh" or "erf"; "relu" if `hidden` is given.
        gate: if set, that MLP learns a gain for each input, with this prior length-scale. Larger
            values switch off more inputs.
        guide: "dropout", "mean-field", "concrete-dropout", "mixture", the point estimate "map",
            the exact references "gp" and "nuts", or a function from a model to a guide, such as
            Pyro's `AutoNormal`.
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
        chains, samples, tree_depth: for NUTS, its chains, the draws that each keeps after as many
            of warm-up, and the log₂ of the most gradients that one draw may take.
        standardise: whether the network sees inputs and real targets with mean 0 and spread 1.
            By default it does, except for the inputs of a network that has embeddings, frozen
            weights or running statistics.
        seed: fixes every random choice. Global random states are left as they were.
        device: "auto" takes CUDA if there is one.
        compile: whether to compile the step; "auto" does when it pays.
        precision: "bf16" runs the network's matrix products in bfloat16.
        distributed: whether to share each batch among the processes of `torchrun`.
        checkpoint: a file in which to keep the progress. If it exists, the fit resumes from it.
        checkpoint_seconds: the least time between two writes of that file.
        progress: whether to show a bar; by default, in terminals and notebooks.
    """
    settings = Settings(
        guide=guide,
        net=net,
        layers=layers,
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
        chains=chains,
        samples=samples,
        tree_depth=tree_depth,
    )
    shard = Shard.join(resolve_device(device, distributed=True)) if distributed else None
    data = Dataset.of(x, y, settings.kind, net, shard=shard)
    if shard is not None:
        shard = replace(shard, dealt=data.stream is not None and data.stream.is_dealt)
        progress = progress if shard.rank == 0 else False
    running = standardise, device, compile, precision, progress
    fitter = Fitter(settings, *running, shard, checkpoint, checkpoint_seconds)
    (result,) = fitter.fit_each([Task(data, check_count("seed", seed, minimum=0))])
    if isinstance(result, DivergenceError):
        raise result
    if result.interrupted:
        notify(f"Interrupted after {len(result.records[-1].terms)} steps: the fit is unfinished.")
    return result
