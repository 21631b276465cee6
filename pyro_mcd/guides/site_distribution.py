"""From a family's distribution to the one that its site needs, and the checks on the way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro.distributions as dist
import torch
from torch.distributions import Distribution

from pyro_mcd._utils.global_state import generator_state, seeded
from pyro_mcd._utils.names import class_name, name_of
from pyro_mcd.family.constrained import Constrained
from pyro_mcd.family.drawing import innermost, unwrap
from pyro_mcd.family.point_mass import PointMass
from pyro_mcd.guides.family import Family
from pyro_mcd.guides.sites import Site


def at_site(q: Any, site: Site) -> Any:
    """A Pyro distribution with the site's event shape, on the site's support."""
    if isinstance(q, dist.Delta):  # A point's mode is that of the constrained values.
        point = q.v if site.transform is None else site.transform(q.v)
        return PointMass(point, event_dim=site.event_dims + point.dim() - q.v.dim())
    if (lacking := site.event_dims - len(q.event_shape)) or not callable(q):
        q = dist.Independent(q, lacking)
    return q if site.transform is None else Constrained(q, [site.transform.with_cache()])


@contextmanager
def naming(site: Site) -> Iterator[None]:
    """An error in a family's own code does not say which site it was given."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"the family of site {site.name!r} failed: {error}") from error


def check_family(family: Any, site: Site) -> None:
    """Refuse what could not stand at this site."""
    if not isinstance(family, Family):
        raise TypeError(f"site {site.name!r} needs a Family, but got {family!r}")
    owner = "the guide" if class_name(type(family)).startswith("pyro_mcd.") else name_of(family)
    whose = f"{owner}'s distribution for site {site.name!r}"
    start = site.start
    with seeded(0, start.device), naming(site), torch.enable_grad():
        before = generator_state(start.device)
        q = family.snapshot()
        is_random = not torch.equal(before, generator_state(start.device))
        drawn = q.rsample() if isinstance(q, Distribution) and q.has_rsample else start
    if not isinstance(q, Distribution):
        raise TypeError(f"{whose} must be a torch or Pyro distribution, got a {name_of(q)}")
    if not q.has_rsample:
        raise ValueError(f"{whose} is a {name_of(unwrap(q))}, which has no rsample to train it by")
    if (shape := tuple(q.batch_shape + q.event_shape)) != site.start.shape:
        raise ValueError(f"{whose} has the shape {shape}, but needs {tuple(site.start.shape)}")
    if len(q.event_shape) > site.event_dims:
        raise ValueError(f"{whose} joins values that the model's plates declare independent")
    if is_random:
        raise ValueError(
            f"{whose} differs from call to call, so neither its KL nor its draws would be right. "
            "Draw no noise in forward: return a distribution that has it, such as a RowMixture."
        )
    if drawn.requires_grad:
        raise ValueError(
            f"{whose} depends on a tensor that nothing would train. Keep each nn.Parameter as an "
            "attribute or in an nn.ParameterList, and compute all that follows from it in forward."
        )
    if drawn.dtype != start.dtype:
        raise ValueError(f"{whose} draws {drawn.dtype}, but needs {start.dtype}, as site.start has")
    if family.has_drop_rate and not isinstance(getattr(family, "drop_rate", None), torch.Tensor):
        raise ValueError(f"{whose} has a drop rate, so register it as the buffer 'drop_rate'")
    if _leaves(q, site.support):
        raise ValueError(
            f"{whose} leaves the prior's support, {site.support}, so their KL is infinite. "
            "Give a prior that covers all real numbers, as the named guides and the samplers "
            "need, or a family that stays inside it."
        )


def _leaves(q: Distribution, support: Any) -> bool:
    """Whether it allows far values, or those just beyond a bound, that the support does not."""
    if support is None:
        return False
    try:
        own = innermost(q.support)
    except NotImplementedError:
        return True
    outside = [
        (getattr(support, "lower_bound", None), -1),
        (getattr(support, "upper_bound", None), 1),
    ]
    return any(
        own.check(torch.as_tensor(bound) + side * distance).any()
        for bound, side in outside
        if bound is not None
        for distance in (1e-4, 1e4)
    )
