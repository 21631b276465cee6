"""One site's share of a guide: its parameters, and the distribution that they define."""

import math
from dataclasses import replace

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_mcd.family.constrained import ConstrainedNormal
from pyro_mcd.family.relaxed import RelaxedRowMixture
from pyro_mcd.family.row_mixture import KLForm, RowMixture
from pyro_mcd.guides.params import local_param
from pyro_mcd.guides.sites import Site

# Keeps a learned rate strictly inside (0, 1) in float32.
MAX_LOGIT = 14.0


class Factor(nn.Module):
    """q(site). A `drop_rate` of None makes it a Gaussian; σ is fixed or learned per weight."""

    scale: Tensor
    drop_rate: Tensor

    def __init__(
        self,
        site: Site,
        scale: float,
        *,
        learn_scale: bool,
        drop_rate: float | None = None,
        learn_rate: bool = False,
        kl: KLForm = "analytic",
    ) -> None:
        super().__init__()
        start = site.start
        # The starting values would be a second copy of the weights.
        self.site = replace(site, start=torch.empty(0))
        self.learn_scale, self.learn_rate, self.kl = learn_scale, learn_rate, kl
        self.drops = drop_rate is not None
        self.loc = nn.Parameter(start.detach().clone())
        if learn_scale:
            self.log_scale = nn.Parameter(torch.full_like(start, math.log(scale)))
        else:
            self.register_buffer("scale", start.new_full((), scale))
        if drop_rate is not None and learn_rate:
            self.rate_logit = nn.Parameter(start.new_full((), drop_rate).logit())
        elif drop_rate is not None:
            self.register_buffer("drop_rate", start.new_full((), drop_rate))

    def forward(self) -> dist.TorchDistribution:
        site = self.site
        loc = self._param("loc")
        scale = self._param("log_scale").exp() if self.learn_scale else self.scale
        if site.transform is not None:
            normal = dist.Normal(loc, scale).to_event(site.event_dims)
            return ConstrainedNormal(normal, [site.transform.with_cache()])
        family = RelaxedRowMixture if self.learn_rate else RowMixture
        return family(
            loc,
            scale,
            self._rate(),
            self.kl,
            row_dims=site.rows.dims,
            groups=site.rows.groups,
            event_dims=site.event_dims,
            validate_args=False,
        )

    def _rate(self) -> Tensor | float:
        if not self.learn_rate:
            return self.drop_rate if self.drops else 0.0
        logit = local_param(f"guide.{self.site.name}.rate_logit", self.rate_logit)
        return logit.clamp(-MAX_LOGIT, MAX_LOGIT).sigmoid()

    def _param(self, name: str) -> Tensor:
        site = self.site
        event_dim = site.event_dims if site.plates else None
        return local_param(f"guide.{site.name}.{name}", getattr(self, name), event_dim)

    def extra_repr(self) -> str:
        parts = [f"shape={tuple(self.loc.shape)}"]
        if self.drops and not self.loc.is_meta:
            parts += [f"drop_rate={self._rate():.3g}", f"row_dims={self.site.rows.dims}"]
        return ", ".join([*parts, "learned scale" if self.learn_scale else "fixed scale"])
