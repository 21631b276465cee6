"""A posterior's draws of each latent site, in a form that its symmetries leave alone."""

from typing import NamedTuple

import torch

from pyro_mcd._utils.limits import check_numbers
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.data.arrays import Array
from pyro_mcd.models.base import Model
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.draws import Draws

DRAWS = 2000


class SiteValues(NamedTuple):
    """`values` is of shape (draws, elements), and `chains` has the Markov chain of each draw.

    Unless the site `is_identified`, a draw's values are its magnitudes, in order of size.
    """

    shape: tuple[int, ...]
    values: Array
    chains: Array | None
    is_identified: bool


@in_turn()
@torch.no_grad()
def site_draws(posterior: Posterior) -> dict[str, SiteValues]:
    """With the curvature's δ, also where predictions take that through the Jacobian."""
    if not (members := posterior._fit.members):
        raise ValueError("this posterior has no latent sites, so give distance its predictions")
    if len({member.model.weight_count for member in members}) > 1:
        raise ValueError("this posterior mixes several networks, so give distance its predictions")
    model = members[0].model
    check_numbers("the sites' draws", DRAWS, model.weight_count)
    draws, parts = Draws(members, DRAWS, 0), []
    for share in draws.shares:
        sites = share.sites
        groups = zip(*sites.groups(), strict=True)
        own = {name: torch.cat(each) for name, each in zip(model.sites, groups, strict=True)}
        if sites.shifts is not None:
            covered = sites.member.covered()
            shifts = covered.split(sites.shifts.directions(range(sites.count)))
            for (name, use), shift in zip(covered.uses.items(), shifts, strict=True):
                own[name] = own[name] + shift.to(own[name]) if use == "added" else own[name]
        parts.append(own)
    values = {name: torch.cat([own[name] for own in parts]) for name in model.sites}
    hidden, chains = _around_hidden_units(model, values), draws.chain_of_each()
    found = {}
    for name, each in values.items():
        flat = each.reshape(DRAWS, -1).double().cpu()
        flat = flat.abs().sort().values if name in hidden else flat
        found[name] = SiteValues(tuple(each.shape[1:]), flat.numpy(), chains, name not in hidden)
    return found


def _around_hidden_units(model: Model, values: dict[str, torch.Tensor]) -> set[str]:
    """The sites of a network of several layers, whose units can swap places and signs."""
    own = set(values)
    if isinstance(model, HandWritten):
        own = {name for name, site in model.sites.items() if site.role != "latent"}
    return own if sum(values[name].dim() > 2 for name in own) > 1 else set()
