"""`adopt`: the posterior that ordinary training has already found."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from pyro_mcd._utils.checks import check_choice, check_positive
from pyro_mcd._utils.devices import resolve_device
from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd._utils.plain import named_tensors
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.data.problem import Problem
from pyro_mcd.family.weight_decay import Loss, WeightDecay
from pyro_mcd.fitting.trained import TrainedRows
from pyro_mcd.guides.dropout import AutoDropout
from pyro_mcd.guides.point import AutoPoint
from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.likelihoods.gaussian import Gaussian
from pyro_mcd.models.batch import take
from pyro_mcd.models.layers import copied, first_difference
from pyro_mcd.models.layout import is_observed
from pyro_mcd.models.own_dropout import find_own_dropout
from pyro_mcd.models.roles import Layers, Role, Selector, assign_roles, last_layer, sites_of
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings

# The network was trained with no noise on its kept weights, so σ must not show in float32.
ADOPTED_SCALE = 1e-9
PROBED_ROWS = 8
_LIKELIHOOD_OF_LOSS = {
    "mse": "gaussian",
    "squared-error": "gaussian",
    "half-squared-error": "gaussian",
    "cross-entropy": "categorical",
}


@in_turn()
@torch.inference_mode(False)
def adopt(
    net: nn.Module | Iterable[nn.Module],
    x: Any,
    y: Any = None,
    *,
    weight_decay: float | None = None,
    loss: Loss | None = None,
    likelihood: str | Likelihood | None = None,
    curvature: bool | str = False,
    layers: Layers | None = None,
    tau: float | Sequence[float] | None = None,
    lengthscale: float | None = None,
    data_size: int | None = None,
    keep_dropout: bool | None = None,
    class_axis: int | None = None,
    ignore_index: int | None = None,
    device: str | torch.device = "auto",
) -> Posterior:
    r"""Read a network that is already trained, or a list of them, as a posterior.

    Nothing is trained. Each network of a list is one draw, with its own buffers and with its
    dropout off. They may be a deep ensemble, or the samples of SWAG, IVON or SGLD.

    One network gets error bars around its own outputs with `curvature`. Without that, it must have
    been trained with dropout and weight decay. Each dropout call becomes the rate of the weight
    whose rows it drops. Any other is left off, with a `Notice`, unless `keep_dropout` is set.

    The weight decay fixes the ratio of the prior's l² to the noise precision τ. With the default
    loss, for a layer whose inputs are dropped at the rate p, and for N rows of D outputs,

    .. math::

        \text{weight decay} = \frac{2 \, l^2}{(1 - p) \, N D \tau}

    `WeightDecay` has the other conventions.

    Args:
        net: the trained network, or a list of two or more of the same shapes. They are copied,
            but for their frozen parameters, which are shared.
        x, y: rows in the form that the network took in training, or a `DataLoader` of them.
            Classes are the indices of the network's outputs, or one-hot, or text in sorted order.
        weight_decay: that of the optimiser, which is SGD or Adam. AdamW's is not an L2 penalty.
            With `curvature`, or with a list, you may leave it out.
        loss: the training loss, which is "mse", "squared-error", "half-squared-error" or
            "cross-entropy". The last is binary if the network has one output per target column.
            For one network it is "mse" by default.
        likelihood: in place of `loss`, as for `Bayesian.posterior`, whose default a list has.
            "heteroscedastic" takes a network that gives its means and then its noise. The rows show
            whether that is a standard deviation or a variance, and before an exponential or not.
        curvature: whether to add the curvature of these rows, which should then be the training
            rows, as `Posterior.with_curvature` does. It may instead name a structure.
        layers: which layers the curvature covers, such as "last". By default it covers all those
            that are not frozen. A network that is all frozen needs it, unless it has an adapter.
        tau: τ, the precision of the noise in a regression, or one for each output. The prior then
            follows from the decay.
        lengthscale: the prior's l on the first dropped layer, from which τ then follows. If you
            give neither this nor `tau`, each output's τ is fitted to `x` and `y`. Held-out rows
            give a truer one.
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

        A list of networks gives a draw for each.

        >>> nets = [nn.Linear(2, 1) for _ in range(5)]
        >>> len(set(mcd.adopt(nets, x, y).predict(x).mean_draws()[:, 0, 0]))
        5
    """
    is_one = isinstance(net, nn.Module) and not isinstance(net, nn.ModuleList)
    nets: list[Any] = [net] if is_one else _alike(net)
    if not curvature and (layers is not None or (is_one and weight_decay is None)):
        raise TypeError("without curvature=True, adopt needs weight_decay and takes no layers")
    if keep_dropout and not is_one:
        raise ValueError("each network of a list is one draw, so none can keep its dropout")
    if weight_decay is None and lengthscale is not None:
        raise ValueError("τ follows from lengthscale only with a weight_decay")
    if weight_decay not in (0, None):
        check_positive("weight_decay", weight_decay)
    if loss is not None and likelihood is not None:
        raise ValueError("give loss or likelihood, not both")
    if loss is not None:
        check_choice("loss", loss, _LIKELIHOOD_OF_LOSS)
    if loss or (likelihood is None and (is_one or tau is not None or lengthscale is not None)):
        likelihood = _LIKELIHOOD_OF_LOSS[loss or "mse"]
    if (tau is not None) + (lengthscale is not None) > (likelihood == "gaussian"):
        raise ValueError("give tau or lengthscale, not both, and only for a regression")
    told: Any = {"class_axis": class_axis, "ignore_index": ignore_index, "lengthscale": lengthscale}
    settings = Settings(
        net=nets[0], likelihood=likelihood if tau is None else Gaussian(tau), **told
    )
    rows = TrainedRows(settings, x, y, data_size, resolve_device(device))
    # Of a network that is all frozen, curvature alone would not say which part is meant.
    chosen: Layers = "all" if is_one and curvature and layers is None else "*"
    rates: dict[str, float] = {}
    replaced = None
    if is_one:
        keeps = rows.data.targets.layout is not None if keep_dropout is None else keep_dropout
        rates, replaced = _rates(nets[0], chosen, rows.problem, keeps, is_needed=not curvature)
        if layers not in (None, "all"):
            chosen = _covered_or_dropped(nets[0], layers, rows.problem, rates)
    roles = assign_roles(nets[0], chosen)
    rates = dict.fromkeys(sites_of(roles), 0.0) | rates

    def members(lengthscales: Any = 1.0) -> list[Member]:
        models = [rows.model(each, lengthscales, roles, replaced) for each in nets]
        if not is_one:
            return [Member(model, AutoPoint(model)) for model in models]
        (guide := AutoDropout(models[0], rates, scale=ADOPTED_SCALE)).rescale()
        return [Member(models[0], guide)]

    decays = _decays(rows, roles, rates, loss)
    if lengthscale is not None and weight_decay is not None:
        dropped = max(decays.values(), key=lambda decay: decay.drop_rate > 0)
        rows.likelihood = Gaussian(dropped.tau(weight_decay, lengthscale))
    rows.fit_likelihood(members, are_held_out=is_one or data_size is not None)
    precision = 1.0
    if isinstance(rows.likelihood, Gaussian):
        # The loss weighted all the outputs alike, as one level of noise would.
        taus = rows.likelihood.noise_precision(rows.data.targets.columns)
        precision = float(1 / taus.reciprocal().mean())
        if is_one and rows.likelihood.learns_noise:
            notify(
                f"τ was fitted to these rows, as {', '.join(f'{t:.4g}' for t in taus[:6])}. If the "
                "network was trained on them, that overstates it: pass held-out rows with "
                "data_size=, or tau."
            )
    if is_one and not (weight_decay or curvature):
        notify("No weight decay implies no prior. A length-scale of 1 stands in for it.")
    scales = weight_decay and {s: d.lengthscale(weight_decay, precision) for s, d in decays.items()}
    adopted = members(scales or 1.0)
    described: dict[str, Any] = {"guide": "map", "ensemble": len(nets)}
    described = {"drop_rate": adopted[0].guide.drop_rates()} if is_one else described
    posterior = rows.posterior(
        adopted, likelihood=rows.likelihood, lengthscale=scales or 1.0, **described
    )
    if not curvature:
        return posterior
    return posterior.with_curvature(x, y, curvature=curvature, layers=layers)


def _alike(given: Any) -> list[nn.Module]:
    if isinstance(given, Iterator):  # It may yield one network, and then train it further.
        given = (copied(net) if isinstance(net, nn.Module) else net for net in given)
    nets = list(given) if isinstance(given, Iterable) else [given]
    if others := [type(net).__name__ for net in nets if not isinstance(net, nn.Module)]:
        raise TypeError(
            f"net must be a torch.nn.Module or a list of them, got a {others[0]}. Load a "
            "state_dict into a copy of its network."
        )
    if len(nets) < 2:
        raise ValueError(f"a list needs two networks or more to have a spread, got {len(nets)}")
    first = _forms(nets[0])
    for number, net in enumerate(nets):
        if unlike := first_difference(first, _forms(net), "network 0", f"network {number}"):
            raise ValueError(f"the networks must have the same shapes and layers, but {unlike}")
        if not all(parameter.isfinite().all() for parameter in net.parameters()):
            raise ValueError(f"network {number} has weights that are not finite: leave it out")
    if all(net is nets[0] for net in nets):
        raise ValueError("the list holds one network many times: keep snapshots by copy.deepcopy")
    return nets


def _forms(net: nn.Module) -> dict[str, str]:
    """A file is loaded onto one network, so the layers have to be alike too."""
    layers = {name: type(layer).__name__ for name, layer in net.named_modules() if name}
    return {name: f"{tuple(t.shape)} {t.dtype}" for name, t in named_tensors(net).items()} | layers


def _decays(
    rows: TrainedRows, roles: Mapping[str, Role], rates: Mapping[str, float], loss: Loss | None
) -> dict[str, WeightDecay]:
    data = rows.data
    # A dense loss is a mean over elements, where the likelihood is their sum.
    is_dense = data.targets.layout is not None
    count = round(rows.size * float(is_observed(data.y).sum() / len(data.y) if is_dense else 1))
    # Any other likelihood's loss is its mean negative log, as the cross-entropy is.
    loss = loss or ("mse" if isinstance(rows.likelihood, Gaussian) else "cross-entropy")
    outputs = 1 if is_dense else data.targets.columns
    return {
        site: WeightDecay(rows=count, drop_rate=rates.get(site, 0.0), loss=loss, outputs=outputs)
        for site in sites_of(roles)
    }


def _covered_or_dropped(
    net: nn.Module, layers: Any, problem: Problem, rates: Mapping[str, float]
) -> list[Selector]:
    """No other layer would differ between draws."""
    assert problem.probe is not None
    covered = last_layer(net, problem.probe.widths) if layers == "last" else layers
    dropped = [site.rpartition(".")[0].partition(".")[2] for site in rates]
    return [*([covered] if isinstance(covered, str | type) else covered), *dropped]


def _rates(
    net: nn.Module, layers: Layers, problem: Problem, keeps: bool, is_needed: bool
) -> tuple[dict[str, float], tuple[int, ...] | None]:
    """The dropped sites' rates and, if other dropout stays on, the calls that they replace."""
    with collected_notices():  # They would be of layers that may not be chosen in the end.
        sites = sites_of(assign_roles(net, layers))
    x = take(problem.data.x, slice(2 if problem.data.targets.layout else PROBED_ROWS))
    found = find_own_dropout(net, sites, problem.network_x(x))
    unmatched = ", ".join(dict.fromkeys(found.unmatched))
    if keeps and unmatched:
        return found.rates, found.matched
    if is_needed and not found.rates:
        raise ValueError(
            f"none of the network's dropout ({unmatched or 'it has none'}) drops whole input units "
            "or channels of one layer, so there is no posterior to adopt; pass curvature=True, "
            "or train one with fit" + ", or pass keep_dropout=True" * bool(unmatched)
        )
    if unmatched:
        notify(f"This dropout does not drop the rows of one weight, and is left off: {unmatched}.")
    return found.rates, None
