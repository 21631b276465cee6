"""The KL divergence of a row mixture from a Gaussian prior, registered with torch."""

from contextlib import suppress
from typing import NoReturn

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, kl_divergence, register_kl

from pyro_mcd._utils.notices import notify
from pyro_mcd.family.drawing import unwrap
from pyro_mcd.family.entropy import twice_scale_kl
from pyro_mcd.family.prior import CentredNormal
from pyro_mcd.family.row_mixture import RowMixture


@register_kl(RowMixture, Distribution)
def row_mixture_kl(q: RowMixture, prior: Distribution) -> Tensor:
    """KL(q ‖ N(μ, s²)), one value per event. For each row,

        (1 − p) ‖(m − μ) / s‖² / 2 + p ‖μ / s‖² / 2 + Σ KL(N(0, σ²) ‖ N(0, s²)) − H(p)

    and, if `q.kl` is "exact", + H(z | w).
    """
    if q.event_shape != prior.event_shape:
        raise ValueError(
            f"the prior's event shape {tuple(prior.event_shape)} is not the row mixture's "
            f"{tuple(q.event_shape)}; declare its rows with .expand(...).to_event(...)"
        )
    if isinstance(prior, CentredNormal):
        centre, scale = None, prior.scale
    elif isinstance(base := unwrap(prior), Normal):
        centre, scale = base.loc, base.scale
    else:
        return _gaussian_kl(q, base).expand(
            torch.broadcast_shapes(q.batch_shape, prior.batch_shape)
        )
    p = q.row_rate
    precision = scale.pow(-2)
    offset = q.loc if centre is None else q.loc - centre
    kept = torch.addcmul(precision, p, precision, value=-1) if q.drops else precision
    kl = q.sum_events(twice_scale_kl(q.scale / scale), factor=0.5)
    kl = _add_squares(kl, q, kept, offset)
    if q.drops:
        if centre is not None:
            kl = _add_squares(kl, q, p * precision, centre)
        kl = kl - q.mask_entropy()
    if q.batch_shape or prior.batch_shape:
        kl = kl.expand(torch.broadcast_shapes(q.batch_shape, prior.batch_shape))
    return kl


def fall_back_to_sampling(prior: Distribution) -> NoReturn:
    """Say that this KL has no closed form. Pyro's ELBO catches the error and samples the KL."""
    message = f"no closed-form KL against a {type(prior).__name__} prior"
    notify(f"There is {message}, so an ELBO estimates it by sampling, which is noisier.")
    raise NotImplementedError(message)


def _gaussian_kl(q: RowMixture, prior: Distribution) -> Tensor:
    """Where nothing is dropped, torch may know the KL from another prior, such as a Laplace."""
    if not (q.drops or prior.event_shape):
        with suppress(NotImplementedError):
            return q.sum_events(kl_divergence(Normal(q.loc, q.scale, False), prior))
    fall_back_to_sampling(prior)


def _add_squares(total: Tensor, q: RowMixture, weight: Tensor, values: Tensor) -> Tensor:
    """total + Σ weight · values² / 2. A single weight is applied after the sum."""
    if weight.dim():
        return total + q.sum_events(weight * values.square(), factor=0.5)
    return torch.addcmul(total, weight, q.sum_events(values.square()), value=0.5)
