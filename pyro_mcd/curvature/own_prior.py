"""Σ = (G + P)⁻¹ for a hand-written model, where P is the curvature of all but its location."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.limits import check_limit
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.gauss_newton import gauss_newton, gauss_newton_matrix
from pyro_mcd.curvature.jacobian import Jacobian
from pyro_mcd.curvature.joint import LogJoint, derivatives, flattened
from pyro_mcd.curvature.response import (
    bends,
    fit_the_rows,
    log_scale_variances,
    response,
    volume_change,
)
from pyro_mcd.curvature.sites import CoveredSites, Use
from pyro_mcd.data.dataset import Dataset, Examples
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.fitted import FittedGuide
from pyro_mcd.models.hand_written.model import HandWritten

# The whole of P is kept for up to this many numbers by default, and this many if it is asked for.
WHOLE, MOST_WHOLE = 1024, 4096
# Random vectors that estimate P's diagonal. One is exact if the priors are independent.
PROBES = 64
# A site's effect on the location that is this small beside that on the noise is rounding.
ROUNDING = 1e-5
# Each effect is found from so many random sums, since a single one can be near zero by chance.
EFFECT_PROBES = 5
# Where P is negative, it may take the precision down to this share of what it is without that.
LEAST_SHARE = 0.25
SINGULAR = 1e-12
# A bounded site is astray if its log or logit has this standard deviation beyond the guide's, or if
# one of a scale's changes the log volume that is left to the other sites by this much.
WIDEST_LOG, MOST_VOLUME = 2.5, 2.0
FOR_HIERARCHIES = 'For a hierarchy, leave guide out, or take "mean-field+curvature".'
SPREAD_DRAWS = 200


def check_size(structure: bool | str | None, numbers: int) -> None:
    if structure == "full":
        remedy = 'use curvature="low-rank" or "diagonal"'
        check_limit("latent numbers of a model's full curvature", numbers, MOST_WHOLE, remedy)


def under_own_prior(
    sites: CoveredSites, guide: FittedGuide, data: Dataset, structure: bool | str, seed: int
) -> Curvature:
    """The sites that the guide drops keep their masks. The others have only this spread."""
    model, rates = sites.model, guide.drop_rates()
    assert isinstance(model, HandWritten)
    check_size(structure, sites.size)
    joint = LogJoint(model, data)
    with seeded(seed, model.device):
        located = _located(sites, joint)
        uses: dict[str, Use] = {
            name: "direct" if name not in located else "added" if rates.get(name) else "linear"
            for name in sites.uses
        }
        sites = CoveredSites(model, sites.weights, uses)
        spreads = _spreads(sites, guide, seed)
        is_bent = model.holds_no_network and bends(sites, joint)
        if structure == "full" or (structure is True and sites.size <= WHOLE):
            curvature = _whole(sites, joint, spreads, is_bent and bool(spreads.all()))
        else:
            curvature = _with_diagonal_prior(sites, joint, structure, seed)
        curvature = _with_scales_in_bounds(curvature, sites, joint, spreads, is_bent)
        if is_bent and spreads.all() and fit_the_rows(sites, joint, curvature):
            uses = dict.fromkeys(uses, "direct")
    return replace(curvature, sites=uses)


def _spreads(sites: CoveredSites, guide: FittedGuide, seed: int) -> Tensor:
    """The guide's unconstrained standard deviations, or zero for a network's numbers."""
    spreads = {name: torch.zeros_like(centre) for name, centre in sites.centre.items()}
    families = guide.families() if isinstance(guide, AutoFamily) else {}
    for name, site in sites.model.sites.items():
        if name in families and (pair := families[name].gaussian_parameters()):
            if pair[1] is not None and site.role == "latent" and sites.uses[name] != "added":
                spreads[name] = pair[1].detach().exp()
        elif guide.has_spread and site.role == "latent":
            (drawn,) = guide.sampler([name], SPREAD_DRAWS, seed)(range(SPREAD_DRAWS))
            free = drawn if site.transform is None else site.transform.inv(drawn)
            spreads[name] = (free - free[0]).std(0)
    return flattened([*spreads.values()]).double()


def _with_scales_in_bounds(
    curvature: Curvature, sites: CoveredSites, joint: LogJoint, spreads: Tensor, is_bent: bool
) -> Curvature:
    """A scale is a number that its site's transform takes the exponential of."""
    far = sites.values([torch.full_like(weight, 50) for weight in sites.weights])
    pairs = zip(far, sites.weights, strict=True)
    is_scale = flattened([torch.full_like(w, bool(v.abs().max() > 1e9)) for v, w in pairs]) > 0
    kept = 1 - ((1 - (1 - curvature.shrinkage) ** 2) @ curvature.basis.square())
    variances = (curvature.scale.square() * kept).double()
    tamed = log_scale_variances(variances, spreads.square())
    tamed = tamed.where(is_scale & (spreads > 0), variances)
    # The mode of a share can lie at an end of its range too, where its logit has no curvature.
    transforms = (sites.model.sites[name].transform for name in sites.uses)
    pairs = zip(transforms, sites.weights, strict=True)
    is_bounded = flattened([torch.full_like(w, t is not None) for t, w in pairs]) > 0
    is_astray = is_bounded & ~(tamed.sqrt() < spreads + WIDEST_LOG)
    if is_bent and not (spreads.any() or is_astray.any()) and sites.size <= WHOLE:
        move = flattened(sites.tangents((tamed.sqrt() * is_scale)[None]))
        if move.any() and volume_change(sites, joint, move) > MOST_VOLUME:
            is_astray = move > 0
    if names := sites.names_where(is_astray):
        raise ValueError(
            f"the fit has left the sites {names} far from the bulk of their posterior, so no "
            f"Gaussian around them is near it. {FOR_HIERARCHIES} "
            "Do the same for a rate with no events."
        )
    return replace(curvature, scale=curvature.scale * (tamed / variances).sqrt().to(kept))


def _with_diagonal_prior(
    sites: CoveredSites, joint: LogJoint, structure: bool | str, seed: int
) -> Curvature:
    probes = (2 * torch.randint(2, (PROBES, sites.size)) - 1).to(sites.weights[0])
    diagonal = (_prior_times(sites, joint, probes) * probes).mean(0)
    diagonal = diagonal.abs().maximum(_least_precision(sites))
    _check_determined(sites, ~(diagonal > 0), 'give them proper priors, or use curvature="full"')
    batches, rows, units = joint.data.batches(seed), len(joint.data), diagonal.rsqrt()
    return Curvature.of(gauss_newton(Jacobian(sites), batches, rows, structure, units, seed), 1.0)


def _whole(sites: CoveredSites, joint: LogJoint, spreads: Tensor, is_bent: bool) -> Curvature:
    rows, outputs = gauss_newton_matrix(Jacobian(sites), joint.batches())
    every, gain = torch.eye(sites.size), response(sites, joint, spreads)
    precision = _precision(sites, rows, _prior_times(sites, joint, every) + gain)
    if is_bent:
        # G leaves a scale too sure where the rows say little of its effects, and the whole Hessian
        # does so where they say much. The mean of the two covariances serves both.
        other = _precision(sites, rows, joint.downhill(sites, 0, every)[1] - rows + gain)
        precision = precision @ torch.linalg.solve(precision + other, 2 * other)
    unit = precision.diagonal().rsqrt()
    effective = torch.linalg.solve(*(m * unit * unit[:, None] for m in (precision, rows))).trace()
    return Curvature.of_precision(precision, float(effective), outputs)


def _precision(sites: CoveredSites, rows: Tensor, prior: Tensor) -> Tensor:
    prior = (prior + prior.T) / 2
    least = _least_precision(sites)
    prior += ((least - prior.diagonal()).clamp_min(0) * (least > 0)).diag()
    if not (rows + prior).isfinite().all():
        raise ValueError("the model's derivatives are not finite on the training rows")
    remedy = f"give them proper priors, or remove a column that repeats others. {FOR_HIERARCHIES}"
    unit = (rows.diagonal() + prior.diagonal().abs()).rsqrt()
    _check_determined(sites, unit.isinf(), remedy)
    rows, prior = rows * unit * unit[:, None], prior * unit * unit[:, None]
    # A hierarchy's prior is a saddle. It counts as it is, so far as the sum stays well positive.
    values, vectors = torch.linalg.eigh(prior)
    values, vectors = torch.linalg.eigh(rows + (vectors * values.abs()) @ vectors.T)
    _check_determined(sites, vectors[:, values < SINGULAR].square().sum(1) > 0.01, remedy)
    root, inverse_root = vectors * values.sqrt(), vectors * values.rsqrt()
    shares, turn = torch.linalg.eigh(inverse_root.T @ (rows + prior) @ inverse_root)
    root = root @ turn
    return (root * shares.clamp_min(LEAST_SHARE)) @ root.T / unit / unit[:, None]


@torch.enable_grad()
def _located(sites: CoveredSites, joint: LogJoint) -> set[str]:
    """The sites that the observation's location depends on."""
    model, leaves = joint.model, [weight.clone().requires_grad_() for weight in sites.weights]
    effects = torch.zeros(2, len(leaves))
    for batch in joint.batches():
        outputs = model.outputs_of_one(sites.values(leaves), batch.x)
        halves = outputs.tensor_split([model.location_width(outputs)], -1)
        for effect, part in zip(effects, halves, strict=True):
            for _ in range(EFFECT_PROBES if part.requires_grad else 0):
                total = (part * torch.randn_like(part)).sum()
                found = torch.autograd.grad(total, leaves, None, True, materialize_grads=True)
                effect += torch.stack([gradient.abs().max() for gradient in found]).cpu()
    reaches = effects[0] > ROUNDING * effects[1]
    return {name for name, is_so in zip(sites.uses, reaches, strict=True) if is_so}


def _prior_times(sites: CoveredSites, joint: LogJoint, vectors: Tensor) -> Tensor:
    """P v. It has the prior, any factors, and what y says of the sites that set its noise."""

    def log_density(batch: Examples, flat: Tensor) -> Tensor:
        free = sites.named(flat)
        noise = sites.centre | {n: free[n] for n, use in sites.uses.items() if use == "direct"}
        return joint.terms(noise, batch)[0] + joint.terms(free, batch)[1]

    point = flattened(sites.weights)
    found = (derivatives(partial(log_density, b), point, vectors)[2] for b in joint.batches())
    return -sum(found, point.new_zeros(()))


def _least_precision(sites: CoveredSites) -> Tensor:
    """One over each prior's variance. A Laplace prior has no curvature, yet it does constrain."""
    model = sites.model
    assert isinstance(model, HandWritten)
    trace = model.run(
        dict(zip(model.sites, sites.values(sites.weights), strict=True)), *model.example
    )
    least = []
    for name, centre in sites.centre.items():
        try:
            known = sites.transforms[name] is None and torch.is_tensor(trace[name]["fn"].variance)
        except NotImplementedError:
            known = False
        precision = 1 / trace[name]["fn"].variance.detach() if known else torch.zeros_like(centre)
        least.append(precision.nan_to_num(0).expand(centre.shape))
    return flattened(least).double()


def _check_determined(sites: CoveredSites, is_free: Tensor, remedy: str) -> None:
    if names := sites.names_where(is_free):
        raise ValueError(
            f"neither the prior nor the rows limit the sites {names} in some direction, so they "
            f"have no curvature: {remedy}"
        )
