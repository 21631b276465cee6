"""ArviZ data from any Pyro model and trained guide."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import infer_discrete
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyro_mcd._utils import arviz_versions
from pyro_mcd._utils.checks import check_count
from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.limits import check_numbers
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Tensors
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.data.arrays import Array
from pyro_mcd.guides.sites import Message, is_computed
from pyro_mcd.io.arviz_data import as_dataset, marking_scored
from pyro_mcd.io.enumerated import summed_out
from pyro_mcd.models.base import Model
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.hand_written.parameters import trained_guide
from pyro_mcd.models.hand_written.plates import axis_names, whole_plates
from pyro_mcd.models.hand_written.terms import Term, is_data, is_evidence
from pyro_mcd.models.layers import evaluating

Sites = dict[str, Message]
Variable = tuple[list[str], Tensor]


@in_turn()
def from_svi(
    model: Callable[..., Any],
    guide: Callable[..., Any],
    *args: Any,
    draws: int = 500,
    seed: int = 0,
    **kwargs: Any,
) -> Any:
    """Make ArviZ data from any Pyro model and a guide that has been trained for it.

    Plates become named dimensions, and a plate that subsamples is taken whole. The predictive
    draws are always new, even though the targets are among the model's arguments.

    Args:
        model, guide: the two as they were given to `SVI`. Neither is changed.
        args, kwargs: the model's arguments, including its observations.
        draws: how many draws to take from the guide. As many are taken from the prior.
        seed: the seed of the draws. Global random states are left as they were.

    Returns:
        An `InferenceData` under ArviZ 0.23, or a `DataTree` under ArviZ 1.x. The groups `posterior`
        and `prior` hold the latent and deterministic sites. The groups `posterior_predictive`,
        `prior_predictive`, `log_likelihood` and `observed_data` hold the observed sites. Whatever
        is drawn has the dimensions chain and draw, followed by the site's own. A log-likelihood has
        the site's mask and scale, and also any `pyro.factor` in the same plate. Enumerated sites
        are drawn for `posterior`, and summed out of the log-likelihood.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pyro, torch
        >>> from pyro.distributions import Normal
        >>> def model(y):
        ...     mean = pyro.sample("mean", Normal(0.0, 1.0))
        ...     with pyro.plate("patient", len(y)):
        ...         pyro.sample("y", Normal(mean, 1.0), obs=y)
        >>> y, guide = torch.randn(20), mcd.AutoMeanField(model)
        >>> svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
        >>> losses = [svi.step(y) for _ in range(10)]
        >>> dict(mcd.from_svi(model, guide, y, draws=50).log_likelihood["y"].sizes)
        {'chain': 1, 'draw': 50, 'patient': 20}
    """
    draws, seed = check_count("draws", draws), check_count("seed", seed, minimum=0)
    run = partial(model, *args, **kwargs)
    groups: dict[str, dict[str, list[Variable]]] = defaultdict(lambda: defaultdict(list))
    with seeded(seed), _unseen(model), trained_guide(guide, args, kwargs) as draw:
        first = draw()
        sites = _sites(run, first, [])
        observed = [name for name, site in sites.items() if is_data(site)]
        # Called without its observations, a model draws the sites that the guide leaves out.
        unguided = [n for n, site in sites.items() if _is_latent(site) and n not in first]
        if observed and (missing := [n for n in unguided if not _is_enumerated(sites[n])]):
            raise ValueError(f"the guide does not sample the model's sites {missing}")
        outcomes = observed or unguided
        check_numbers("the draws", draws, sum(site["value"].numel() for site in sites.values()))

        def keep(group: str, sites: Sites, fresh: Sites) -> None:
            for name, site in sites.items():
                if name in outcomes:
                    groups[f"{group}_predictive"][name].append(_value(fresh[name]))
                elif not site["is_observed"] or is_computed(site):
                    groups[group][name].append(_value(site))

        for _ in range(draws):
            sites, marginals = _posterior_sites(run, draw())
            latents = {n: s["value"] for n, s in sites.items() if _is_latent(s)}
            keep("posterior", sites, _sites(run, latents, forgets=observed) if observed else sites)
            for name, terms in _log_likelihoods(sites, observed, marginals).items():
                groups["log_likelihood"][name].append(terms)
        try:
            for _ in range(draws):
                keep("prior", prior := _sites(run, {}, forgets=observed), prior)
        except (NotImplementedError, RuntimeError) as error:
            notify(f"The prior is left out, since nothing could be drawn from it: {error!r}")
            groups.pop("prior", None)
            groups.pop("prior_predictive", None)
    datasets = {
        group: as_dataset(_stacked(variables, draws), {}) for group, variables in groups.items()
    }
    if observed:
        dims, scored = _scored_rows(sites, observed)
        datasets["log_likelihood"] = marking_scored(datasets["log_likelihood"], dims, scored)
        values = {name: _value(sites[name]) for name in observed}
        data = as_dataset({name: (dims, v.cpu().numpy()) for name, (dims, v) in values.items()}, {})
        datasets["observed_data"] = data.assign_attrs(target=", ".join(observed))
    return arviz_versions.build(datasets)


@contextmanager
def _unseen(model: Any) -> Iterator[None]:
    mode = evaluating(model) if isinstance(model, nn.Module) else nullcontext()
    # Our own models count a batch N / B times, which is no part of a row's likelihood.
    sizes = [model.data_size] if isinstance(model, Model) and model.data_size is not None else []
    whole = Bindings(model, sizes).bound_to([None]) if sizes else nullcontext()
    # Gradients stay on for a model that differentiates with respect to its inputs.
    with poutine.block(), pyro.validation_enabled(False), whole_plates(), mode, whole:
        yield


class _Replay(poutine.messenger.Messenger):
    def __init__(self, values: dict[str, Tensor], forgets: list[str]) -> None:
        super().__init__()
        self.values, self.forgets = values, forgets

    def _pyro_sample(self, message: Message) -> None:
        name = message["name"]
        if name in self.forgets:
            # The observations may have axes over which their distribution only broadcasts.
            shape = torch.broadcast_shapes(message["value"].shape, message["fn"].shape())
            fn = message["fn"] = message["fn"].expand(shape[: len(shape) - message["fn"].event_dim])
            message["value"] = fn.sample()
        elif name in self.values and not message["is_observed"]:
            message.update(value=self.values[name], done=True, infer={})


def _sites(run: Callable[[], Any], values: dict[str, Tensor], forgets: list[str]) -> Sites:
    nodes = poutine.trace(_Replay(values, forgets)(run)).get_trace().nodes
    return {n: s for n, s in nodes.items() if s["type"] == "sample" and not site_is_subsample(s)}


def _posterior_sites(run: Callable[[], Any], values: Tensors) -> tuple[Sites, Tensors]:
    """Enumerated sites are drawn given the rest and the data, and summed out of the terms."""
    sites = _sites(run, values, [])
    if not any(_is_latent(s) and _is_enumerated(s) for s in sites.values()):
        return sites, {}
    depth = max((-f.dim for s in sites.values() for f in s["cond_indep_stack"] if f.dim), default=0)
    replayed = _Replay(values, [])(run)
    inferred = infer_discrete(replayed, first_available_dim=-1 - depth)
    drawn = {n: s["value"] for n, s in _sites(inferred, {}, []).items() if _is_enumerated(sites[n])}
    return _sites(run, values | drawn, []), summed_out(replayed, depth)


def _is_latent(site: Message) -> bool:
    return not site["is_observed"]


def _is_enumerated(site: Message) -> bool:
    return site["infer"].get("enumerate") == "parallel"


def _value(site: Message) -> Variable:
    fn, value = site["fn"], site["value"].detach()
    if not is_computed(site):
        value = value.expand(torch.broadcast_shapes(value.shape, fn.shape()))
        # ArviZ tells discrete from continuous data by type. Soft labels and NaN stay as they are.
        value = (
            value.long() if fn.support.is_discrete and (value.double() % 1 == 0).all() else value
        )
    return axis_names(site, value.shape, fn.event_dim), value


def _pointwise(site: Message, values: Tensor) -> Variable:
    """One value for each place in the site's plates or, outside any plate, for each element."""
    if any(frame.vectorized for frame in site["cond_indep_stack"]):
        term = Term.of(site)
        events = site["fn"].event_dim - term.distribution.event_dim
        values = values.sum(tuple(range(-events, 0))) if events else values
    return _value(site)[0][: values.dim()], values.detach()


def _log_likelihoods(sites: Sites, observed: list[str], marginals: Tensors) -> dict[str, Variable]:
    """A factor joins the first observed site in its plates. Outside those, it is the prior's."""
    terms = {
        name: _pointwise(site, Term.of(site).log_probs())
        for name, site in sites.items()
        if is_evidence(site)
    }
    for name, marginal in marginals.items():
        dims, given = terms[name]
        # The elements of one event, outside any plate, can only be told apart given the draw.
        if marginal.numel() == given.numel():
            terms[name] = dims, marginal.reshape(given.shape)
        elif not marginal.any():
            terms[name] = dims, torch.zeros_like(given)
    found = {name: terms[name] for name in observed}
    for factor in (name for name in terms if name not in found):
        if (owner := _owner(sites, factor, observed)) is not None:
            found[owner] = found[owner][0], found[owner][1] + terms[factor][1]
    return found


def _owner(sites: Sites, name: str, observed: list[str]) -> str | None:
    def plates(site: Message) -> set[str]:
        return {frame.name for frame in site["cond_indep_stack"] if frame.vectorized}

    own = plates(sites[name])
    return next((other for other in observed if own and plates(sites[other]) == own), None)


def _scored_rows(sites: Sites, observed: list[str]) -> tuple[list[str], Array]:
    """Where any term is unmasked, in the plates of the site that is called "y", or of the first."""
    main = next((name for name in observed if name in ("y", "y_observed")), observed[0])
    dims, scored = _pointwise(sites[main], Term.of(sites[main]).counts())
    for name, site in sites.items():
        if is_evidence(site) and _owner(sites, name, [main]):
            scored = scored + _pointwise(site, Term.of(site).counts())[1]
    return dims, (scored > 0).cpu().numpy()


def _stacked(variables: dict[str, list[Variable]], draws: int) -> dict[str, Any]:
    stacked = {}
    for name, each in variables.items():
        if len(each) != draws or len({values.shape for _, values in each}) > 1:
            raise ValueError(f"the site {name!r} does not have one shape in every run of the model")
        values = torch.stack([values for _, values in each])[None].cpu().numpy()
        stacked[name] = ["chain", "draw", *each[0][0]], values
    return stacked
