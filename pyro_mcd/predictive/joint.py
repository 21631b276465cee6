"""The joint density of a group of rows, which tells doubt about the function from noise."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Normal

from pyro_mcd._utils.limits import check_numbers
from pyro_mcd.data.arrays import as_array
from pyro_mcd.likelihoods.densities import LeanLogNormal, NormalMixture
from pyro_mcd.models.log_likelihood import LogLikelihood

# The correlation matrices of this many numbers are factorised at a time.
FACTORISED_NUMBERS = 2**22
# A share of exactly 1 would make equal rows' correlation matrix singular.
LARGEST_SHARE, FURTHEST_TAIL = 1 - 1e-12, 1e-15


class Coupling(NamedTuple):
    """What ties rows together once a Gaussian that they share has been integrated out.

    It is a Gaussian copula, so each row keeps its own density. With Gaussian or log-normal noise
    it is exact.

    Attributes:
        scores: each target's place in its distribution, as a standard normal value, with the
            shape (rows, draws, columns).
        shares: how much of that value's variance is the shared Gaussian's, in the same shape.
        loadings: unit vectors on axis 1, whose products are that Gaussian's correlations.
    """

    scores: Tensor
    shares: Tensor
    loadings: Tensor

    @classmethod
    def of(
        cls, noise: Any, integrated: Any, cdf: Any, shifts: Tensor, targets: LogLikelihood
    ) -> "Coupling":
        """From the distributions before and after the `shifts` (directions, rows, columns)."""
        y = targets.y.double().reshape(shifts.shape[1:])
        if isinstance(integrated, Normal | LeanLogNormal):
            located = y if isinstance(integrated, Normal) else y.log()
            scores = (located - integrated.loc) / integrated.scale
        else:
            scores = torch.special.ndtri(cdf(integrated, y).clamp(FURTHEST_TAIL, 1 - FURTHEST_TAIL))
        # A term that the model scales is no density, and one outside the support ties nothing.
        counts = targets.is_observed & (True if targets.weight is None else targets.weight == 1)
        tied = counts.reshape(y.shape) & scores.isfinite()
        shares = (1 - _variance(noise) / _variance(integrated)).clamp(0, LARGEST_SHARE)
        loadings = torch.nn.functional.normalize(shifts, dim=0, eps=1e-300)
        parts = scores.where(tied, 0), shares.where(tied, 0), loadings
        return cls(*(part.transpose(0, 1) for part in parts))

    def log_density(self, groups: Tensor) -> Tensor:
        """Of shape (groups, draws), for rows of shape (groups, size)."""
        scores, roots = (t[groups].permute(0, 2, 3, 1) for t in (self.scores, self.shares.sqrt()))
        loadings = self.loadings[groups].permute(0, 3, 1, 2)
        matrices = (loadings @ loadings.mT).unsqueeze(1) * roots[..., None] * roots[..., None, :]
        matrices.diagonal(dim1=-2, dim2=-1).fill_(1)
        factors = torch.linalg.cholesky(matrices)
        apart = torch.linalg.solve_triangular(factors, scores.unsqueeze(-1), upper=False)[..., 0]
        terms = (scores.square() - apart.square()) / 2 - factors.diagonal(dim1=-2, dim2=-1).log()
        return terms.sum((-1, -2))


def _variance(part: Any) -> Tensor:
    """On the scale of the location. Student's t may have none, and its squared scale serves."""
    return part.variance if isinstance(part, NormalMixture) else part.scale.square()


def by_group_and_draw(groups: Any, log_likelihoods: Tensor, *tensors: Tensor) -> Tensor:
    """Each group's log density under each draw, from the results of `Mixture.joint_terms`."""
    labels, rows = as_array("groups", groups), len(log_likelihoods)
    if labels.shape != (rows,):
        raise ValueError(f"groups needs one label for each of {rows} rows, got {labels.shape}")
    codes = torch.from_numpy(pd.factorize(labels, sort=True)[0])
    if (codes < 0).any():
        raise ValueError("groups has missing labels")
    terms = log_likelihoods.new_zeros(int(codes.max()) + 1, log_likelihoods.shape[1])
    terms.index_add_(0, codes, log_likelihoods)
    couplings = [Coupling(*tensors[at : at + 3]) for at in range(0, len(tensors), 3)]
    for places, members in _equal_groups(codes, couplings) if couplings else ():
        terms[places] += torch.cat([coupling.log_density(members) for coupling in couplings], 1)
    return terms


def _equal_groups(codes: Tensor, couplings: Sequence[Coupling]) -> Iterator[tuple[Tensor, Tensor]]:
    """Some groups of one size at a time: their codes, and their rows as (groups, size)."""
    order, sizes = codes.argsort(stable=True), codes.bincount()
    starts, matrices = sizes.cumsum(0) - sizes, max(c.scores[0].numel() for c in couplings)
    for size in sizes.unique().tolist():
        check_numbers("a group's correlations", matrices, size**2)
        numbers = size * max(matrices * size, couplings[0].loadings[0].numel())
        for places in (sizes == size).nonzero()[:, 0].split(1 + FACTORISED_NUMBERS // numbers):
            yield places, order[starts[places, None] + torch.arange(size)]


def over_draws(terms: Tensor) -> Tensor:
    return terms.logsumexp(1) - math.log(terms.shape[1])
