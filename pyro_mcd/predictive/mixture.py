"""The predictive distribution of a block of rows: an equal mixture over posterior draws."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, NegativeBinomial, Normal, Poisson, StudentT

from pyro_mcd.likelihoods.densities import LeanLogNormal, NormalMixture
from pyro_mcd.models.layout import is_observed

MAX_ITERATIONS = 200
# The share of a Gaussian's variance that Student-t noise can absorb and keep nearly its shape.
ABSORBED_SHARE, NEARLY_GAUSSIAN_DF = 0.25, 100


class NoCdfError(ValueError):
    """A custom likelihood lacks what quantiles need."""


class Mixture:
    """`parts` are likelihoods of batch shape (draws, rows, ...), one for each ensemble member."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts
        self.is_categorical = isinstance(parts[0], Categorical)

    def _each(self, function: Callable[[Any], Tensor]) -> Tensor:
        values = [function(part) for part in self._parts]
        return values[0] if len(values) == 1 else torch.cat(values)

    def with_noise_scale(self, factor: float) -> "Mixture":
        """This mixture with the scale of each location-scale likelihood multiplied by `factor`."""
        if factor == 1:
            return self
        return Mixture([rescaled(part, factor) for part in self._parts])

    def means(self) -> Tensor:
        """Each draw's expected observation; for classes, their probabilities."""
        return self._each(lambda part: part.probs if self.is_categorical else part.mean)

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the variance between draws, and the mean variance within a draw."""
        means = self.means()
        mean = means.mean(0)
        noise = means * (1 - means) if self.is_categorical else self._each(lambda p: p.variance)
        return mean, (means - mean).square_().mean(0), noise.mean(0)

    def entropies(self) -> tuple[Tensor, Tensor]:
        """For labels: the entropy of the mean prediction, and the mean entropy of a draw."""
        probs = self.means()
        if not self.is_categorical:
            probs = torch.stack([1 - probs, probs], -1)
        entr = torch.special.entr
        return entr(probs.mean(0)).sum(-1), entr(probs).sum(-1).mean(0)

    def log_likelihoods(self, y: Tensor) -> Tensor:
        """log p(y | draw), of shape (draws, rows): joint over the target's columns."""
        observed = is_observed(y)
        terms = self._each(lambda part: part.log_prob(y.where(observed, 0))).where(observed, 0)
        return terms if self.is_categorical else terms.sum(-1)

    def log_prob(self, y: Tensor) -> Tensor:
        terms = self.log_likelihoods(y)
        return terms.logsumexp(0) - math.log(len(terms))

    def sample(self) -> Tensor:
        """One new observation for each draw and row."""
        return self._each(lambda part: part.sample())

    def sample_each_row(self) -> Tensor:
        """The same, where the rows need not come from one function."""
        return self.sample()

    def cdf(self, y: Tensor) -> Tensor:
        cdf = self._each(lambda part: _cdf(part, y)).mean(0)
        if cdf.isnan().any():
            raise NoCdfError(
                "the likelihood's CDF or variance is not finite, so it has no interval"
            )
        return cdf

    def quantile(self, level: float) -> Tensor:
        """The smallest y with cdf(y) ≥ level, for each row and column."""
        if isinstance(self._parts[0], LeanLogNormal):  # Its moments would bracket too loosely.
            in_logs = Mixture([part.in_logs() for part in self._parts])
            return in_logs.quantile(level).exp()
        mean, epistemic, aleatoric = self.moments()
        std = (epistemic + aleatoric).sqrt()
        # Cantelli's inequality brackets a quantile of any distribution.
        low = mean - std * math.sqrt((1 - level) / level)
        high = mean + std * math.sqrt(level / (1 - level))
        if self._parts[0].support.is_discrete:
            return self._bisect_counts(level, low.floor().clamp_min(0) - 1, high.ceil())
        support = self._parts[0].support
        if isinstance(bound := getattr(support, "lower_bound", None), float | int):
            low = low.clamp_min(bound)
        if isinstance(bound := getattr(support, "upper_bound", None), float | int):
            high = high.clamp_max(bound)
        guess = mean + std * torch.special.ndtri(mean.new_tensor(level))
        guess = torch.where((low < guess) & (guess < high), guess, (low + high) / 2)
        return self._newton(level, guess, low, high, tolerance=1e-9 * std)

    def interval(self, tail: float, noise: bool) -> tuple[Tensor, Tensor]:
        """With `tail` left out at each end: of a new observation or, without `noise`, its mean."""
        if noise:
            return self.quantile(tail), self.quantile(1 - tail)
        low, high = np.quantile(self.means().numpy(), [tail, 1 - tail], axis=0)
        return torch.from_numpy(low), torch.from_numpy(high)

    def _bisect_counts(self, level: float, low: Tensor, high: Tensor) -> Tensor:
        for _ in range(MAX_ITERATIONS):
            if (high - low <= 1).all():
                break
            middle = ((low + high) / 2).ceil()
            reached = self.cdf(middle) >= level
            low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
        return high + 0.0  # Not −0.

    def _newton(
        self, level: float, y: Tensor, low: Tensor, high: Tensor, tolerance: Tensor
    ) -> Tensor:
        """Newton's method, which bisects instead when a step leaves the bracket or stalls."""
        move = high - low
        for _ in range(MAX_ITERATIONS):
            excess = self.cdf(y) - level
            low, high = torch.where(excess < 0, y, low), torch.where(excess < 0, high, y)
            step = excess / self._each(lambda part, at=y: part.log_prob(at)).exp().mean(0)  # type: ignore[misc]
            trusted = (y - step >= low) & (y - step <= high) & (step.abs() <= move / 2)
            new = torch.where(trusted | (step.abs() <= tolerance), y - step, (low + high) / 2)
            move, y = (new - y).abs(), new
            if (move <= tolerance).all():
                break
        return y


class Shifted(Mixture):
    """Draws whose locations the curvature has shifted from those of the `plain` likelihoods.

    Far from the data the shifts dwarf the noise, and the draws alone would give a row of spikes.
    The shifts are Gaussian, so densities and quantiles integrate over them, column by column.
    """

    def __init__(self, parts: Sequence[Any], plain: Sequence[Any]) -> None:
        super().__init__(parts)
        self._plain = plain

    @classmethod
    def of(cls, parts: Sequence[Any], plain: Sequence[Any]) -> Mixture:
        located = isinstance(parts[0], Normal | StudentT | LeanLogNormal | NormalMixture)
        return cls(parts, plain) if located else Mixture(parts)

    @cached_property
    def _integrated(self) -> Mixture:
        parts = []
        for part, plain in zip(self._parts, self._plain, strict=True):
            shifts = part.loc - plain.loc
            df = max(2.0, float(part.df.min())) if isinstance(part, StudentT) else math.inf
            share = 1.0 if df > NEARLY_GAUSSIAN_DF else ABSORBED_SHARE
            absorbed = share * (1 - 2 / df) * shifts.square().mean(0)
            absorbed = absorbed.unsqueeze(-1) if isinstance(part, NormalMixture) else absorbed
            location = plain.loc.add(shifts, alpha=math.sqrt(1 - share))
            parts.append(_moved(part, location, (part.scale.square() + absorbed).sqrt()))
        return Mixture(parts)

    def with_noise_scale(self, factor: float) -> "Shifted":
        return Shifted(super().with_noise_scale(factor)._parts, self._plain)

    def log_prob(self, y: Tensor) -> Tensor:
        return self._integrated.log_prob(y)

    def cdf(self, y: Tensor) -> Tensor:
        return self._integrated.cdf(y)

    def quantile(self, level: float) -> Tensor:
        return self._integrated.quantile(level)


def rescaled(part: Any, factor: float) -> Any:
    """A likelihood with its scale multiplied. With a factor of 1, it need have none."""
    return part if factor == 1 else _moved(part, part.loc, part.scale * factor)


def _moved(part: Any, location: Tensor, scale: Tensor) -> Any:
    part = copy.copy(part)
    part.loc, part.scale = location, scale
    return part


def _cdf(part: Any, y: Tensor) -> Tensor:
    if isinstance(part, Normal):
        return torch.special.ndtr((y - part.loc) / part.scale)
    if isinstance(part, StudentT):
        from scipy.special import stdtr

        return torch.from_numpy(stdtr(part.df.numpy(), ((y - part.loc) / part.scale).numpy()))
    if isinstance(part, Poisson):
        return torch.special.gammaincc(y.floor().clamp_min(0) + 1, part.rate) * (y >= 0)
    if isinstance(part, NegativeBinomial):
        from scipy.special import betainc

        shape, failure = part.total_count.numpy(), (-part.logits).sigmoid().numpy()
        return torch.from_numpy(betainc(shape, y.floor().clamp_min(0).numpy() + 1, failure)) * (
            y >= 0
        )
    if part.support.is_discrete:
        counts = (y.new_tensor(count) for count in range(int(y.max()) + 1))
        return sum((part.log_prob(k).exp() * (k <= y) for k in counts), torch.zeros_like(part.mean))
    try:
        return part.cdf(y)
    except NotImplementedError:
        raise NoCdfError(f"intervals need a cdf, which {type(part).__name__} lacks") from None
