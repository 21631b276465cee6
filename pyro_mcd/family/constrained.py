"""A distribution mapped onto a constrained support, for sites such as a noise scale."""

from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    IndependentTransform,
    LogNormal,
    Transform,
    TransformedDistribution,
    kl_divergence,
    register_kl,
)

from pyro_mcd.family.drawing import draw, quantile_of, unwrap
from pyro_mcd.family.kl import fall_back_to_sampling
from pyro_mcd.family.noise import Noise


class Constrained(dist.TransformedDistribution):
    """A distribution pushed through the `biject_to` transform of its prior's support."""

    def draw(self, noise: Noise, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.transforms[0](draw(self.base_dist, noise, sample_shape))

    def quantile(self, level: float) -> Tensor:
        """Of each element. For a joint support, such as a simplex, the free one's is mapped."""
        (transform,) = self.transforms
        rising, falling = (quantile_of(self.base_dist, each) for each in (level, 1 - level))
        sign = transform.sign if _is_elementwise(transform) else 1
        return transform(rising.where(torch.as_tensor(sign).to(rising) > 0, falling))


def _is_elementwise(transform: Transform) -> bool:
    while isinstance(transform, IndependentTransform):
        transform = transform.base_transform
    return not transform.domain.event_dim


@register_kl(Constrained, Distribution)
@register_kl(Constrained, TransformedDistribution)
def constrained_kl(q: Constrained, prior: Distribution) -> Tensor:
    """Exact against a log-normal prior, because a KL is unchanged by a shared bijection."""
    base = unwrap(prior)
    if not isinstance(base, LogNormal):
        fall_back_to_sampling(base)
    normal = dist.Normal(base.loc, base.scale).expand(prior.batch_shape + prior.event_shape)
    return kl_divergence(q.base_dist, normal.to_event(len(q.event_shape)))
