"""A Gaussian mapped onto a constrained support, for sites such as a noise scale."""

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import (
    Distribution,
    LogNormal,
    Normal,
    TransformedDistribution,
    kl_divergence,
    register_kl,
)

from pyro_mcd.family.kl import fall_back_to_sampling, unwrap


class ConstrainedNormal(dist.TransformedDistribution):
    """A Gaussian pushed through the `biject_to` transform of its prior's support."""


@register_kl(ConstrainedNormal, Distribution)
@register_kl(ConstrainedNormal, TransformedDistribution)
def constrained_kl(q: ConstrainedNormal, prior: Distribution) -> Tensor:
    """Exact against a log-normal prior, because a KL is unchanged by a shared bijection."""
    base = unwrap(prior)
    if not isinstance(base, LogNormal):
        fall_back_to_sampling(base)
    kl = kl_divergence(unwrap(q.base_dist), Normal(base.loc, base.scale))
    return kl.reshape(*kl.shape[: kl.dim() - len(q.event_shape)], -1).sum(-1)
