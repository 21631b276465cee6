"""A prior of the user's choice over a network's weights."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal, Transform, constraints

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.family.drawing import innermost, unwrap
from pyro_mcd.guides.sites import Site

Prior = Distribution | Callable[[Site], Distribution]

# How many of a prior's own draws show whether it curves everywhere.
TRIED_DRAWS = 200


class FlatPriorError(ValueError):
    """A prior has no curvature of its own."""


class OwnPrior(nn.Module):
    """One distribution for each site. Their tensors are constants, which follow `to`."""

    def __init__(self, prior: Prior, sites: Iterable[Site]) -> None:
        super().__init__()
        check_prior("prior", prior)
        self.given, self.by_site = prior, {site.name: _for_site(prior, site) for site in sites}

    def described(self, site: Site) -> Site:
        """With what a guide needs to know of its prior."""
        prior = unwrap(self.by_site[site.name])
        support = innermost(prior.support)
        return replace(
            site,
            has_gaussian_prior=isinstance(prior, Normal),
            support=None if support is constraints.real else support,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.by_site = {name: _mapped(prior, fn) for name, prior in self.by_site.items()}
        return self

    def precision(self, site: str, value: Tensor) -> Tensor:
        """−∂² log p for each weight, at this value. It refuses a prior that has none to give."""
        prior = self.by_site[site]
        count = max(2, min(TRIED_DRAWS, TRIED_DRAWS**2 // value.numel()))
        with seeded(0, value.device):
            points = torch.cat([value.detach()[None], prior.sample((count,))]).requires_grad_()
        with torch.enable_grad():
            total = prior.log_prob(points).sum() + 0 * points.square().sum()
            (slopes,) = torch.autograd.grad(total, points, create_graph=True)
            (bends,) = torch.autograd.grad(slopes.sum(), points)
        if unwrap(prior).event_shape or not (bends < 0).all():
            raise FlatPriorError(
                f"curvature needs a prior whose log density bends down everywhere, for each weight "
                f"alone, and the {type(unwrap(prior)).__name__} at site {site!r} does not. Pass "
                "curvature=False, or give curvature_prior as 'evidence' or a number."
            )
        return -bends[0]


def check_prior(name: str, prior: Any) -> None:
    if isinstance(prior, type) or not (isinstance(prior, Distribution) or callable(prior)):
        raise TypeError(
            f"{name} must be a distribution, such as Laplace(0.0, 0.5), or a function from a site "
            f"to one, got {prior!r}"
        )


class _Whole(dist.Independent):
    """Its support is a plain one, since Pyro's autoguides cannot transform to a mixture's."""

    @constraints.dependent_property
    def support(self) -> Any:
        return constraints.independent(innermost(self.base_dist.support), len(self.event_shape))


def _for_site(prior: Prior, site: Site) -> Any:
    """With the whole site as one event."""
    given = prior if isinstance(prior, Distribution) else prior(site)
    whose, shape = f"the prior of site {site.name!r}", site.start.shape
    if not isinstance(given, Distribution):
        raise TypeError(f"{whose} must be a torch or Pyro distribution, got {given!r}")
    if given.support is None or given.support.is_discrete:
        raise ValueError(f"{whose} must be continuous, but is a {type(given).__name__}")

    def constant(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            raise ValueError(f"{whose} has a parameter, which nothing would train: detach it")
        like = site.start if tensor.is_floating_point() else site.start.device
        return tensor.to(like, copy=True)

    own, free = given.batch_shape + given.event_shape, len(shape) - len(given.event_shape)
    sizes = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(a not in (1, b) for a, b in sizes):
        raise ValueError(f"{whose} has the shape {tuple(own)}, but the site has {tuple(shape)}")
    whole = _Whole(_mapped(given, constant).expand(shape[:free]), free)
    whole.log_prob(site.start.detach())  # What it works out lazily must not change in a step.
    return whole


def _mapped(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """A copy with `function` applied to each tensor. It checks no values, so that it compiles."""
    copies: dict[int, Any] = {}  # A transform and its inverse hold each other.

    def mapped(part: Any) -> Any:
        if isinstance(part, Tensor):
            return function(part)
        if isinstance(part, list):
            return [*map(mapped, part)]
        if isinstance(part, Distribution | Transform) and id(part) not in copies:
            own = vars(copies.setdefault(id(part), copy.copy(part)))
            own.update({name: mapped(each) for name, each in own.items()}, _validate_args=False)
        return copies.get(id(part), part)

    return mapped(value)
