"""The untrained model and guide that complete settings describe."""

import copy
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.limits import MAX_COLUMNS, MAX_NUMBERS, check_limit
from pyro_mcd._utils.notices import notify
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.scaling import Scaling
from pyro_mcd.data.targets import Targets
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.dropout import AutoDropout
from pyro_mcd.guides.external import ExternalGuide
from pyro_mcd.guides.family import is_family
from pyro_mcd.guides.fitted import FittedGuide
from pyro_mcd.guides.named import guide_class
from pyro_mcd.inference.replica import Replica
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import take
from pyro_mcd.models.bnn import BNN, Lengthscale
from pyro_mcd.models.layers import evaluating, reinitialised
from pyro_mcd.models.layout import is_observed
from pyro_mcd.models.mlp import MLP
from pyro_mcd.models.roles import last_layer
from pyro_mcd.settings.settings import Settings


def build_replica(
    settings: Settings,
    problem: Problem,
    seed: int,
    *,
    indices: Tensor | None = None,
    reset: bool = False,
) -> Replica:
    """An untrained fit. With `reset`, the user's network gets new starting weights."""
    device = problem.like.device
    size = problem.total_weight(indices)
    with seeded(seed, device):
        model: Model
        if problem.hand_written is None:
            model = _bnn(settings, problem, reset)
        else:
            model = copy.deepcopy(problem.hand_written)
        model.data_size, model.masks_missing = problem.like.new_tensor(size), problem.data.has_gaps
        model.temperature = settings.temperature or 1.0
        guide = _guide(settings, model, problem)
        return replica_of(model, guide, problem, seed, indices, settings.loss)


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
    )


def _bnn(settings: Settings, problem: Problem, reset: bool) -> BNN:
    assert settings.likelihood is not None
    x, y, device = problem.x, problem.y, problem.like.device
    likelihood = copy.deepcopy(as_likelihood(settings.likelihood))
    likelihood.adapt(_observed_table(y, problem.data.targets), problem.y_scaling.unit)
    if problem.in_own_units:  # The noise would take too long to get from a scale of 1 to theirs.
        likelihood.scale_noise(Scaling.of("y", problem.data.target_moments).unit.float())
    width = likelihood.width(problem.columns)
    net = _network(settings, x, width, reset)
    layers = settings.layers or "all"
    if layers == "last" and problem.probe is not None:
        layers = last_layer(net, problem.probe.widths)
    model = BNN(net, 1.0, likelihood, layers=layers, ignore_index=None).to(device)
    model.layout = problem.data.targets.layout
    model.set_prior(_lengthscales(settings, model), settings.prior)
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


def _lengthscales(settings: Settings, model: BNN) -> Lengthscale | None:
    if settings.lengthscale is None:
        return None
    gain = f"net.{int(bool(settings.bins))}.gain"
    if gain not in model.sites or settings.gate is None or isinstance(settings.lengthscale, str):
        return settings.lengthscale
    if isinstance(settings.lengthscale, Mapping):
        return {gain: settings.gate, **settings.lengthscale}
    return dict.fromkeys(model.sites, settings.lengthscale) | {gain: settings.gate}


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


def _guide(settings: Settings, model: Model, problem: Problem) -> FittedGuide:
    make = guide_class(settings.guide)
    rates = {"drop_rate": _rates(settings, model, problem)} if settings.traits.has_drop_rate else {}
    guide = AutoFamily(model, make, **rates) if is_family(make) else make(model, **rates)
    if not callable(guide):
        raise TypeError(f"guide(model) must return a Pyro guide, got {guide!r}")
    if rates and settings.net is not None and isinstance(guide, AutoDropout):
        guide.rescale()  # It may be trained, and should not start by shrinking.
    return guide if isinstance(guide, AutoFamily) and guide.is_set_up else ExternalGuide(guide)


def _rates(settings: Settings, model: Any, problem: Problem) -> Any:
    rates: Any = settings.drop_rate
    probe = problem.probe
    if isinstance(rates, Mapping) or (problem.hand_written and not model.matrices):
        return rates or 0.0
    if not isinstance(rates, tuple):
        # A row of such a layer is a whole colour channel, or all of a grey image.
        rates = (0.0 if probe and probe.starts_with_convolution else rates, rates)
    if problem.hand_written is not None:
        return {site.name: rates[not site.reads_inputs] for site in model.matrices}
    matrices = (name for name, p in model.net.named_parameters() if p.dim() > 1)
    first = f"net.{next(iter(probe.widths) if probe else matrices, '')}"
    return {site: rates[site != first] for site, rows in model.sites.items() if rows.dims}
