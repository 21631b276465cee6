"""One site's share of a guide: its parameters, and the distribution that they define."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_mcd._utils.plain import Plain
from pyro_mcd.family.constrained import ConstrainedNormal
from pyro_mcd.family.noise import Noise
from pyro_mcd.family.point_mass import PointMass
from pyro_mcd.family.relaxed import RelaxedRowMixture
from pyro_mcd.family.row_mixture import KLForm, RowMixture
from pyro_mcd.guides.params import local_param
from pyro_mcd.guides.sites import Site
from pyro_mcd.guides.uses import Rows

# Keeps a learned rate strictly inside (0, 1) in float32.
MAX_LOGIT = 14.0
NEGLIGIBLE_SCALE = 2e-9


class Factor(nn.Module):
    """q(site). A `drop_rate` of None makes it a Gaussian; σ is fixed or learned per weight.

    A σ of zero makes it a point mass.
    """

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
        initial = site.initial
        # The starting values would be a second copy of the weights.
        self.site = replace(site, initial=torch.empty(0))
        self.learn_scale, self.learn_rate, self.kl = learn_scale, learn_rate, kl
        self.drops, self.is_point = drop_rate is not None, not scale
        self.loc = nn.Parameter(initial.detach().clone())
        if learn_scale:
            self.log_scale = nn.Parameter(torch.full_like(initial, math.log(scale)))
        else:
            self.register_buffer("scale", initial.new_full((), scale))
        if drop_rate is not None and learn_rate:
            self.rate_logit = nn.Parameter(initial.new_full((), drop_rate).logit())
        elif drop_rate is not None:
            self.register_buffer("drop_rate", initial.new_full((), drop_rate))

    @classmethod
    def of_config(cls, site: Site, config: Plain) -> Self:
        """The inverse of `config`, with placeholders for the values of its tensors."""
        return cls(
            replace(site, rows=Rows.of_plain(config["rows"]), role=config.get("role", site.role)),
            0.0 if config.get("point") else 1.0,
            learn_scale=config["learn_scale"],
            drop_rate=0.5 if config["drops"] else None,
            learn_rate=config["learn_rate"],
            kl=config["kl"],
        )

    def config(self) -> Plain:
        """All that defines it beside its tensors. Model files and traced steps depend on this."""
        return {
            "rows": self.site.rows,
            "drops": self.drops,
            "learn_scale": self.learn_scale,
            "learn_rate": self.learn_rate,
            "kl": self.kl,
            "role": self.site.role,
            "point": self.is_point,
        }

    def forward(self) -> dist.TorchDistribution:
        return self._distribution(self._param)

    def snapshot(self) -> Any:
        """The distribution as it is now, which Pyro does not see and training does not change."""
        return self._distribution(lambda name: getattr(self, name).detach().clone())

    def drawer(self) -> Callable[[Noise], Tensor]:
        """One draw, with no work on a σ that float32 loses or on a rate of zero."""
        q: Any = self._distribution(lambda name: getattr(self, name).detach())
        if self.learn_scale or self.scale > NEGLIGIBLE_SCALE:
            return q.draw
        return q.draw_centre if self.drops and q.drop_rate else lambda noise: q.loc

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        q = self.snapshot()
        return torch.stack([q.quantile(level) for level in levels])

    def _distribution(self, value: Callable[[str], Tensor]) -> dist.TorchDistribution:
        site, loc = self.site, value("loc")
        if self.is_point:
            point = loc if site.transform is None else site.transform(loc)
            return PointMass(point, event_dim=site.event_dims + point.dim() - loc.dim())
        scale = value("log_scale").exp() if self.learn_scale else value("scale")
        if site.transform is not None:
            normal = dist.Normal(loc, scale).to_event(site.event_dims)
            return ConstrainedNormal(normal, [site.transform.with_cache()])
        family = RelaxedRowMixture if self.learn_rate else RowMixture
        return family(
            loc,
            scale,
            self._rate(value),
            self.kl,
            row_dims=site.rows.dims,
            groups=site.rows.groups,
            event_dims=site.event_dims,
            validate_args=False,
        )

    def _rate(self, value: Callable[[str], Tensor]) -> Tensor | float:
        if not self.learn_rate:
            return value("drop_rate") if self.drops else 0.0
        return value("rate_logit").clamp(-MAX_LOGIT, MAX_LOGIT).sigmoid()

    def _param(self, name: str) -> Tensor:
        site = self.site
        event_dim = site.event_dims if site.plates and name != "rate_logit" else None
        return local_param(f"guide.{site.name}.{name}", getattr(self, name), event_dim)

    def describe(self) -> dict[str, Any]:
        """Its row of `RowGuide.summary`."""
        site, scale = self.site, self.log_scale.exp() if self.learn_scale else self.scale
        family = "Gaussian" if site.transform is None else "transformed Gaussian"
        return {
            "shape": tuple(self.loc.shape),
            "plates": tuple(plate.name for plate in site.plates),
            "role": site.role,
            "family": "row mixture" if self.drops else "point" if self.is_point else family,
            "scale": "learned" if self.learn_scale else "fixed",
            "mean_scale": scale.mean().item(),
            "drop_rate": self.snapshot().drop_rate.item() if self.drops else 0.0,
        }

    def extra_repr(self) -> str:
        parts = [f"shape={tuple(self.loc.shape)}"]
        if self.drops and not self.loc.is_meta:
            parts += [
                f"drop_rate={self.snapshot().drop_rate:.3g}",
                f"row_dims={self.site.rows.dims}",
            ]
        return ", ".join([*parts, "learned scale" if self.learn_scale else "fixed scale"])
