"""Σ = (G + P)⁻¹ for a hand-written model, where P is the curvature of all but its location."""

from collections.abc import Collection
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
from pyro_mcd.curvature.sites import CoveredSites, Use
from pyro_mcd.data.dataset import Dataset, Examples
from pyro_mcd.models.hand_written.model import HandWritten

# The whole of P is kept for up to this many numbers by default, and this many if it is asked for.
WHOLE, MOST_WHOLE = 1024, 4096
# Random vectors that estimate P's diagonal. One is exact if the priors are independent.
PROBES = 64
# A site's effect on the location that is this small beside that on the noise is rounding.
ROUNDING = 1e-5
# Where P is negative, it may take the precision down to this share of what it is without that.
LEAST_SHARE = 0.25
SINGULAR = 1e-12


def check_size(structure: bool | str | None, numbers: int) -> None:
    if structure == "full":
        remedy = 'use curvature="low-rank" or "diagonal"'
        check_limit("latent numbers of a model's full curvature", numbers, MOST_WHOLE, remedy)


def under_own_prior(
    sites: CoveredSites, dropped: Collection[str], data: Dataset, structure: bool | str, seed: int
) -> Curvature:
    """The sites that are `dropped` keep their masks. The others have only this spread."""
    assert isinstance(sites.model, HandWritten)
    check_size(structure, sites.size)
    joint, like = LogJoint(sites.model, data), sites.weights[0]
    with seeded(seed, like.device):
        located = _located(sites, joint)
        uses: dict[str, Use] = {
            name: "direct" if name not in located else "added" if name in dropped else "linear"
            for name in sites.uses
        }
        sites = CoveredSites(sites.model, sites.weights, uses)
        if structure == "full" or (structure is True and sites.size <= WHOLE):
            return replace(_whole(sites, joint), sites=uses)
        probes = (2 * torch.randint(2, (PROBES, sites.size)) - 1).to(like)
        diagonal = (_prior_times(sites, joint, probes) * probes).mean(0)
    diagonal = diagonal.abs().maximum(_least_precision(sites))
    _check_determined(sites, ~(diagonal > 0), 'give them proper priors, or use curvature="full"')
    batches, units = data.batches(seed), diagonal.rsqrt()
    spectrum = gauss_newton(Jacobian(sites), batches, len(data), structure, units, seed)
    return replace(Curvature.of(spectrum, 1.0), sites=uses)


def _whole(sites: CoveredSites, joint: LogJoint) -> Curvature:
    rows, outputs = gauss_newton_matrix(Jacobian(sites), joint.batches())
    prior = _prior_times(sites, joint, torch.eye(sites.size))
    prior = (prior + prior.T) / 2
    least = _least_precision(sites)
    prior += ((least - prior.diagonal()).clamp_min(0) * (least > 0)).diag()
    if not (rows + prior).isfinite().all():
        raise ValueError("the model's derivatives are not finite on the training rows")
    remedy = "give them proper priors, or remove a column that repeats others"
    unit = (rows.diagonal() + prior.diagonal().abs()).rsqrt()
    _check_determined(sites, unit.isinf(), remedy)
    rows, prior = rows * unit * unit[:, None], prior * unit * unit[:, None]
    # A hierarchy's prior is a saddle. It counts as it is, so far as the sum stays well positive.
    values, vectors = torch.linalg.eigh(prior)
    values, vectors = torch.linalg.eigh(rows + (vectors * values.abs()) @ vectors.T)
    _check_determined(sites, vectors[:, values < SINGULAR].square().sum(1) > 0.01, remedy)
    root, inverse_root = vectors * values.sqrt(), vectors * values.rsqrt()
    shares, turn = torch.linalg.eigh(inverse_root.T @ (rows + prior) @ inverse_root)
    shares, root, inverse_root = shares.clamp_min(LEAST_SHARE), root @ turn, inverse_root @ turn
    effective = float(((inverse_root.T @ rows @ inverse_root).diagonal() / shares).sum())
    precision = (root * shares) @ root.T / unit / unit[:, None]
    return Curvature.of_precision(precision, effective, outputs)


@torch.enable_grad()
def _located(sites: CoveredSites, joint: LogJoint) -> set[str]:
    """The sites that the observation's location depends on."""
    model, leaves = joint.model, [weight.clone().requires_grad_() for weight in sites.weights]
    effects = torch.zeros(2, len(leaves))
    for batch in joint.batches():
        outputs = model.outputs_of_one(sites.values(leaves), batch.x)
        outputs, width = outputs * torch.randn_like(outputs), model.location_width(outputs)
        for effect, part in zip(effects, outputs.tensor_split([width], -1), strict=True):
            if part.requires_grad:
                found = torch.autograd.grad(part.sum(), leaves, None, True, materialize_grads=True)
                effect += torch.stack([gradient.abs().max() for gradient in found]).cpu()
    reaches = effects[0] > ROUNDING * effects[1]
    return {name for name, is_so in zip(sites.uses, reaches, strict=True) if is_so}


def _prior_times(sites: CoveredSites, joint: LogJoint, vectors: Tensor) -> Tensor:
    """P v. It has the prior, any factors, and what y says of the sites that set its noise."""

    def log_density(batch: Examples, flat: Tensor) -> Tensor:
        free = dict(zip(sites.uses, sites.split(flat), strict=True))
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
    if names := [n for n, part in zip(sites.uses, sites.split(is_free), strict=True) if part.any()]:
        raise ValueError(
            f"neither the prior nor the rows limit the sites {names} in some direction, so they "
            f"have no curvature: {remedy}"
        )
