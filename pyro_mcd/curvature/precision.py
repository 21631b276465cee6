"""The prior precision λ that is added to G."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mcd.curvature.gauss_newton import Spectrum

# The evidence sees only functions like those that the rows have shown, and its λ proves too firm
# away from them. docs/results.md says where this share comes from.
EVIDENCE_SHARE = 0.25
BISECTIONS, MOST_VALUES, BIN_WIDTH = 40, 2**16, 0.01


class Precision(NamedTuple):
    """λ; the ridge μ that has the same effect on a sketch of G; and γ = Σ e / (e + μ)."""

    prior: float
    ridge: float
    effective_parameters: float


def solve_precision(spectrum: Spectrum, values: Tensor, given: float | None) -> Precision:
    """For these eigenvalues: a `given` λ, or a share of the one that MacKay's rule finds."""
    top = max(float(values.max()), given or 1.0)

    values, counts = _binned(values) if len(values) > MOST_VALUES else (values, 1)

    def effective(ridge: float) -> float:
        return float((counts * values / (values + ridge)).sum())

    def prior(ridge: float) -> float:
        """A sketch of M rows acts as if it had more ridge, the more so as γ nears M."""
        if not spectrum.is_sketch:
            return ridge
        unused = float((ridge / (values + ridge)).mean())
        return ridge * (1 - effective(ridge) / spectrum.observations) / unused

    def least(holds: Callable[[float], bool]) -> float:
        low, high = math.log(top * 1e-15), math.log(top * 1e6)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if holds(math.exp(middle)) else (middle, high)
        return math.exp(high)

    if given is not None:
        ridge = least(lambda ridge: prior(ridge) >= given) if spectrum.is_sketch else given
        return Precision(given, ridge, effective(ridge))
    norm = max(spectrum.squared_norm, 1.0)
    evidence = prior(least(lambda ridge: prior(ridge) * norm >= max(effective(ridge), 1.0)))
    # A diagonal counts correlated weights many times over, so its γ needs a bound of its own.
    most = spectrum.observations / 2 if spectrum.vectors is None else math.inf
    ridge = least(lambda r: prior(r) >= EVIDENCE_SHARE * evidence and effective(r) <= most)
    return Precision(prior(ridge), ridge, effective(ridge))


def _binned(values: Tensor) -> tuple[Tensor, Tensor]:
    """A long diagonal to within 1%, with each value's count, so that bisection is cheap."""
    bins = values.clamp_min(1e-30).log_().div_(BIN_WIDTH).round_().long()
    counts = (bins - bins.min()).bincount()
    places = bins.min() + torch.arange(len(counts), device=values.device)
    return (BIN_WIDTH * places.double()).exp(), counts
