"""The family of all the built-in guides, which differ in what they learn."""

import math
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_mcd._utils.plain import Plain
from pyro_mcd.family.noise import Noise
from pyro_mcd.family.relaxed import RelaxedRowMixture
from pyro_mcd.family.row_mixture import KLForm, RowMixture
from pyro_mcd.guides.family import Family
from pyro_mcd.guides.sites import Site

DEFAULT_SCALE = 1e-3
# Where the learned scale of a latent variable starts, as in Pyro's `AutoNormal`.
LATENT_SCALE = 0.1
# Keeps a learned rate strictly inside (0, 1) in float32.
MAX_LOGIT = 14.0
NEGLIGIBLE_SCALE = 2e-9


class RowFamily(Family):
    """A `RowMixture`. With no `drop_rate` it is a Gaussian, and with a σ of zero a point mass."""

    scale: Tensor
    drop_rate: Tensor

    def __init__(
        self,
        site: Site,
        scale: float,
        *,
        learn_scale: bool = False,
        drop_rate: float | None = None,
        learn_rate: bool = False,
        kl: KLForm = "analytic",
    ) -> None:
        super().__init__(site)
        start = site.start
        self.learn_scale, self.learn_rate, self.kl = learn_scale, learn_rate, kl
        self.drops, self.is_point = drop_rate is not None, not scale
        self.loc = nn.Parameter(start)
        if learn_scale:
            self.log_scale = nn.Parameter(torch.full_like(start, math.log(scale)))
        else:
            self.register_buffer("scale", start.new_full((), scale))
        if drop_rate is not None and learn_rate:
            self.rate_logit = nn.Parameter(start.new_full((), drop_rate).logit())
        elif drop_rate is not None:
            self.register_buffer("drop_rate", start.new_full((), drop_rate))

    def forward(self) -> Any:
        if self.is_point:
            return dist.Delta(self.loc)
        q = (RelaxedRowMixture if self.learn_rate else RowMixture).unchecked(
            self.loc,
            self.site.event_dims,
            scale=self._scale(),
            log_scale=self.log_scale if self.learn_scale else None,
            drops=self.drops,
            kl=self.kl,
            row_dims=self.site.rows.dims,
            groups=self.site.rows.groups,
        )
        if self.drops:
            q.drop_rate = self._rate()
        return q

    def _scale(self) -> Tensor:
        return self.log_scale.exp() if self.learn_scale else self.scale

    def _rate(self) -> Tensor:
        if self.learn_rate:
            return self.rate_logit.clamp(-MAX_LOGIT, MAX_LOGIT).sigmoid()
        return self.drop_rate

    def saved_arguments(self) -> Plain:
        """The numbers are placeholders for its tensors, so that all rates share a traced step."""
        return {
            "scale": float(not self.is_point),
            "learn_scale": self.learn_scale,
            "drop_rate": 0.5 if self.drops else None,
            "learn_rate": self.learn_rate,
            "kl": self.kl,
        }

    def has_spread(self) -> bool:
        return self.learn_scale or bool(self.scale > NEGLIGIBLE_SCALE)

    def drawer(self) -> Callable[[Noise], Tensor]:
        """It copies no weights, and does no work on a negligible σ or on a rate of zero."""
        detached = {name: parameter.detach() for name, parameter in self.named_parameters()}
        q = torch.func.functional_call(self, detached, ())
        if self.has_spread():
            return q.draw
        return q.draw_centre if self.current_drop_rate() else lambda noise: detached["loc"]

    def current_drop_rate(self) -> float | None:
        return self._rate().item() if self.drops else None

    def gaussian_parameters(self) -> tuple[Tensor, Tensor | None]:
        return self.loc, self.log_scale if self.learn_scale else None

    def describe(self) -> dict[str, Any]:
        gaussian = "Gaussian" if self.site.transform is None else "transformed Gaussian"
        return {
            "family": "row mixture" if self.drops else "point" if self.is_point else gaussian,
            "scale": "learned" if self.learn_scale else "fixed",
            "mean_scale": self._scale().mean().item(),
        }

    def extra_repr(self) -> str:
        parts = [f"shape={tuple(self.loc.shape)}"]
        if self.drops and not self.loc.is_meta:
            parts += [f"drop_rate={self._rate():.3g}", f"row_dims={self.site.rows.dims}"]
        return ", ".join([*parts, "learned scale" if self.learn_scale else "fixed scale"])
