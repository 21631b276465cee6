"""Training a fitted posterior further."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch

from pyro_mcd.data.dataset import Dataset
from pyro_mcd.guides.samples import SampleGuide
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Record, Replica, spawn_seed
from pyro_mcd.inference.trainer import Engine
from pyro_mcd.models.likelihoods import scale_noise
from pyro_mcd.models.mlp import MLP
from pyro_mcd.notices import DivergenceError, notify
from pyro_mcd.posterior.placement import as_problem
from pyro_mcd.predictive.draws import Member
from pyro_mcd.tuning.plan import with_defaults
from pyro_mcd.tuning.problem import take_units
from pyro_mcd.tuning.settings import Settings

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
    problem = as_problem(data, first.net, units, first.starts()[0].device)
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
        if guide is None or isinstance(guide, SampleGuide):
            raise ValueError("NUTS cannot be trained further; run it again with more samples")
        model.data_size = problem.like.new_tensor(problem.size)
        scale_noise(model.likelihood, 1 / (fitted.noise_scale or 1))
        own_seed = spawn_seed(seed, index, 2)
        replicas.append(Replica(model, guide, problem.x, problem.y, own_seed, None, problem.epochs))
    assert problem.survey is not None
    cost = None if type(first.net) is MLP else problem.survey.multiplications
    records = train(replicas, schedule, Engine(multiplications=cost), progress=progress)
    if failures := [record.failure for record in records if record.failure]:
        raise DivergenceError(f"Training diverged: {failures[0]}.")
    if records[-1].interrupted:
        notify(f"Interrupted after {len(records[-1].terms)} steps: the fit is unfinished.")
    for model, _ in members:
        problem.restore_units(model)
        scale_noise(model.likelihood, fitted.noise_scale or 1)
    return list(members), [problem.in_users_units(record) for record in records]
