"""What the curvature at one point misses of a hierarchy, found from draws around that point."""

import math

import torch
from torch import Tensor

from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.joint import LogJoint, flattened
from pyro_mcd.curvature.sites import CoveredSites

# Pairs of opposite draws. There are fewer if latent numbers × rows × pairs would pass the budget.
MOST_PAIRS, FEWEST_PAIRS, BUDGET = 64, 4, 5e7
# In units of the guide's spreads, the change in the Hessian below which the posterior is Gaussian.
NEGLIGIBLE = 0.3
# The share by which a model's bends may add to its draws' misfit, if they are to go through it.
ADDED_MISFIT = 0.3


def pair_count(joint: LogJoint, numbers: int) -> int:
    pairs = min(MOST_PAIRS, int(BUDGET / (numbers * (len(joint.data) + numbers))))
    return pairs if pairs >= FEWEST_PAIRS else 0


def response(sites: CoveredSites, joint: LogJoint, spreads: Tensor) -> Tensor:
    """What the precision gains if the ELBO's Hessian takes the place of the log joint's.

    The guide's `spreads` follow its means there, as the effects' spread follows a hierarchy's
    scale. This is the linear response of Giordano, Broderick and Jordan. For a Gaussian it is zero.
    """
    free = spreads > 0
    gain = spreads.new_zeros(sites.size, sites.size)
    if not (count := int(free.sum())) or not (pairs := pair_count(joint, count)):
        return gain
    units = spreads.diag()[free]

    def downhill(noise: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient and the Hessian of −log p, in units of the spreads."""
        gradient, hessian = joint.downhill(sites, noise @ units, units)
        return units @ gradient, hessian @ units.T

    # Each number takes evenly spaced quantiles, in an order of its own.
    levels = torch.special.ndtri((torch.rand(pairs, count).argsort(0) + 0.5) / (2 * pairs))
    noises = (levels * (2 * torch.randint(2, levels.shape) - 1)).to(spreads)
    noises /= noises.square().mean(0).sqrt()
    at_centre = downhill(0 * noises[0])[1]
    if all(
        (downhill(n)[1] - at_centre).norm(dim=0).max() < NEGLIGIBLE for n in noises[:FEWEST_PAIRS]
    ):
        return gain
    means, mixed, scales = at_centre.new_zeros(3, count, count)
    for noise in torch.cat([noises, -noises]):
        gradient, hessian = downhill(noise)
        # The centre's share of the last two is known exactly, so only the rest is averaged.
        change = hessian - at_centre
        means += change / (2 * pairs)
        mixed += change * noise / (2 * pairs)
        pull = (gradient - at_centre @ noise) * noise
        scales += (change * noise * noise[:, None] + pull.diag()) / (2 * pairs)
    root, failed = torch.linalg.cholesky_ex(scales + 2 * at_centre.diagonal().diag())
    if failed:  # The guide is at no optimum, so it has no response.
        return gain
    turned = torch.linalg.solve_triangular(root, mixed.T, upper=False)
    gain[free[:, None] & free] = (
        (means - turned.T @ turned) / spreads[free] / spreads[free, None]
    ).flatten()
    return gain


def log_scale_variances(variances: Tensor, of_guide: Tensor) -> Tensor:
    """Of logarithms, such that their exponentials widen only linearly beyond the guide's.

    A scale's logarithm owes its variance to a long left tail. A Gaussian would mirror that tail,
    and the exponential would blow it up.
    """
    wanted = of_guide.exp() * (of_guide.expm1() + variances - of_guide)
    return ((1 + (1 + 4 * wanted).sqrt()).log() - math.log(2)).minimum(variances)


@torch.no_grad()
def bends(sites: CoveredSites, joint: LogJoint) -> bool:
    """Whether the location is not linear in the sites, as a non-centred hierarchy's is not."""
    model, centre, x = joint.model, flattened(sites.weights), next(joint.batches()).x
    step = 0.3 * torch.randn_like(centre)
    each = (sites.values(sites.split(centre + sign * step)) for sign in (-1, 0, 1))
    outputs = [model.outputs_of_one(values, x) for values in each]
    low, middle, high = (own[..., : model.location_width(own)] for own in outputs)
    return bool((low + high - 2 * middle).norm() > 1e-3 * (high - low).norm())


@torch.no_grad()
def fit_the_rows(sites: CoveredSites, joint: LogJoint, curvature: Curvature) -> bool:
    """Whether draws that go through the model itself do so nearly as well as linearised ones."""
    if not (pairs := pair_count(joint, sites.size)):
        return False
    centre = flattened(sites.weights)
    moves = curvature.root_times(torch.randn(pairs, sites.size).to(curvature.scale)).to(centre)
    points = [sites.named(centre + move) for move in (0 * centre, *moves, *-moves)]
    each = [torch.stack([joint.terms(p, b)[0] for p in points]) for b in joint.batches()]
    fits = torch.stack(each).sum(0)
    # Linearised, each effective parameter costs half a nat. The rest is for the noise's own sites.
    allowed = (1 + ADDED_MISFIT) * curvature.effective_parameters + 3
    return bool(2 * (fits[0] - fits[1:].mean()) < allowed)


def volume_change(sites: CoveredSites, joint: LogJoint, move: Tensor) -> float:
    """How much of the other numbers' log volume this move takes away. A mode is blind to that."""
    every = torch.eye(sites.size)
    before, after = (joint.downhill(sites, each, every)[1].diagonal() for each in (0, move))
    return float((after / before)[move == 0].log().nansum()) / 2
