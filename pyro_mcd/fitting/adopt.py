"""`adopt`: the posterior that ordinary dropout training has already found."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_mcd._utils.checks import check_choice, check_count, check_positive
from pyro_mcd._utils.devices import resolve_device
from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.problem import Problem, as_problem
from pyro_mcd.data.scaling import Scaling
from pyro_mcd.data.targets import Targets
from pyro_mcd.family.weight_decay import Loss, WeightDecay
from pyro_mcd.guides.dropout import AutoDropout
from pyro_mcd.likelihoods.base import Kind, Likelihood, as_likelihood
from pyro_mcd.likelihoods.gaussian import Gaussian
from pyro_mcd.methods.svi.method import SVIFit
from pyro_mcd.models.batch import floats_as, take
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.introspection.checks import check_network
from pyro_mcd.models.introspection.own_dropout import find_own_dropout
from pyro_mcd.models.roles import Role, assign_roles
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.draws import Member
from pyro_mcd.settings.settings import Settings

# The network was trained with no noise on its kept weights, so σ must not show in float32.
ADOPTED_SCALE = 1e-9
PROBED_ROWS = 8
NOISE_ROWS, NOISE_DRAWS = 2000, 100
_KIND_OF_LOSS: dict[str, Kind] = {
    "mse": "real",
    "squared-error": "real",
    "half-squared-error": "real",
    "cross-entropy": "class",
}


@in_turn()
def adopt(
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    weight_decay: float,
    loss: Loss = "mse",
    tau: float | None = None,
    lengthscale: float | None = None,
    data_size: int | None = None,
    device: str | torch.device = "auto",
) -> Posterior:
    """Read a network that was trained with dropout and weight decay as a posterior. Nothing trains.

        posterior = adopt(net, x, y, weight_decay=1e-4)
        posterior.tau, posterior.settings.lengthscale, posterior.predict(x_new)

    Each dropout call becomes the rate of the weight whose rows it drops. A call that drops no
    one weight's rows is left off, with a `Notice`.

    Args:
        net: the trained network, which is copied.
        x, y: rows as the network took them in training, or a `DataLoader`. Classes are the
            indices of its outputs.
        weight_decay: that of the optimiser, SGD or Adam. AdamW's is not an L2 penalty.
        loss: the training loss: "mse", "squared-error", "half-squared-error", or
            "cross-entropy", which is binary for a network with one output per target column.
        tau: the noise's precision, in a regression. It fixes the prior that the decay implies.
        lengthscale: or else the prior's l on the first dropped layer, which fixes τ. With
            neither, τ is fitted to `x` and `y`, so these should be held-out rows.
        data_size: N, the number of training rows, if `x` is not those rows.
        device: "auto" takes CUDA if there is one.
    """
    check_choice("loss", loss, _KIND_OF_LOSS)
    if weight_decay != 0:
        check_positive("weight_decay", weight_decay)
    kind = _KIND_OF_LOSS[loss]
    if (tau is not None) + (lengthscale is not None) > (kind == "real"):
        raise ValueError("give tau or lengthscale, not both, and only for a regression")
    Settings(net=net)
    # Labels are first read as numbers, since the classes are the network's and not the data's.
    data = Dataset.of(x, y, "real", net)
    problem = as_problem(data, net, (None, Scaling.unchanged()), resolve_device(device))
    roles = assign_roles(_unfrozen(net))
    rates, width = _rates(net, roles, problem)
    likelihood: Likelihood = Gaussian(1.0)
    if kind == "real" and width > 1 == data.targets.columns:
        raise ValueError(
            f"the network has {width} outputs, but y has one column; "
            "for a classifier, pass loss='cross-entropy'"
        )
    if kind != "real":
        data = as_classes(data, width)
        likelihood = as_likelihood("categorical" if data.targets.kind == "class" else "bernoulli")
    size = len(data) if data_size is None else check_count("data_size", data_size)
    decays = {
        site: WeightDecay(rows=size, drop_rate=rate, loss=loss, outputs=width)
        for site, rate in rates.items()
    }

    def posterior(likelihood: Likelihood, lengthscales: Any) -> Posterior:
        model = BNN(net, lengthscales, likelihood, data_size=size, layers=roles)
        model.to(problem.like.device).eval().reports_dropout = False
        check_network(model, problem.x, data.targets.columns)
        guide = AutoDropout(model, rates, scale=ADOPTED_SCALE)
        guide.rescale()
        settings = Settings(
            net=net, likelihood=likelihood, drop_rate=guide.drop_rates(), lengthscale=lengthscales
        )
        return Posterior(
            SVIFit(
                settings=settings,
                inputs=data.inputs,
                targets=data.targets,
                records=[],
                members=[Member(model, guide)],
                given=frozenset(["lengthscale"] if lengthscale else []),
            )
        )

    if lengthscale is not None:
        tau = next(d for d in decays.values() if d.drop_rate).tau(weight_decay, lengthscale)
    elif kind == "real" and tau is None:
        with collected_notices():
            tau = _fitted_tau(posterior(likelihood, 1.0), data)
        notify(
            f"τ was fitted to these rows, as {tau:.4g}. If the network was trained on them, that "
            "overstates it: pass held-out rows with data_size=, or tau."
        )
    if kind == "real":
        likelihood = Gaussian(tau)
    if not weight_decay:
        notify("No weight decay implies no prior. A length-scale of 1 stands in for it.")
        return posterior(likelihood, 1.0)
    return posterior(
        likelihood, {s: d.lengthscale(weight_decay, tau or 1.0) for s, d in decays.items()}
    )


def _unfrozen(net: nn.Module) -> nn.Module:
    """A network is often frozen once it is trained, which says nothing of its training."""
    frozen = not any(parameter.requires_grad for parameter in net.parameters())
    return copy.deepcopy(net).requires_grad_() if frozen else net


def _rates(
    net: nn.Module, roles: Mapping[str, Role], problem: Problem
) -> tuple[dict[str, float], int]:
    """The rate of every site, and the network's number of outputs."""
    model = BNN(net, layers=roles).to(problem.like.device).double()
    model.reports_dropout = False
    x = floats_as(problem.network_x(take(problem.given_x, slice(PROBED_ROWS))), torch.float64)
    found = find_own_dropout(model, x)
    unmatched = ", ".join(dict.fromkeys(found.unmatched))
    if not found.rates:
        raise ValueError(
            f"none of the network's dropout ({unmatched or 'it has none'}) drops whole input units "
            "or channels of one layer, so there is no posterior to adopt; train one with fit"
        )
    if unmatched:
        notify(f"This dropout does not drop the rows of one weight, and is left off: {unmatched}.")
    with torch.no_grad():
        width = model.eval().outputs(model.initial_weights(), x).shape[-1]
    return dict.fromkeys(model.sites, 0.0) | found.rates, width


def as_classes(data: Dataset, width: int) -> Dataset:
    real = data.targets
    kind: Kind = "binary" if width == real.columns else "class"
    classes = np.arange(2 if kind == "binary" else width)
    targets = Targets(kind, width, real.flat, real.names, classes)
    return replace(data, y=targets.encode(data.y.numpy()), targets=targets)


def _fitted_tau(posterior: Posterior, data: Dataset) -> float:
    """The precision under which the mixture of draws gives these rows the highest density."""
    from scipy.optimize import minimize_scalar

    def errors(x: Any, y: Tensor) -> Tensor:
        draws = torch.from_numpy(posterior.predict(x, NOISE_DRAWS).mean_draws())
        return (draws.reshape(NOISE_DRAWS, *y.shape) - y).square().sum(-1)

    if data.stream is None:
        rows = slice(None, None, math.ceil(len(data) / NOISE_ROWS))
        squares = errors(take(data.x, rows), data.y[rows])
    else:
        batches = math.ceil(NOISE_ROWS / len(next(data.epoch(0))[1]))
        pairs = zip(range(batches), data.epoch(0), strict=False)
        squares = torch.cat([errors(*batch) for _, batch in pairs], 1)
    columns = data.targets.columns

    def loss(log_tau: float) -> float:
        density = (-math.exp(log_tau) * squares / 2).logsumexp(0).mean()
        return -float(density) - columns * log_tau / 2

    start = math.log(columns / float(squares.mean()))
    return math.exp(minimize_scalar(loss, bounds=(start - 1, start + 15), method="bounded").x)
