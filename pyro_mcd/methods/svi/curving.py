"""Giving trained members their curvature."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.turns import yield_to_threads
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.gauss_newton import Spectrum, Weighted, gauss_newton
from pyro_mcd.curvature.precision import solve_precision
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.likelihoods.densities import LeanLogNormal
from pyro_mcd.models.batch import Batch, take, to_device
from pyro_mcd.predictive.draws import Member
from pyro_mcd.settings.building import prior_units
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.spread import CURVATURE_SCALES, Scored, choose_spread

# Labels with no held-out rows are scored on up to this many rows, and this many activations.
LABEL_ROWS, LABEL_ACTIVATIONS, LABEL_DRAWS = 1000, 2**26, 32
NOISE_ITERATIONS = 5
# With few rows, the curvature's prior spreads the function at most this many times the noise.
WIDEST_PRIOR = 2.0


@torch.inference_mode(False)
def curve(
    members: Sequence[Member], data: Dataset, settings: Settings, seed: int
) -> tuple[list[Curvature], Settings]:
    """Each member's curvature, and the settings with its structure and scale filled in."""
    curvatures = []
    for index, member in enumerate(members):
        yield_to_threads()
        own_seed = spawn_seed(seed, index, 3)
        batches = ((x, weights) for x, _, weights in data.batches(own_seed))
        curvatures.append(Curvature.of(*_spectrum(member, batches, len(data), settings, own_seed)))
    scale = settings.curvature_scale
    if (
        scale is None
        and data.targets.classes is not None
        and settings.curvature_prior == "evidence"
    ):
        scale = _scale_for_labels(members, curvatures, data, seed)
    settings = replace(settings, curvature=curvatures[0].structure, curvature_scale=scale or 1.0)
    return [curvature.scaled(scale or 1.0) for curvature in curvatures], settings


def widen_for_few_rows(
    members: Sequence[Member], data: Dataset, rows: Tensor, settings: Settings
) -> Settings:
    """Set the noise and the curvature's scale of a fit to a few distinct `rows`.

    A network can pass through them all, and none can be held out to show it up.
    """
    x, y, scales = take(data.x, rows), data.y[rows], [1.0]
    for member in members:
        _widen_noise(member, x, y, settings)
        spectrum, prior = _spectrum(member, [(x, None)], len(y), settings, 0)
        if prior is None:
            # At the rows, the mean of J Jᵀ / λ over the noise's variance.
            precision = solve_precision(spectrum, spectrum.values, None).prior
            ratio = float(spectrum.values.sum()) / precision / spectrum.observations
            scales.append(WIDEST_PRIOR / ratio**0.5)
    return settings.filled({"curvature_scale": float(f"{min(scales):.2g}")})


def _widen_noise(member: Member, x: Batch, y: Tensor, settings: Settings) -> None:
    """To the squared residuals, and one more of the target's spread, over the degrees of freedom.

    That spread comes from the same few rows, so the result is widened as Student's interval is.
    """
    from scipy.special import ndtri, stdtrit

    likelihood, jacobian, rows = member.network.likelihood, member.jacobian(), len(y)
    for _ in range(NOISE_ITERATIONS):
        fitted = Curvature.of(
            *_spectrum(member, [(x, None)], rows, settings, 0)
        ).effective_parameters
        freedom = 1 + max(0.0, rows - fitted / y.shape[1])
        with jacobian.differentiating():
            noise = likelihood(jacobian.outputs(jacobian.prepared(x)).double())
        noise, observed = (
            (noise.in_logs(), y.log()) if isinstance(noise, LeanLogNormal) else (noise, y)
        )
        squares = (noise.mean - observed.to(noise.mean)).square().sum(
            0
        ) + likelihood.target_unit() ** 2
        likelihood.scale_noise((squares / freedom / noise.variance.mean(0)).sqrt())
    likelihood.scale_noise(float(stdtrit(max(1, rows - 1), 0.95) / ndtri(0.95)))


def _spectrum(
    member: Member, batches: Iterable[Weighted], rows: int, settings: Settings, seed: int
) -> tuple[Spectrum, float | None]:
    units, prior = prior_units(settings, member.network)
    return gauss_newton(
        member.jacobian(), batches, rows, settings.curvature or True, units, seed
    ), prior


def _scale_for_labels(
    members: Sequence[Member], curvatures: Sequence[Curvature], data: Dataset, seed: int
) -> float:
    """The widest that costs the training rows little. Rows that are fitted surely give little G."""
    model, scored, rows = members[0].network, [], 0
    with seeded(seed):
        for x, y, _ in data.batches(seed):
            example = model.network_input(to_device(take(x, slice(2)), curvatures[0].scale.device))
            activations = sum(model.runner.widths(example).values())
            wanted = min(LABEL_ROWS, math.ceil(LABEL_ACTIVATIONS / max(1, activations))) - rows
            if wanted <= 0:
                break
            scored.append(Scored(members, curvatures, take(x, slice(wanted)), y[:wanted]))
            rows += len(scored[-1].y)
    scales = [scale for scale in CURVATURE_SCALES if scale <= 1]
    return choose_spread(scored, scales, [1.0], LABEL_DRAWS, seed)[0]
