"""Bringing a hand-written model's latent variables to their optimum, or saying that they are not.

Adam moves each number about as far at every step, so it crawls where columns are unscaled or
correlated. Newton's step is the same in any units, so it both measures and closes what is left.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import notify
from pyro_mcd.curvature.joint import LogJoint, derivatives, flattened
from pyro_mcd.curvature.sites import CoveredSites
from pyro_mcd.data.dataset import Dataset, Examples
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.predictive.member import Member

# Distances from the optimum, in posterior standard deviations: the one that is reported, the one
# that is closed, and where closing ends. The first two are beyond this many standard errors.
REPORTED, CLOSED, CONVERGED, STANDARD_ERRORS = 1.0, 0.1, 0.02, 4
PAIRS, HESSIAN_DRAWS = 8, 4
MOST_NUMBERS, MOST_STEPS, MOST_HALVINGS = 512, 60, 30
FLAT = 1e-7
# A step of up to this many standard deviations is taken without checking that it gains.
TRUSTED = 0.5
# Steps are halved from then on if one takes back this share of the last.
SWING = 0.5


@dataclass(frozen=True)
class _Elbo:
    """The expected log joint as a function of the means of `sites`, over fixed draws.

    Each of the `offsets` from those means is followed by its negative, which cancels most of the
    noise. `draws` has the values of the other sites. Unless it `is_skewed`, a few of the draws
    serve for the Hessian.
    """

    joint: LogJoint
    sites: CoveredSites
    draws: list[dict[str, Tensor]]
    offsets: Tensor
    is_point: bool
    is_skewed: bool = False

    @classmethod
    def of(cls, member: Member, names: list[str], data: Dataset, seed: int) -> "_Elbo":
        model, guide = member.model, member.guide
        assert isinstance(model, HandWritten)
        transforms = model.transforms()
        sites = CoveredSites(model, guide.centres(transforms), dict.fromkeys(names, "direct"))
        drawn = guide.sampler(list(transforms), PAIRS, spawn_seed(seed, 5))(range(PAIRS))
        free = {
            name: values if t is None else t.inv(values)
            for (name, t), values in zip(transforms.items(), drawn, strict=True)
        }
        offsets = torch.cat([(free[n] - sites.centre[n]).reshape(PAIRS, -1) for n in names], 1)
        draws = [{n: values[draw // 2] for n, values in free.items()} for draw in range(2 * PAIRS)]
        joint = LogJoint(model, data)
        if not guide.has_spread or (offsets == offsets[0]).all():
            return cls(joint, sites, draws[:1], torch.zeros_like(offsets[:1]), is_point=True)
        return cls(joint, sites, draws, torch.stack([offsets, -offsets], 1).flatten(0, 1), False)

    def _term(self, draw: int, batch: Examples, means: Tensor) -> Tensor:
        moved = zip(self.sites.uses, self.sites.split(means + self.offsets[draw]), strict=True)
        own, rest = self.joint.terms(self.draws[draw] | dict(moved), batch, not self.is_point)
        return own + rest

    def value(self, means: Tensor) -> float:
        draws = range(len(self.draws))
        terms = (self._term(d, batch, means) for batch in self.joint.batches() for d in draws)
        return sum(float(term.detach()) for term in terms) / len(draws)

    def newton(self, means: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each draw's Newton step, the posterior's standard deviations, and the precisions."""
        count, is_small = len(self.draws), len(means) <= MOST_NUMBERS
        gradients = means.new_zeros(count, len(means), dtype=torch.float64)
        precision, curved = gradients.new_zeros(()), count if self.is_skewed else HESSIAN_DRAWS
        for batch in self.joint.batches():
            for draw in range(count):
                vectors = torch.eye(len(means)) if is_small and draw < curved else None
                _, gradient, hessian = derivatives(partial(self._term, draw, batch), means, vectors)
                gradients[draw] += gradient
                if vectors is not None:
                    precision = precision - hessian / min(count, curved)
        if not is_small:  # The guide's own spread stands in for the Hessian.
            variances = self.offsets.double().square().mean(0)
            return gradients * variances, variances.sqrt(), 1 / variances
        unit = precision.diagonal().abs().rsqrt().nan_to_num(0, posinf=0)
        values, vectors = torch.linalg.eigh((precision * unit * unit[:, None]).nan_to_num(0, 0, 0))
        # With the eigenvalues' sizes alone, the step goes uphill at a saddle too.
        root = unit[:, None] * vectors * values.abs().clamp_min(FLAT).rsqrt()
        return gradients @ root @ root.T, root.norm(dim=1), precision.diagonal()

    def distances(self, means: Tensor) -> Tensor:
        """How far each number surely is from its optimum."""
        steps, deviations, _ = self.newton(means)
        sure = steps.mean(0).abs() - STANDARD_ERRORS * self.error(steps)
        return (sure / deviations).nan_to_num(0)

    def error(self, steps: Tensor) -> Tensor | float:
        """The standard error of their mean, which is zero if the log joint is quadratic."""
        return 0.0 if self.is_point else steps.unflatten(0, (-1, 2)).mean(1).std(0) / PAIRS**0.5


def settle(member: Member, data: Dataset, seed: int, may_move: bool) -> None:
    """If it `may_move` them, and the guide is one of this library's, it is changed in place."""
    model, guide = member.model, member.guide
    if not isinstance(model, HandWritten) or not (names := _latent_sites(model, member)):
        return
    elbo = _Elbo.of(member, names, data, seed)
    means = flattened(elbo.sites.weights)
    distances = elbo.distances(means)
    families = guide.families() if isinstance(guide, AutoFamily) else {}
    free = [
        pair
        for name in names
        if name in families and (pair := families[name].gaussian_parameters())
    ]
    can_move = may_move and len(free) == len(names) and len(means) <= MOST_NUMBERS
    if can_move and distances.max() > CLOSED:
        if _moved_to_optimum(elbo, means, free):
            return
        elbo = _Elbo.of(member, names, data, seed)
        distances = elbo.distances(flattened(elbo.sites.weights))
    if unsettled := elbo.sites.names_where(distances > REPORTED):
        notify(
            f"Training ended before the sites {unsettled} had settled, so their posterior is "
            "wrong. Raise steps or learning_rate, or bring x and y nearer to a scale of 1."
            + " If you leave steps out, this library's guides finish by Newton's method."
            * (not may_move)
        )


def _latent_sites(model: HandWritten, member: Member) -> list[str]:
    """A deep network's weights have no one optimum to reach, and dropped ones are not Gaussian."""
    is_shallow = all(site.reads_inputs for site in model.matrices)
    rates = member.guide.drop_rates()
    return [
        name
        for name, site in model.sites.items()
        if (is_shallow or site.role == "latent") and not rates.get(name)
    ]


def _moved_to_optimum(elbo: _Elbo, means: Tensor, free: list[tuple[Tensor, Tensor | None]]) -> bool:
    """If it does not get there, the guide is left at the best point on the way."""
    # Zero marks a σ that the guide does not learn.
    scales = flattened(
        [torch.zeros_like(loc) if logs is None else logs.detach().exp() for loc, logs in free]
    )
    path = list(islice(_newton_path(elbo, means, scales), MOST_STEPS))
    end = path[-1] if path[-1].is_optimum else max(path, key=lambda point: point.elbo)
    with torch.no_grad():
        split = elbo.sites.split
        for (loc, logs), mean, scale in zip(free, split(end.means), split(end.scales), strict=True):
            loc.copy_(mean)
            if logs is not None:
                logs.copy_(scale.log())
    return end.is_optimum


class _Point(NamedTuple):
    means: Tensor
    scales: Tensor
    elbo: float
    is_optimum: bool


def _newton_path(elbo: _Elbo, means: Tensor, scales: Tensor) -> Iterator[_Point]:
    """At the optimum of a Gaussian factor, σ⁻² is the expected precision."""
    # So few draws must have exactly the guide's spread, or a skewed posterior's mean would be off.
    spreads = elbo.offsets.square().mean(0).sqrt()
    elbo = replace(elbo, offsets=elbo.offsets * (scales / spreads).where(scales * spreads > 0, 1))
    pace, previous = 1.0, torch.zeros_like(means, dtype=torch.float64)
    while True:
        before, (steps, deviations, precisions) = elbo.value(means), elbo.newton(means)
        step, wanted = steps.mean(0), precisions.rsqrt().to(scales)
        ratios = (wanted / scales).nan_to_num(1, posinf=1).clamp(0.25, 4)
        is_near = (step.abs() <= CONVERGED * deviations) & (ratios.log().abs() < CONVERGED)
        entropy = float(scales[scales > 0].log().sum())
        yield _Point(means, scales, before + entropy, bool(is_near.all()))
        if is_near.all() or not step.isfinite().all():
            return
        # In a skewed posterior the means and the σs move each other's optimum, and can swing.
        move = (step / deviations).nan_to_num(0)
        if elbo.is_skewed and move @ previous < -SWING * (previous @ previous):
            pace /= 2
        previous, step, ratios = move, pace * step, ratios**pace
        tried = (means + (step / 2**halvings).to(means) for halvings in range(MOST_HALVINGS))
        if elbo.is_point or (step.abs() > TRUSTED * deviations).any():
            means = next((each for each in tried if elbo.value(each) >= before), means)
        else:
            means = next(tried)
        is_skewed = elbo.is_skewed or bool((elbo.error(steps) > CLOSED * deviations).any())
        elbo = replace(elbo, offsets=elbo.offsets * ratios, is_skewed=is_skewed)
        scales = scales * ratios
