"""A member's Gauss–Newton spectrum, under the prior that its settings give the curvature."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import tee

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.curvature.empty_bins import opening_factors
from pyro_mcd.curvature.gauss_newton import Spectrum, common_unit, gauss_newton
from pyro_mcd.curvature.sites import Use
from pyro_mcd.curvature.structure import MAX_RANK
from pyro_mcd.data.dataset import Examples
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.calibration import first_rows, is_laplace

# This many rows show which bins are empty.
BINNED_ROWS = 8000


def prior_precision(settings: Settings) -> float | None:
    """λ in the spectrum's units, unless the evidence sets it."""
    if isinstance(prior := settings.curvature_prior, str):
        return 1.0 if prior == "lengthscale" else None
    return prior and float(prior)


def spectrum_of(
    member: Member,
    batches: Iterable[Examples],
    rows: int,
    settings: Settings,
    seed: int,
    uses: Mapping[str, Use] | None = None,
    max_rank: int = MAX_RANK,
) -> Spectrum:
    """A noise or a Laplace approximation that the user has stated is taken at its word."""
    jacobian, structure = member.jacobian(uses), settings.curvature or True
    is_wary = member.network.likelihood.learns_noise and not is_laplace(settings, member)
    stated = {s: u for s, u in _prior_units(settings, member).items() if not uses or s in uses}
    factors: Tensors = {}
    if is_wary and settings.bins:
        batches, sample = tee(batches)
        with seeded(seed):  # A loader draws from torch's global generator.
            factors = opening_factors(jacobian, first_rows(sample, BINNED_ROWS))
        del sample  # It would keep every later batch.
    units = _joined(unit * factors.get(site, 1) for site, unit in stated.items())
    spectrum = gauss_newton(jacobian, batches, rows, structure, units, seed, max_rank, is_wary)
    return replace(spectrum, common_unit=common_unit(_joined(stated.values())))


def _prior_units(settings: Settings, member: Member) -> Tensors:
    model = member.network
    # Only the user's own prior has a curvature that depends on the trained weights.
    means = model.initial_weights()
    if settings.prior is not None:
        means = member.guide.mean_weights(list(model.sites))
    is_stated = settings.curvature_prior == "lengthscale"
    units = model.prior_units(means) if is_stated else map(torch.ones_like, means)
    return dict(zip(model.sites, units, strict=True))


def _joined(units: Iterable[Tensor]) -> Tensor:
    return torch.cat([unit.double().flatten() for unit in units])
