"""The guide of a hand-written model for which the user has named none."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from pyro_mcd._utils.notices import DivergenceError, collected_notices, notify
from pyro_mcd.curvature.joint import flattened
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.loop import step_conditions
from pyro_mcd.inference.run import Run
from pyro_mcd.methods.base import Fit
from pyro_mcd.methods.registry import METHODS
from pyro_mcd.methods.sampling.chains import Chains
from pyro_mcd.methods.sampling.method import MCLMC
from pyro_mcd.methods.sampling.potentials import ModelPotential
from pyro_mcd.methods.svi.curving import check_curvature
from pyro_mcd.models.batch import parts
from pyro_mcd.settings.settings import Settings

# The sampler takes seconds up to this many rows and latent numbers. So many inputs cost as a row.
MOST_SAMPLED, INPUTS_AS_A_ROW = 3000, 50
# It first takes this many steps for each draw, and its usual number if the chains then disagree.
QUICK_THINNING = 25


def fit_each(
    given: Settings, problems: Sequence[Problem], run: Run
) -> Sequence[Fit | DivergenceError]:
    """A network gets dropout. Any other model is sampled, or else gets a full covariance."""
    model = problems[0].hand_written
    assert model is not None
    if given.drop_rate and not model.matrices:  # The rate can only be meant for a linear layer.
        problems = [_with_weights(problem) for problem in problems]
    elif given.guide is None and run.checkpoint and (began := run.checkpoint.restore_choice(given)):
        given = replace(given, guide=began.settings.guide, curvature=began.settings.curvature)
    elif given.guide is None and model.holds_no_network and given.drop_rate is None:
        trained = _full_covariance(given, problems[0])
        # A traced step takes half a minute, which is worth it only where there is no curvature.
        modes = ["compiled"] if trained.curvature else ["compiled", "traced"]
        if _may_sample(given, problems[0], run) and _step_mode(problems[0], run) in modes:
            return [_sampled(given, problem, run) for problem in problems]
        given = trained
    given = replace(given, guide=given.guide or "dropout")
    return METHODS[given.traits.method].fit_each(given, problems, run)


def trained_further(
    fit: Fit, data: Dataset, given: Settings, seed: int, progress: bool | None
) -> Fit:
    """Of any fit. Chains go on as chains, unless this is a request that only a guide can meet."""
    if given.names_set - {"guide", "curvature"} or data.epochs or data.weights is not None:
        fit = trainable(fit, data, seed)
    return replace(fit.trained_further(data, given, seed, progress), given=fit.given)


def trainable(fit: Fit, data: Dataset, seed: int) -> Fit:
    """A sampler that the user did not ask for gives way to a guide, for what only guides can do."""
    if "model" not in fit.given or "guide" in fit.given or fit.chains is None:
        return fit
    problem = replace(Problem.resumed(data, copy.deepcopy(fit.member().model)), seed=seed)
    given = Settings(model=fit.settings.model, temperature=fit.settings.temperature)
    (trained,) = METHODS["svi"].fit_each(_full_covariance(given, problem), [problem], Run())
    if isinstance(trained, DivergenceError):
        raise trained
    return trained


def _with_weights(problem: Problem) -> Problem:
    assert problem.hand_written is not None
    return replace(problem, hand_written=problem.hand_written.with_every_layer_as_weights())


def _may_sample(given: Settings, problem: Problem, run: Run) -> bool:
    """Whether it is small, and nothing is asked for that only training by steps can give."""
    model = problem.hand_written
    assert model is not None
    trains = given.names_set - {"model", "temperature"} or given.curvature or model.own.names
    watched = run.shard or run.callback or problem.has_validation
    if trains or watched or problem.epochs or problem.weights is not None:
        return False
    inputs = sum(part.numel() for part in parts(problem.x))
    return problem.y.numel() + model.weight_count + inputs / INPUTS_AS_A_ROW <= MOST_SAMPLED


def _step_mode(problem: Problem, run: Run) -> str:
    """How a sampler's step would run. An eager one would take minutes."""
    assert problem.hand_written is not None
    potential = ModelPotential(copy.deepcopy(problem.hand_written), problem)
    start = flattened([site.start for site in potential.model.sites.values()])
    potential.frame, chains = torch.stack([start, torch.ones_like(start)]), Chains(potential, 1)
    with collected_notices(), step_conditions(1, 0, start.device):
        state = chains.starting_at(start.new_zeros(2, len(start)), 0)
        return chains.fastest_step(state, MOST_SAMPLED, run, str).mode


def _sampled(given: Settings, problem: Problem, run: Run) -> Fit:
    usual, sample = replace(given, guide="mclmc"), MCLMC.fit_each
    with collected_notices() as notices:
        (fit,) = sample(replace(usual, thinning=QUICK_THINNING), [problem], run)
    if (fit.convergence and fit.convergence.converged) or fit.records[0].interrupted:
        for notice in notices:
            notify(notice)
    else:
        (fit,) = sample(usual, [problem], run.aside())
    return replace(fit, given=given.names_set)


def _full_covariance(given: Settings, problem: Problem) -> Settings:
    """Or mean-field alone, for a distribution that curvature cannot serve."""
    plain = replace(given, guide="mean-field")
    with suppress(ValueError):
        check_curvature(curved := replace(plain, curvature=given.curvature or True), problem)
        return curved
    return plain
