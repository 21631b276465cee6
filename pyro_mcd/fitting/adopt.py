"""`adopt`: the posterior that ordinary dropout training has already found."""

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from pyro_mcd._utils.checks import check_choice, check_count, check_positive
from pyro_mcd._utils.devices import resolve_device
from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.reader import Reader
from pyro_mcd.data.reading import read_rows
from pyro_mcd.data.scaling import Scaling
from pyro_mcd.data.units import Units
from pyro_mcd.family.weight_decay import Loss, WeightDecay
from pyro_mcd.guides.dropout import AutoDropout
from pyro_mcd.likelihoods.base import Kind, Likelihood, as_likelihood
from pyro_mcd.likelihoods.gaussian import Gaussian
from pyro_mcd.methods.svi.method import SVIFit
from pyro_mcd.models.batch import count_examples, floats_as, take
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.layers import copied
from pyro_mcd.models.layout import is_observed
from pyro_mcd.models.own_dropout import find_own_dropout
from pyro_mcd.models.roles import Layers, Role, assign_roles
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.member import Member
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
    weight_decay: float | None = None,
    loss: Loss = "mse",
    curvature: bool | str = False,
    layers: Layers | None = None,
    tau: float | None = None,
    lengthscale: float | None = None,
    data_size: int | None = None,
    keep_dropout: bool | None = None,
    class_axis: int | None = None,
    ignore_index: int | None = None,
    device: str | torch.device = "auto",
) -> Posterior:
    r"""Read a network that is already trained as a posterior.

    Nothing is trained. With `curvature`, any network gets error bars around its own outputs.
    Without it, the network must have been trained with dropout and weight decay.

    Each dropout call becomes the rate of the weight whose rows it drops. A
    call that drops anything else is left off, with a `Notice`, unless `keep_dropout` is set.

    The weight decay fixes the ratio of the prior's l² to the noise precision τ. With the default
    loss, for a layer whose inputs are dropped at the rate p, and for N rows of D outputs,

    .. math::

        \text{weight decay} = \frac{2 \, l^2}{(1 - p) \, N D \tau}

    `WeightDecay` has the other conventions.

    Args:
        net: the trained network. It is copied.
        x, y: rows in the form that the network took in training, or a `DataLoader` of them.
            Classes are the indices of the network's outputs, or are one-hot.
        weight_decay: that of the optimiser, which is SGD or Adam. AdamW's is not an L2 penalty.
            With `curvature` you may leave it out.
        loss: the training loss, which is "mse", "squared-error", "half-squared-error" or
            "cross-entropy". The last is binary if the network has one output per target column.
        curvature: whether to add the curvature of these rows, which should then be the training
            rows, as `Posterior.with_curvature` does. It may instead name a structure.
        layers: which layers the curvature covers, such as "last". By default it covers all those
            that are not frozen.
        tau: τ, the precision of the noise in a regression. The prior then follows from the decay.
        lengthscale: the prior's l on the first dropped layer, from which τ then follows. If you
            give neither this nor `tau`, τ is fitted to `x` and `y`, which should then be held out.
        data_size: N, the number of training rows, if `x` is not those rows.
        keep_dropout: whether the other dropout calls stay on, as they would if you ran dropout by
            hand. By default they do if the targets are images or sequences, because such networks
            have little other dropout.
        class_axis, ignore_index: as for `fit`.
        device: where to put the posterior. "auto" takes CUDA if there is a GPU.

    Returns:
        A `Posterior` that predicts as the network does with any dropout on. Curvature leaves the
        mean of its outputs, or of its logits, as it was.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> from torch import nn
        >>> x = torch.randn(100, 2)
        >>> y = x[:, :1] + 0.5 * torch.randn(100, 1)
        >>> net = nn.Sequential(nn.Linear(2, 20), nn.ReLU(), nn.Dropout(0.2), nn.Linear(20, 1))
        >>> adam = torch.optim.Adam(net.parameters(), lr=0.01, weight_decay=0.001)
        >>> for _ in range(100):
        ...     adam.zero_grad()
        ...     nn.functional.mse_loss(net(x), y).backward()
        ...     adam.step()
        >>> posterior = mcd.adopt(net, x, y, weight_decay=0.001, tau=4.0)
        >>> round(posterior.settings.drop_rate["net.3.weight"], 3)
        0.2
        >>> round(posterior.settings.lengthscale["net.3.weight"], 3)
        0.4
    """
    check_choice("loss", loss, _KIND_OF_LOSS)
    if not curvature and (weight_decay is None or layers is not None):
        raise TypeError("without curvature=True, adopt needs weight_decay and takes no layers")
    if weight_decay is None and lengthscale is not None:
        raise ValueError("τ follows from lengthscale only with a weight_decay")
    if weight_decay not in (0, None):
        check_positive("weight_decay", weight_decay)
    kind = _KIND_OF_LOSS[loss]
    if (tau is not None) + (lengthscale is not None) > (kind == "real"):
        raise ValueError("give tau or lengthscale, not both, and only for a regression")
    options = Settings(net=net, class_axis=class_axis, ignore_index=ignore_index).target_options
    data = read_rows(x, y, Reader(options._replace(kind=kind), net, trained=True))
    units = Units(None, Scaling.unchanged())
    problem = Problem.for_network(data, net, units, resolve_device(device))
    assert problem.probe is not None
    layout, width = data.targets.layout, problem.probe.outputs.shape[-1]
    roles = assign_roles(_unfrozen(net))
    keeps = layout is not None if keep_dropout is None else keep_dropout
    rates, replaced = _rates(net, roles, problem, keeps, is_needed=not curvature)
    likelihood: Likelihood = Gaussian(1.0)
    if kind == "real" and layout is None and width > 1 == data.targets.columns:
        raise ValueError(
            f"the network has {width} outputs, but y has one column; "
            "for a classifier, pass loss='cross-entropy'"
        )
    if kind != "real":
        likelihood = as_likelihood("categorical" if data.targets.kind == "class" else "bernoulli")
    problem.probe.check_suits(likelihood, data.targets.columns, layout is not None)
    size = len(data) if data_size is None else check_count("data_size", data_size)
    # A dense loss is a mean over elements, where the likelihood is their sum.
    elements = 1.0 if layout is None else float(is_observed(data.y).sum() / len(data.y))
    rows, outputs = round(size * elements), width if layout is None else 1
    decays = {
        site: WeightDecay(rows=rows, drop_rate=rate, loss=loss, outputs=outputs)
        for site, rate in rates.items()
    }

    def posterior(likelihood: Likelihood, lengthscales: Any) -> Posterior:
        model = BNN(net, lengthscales, likelihood, data_size=size, layers=roles)
        model.to(problem.like.device).eval().reports_dropout = False
        model.layout, model.replaced_dropout = layout, replaced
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
                members=[Member(model, guide)],
                given=frozenset(["lengthscale"] if lengthscale else []),
            )
        )

    if lengthscale is not None and weight_decay is not None:
        tau = max(decays.values(), key=lambda d: d.drop_rate > 0).tau(weight_decay, lengthscale)
    elif kind == "real" and tau is None:
        with collected_notices():
            tau = _fitted_tau(posterior(likelihood, 1.0), data)
        notify(
            f"τ was fitted to these rows, as {tau:.4g}. If the network was trained on them, that "
            "overstates it: pass held-out rows with data_size=, or tau."
        )
    if kind == "real":
        likelihood = Gaussian(tau)
    if not (weight_decay or curvature):
        notify("No weight decay implies no prior. A length-scale of 1 stands in for it.")
    scales = weight_decay and {s: d.lengthscale(weight_decay, tau or 1) for s, d in decays.items()}
    adopted = posterior(likelihood, scales or 1.0)
    if not curvature:
        return adopted
    return adopted.with_curvature(x, y, curvature=curvature, layers=layers)


def _unfrozen(net: nn.Module) -> nn.Module:
    """A network is often frozen once it is trained, which says nothing of its training."""
    frozen = not any(parameter.requires_grad for parameter in net.parameters())
    return copied(net).requires_grad_() if frozen else net


def _rates(
    net: nn.Module, roles: Mapping[str, Role], problem: Problem, keeps: bool, is_needed: bool
) -> tuple[dict[str, float], tuple[int, ...] | None]:
    """The rate of every site and, if other dropout stays on, the calls that they replace."""
    model = BNN(net, layers=roles).to(problem.like.device).double()
    model.reports_dropout = False
    x = floats_as(
        problem.network_x(
            take(problem.data.x, slice(2 if problem.data.targets.layout else PROBED_ROWS))
        ),
        torch.float64,
    )
    found = find_own_dropout(model, x)
    unmatched = ", ".join(dict.fromkeys(found.unmatched))
    rates = dict.fromkeys(model.sites, 0.0) | found.rates
    if keeps and unmatched:
        return rates, found.matched
    if is_needed and not found.rates:
        raise ValueError(
            f"none of the network's dropout ({unmatched or 'it has none'}) drops whole input units "
            "or channels of one layer, so there is no posterior to adopt; pass curvature=True, "
            "or train one with fit" + ", or pass keep_dropout=True" * bool(unmatched)
        )
    if unmatched:
        notify(f"This dropout does not drop the rows of one weight, and is left off: {unmatched}.")
    return rates, None


def _fitted_tau(posterior: Posterior, data: Dataset) -> float:
    """The precision under which the mixture of draws gives these rows the highest density."""
    from scipy.optimize import minimize_scalar

    alone = data.targets.layout is not None or data.has_gaps

    def errors(x: Any, y: Tensor) -> Tensor:
        draws = torch.from_numpy(posterior.predict(x, NOISE_DRAWS).mean_draws())
        # Elements are taken alone if a few draws could not cover them jointly, or some are missing.
        squares, known = (draws.reshape(NOISE_DRAWS, *y.shape) - y).square(), is_observed(y)
        return squares[:, known] if alone else squares.sum(-1)

    wanted = math.ceil(NOISE_ROWS * 25 / data.y[0].numel()) if data.targets.layout else NOISE_ROWS
    if data.epochs is None:
        rows = slice(None, None, math.ceil(len(data) / wanted))
        squares = errors(take(data.x, rows), data.y[rows])
    else:
        batches = islice(data.batches(0), math.ceil(wanted / count_examples(data.x)))
        squares = torch.cat([errors(batch.x, batch.y) for batch in batches], 1)
    columns = 1 if alone else data.targets.columns

    def loss(log_tau: float) -> float:
        density = (-math.exp(log_tau) * squares / 2).logsumexp(0).mean()
        return -float(density) - columns * log_tau / 2

    start = math.log(columns / float(squares.mean()))
    return math.exp(minimize_scalar(loss, bounds=(start - 1, start + 15), method="bounded").x)
