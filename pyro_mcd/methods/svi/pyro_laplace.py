"""The covariance of Pyro's `AutoLaplaceApproximation`, which by itself draws only its mode."""

from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoLaplaceApproximation

from pyro_mcd._utils.notices import notify
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.own_prior import MOST_WHOLE
from pyro_mcd.data.problem import Problem
from pyro_mcd.guides.external import ExternalGuide
from pyro_mcd.predictive.member import Member


def with_pyros_covariance(member: Member, problem: Problem) -> Member:
    """Any other guide's member is returned as it is. It must still be in the problem's units."""
    guide = member.guide
    if not (isinstance(guide, ExternalGuide) and isinstance(guide.inner, AutoLaplaceApproximation)):
        return member
    if problem.epochs is not None or problem.weights is not None:
        report_point_estimate("it needs all the rows at once, and unweighted")
        return member
    guide.inner._model = (member.model,)  # A copy of Pyro's guide has forgotten it.
    with guide.own_store():
        return replace(member, curvature=pyros_covariance(guide.inner, problem.x, problem.y))


@torch.enable_grad()
def pyros_covariance(guide: Any, *args: Any) -> Curvature | None:
    """Its draws go through the model itself, as they do in Pyro."""
    if guide.latent_dim > MOST_WHOLE:
        report_point_estimate(f"its Hessian is limited to {MOST_WHOLE} weights")
        return None
    try:
        with poutine.block(), pyro.validation_enabled(False):
            gaussian = guide.laplace_approximation(*args).get_posterior()
    except torch.linalg.LinAlgError:
        report_point_estimate("the Hessian at its mode is not positive definite")
        return None
    precision = torch.cholesky_inverse(gaussian.scale_tril.detach().double())
    curvature = Curvature.of_precision(
        precision, guide.latent_dim, torch.zeros(1, dtype=torch.bool)
    )
    return replace(curvature, sites=dict.fromkeys(guide._unconstrained_shapes, "direct"))


def report_point_estimate(cause: str) -> None:
    notify(
        f"AutoLaplaceApproximation gives only a point estimate here, since {cause}. "
        'guide="laplace" has no such limit.'
    )
