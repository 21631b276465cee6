"""The untrained model and guide that complete settings describe."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.limits import MAX_COLUMNS, MAX_NUMBERS, check_limit
from pyro_mcd._utils.notices import notify
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.scaling import scaling_of
from pyro_mcd.data.targets import Targets
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.dropout import AutoDropout
from pyro_mcd.guides.external import ExternalGuide
from pyro_mcd.guides.family import is_family
from pyro_mcd.guides.fitted import FittedGuide
from pyro_mcd.guides.named import guide_class
from pyro_mcd.inference.replica import Replica
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.models.base import Found, Model
from pyro_mcd.models.batch import take
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.hand_written.checks import explained
from pyro_mcd.models.layers import evaluating, reinitialised
from pyro_mcd.models.layout import is_observed
from pyro_mcd.models.mlp import MLP
from pyro_mcd.models.network import Lengthscale, RandomNetwork
from pyro_mcd.models.probe import Probe
from pyro_mcd.models.roles import NO_RULE, assign_roles, last_layer, sites_of
from pyro_mcd.settings.settings import Settings

_MISTAKEN_GUIDE = (
    "guide(model) failed. A function of a site needs guide=lambda model: AutoFamily(model, it), "
    "and a method in compare needs {'fit': it}. The error was"
)


def build_replica(
    settings: Settings,
    problem: Problem,
    seed: int,
    *,
    indices: Tensor | None = None,
    reset: bool = False,
    guide: str | None = None,
) -> Replica:
    """An untrained fit. With `reset`, the user's network gets new starting weights.

    `guide` names one that has no rates, to take the place of that in `settings`.
    """
    size, temperature = problem.total_weight(indices), settings.temperature or 1.0
    found = Found(problem.data.targets.layout, problem.data.has_gaps)
    with seeded(seed, problem.like.device):
        model: Model
        if problem.hand_written is None:
            model = _bnn(
                settings, problem, reset, temperature=temperature, data_size=size, found=found
            )
        else:
            model = copy.deepcopy(problem.hand_written)
            model.take_rows(size, found)
            model.temperature = temperature
        made = guide_class(guide)(model) if guide else build_guide(settings, model, problem.probe)
        return replica_of(model, made, problem, seed, indices, settings.loss)


def replica_of(
    model: Model, guide: FittedGuide, problem: Problem, seed: int, indices: Tensor | None, loss: Any
) -> Replica:
    rows = problem.size if indices is None else len(indices)
    return Replica(
        model,
        guide,
        problem.x,
        problem.y,
        seed,
        indices,
        problem.epochs,
        rows,
        problem.weights,
        loss,
        problem.probe.multiplications if problem.probe and not model.is_built_in else None,
    )


def _bnn(settings: Settings, problem: Problem, reset: bool, **known: Any) -> BNN:
    assert settings.likelihood is not None
    x, y, device = problem.x, problem.y, problem.like.device
    likelihood = copy.deepcopy(as_likelihood(settings.likelihood))
    likelihood.adapt(_observed_table(y, problem.data.targets), problem.y_scaling.unit)
    if problem.in_own_units:  # The noise would take too long to get from a scale of 1 to theirs.
        likelihood.scale_noise(scaling_of("y", problem.data.target_moments).unit.float())
    width = likelihood.width(problem.columns)
    net = _network(settings, x, width, reset)
    layers = settings.layers or "all"
    if layers == "last" and problem.probe is not None:
        layers = last_layer(net, problem.probe.widths, by_type=problem.layers_by_type)
    roles = assign_roles(net, layers, by_type=problem.layers_by_type)
    known |= {"prior": settings.prior, "layers": roles, "ignore_index": None}
    model = BNN(net, _lengthscales(settings, sites_of(roles)), likelihood, **known).to(device)
    if problem.probe is not None:
        problem.probe.check_suits(likelihood, width, model.is_dense)
        # What a network builds on its first call would otherwise look like a state that it keeps.
        with torch.no_grad(), evaluating(model):
            model.outputs(model.initial_weights(), take(x, slice(2)))
    _check_likelihood(model, width)
    return model


def _check_likelihood(model: BNN, width: int) -> None:
    with pyro.get_param_store().scope() as store, pyro.validation_enabled(False):
        model.likelihood(model.initial_weights()[0].new_zeros(1, width))
    if store["params"]:
        raise ValueError(
            f"the likelihood calls pyro.param for {list(store['params'])}, which fit cannot "
            "train: make each an nn.Parameter of the likelihood"
        )


def _observed_table(y: Tensor, targets: Targets) -> Tensor:
    """Each column's observed elements, of which the shorter columns repeat theirs."""
    if targets.kind == "class":
        return y[is_observed(y)]
    table = y.reshape(-1, targets.columns)
    columns = [column[is_observed(column)] for column in table.T]
    if not min(map(len, columns)):
        raise ValueError("a column of y is missing in all these training rows")
    places = torch.arange(max(map(len, columns)), device=y.device)
    return torch.stack([column[places % len(column)] for column in columns], 1)


def _lengthscales(settings: Settings, sites: Mapping[str, Any]) -> Lengthscale | None:
    if settings.lengthscale is None:
        return None
    gain = f"net.{int(bool(settings.bins))}.gain"
    if gain not in sites or settings.gate is None or isinstance(settings.lengthscale, str):
        return settings.lengthscale
    if isinstance(settings.lengthscale, Mapping):
        return {gain: settings.gate, **settings.lengthscale}
    return dict.fromkeys(sites, settings.lengthscale) | {gain: settings.gate}


def _network(settings: Settings, x: Any, width: int, reset: bool) -> nn.Module:
    if settings.net is None:
        if x.dim() != 2:
            raise ValueError(f"x has shape {tuple(x.shape)}: flatten its rows, or pass net=")
        widths = [x.shape[1], *(settings.hidden or ()), width]
        gate, bins = settings.gate is not None, settings.bins or 0
        if bins:
            check_limit("binned inputs", widths[0] * bins, MAX_COLUMNS, "use fewer bins")
        weights = sum(a * b for a, b in pairwise([widths[0] * (1 + bins), *widths[1:]]))
        check_limit("the network's weights", weights, MAX_NUMBERS, "make hidden narrower")
        mlp: Any = MLP(widths, settings.activation or "relu", gate, bins, x.dtype).to(x.dtype)
        if bins:
            mlp[0].place(x)
        return mlp
    if not reset:
        return settings.net
    net, kept = reinitialised(settings.net)
    if kept:
        notify("Layers that look trained start from their own weights in every member.")
    return net


def has_families(guide: Any) -> bool:
    """Whether it is known to make an `AutoFamily`, whose fits can train as replicas."""
    cls = guide_class(guide)
    return is_family(cls) or (isinstance(cls, type) and issubclass(cls, AutoFamily))


def build_guide(settings: Settings, model: Any, probe: Probe | None = None) -> FittedGuide:
    make = guide_class(settings.guide)
    first = (next(iter(probe.widths), ""), probe.starts_with_convolution) if probe else None
    rates = (
        {"drop_rate": site_rates(settings.drop_rate, model, first)}
        if settings.traits.has_drop_rate
        else {}
    )
    with explained(_MISTAKEN_GUIDE) if not has_families(make) else nullcontext():
        guide = AutoFamily(model, make, **rates) if is_family(make) else make(model, **rates)
    if not callable(guide):
        raise TypeError(f"guide(model) must return a Pyro guide, got {guide!r}")
    if rates and settings.net is not None and isinstance(guide, AutoDropout):
        guide.rescale()  # It may be trained, and should not start by shrinking.
    return guide if isinstance(guide, AutoFamily) and guide.is_set_up else ExternalGuide(guide)


def site_rates(rates: Any, model: Any, first: tuple[str, bool] | None = None) -> Any:
    """`first` is the matrix that a network uses first, and whether it convolves, if it has run."""
    if isinstance(rates, Mapping):
        return rates or 0.0
    usual = rates if isinstance(rates, tuple) else (rates, rates)
    if not isinstance(model, RandomNetwork):
        if not model.matrices:
            return rates or 0.0
        return {site.name: usual[not site.reads_inputs] for site in model.matrices}
    known = ((n, p.dim()) for n, p in model.net.named_parameters() if model.roles[n].why != NO_RULE)
    name, convolves = first or next(((n, axes > 2) for n, axes in known if axes > 1), ("", False))
    if convolves and not isinstance(rates, tuple):
        usual = 0.0, rates  # A row of such a layer is a colour channel, or all of a grey image.
    return {site: usual[site != f"net.{name}"] for site, rows in model.sites.items() if rows.dims}
