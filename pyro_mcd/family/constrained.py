"""A Gaussian mapped onto a constrained support, for sites such as a noise scale."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import (
    Distribution,
    IndependentTransform,
    LogNormal,
    Normal,
    Transform,
    TransformedDistribution,
    kl_divergence,
    register_kl,
)

from pyro_mcd.family.kl import fall_back_to_sampling, unwrap
from pyro_mcd.family.noise import Noise


class ConstrainedNormal(dist.TransformedDistribution):
    """A Gaussian pushed through the `biject_to` transform of its prior's support."""

    @property
    def loc(self) -> Tensor:
        """The Gaussian's mean."""
        return self._normal.loc

    @property
    def _normal(self) -> Any:
        return unwrap(self.base_dist)

    def draw(self, noise: Noise, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = (*sample_shape, *self.base_dist.shape())
        return self.transforms[0](self.loc + self._normal.scale * noise.normal(shape, self.loc))

    def quantile(self, level: float) -> Tensor:
        """Of each element. For a joint support, such as a simplex, the Gaussian's is mapped."""
        normal, (transform,) = self._normal, self.transforms
        sign = transform.sign if _is_elementwise(transform) else 1
        return transform(normal.loc + sign * normal.scale * NormalDist().inv_cdf(level))


def _is_elementwise(transform: Transform) -> bool:
    while isinstance(transform, IndependentTransform):
        transform = transform.base_transform
    return not transform.domain.event_dim


@register_kl(ConstrainedNormal, Distribution)
@register_kl(ConstrainedNormal, TransformedDistribution)
def constrained_kl(q: ConstrainedNormal, prior: Distribution) -> Tensor:
    """Exact against a log-normal prior, because a KL is unchanged by a shared bijection."""
    base = unwrap(prior)
    if not isinstance(base, LogNormal):
        fall_back_to_sampling(base)
    kl = kl_divergence(unwrap(q.base_dist), Normal(base.loc, base.scale))
    return kl.reshape(*kl.shape[: kl.dim() - len(q.event_shape)], -1).sum(-1)
