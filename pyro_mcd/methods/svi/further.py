"""Training a fitted posterior further."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import torch

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import DivergenceError, notify
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Record
from pyro_mcd.inference.run import Run
from pyro_mcd.methods.svi.final_checks import check_set_noise
from pyro_mcd.methods.svi.pyro_laplace import with_pyros_covariance
from pyro_mcd.methods.svi.settled import settle
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.predictive.draws import Draws
from pyro_mcd.predictive.member import Member, trained_members
from pyro_mcd.settings.building import replica_of
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.plan import with_defaults
from pyro_mcd.tuning.search import FINAL_REUSE, Choice

# Starting again at the full rate would undo much of what the first schedule's decay achieved.
RATE_SHARE = 0.3
FEWEST_SHARE = 0.5
# Training finds the smaller changes itself.
NOISE_FACTORS, NOISE_DRAWS = (1.0, *(1.4**power for power in range(2, 30))), 4


@torch.inference_mode(False)
def train_further(
    members: Sequence[Member],
    data: Dataset,
    fitted: Settings,
    given: Settings,
    seed: int,
    progress: bool | None,
) -> list[Member]:
    """Copies of the members after one more schedule, with no warm-up and a fresh Adam."""
    members = copy.deepcopy([replace(member, curvature=None) for member in members])
    if not members[0].guide.trained_tensors():
        raise ValueError(
            "this posterior holds only a guide's draws; train the guide itself further"
        )
    first = members[0].model
    if first.data_size is not None and data.total_weight < FEWEST_SHARE * first.data_size:
        notify(
            f"The fit had {first.data_size:.0f} rows, and training on these "
            f"{data.total_weight:.0f} alone forgets them. Pass the old rows with the new."
        )
    problem, *_ = [Problem.resumed(data, member.model) for member in members]
    if isinstance(first, HandWritten) and not first.signature.takes_batches:
        given, fitted = (replace(each, batch_size=len(data)) for each in (given, fitted))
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
    for index, member in enumerate(members):
        if fitted.noise_scale:
            member.network.likelihood.scale_noise(1 / fitted.noise_scale)
        own_seed = spawn_seed(seed, index, 2)
        replicas.append(
            replica_of(member.model, member.guide, problem, own_seed, None, fitted.loss)
        )
    records = train(replicas, schedule, Run(progress=progress, reuse=FINAL_REUSE))
    if failures := [record.failure for record in records if record.failure]:
        raise DivergenceError(f"Training diverged: {failures[0]}.")
    if records[-1].interrupted:
        notify(f"Interrupted after {len(records[-1].terms)} steps: the fit is unfinished.")
    else:
        for member in members:
            settle(member, data, seed, may_move=given.steps is None)
            if given.learning_rate is None:  # A rate that the user set bounds every change.
                _widen_noise(member, problem, seed)
        check_set_noise(trained_members(replicas, records), Choice(fitted), problem)
    return [finished(*each, problem, fitted) for each in zip_longest(members, records)]


def _widen_noise(member: Member, problem: Problem, seed: int) -> None:
    """Adam is too slow to take it as far as rows that are unlike the old ones may need."""
    if (likelihood := member.model.noise) is None:
        return
    draws, columns = Draws([member], NOISE_DRAWS, seed), problem.columns
    total = torch.zeros(len(NOISE_FACTORS), columns, dtype=torch.float64)
    for x, y, weights in problem.batches(None, seed):
        for block in draws.blocks([x], columns, together=True):
            with block.running():
                targets = block.masks(y[block.rows].cpu())
                for place, factor in enumerate(NOISE_FACTORS):
                    terms = block.mixture.with_noise_scale(factor).element_log_probs(targets).cpu()
                    terms = terms.where(targets.is_observed, 0).reshape(len(terms), -1, columns)
                    counts = 1 if weights is None else weights[block.rows, None]
                    total[place] += (terms.sum(1) * counts).sum(0)
    likelihood.scale_noise(problem.like.new_tensor(NOISE_FACTORS)[total.argmax(0)])


def finished(member: Member, record: Record | None, problem: Problem, settings: Settings) -> Member:
    """Ready to predict, in the user's units. The terms of `record` follow any that it had."""
    if not settings.curvature:
        member = with_pyros_covariance(member, problem)
    if isinstance(model := member.model, BNN):
        problem.restore_units(model)
        model.likelihood.scale_noise(settings.noise_scale or 1)
    if record is None:
        return member
    # Training weighted the log-likelihood by 1 / T.
    terms = record.terms * [member.model.temperature, 1] + np.array(
        [problem.total_log_jacobian, 0.0]
    )
    if (earlier := member.record) is not None:
        terms = np.concatenate([earlier.terms, terms])
        record = replace(record, validation=earlier.validation)
    return replace(member, record=replace(record, terms=terms))
