"""How much validation a problem gets, and the starting value of every unset setting."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

from torch import nn

from pyro_mcd.data.problem import Problem
from pyro_mcd.guides.dropout import DEFAULT_RATE
from pyro_mcd.inference.replica import EXPENSIVE_MULTIPLICATIONS
from pyro_mcd.likelihoods.named import LIKELIHOOD_OF_KIND
from pyro_mcd.models.batch import count_examples, parts
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.settings.building import has_families
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning import numbers
from pyro_mcd.tuning.held_out import Fold, validation_folds

MODEL_BATCH, MODEL_STEPS = 512, 3000
# For an expensive network: the forward multiplications of one fit, some minutes' work on a CPU, and
# the epochs that it gets, if they are within that.
FIT_MULTIPLICATIONS = 2e12
FEWEST_EPOCHS, MOST_EPOCHS, FEWEST_STEPS = 3, 30, 100
HEAVY_ROW_MULTIPLICATIONS = 1e8
# Beyond this size a network is usually being fine-tuned, and its learning rate falls in proportion.
FINE_TUNED_WEIGHTS, LOWEST_RATE = 1e6, 5e-5
# Unless it has batch normalisation, which tolerates the usual learning rate but little dropout.
NORMALISED_DROP_RATE = 0.005


@dataclass(frozen=True, eq=False)
class Plan:
    """A search's budget: the same for every guide that is given by name or by class.

    Attributes:
        folds: the training and validation rows of each fold.
        replicas: how many replicas train in one step. A fixed number needs one compiled step.
        short, long: the two amounts of training that are tried.
        has_all_stages: whether the network is the built-in one, which can go beyond the grid.
        expensive: whether even the grid is cut down, to a few short runs one after another.
        bins: how many bins of each input are tried, if any.
        ensemble: how many members the final fit can afford.
        is_cheap: whether its replicas are small enough to be worth filling a step with.
    """

    folds: list[Fold]
    replicas: int
    short: int
    long: int
    large: bool
    has_all_stages: bool
    expensive: bool = False
    bins: int = 0
    ensemble: int = 1
    is_cheap: bool = False

    @classmethod
    def of(cls, given: Settings, problem: Problem, seed: int) -> Self:
        rows = problem.size
        large = rows >= numbers.LARGE_ROWS
        is_named = has_families(given.guide) and given.loss is None
        has_all_stages = given.is_built_in and is_named and not problem.epochs
        weights = _weights(given, problem) if has_all_stages else numbers.CHEAP_WEIGHTS
        most = 1 if large else 4 if rows <= numbers.FOUR_FOLD_ROWS else 2
        most = most if has_all_stages or (given.model is not None and is_named) else 1
        folds = validation_folds(
            problem, max(1, min(most, most * numbers.CHEAP_WEIGHTS // weights)), seed
        )
        start = with_defaults(given, problem)
        cost = step_multiplications(start.schedule.batch_size, problem)
        if cost >= EXPENSIVE_MULTIPLICATIONS:
            steps = math.ceil(numbers.CANDIDATE_SHARE * start.schedule.steps)
            return cls(folds, 1, steps, steps, large, has_all_stages=False, expensive=True)
        short, long = numbers.LARGE_STEPS if large else numbers.STEPS
        if given.effort and large:  # Too many rows to sample, so the time goes to training.
            long *= numbers.LONGER
        if not (is_cheap := has_all_stages and weights <= numbers.CHEAP_WEIGHTS):
            # A hand-written model's latent variables need the fit to converge, so it is never cut.
            long = numbers.DEARER_LONG_RUN * short if given.model is None else short
        short = math.ceil(min(short, numbers.SHORT_RUN_MULTIPLICATIONS / max(cost, 1)))
        if given.steps is not None:
            short, long = min(short, given.steps), min(long, given.steps)
        plan = cls(folds, 4 if large else 8, short, long, large, has_all_stages)
        if not has_all_stages:
            return plan
        bins = min(numbers.MOST_BINS, numbers.BINNED_INPUTS // _widths(given, problem)[0])
        return replace(
            plan,
            bins=bins if large and bins >= numbers.FEWEST_BINS else 0,
            ensemble=max(1, min(numbers.ENSEMBLE, numbers.ENSEMBLE_WEIGHTS // weights)),
            is_cheap=is_cheap,
        )


def with_defaults(given: Settings, problem: Problem) -> Settings:
    """Where a search starts, and what is used if there is none."""
    given = with_steps(given, problem)
    if problem.hand_written is not None:
        return given.filled(_model_defaults(given, problem.hand_written, problem.size))
    batch_size = _default_batch_size(problem)
    defaults: dict[str, Any] = {
        "likelihood": LIKELIHOOD_OF_KIND[problem.kind],
        "lengthscale": "learned" if given.traits.learns_scales else 1.0,
        "ensemble": 1,
        "steps": _default_steps(given.batch_size or batch_size, problem),
        "batch_size": batch_size,
        "learning_rate": _default_learning_rate(given, problem),
        "kl_warmup": 0.5,
    }
    if given.net is None:
        defaults |= numbers.SMOOTH if given.hidden is None else {"activation": "relu"}
    if given.curvature:
        defaults["curvature_prior"] = "lengthscale" if given.states_prior else "evidence"
    if given.traits.has_drop_rate:
        normalised = given.layers != "last" and _is_large_and_normalised(given.net)
        defaults["drop_rate"] = NORMALISED_DROP_RATE if normalised else DEFAULT_RATE
    return given.filled(defaults)


def _model_defaults(given: Settings, model: HandWritten, rows: int) -> dict[str, Any]:
    batch_size = min(rows, MODEL_BATCH) if model.signature.takes_batches else rows
    epoch = math.ceil(rows / (given.batch_size or batch_size))
    defaults: dict[str, Any] = {
        "ensemble": 1,
        "steps": max(MODEL_STEPS, FEWEST_EPOCHS * epoch),
        "batch_size": batch_size,
        "learning_rate": 0.02,
        "kl_warmup": 0.5 if model.matrices else 0.0,
    }
    if given.traits.has_drop_rate and model.matrices:
        defaults["drop_rate"] = DEFAULT_RATE
    return defaults


def with_steps(given: Settings, problem: Problem) -> Settings:
    """With `epochs` turned into steps."""
    if given.epochs is None:
        return given
    unset = replace(given, epochs=None)
    epoch = math.ceil(problem.size / with_defaults(unset, problem).schedule.batch_size)
    return replace(unset, steps=given.epochs * epoch)


def step_multiplications(batch_size: int, problem: Problem) -> float:
    """Those of one batch's forward pass through a user's network; 0 for the built-in one."""
    rows = min(batch_size, problem.size)
    return rows * problem.probe.multiplications if problem.probe else 0.0


def _default_batch_size(problem: Problem) -> int:
    if problem.epochs is not None:
        return count_examples(problem.x)
    if problem.probe and problem.probe.multiplications >= HEAVY_ROW_MULTIPLICATIONS:
        return 32
    return 128 if problem.size >= numbers.LARGE_ROWS else 64


def _default_steps(batch_size: int, problem: Problem) -> int:
    epoch = math.ceil(problem.size / batch_size)
    cost = step_multiplications(batch_size, problem)
    if cost < EXPENSIVE_MULTIPLICATIONS:
        return 3000 if problem.epochs is None else max(3000, FEWEST_EPOCHS * epoch)
    wanted = min(max(MOST_EPOCHS * epoch, 1000), int(FIT_MULTIPLICATIONS / cost))
    return max(wanted, FEWEST_EPOCHS * epoch, FEWEST_STEPS)


def _default_learning_rate(given: Settings, problem: Problem) -> float:
    """Adam moves every weight by about its rate, so the output moves with depth and width."""
    if given.net is None:
        fan_ins = _widths(given, problem)
    elif _is_large_and_normalised(given.net):
        return 1e-3
    else:
        trained = _trained(given.net)
        if (weights := sum(parameter.numel() for parameter in trained)) > FINE_TUNED_WEIGHTS:
            return max(LOWEST_RATE, 1e-3 * FINE_TUNED_WEIGHTS / weights)
        fan_ins = [parameter[0].numel() for parameter in trained if parameter.dim() > 1] or [1]
    return max(1e-3, 0.04 / max(1, len(fan_ins) - 1) * min(1, 64 / max(fan_ins)))


def _trained(net: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def _is_large_and_normalised(net: nn.Module | None) -> bool:
    return (
        net is not None
        and sum(parameter.numel() for parameter in _trained(net)) > FINE_TUNED_WEIGHTS
        and any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in net.modules())
    )


def _widths(given: Settings, problem: Problem) -> list[int]:
    return [parts(problem.x)[0].shape[-1], *((64, 64) if given.hidden is None else given.hidden)]


def _weights(given: Settings, problem: Problem) -> int:
    widths = [*_widths(given, problem), problem.columns]
    widths[0] *= 1 + (given.bins or 0)
    return sum(inputs * outputs for inputs, outputs in pairwise(widths))
