"""The predictive distribution of a block of rows: an equal mixture over posterior draws."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import (
    Binomial,
    Categorical,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
    constraints,
)

from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd.likelihoods.densities import LeanLogNormal, LeanNormal, NormalMixture
from pyro_mcd.models.hand_written.families import Stacked
from pyro_mcd.models.log_likelihood import LogLikelihood
from pyro_mcd.predictive.joint import Coupling

MAX_ITERATIONS, NEWTON_TURNS = 200, 4
# A quantile is found to this many standard deviations. After a Newton step of up to this many times
# that, which about squares the error, it is there.
TOLERANCE, LAST_STEP = 1e-9, 1e3
# A CDF that has no formula is a sum of the counts' probabilities, if they are at most this many.
SUMMED_COUNTS = 1000
COUNT_FAMILIES = Poisson, NegativeBinomial, Binomial
# Draws are summarised this many numbers at a time, which stay in the cache.
CACHED_NUMBERS = 2**16
# For the quantiles and the CDF of a distribution that has no formula for them, over all draws.
SAMPLES = 10_000
# The share of a Gaussian's variance that Student-t noise can absorb and keep nearly its shape.
ABSORBED_SHARE, NEARLY_GAUSSIAN_DF = 0.25, 100


class Repeatable:
    """An iterable whose items are made again on each pass, so that none is kept."""

    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Any]:
        return self._make()


class Mixture:
    """`parts` are distributions of batch shape (draws, rows, ...), which share out the draws.

    Summaries accumulate over the parts, so only one need be in memory at a time. `seed` is for
    quantiles that have no formula.
    """

    def __init__(self, parts: Iterable[Any], seed: int = 0) -> None:
        self._parts, self._seed = parts, seed

    def each(self, function: Callable[[Any], Tensor]) -> Tensor:
        """A result for each draw."""
        values = [function(part) for part in self._parts]
        return values[0] if len(values) == 1 else torch.cat(values)

    def _average(self, function: Callable[[Any], Tensor]) -> Tensor:
        total: Any = 0.0
        count = 0
        for values in map(function, self._parts):
            total, count = total + _sum(values), count + len(values)
        return total / count

    def with_noise_scale(self, factor: float) -> "Mixture":
        """This mixture with the scale of each location-scale likelihood multiplied by `factor`."""
        if factor == 1:
            return self
        return Mixture(Repeatable(lambda: (_rescaled(p, factor) for p in self._parts)), self._seed)

    def means(self) -> Tensor:
        """Each draw's expected observation; for classes, their probabilities."""
        return self.each(_expected)

    def mean(self) -> Tensor:
        return self._average(_expected)

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the variance between draws, and the mean variance within a draw."""
        mean: Any = 0.0
        squares, noise, count = mean, mean, 0
        for part in self._parts:
            means = _expected(part)
            # Chan's update, which loses no digits to an offset.
            own, share = means.mean(0), len(means) / (count + len(means))
            pieces = means.split(1 + CACHED_NUMBERS // own.numel())
            squares = sum((_sum((piece - own).square_()) for piece in pieces), squares)
            squares = squares + (own - mean).square() * count * share
            mean, noise, count = (
                mean + (own - mean) * share,
                noise + _summed_variance(part, means),
                count + len(means),
            )
        if error := getattr(part, "sampling_error", 0):
            squares = (squares - error * noise).clamp_min(0)
        return mean, squares / count, noise / count

    def classes(self) -> tuple[Tensor, Tensor]:
        """For labels: their probabilities, along a last axis, and the mean entropy of a draw."""
        total: Any = 0.0
        entropy, count = total, 0
        for part in self._parts:
            is_categorical = isinstance(part, Categorical)
            logs = (
                part.logits if is_categorical else torch.stack([1 - part.mean, part.mean], -1).log()
            )
            probs = logs.exp()
            total += _sum(probs)
            # A class that is ruled out gives 0 × −∞.
            entropy, count = entropy - _sum(probs.mul_(logs).nansum(-1).double()), count + len(logs)
            del part, logs, probs  # A dense output's next draw needs their memory.
        return total.div_(count), entropy / count

    def log_likelihoods(self, targets: LogLikelihood) -> Tensor:
        """log p(y | draw), of shape (draws, rows): joint over a row's target."""
        terms, done = [], 0
        for part in self._parts:
            terms.append(targets.by_row(part, slice(done, done := done + part.batch_shape[0])))
        return torch.cat(terms)

    def log_prob(self, targets: LogLikelihood) -> Tensor:
        terms = self.log_likelihoods(targets)
        return terms.logsumexp(0) - math.log(len(terms))

    def joint_terms(self, targets: LogLikelihood) -> list[Tensor]:
        """The log-likelihoods as (rows, draws), followed by the tensors of any `Coupling`s."""
        return [self.log_likelihoods(targets).T]

    def element_log_probs(self, targets: LogLikelihood) -> Tensor:
        total, count = torch.tensor(-math.inf), 0
        for terms in map(targets.by_element, self._parts):
            total, count = total.logaddexp(terms.logsumexp(0)), count + len(terms)
        return total - math.log(count)

    def sample(self) -> Tensor:
        """One new observation for each draw and row."""
        return self.each(lambda part: part.sample())

    def sample_each_row(self) -> Tensor:
        """The same, where the rows need not come from one function."""
        return self.sample()

    def support(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value of each element."""

        def bounds(name: str, default: float) -> Tensor:
            return self.each(
                lambda part: (
                    torch.as_tensor(getattr(part.support, name, default))
                    .double()
                    .expand(part.batch_shape)
                )
            )

        return bounds("lower_bound", -math.inf).amin(0), bounds("upper_bound", math.inf).amax(0)

    def cdf(self, y: Tensor) -> Tensor:
        try:
            return self._with_formulas()._exact_cdf(y)
        except NotImplementedError:
            samples = self._samples()
            return (samples <= y).sum(0).double() / len(samples)

    def quantile(self, level: float) -> Tensor:
        """The smallest y with cdf(y) ≥ level, for each row and column."""
        try:
            return self._with_formulas()._exact_quantile(level)
        except NotImplementedError:
            samples = self._samples()
            return samples.kthvalue(math.ceil(level * len(samples)), 0).values.double()

    def _with_formulas(self) -> "Mixture":
        """A sample would miss the quantile of a large count by many."""
        first = next(iter(self._parts))
        is_count = isinstance(first, Stacked) and isinstance(first.each[0], COUNT_FAMILIES)
        return Mixture([first.as_one()]) if is_count else self

    def _samples(self) -> Tensor:
        count = math.ceil(SAMPLES / sum(part.batch_shape[0] for part in self._parts))
        with seeded(spawn_seed(self._seed, 2)):
            samples = [part.sample((count,)).flatten(0, 1) for part in self._parts]
        return samples[0] if len(samples) == 1 else torch.cat(samples)

    def _exact_cdf(self, y: Tensor) -> Tensor:
        if (cdf := self._average(lambda part: _cdf(part, y))).isnan().any():
            raise NotImplementedError
        return cdf

    def _exact_quantile(self, level: float, tolerance: float = TOLERANCE) -> Tensor:
        first = next(iter(self._parts))
        if isinstance(first, LeanLogNormal):  # Its moments would bracket too loosely.
            logs = Mixture([part.in_logs() for part in self._parts]).quantile(level)
            return logs.clamp_max(math.log(torch.finfo(logs.dtype).max) - 1).exp()
        mean, epistemic, aleatoric = self.moments()
        if not (std := (epistemic + aleatoric).sqrt()).isfinite().all():
            raise NotImplementedError
        # Cantelli's inequality brackets a quantile of any distribution.
        low = mean - std * math.sqrt((1 - level) / level)
        high = mean + std * math.sqrt(level / (1 - level))
        if first.support.is_discrete:
            return self._count_quantile(level, low.floor().clamp_min(0) - 1, high.ceil())
        if first.support is not constraints.real:
            lowest, highest = self.support()
            low, high = low.maximum(lowest), high.minimum(highest)
        guess = mean + std * NormalDist().inv_cdf(level)
        guess = torch.where((low < guess) & (guess < high), guess, (low + high) / 2)
        return self._newton(level, guess, low, high, tolerance * std)

    def interval(self, tail: float, noise: bool) -> tuple[Tensor, Tensor]:
        """With `tail` left out at each end: of a new observation or, without `noise`, its mean."""
        if noise:
            return self.quantile(tail), self.quantile(1 - tail)
        low, high = np.quantile(self.means().numpy(), [tail, 1 - tail], axis=0)
        return torch.from_numpy(low), torch.from_numpy(high)

    def _count_quantile(self, level: float, low: Tensor, high: Tensor) -> Tensor:
        """Above `low` and up to `high`. A CDF of large counts is slow, so few are worked out."""
        if not all(isinstance(part, COUNT_FAMILIES) for part in self._parts):
            return self._bisect_counts(level, low, high)
        guess = self._count_guess(level)
        for turn in range(MAX_ITERATIONS):
            if not (unsure := high - low > (high * 2**-50).clamp_min(1)).any():
                break
            # Newton's method may wander between distant draws, so later turns also bisect.
            is_trusted = guess.isfinite() & (turn < NEWTON_TURNS or turn % 2 == 1)
            y = guess.where(is_trusted, (low + high) / 2).ceil().clamp(low + 1, high - 1)[unsure]
            own = Mixture([_counts_at(part, unsure) for part in self._parts])
            excess, mass = own._excess_and_density(y, level)
            low[unsure] = y.where(excess < 0, (y - 1).where(excess < mass, low[unsure]))
            high[unsure], guess[unsure] = y.where(excess >= 0, high[unsure]), y - excess / mass
        return high + 0.0  # Not −0.

    def _count_guess(self, level: float) -> Tensor:
        """A power of a count is nearly Gaussian: ⅔ for Poisson's, and ⅓ if it varies far more."""
        mean, variance = self.means(), self.each(lambda part: part.variance)
        power = ((1 + mean.sum(0) / variance.sum(0)) / 3).clamp_max(1)
        centre, spread = (mean.log() * power).exp(), (variance / mean.square()).clamp_max(1)
        location, scale = (
            centre * (1 - power * (1 - power) / 2 * spread),
            centre * power * spread.sqrt(),
        )
        gaussians = Mixture([LeanNormal(location, scale, validate_args=False)])
        try:
            return gaussians._exact_quantile(level, 1e-5).clamp_min(0) ** (1 / power) - 0.5
        except NotImplementedError:  # A mean of zero has no such Gaussian.
            return mean.mean(0)

    def _excess_and_density(self, y: Tensor, level: float) -> tuple[Tensor, Tensor]:
        """By how much the CDF exceeds `level` at `y`, and how fast it rises there."""
        cdf, density, count = torch.zeros_like(y), torch.zeros_like(y), 0
        for part in self._parts:
            for below, at in _cdfs_and_densities(part, y):
                cdf, density, count = cdf + _sum(below), density + _sum(at), count + len(below)
        if cdf.isnan().any():
            raise NotImplementedError
        return cdf / count - level, density / count

    def _bisect_counts(self, level: float, low: Tensor, high: Tensor) -> Tensor:
        for _ in range(MAX_ITERATIONS):
            if (high - low <= 1).all():
                break
            middle = ((low + high) / 2).ceil()
            reached = self._exact_cdf(middle) >= level
            low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
        return high + 0.0  # Not −0.

    def _newton(
        self, level: float, y: Tensor, low: Tensor, high: Tensor, tolerance: Tensor
    ) -> Tensor:
        """Newton's method, which bisects instead when a step leaves the bracket or stalls."""
        move, target = high - low, NormalDist().inv_cdf(level)
        for _ in range(MAX_ITERATIONS):
            excess, density = self._excess_and_density(y, level)
            low, high = torch.where(excess < 0, y, low), torch.where(excess < 0, high, y)
            # On the scale of Gaussian scores, the CDF is nearly a straight line.
            score = torch.special.ndtri(level + excess)
            step = (score - target) * (-score.square() / 2).exp() / (density * math.tau**0.5)
            trusted = (y - step >= low) & (y - step <= high) & (step.abs() <= move / 2)
            trusted |= step.abs() <= tolerance
            new = torch.where(trusted, y - step, (low + high) / 2)
            move, y = (new - y).abs(), new
            if (move <= tolerance.where(~trusted, LAST_STEP * tolerance)).all():
                break
        return y


class Shifted(Mixture):
    """Draws whose locations the curvature has shifted from those of the `plain` likelihoods.

    Far from the data the shifts dwarf the noise, and the draws alone would give a row of spikes.
    The shifts are Gaussian, so densities and quantiles integrate over them, column by column.
    If only a part of them is, that part leads from the `plain` likelihoods to the `ends`.
    """

    def __init__(
        self,
        parts: Iterable[Any],
        plain: Sequence[Any],
        seed: int,
        ends: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(parts, seed)
        self._plain, self._ends = plain, ends

    @cached_property
    def _integrated(self) -> Mixture:
        parts = []
        for part, plain in zip(self._ends or self._parts, self._plain, strict=True):
            shifts = part.loc - plain.loc
            df = max(2.0, float(part.df.min())) if isinstance(part, StudentT) else math.inf
            share = 1.0 if df > NEARLY_GAUSSIAN_DF else ABSORBED_SHARE
            absorbed = share * (1 - 2 / df) * shifts.square().mean(0)
            absorbed = absorbed.unsqueeze(-1) if isinstance(part, NormalMixture) else absorbed
            location = plain.loc.add(shifts, alpha=math.sqrt(1 - share))
            parts.append(_moved(part, location, (part.scale.square() + absorbed).sqrt()))
        return Mixture(parts, self._seed)

    def with_noise_scale(self, factor: float) -> "Shifted":
        ends = self._ends and [_rescaled(each, factor) for each in self._ends]
        return Shifted(super().with_noise_scale(factor)._parts, self._plain, self._seed, ends)

    def log_prob(self, targets: LogLikelihood) -> Tensor:
        return self._integrated.log_prob(targets)

    def element_log_probs(self, targets: LogLikelihood) -> Tensor:
        return self._integrated.element_log_probs(targets)

    def joint_terms(self, targets: LogLikelihood) -> list[Tensor]:
        terms = self._integrated.joint_terms(targets)
        for part, plain, whole in zip(
            self._ends or self._parts, self._plain, self._integrated._parts, strict=True
        ):
            terms += Coupling.of(part, whole, _cdf, part.loc - plain.loc, targets)
        return terms

    def cdf(self, y: Tensor) -> Tensor:
        return self._integrated.cdf(y)

    def quantile(self, level: float) -> Tensor:
        return self._integrated.quantile(level)


def _expected(part: Any) -> Tensor:
    return part.probs if isinstance(part, Categorical) else part.mean


def _summed_variance(part: Any, means: Tensor) -> Tensor:
    if isinstance(part, Normal) and not part.scale.stride(0):  # The draws share one noise.
        return len(means) * part.scale[0].square()
    return _sum(means * (1 - means) if isinstance(part, Categorical) else part.variance)


def _sum(by_draw: Tensor) -> Tensor:
    """A lone draw is not copied."""
    return by_draw[0] if len(by_draw) == 1 else by_draw.sum(0)


def _counts_at(part: Any, elements: Tensor) -> Any:
    if isinstance(part, Poisson):
        return Poisson(part.rate[:, elements], validate_args=False)
    family = Binomial if isinstance(part, Binomial) else NegativeBinomial
    total, logits = part.total_count[:, elements], part.logits[:, elements]
    return family(total, logits=logits, validate_args=False)


def _rescaled(part: Any, factor: float) -> Any:
    return _moved(part, part.loc, part.scale * factor)


def _moved(part: Any, location: Tensor, scale: Tensor) -> Any:
    part = copy.copy(part)
    part.loc, part.scale = location, scale
    return part


def _cdfs_and_densities(part: Any, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Those of some draws at a time. Gaussians share work, in pieces that stay in the cache."""
    if not isinstance(part, Normal):
        yield _cdf(part, y), part.log_prob(y).exp()
        return
    size = 1 + CACHED_NUMBERS // y.numel()
    for location, scale in zip(part.loc.split(size), part.scale.split(size), strict=True):
        slope = 0.5**0.5 / (scale if scale.stride(0) else scale[0])
        z = (location - y).mul_(slope)
        yield z.erfc().mul_(0.5), z.square_().neg_().exp_().mul_(slope / math.pi**0.5)


def _cdf(part: Any, y: Tensor) -> Tensor:
    if isinstance(part, Normal):
        return torch.special.ndtr((y - part.loc) / part.scale)
    if isinstance(part, StudentT):
        from scipy.special import stdtr

        return torch.from_numpy(stdtr(part.df.numpy(), ((y - part.loc) / part.scale).numpy()))
    if isinstance(part, Poisson):
        return torch.special.gammaincc(y.floor().clamp_min(0) + 1, part.rate) * (y >= 0)
    if isinstance(part, NegativeBinomial | Binomial):
        from scipy.special import betainc

        counts, failure = y.floor().clamp_min(0), (-part.logits).sigmoid().numpy()
        failures = part.total_count - counts * isinstance(part, Binomial)
        below = torch.from_numpy(betainc(failures.numpy(), counts.numpy() + 1, failure))
        return below.where(failures > 0, 1) * (y >= 0)
    if isinstance(part, Stacked) or (part.support.is_discrete and y.max() > SUMMED_COUNTS):
        raise NotImplementedError
    if part.support.is_discrete:
        each = (y.new_tensor(count) for count in range(int(y.max()) + 1))
        return sum((part.log_prob(k).exp() * (k <= y) for k in each), torch.zeros_like(part.mean))
    return part.cdf(y)
