"""Training a fitted posterior further."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import DivergenceError, notify
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.problem import Problem, as_problem
from pyro_mcd.data.scaling import take_units
from pyro_mcd.inference.engine.trainer import Engine
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Record, Replica
from pyro_mcd.models.bnn import BNN
from pyro_mcd.predictive.draws import Member
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.plan import with_defaults

# Starting again at the full rate would undo much of what the first schedule's decay achieved.
RATE_SHARE = 0.3


@torch.inference_mode(False)
def train_further(
    members: Sequence[Member],
    data: Dataset,
    fitted: Settings,
    given: Settings,
    seed: int,
    progress: bool | None,
) -> tuple[list[Member], list[Record]]:
    """Copies of the members after one more schedule, with no warm-up and a fresh Adam."""
    members = copy.deepcopy(members)
    units, *_ = [take_units(model) for model, _ in members]
    first = members[0].model
    problem = as_problem(data, first.net, units, first.initial_weights()[0].device)
    usual = with_defaults(fitted, problem).schedule
    schedule = replace(
        usual,
        steps=given.steps or usual.steps,
        batch_size=given.batch_size or usual.batch_size,
        learning_rate=given.learning_rate or RATE_SHARE * usual.learning_rate,
        kl_warmup=0.0,
        warm=True,
    )
    replicas = []
    for index, (model, guide) in enumerate(members):
        model.data_size = problem.like.new_tensor(problem.size)
        model.likelihood.scale_noise(1 / (fitted.noise_scale or 1))
        own_seed = spawn_seed(seed, index, 2)
        replicas.append(Replica(model, guide, problem.x, problem.y, own_seed, None, problem.epochs))
    assert problem.profile is not None
    cost = None if first.runner.is_traceable else problem.profile.multiplications
    records = train(replicas, schedule, Engine(multiplications=cost), progress=progress)
    if failures := [record.failure for record in records if record.failure]:
        raise DivergenceError(f"Training diverged: {failures[0]}.")
    if records[-1].interrupted:
        notify(f"Interrupted after {len(records[-1].terms)} steps: the fit is unfinished.")
    for model, _ in members:
        finish(model, problem, fitted)
    return list(members), [in_users_units(record, problem) for record in records]


def finish(model: BNN, problem: Problem, settings: Settings) -> None:
    """Make a trained model ready to predict."""
    problem.restore_units(model)
    model.likelihood.scale_noise(settings.noise_scale or 1)


def in_users_units(record: Record, problem: Problem) -> Record:
    shift = np.array([problem.log_jacobian * problem.size, 0.0])
    return replace(record, terms=record.terms + shift)
