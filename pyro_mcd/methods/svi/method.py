"""SVI as a method: choose what is unset, train all members as replicas, and restore the units."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import DivergenceError, notify
from pyro_mcd._utils.plain import Plain, Tensors
from pyro_mcd.curvature.sites import Use
from pyro_mcd.data.dataset import Dataset, Examples
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Record
from pyro_mcd.inference.run import Run
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.methods.base import Fit
from pyro_mcd.methods.svi.curving import check_curvature, curve, uses_in, with_curvature_prior
from pyro_mcd.methods.svi.final_checks import (
    check_curvature_rank,
    check_set_noise,
    without_poor_members,
)
from pyro_mcd.methods.svi.further import finished, train_further
from pyro_mcd.methods.svi.monitor import FitMonitor
from pyro_mcd.methods.svi.settled import settle
from pyro_mcd.models.batch import parts
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.building import build_replica
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.few_rows import widen_for_few_rows
from pyro_mcd.tuning.numbers import MIN_ROWS_TO_TUNE
from pyro_mcd.tuning.plan import with_steps
from pyro_mcd.tuning.search import Choice, choose

# The ELBO's terms are noisy from step to step, so they are averaged over the last steps.
FINAL_SHARE = 0.05


class SVIFit(Fit):
    def trained_further(
        self, data: Dataset, given: Settings, seed: int, progress: bool | None
    ) -> Self:
        fit = replace(
            self, members=train_further(self.members, data, self.settings, given, seed, progress)
        )
        if not self.settings.curvature:
            return fit
        structure = self.settings.curvature if "curvature" in self.given else True
        fit = replace(fit, settings=replace(self.settings, curvature=structure))
        earlier = self.members[0].curvature
        return fit._finished(data, seed, earlier.sites if earlier else None)

    def with_curvature(self, data: Dataset, asked: Settings, seed: int) -> Self:
        uses = None if asked.layers is None else uses_in(asked.layers, self.members[0], data)
        size = self.members[0].model.data_size
        if size is not None and size != size.new_tensor(data.total_weight):
            notify(
                f"The fit had {size:.0f} rows, and its curvature is that of these "
                f"{data.total_weight:.0f}. "
                "Rows that are left out make it wider."
            )
        own = bool(self.given & {"lengthscale", "prior"}) and self.settings.states_prior
        prior = None if self.settings.model else "lengthscale" if own else "evidence"
        settings = replace(
            self.settings,
            curvature=asked.curvature,
            curvature_prior=asked.curvature_prior or prior,
            curvature_scale=asked.curvature_scale,
            curvature_doubt=None,
        )
        members = copy.deepcopy([replace(member, curvature=None) for member in self.members])
        members, settings = curve(members, data, settings, asked.names_set, seed, uses)
        given = self.given - {"curvature"} | asked.names_set - {"guide", "layers"}
        return replace(self, members=members, settings=settings, given=given)

    def _finished(self, data: Dataset, seed: int, uses: dict[str, Use] | None = None) -> Self:
        """With the curvature that its settings ask for, unless an interrupt comes first."""
        members = self.members
        if not any(member.interrupted for member in members):
            try:
                members, settings = curve(members, data, self.settings, self.given, seed, uses)
                return replace(self, members=members, settings=settings)
            except KeyboardInterrupt:
                members = [member.as_interrupted() for member in members]
        return replace(self, members=members, settings=self.settings.without_curvature())

    @classmethod
    def objective(cls, fits: Sequence[Self]) -> dict[str, float]:
        terms = [record.terms for fit in fits for record in fit.records]
        last = [each[int(len(each) * (1 - FINAL_SHARE)) :].mean(0) for each in terms]
        log_likelihood, kl = np.mean(last, 0)
        kl = np.nan if fits[0].settings.traits.is_point else kl
        return {"elbo_log_likelihood": log_likelihood, "elbo_kl": kl}


def check(settings: Settings, problem: Problem, options: Options) -> None:
    noisy = problem.kind == "real" and as_likelihood(settings.likelihood or "gaussian").learns_noise
    if settings.noise_scale is not None and not noisy:
        raise ValueError("noise_scale needs a likelihood whose noise is learned")
    if settings.curvature:
        check_curvature(settings, problem)
    if settings.loss is not None and options.distributed:
        raise ValueError("a loss of Pyro's runs in one process")
    if problem.epochs is not None and settings.batch_size is not None:
        raise ValueError("a DataLoader makes its own batches, so leave batch_size out")
    if problem.hand_written is not None:
        _check_model(settings, problem.hand_written, problem.size)


def _check_model(settings: Settings, model: HandWritten, rows: int) -> None:
    if not model.signature.takes_batches and (settings.batch_size or rows) < rows:
        raise ValueError(
            "the model's priors, factors or scales depend on its rows, so a minibatch cannot be "
            "scaled correctly: leave batch_size out"
        )
    if scaled := [name for name, site in model.sites.items() if site.scaled_by_model]:
        raise ValueError(f"the model scales its latent sites {scaled}; fit sets the scales itself")


def fit_each(
    settings: Settings, problems: Sequence[Problem], run: Run
) -> list[SVIFit | DivergenceError]:
    choices, problems = [], list(problems)
    settings = with_curvature_prior(settings, problems[0])
    for index, problem in enumerate(problems):
        choice = _choose(settings, problem, run)
        problems[index] = problem.for_likelihood(choice.settings.likelihood)
        if choice.best_so_far:
            return [_assemble(choice.best_so_far, choice, problems[index], settings)]
        choices.append(choice)
    fits = []
    for index, members in sorted(_train(choices, problems, run).items()):
        choice, problem = choices[index], problems[index]
        members = without_poor_members(members, choice, problem)
        fits.append(_assemble(members, choice, problem, settings))
    return fits


def restore(common: Fit, records: list[Record], content: Plain, tensors: Tensors) -> SVIFit:
    return SVIFit(**vars(common))


def _choose(given: Settings, problem: Problem, run: Run) -> Choice:
    """Search, unless a checkpoint has the result. Of several processes, the first decides."""
    given = with_steps(given, problem)
    if run.checkpoint and (choice := run.checkpoint.restore_choice(given)):
        return choice
    choice = choose(given, problem, spawn_seed(problem.seed), run)
    if choice.best_so_far:
        return choice
    if run.shard is not None:
        chosen = {k: v for k, v in vars(choice.settings).items() if getattr(given, k) is None}
        chosen, reuse, tuning = run.shard.gather((chosen, choice.reuse, choice.tuning))[0]
        choice = Choice(given.filled(chosen), reuse, tuning)
    if run.checkpoint is not None:
        run.checkpoint.record_choice(choice)
    return choice


def _train(
    choices: Sequence[Choice], problems: Sequence[Problem], run: Run
) -> dict[int, list[Member]]:
    """The members of each problem, by its place. Those of one shape train together."""
    groups = defaultdict(list)
    for index, (choice, problem) in enumerate(zip(choices, problems, strict=True)):
        # A table's splits may differ in their categories, and so in their inputs.
        inputs = tuple(part.shape[1:] for part in parts(problem.x))
        for member in range(choice.settings.ensemble or 1):
            seed = spawn_seed(problem.seed, member)
            replica = build_replica(choice.settings, problem, seed, reset=member > 0)
            groups[choice.settings.shape, inputs].append((index, replica))
    trained, run = defaultdict(list), replace(run, reuse=choices[0].reuse)
    for group in groups.values():
        indices, replicas = zip(*group, strict=True)
        schedules = [choices[index].settings.schedule for index in indices]
        # Only `fit` has validation rows or a callback, and it has one problem.
        monitor = FitMonitor(problems[0], choices[0].settings, run)
        watched = monitor.check if run.callback or problems[0].has_validation else None
        records = train(replicas, schedules, run, monitor=watched)
        for index, replica, record in zip(indices, replicas, records, strict=False):
            record = replace(record, validation=monitor.validation(replica))
            trained[index].append(Member(replica.model, replica.guide, record))
        if records[-1].interrupted:
            break
    return trained


def _assemble(
    trained: list[Member], choice: Choice, problem: Problem, given: Settings
) -> SVIFit | DivergenceError:
    failures = [member.failure for member in trained if member.failure]
    if len(failures) == len(trained):
        return DivergenceError(f"Training diverged: {failures[0]}.")
    if failures:
        notify(f"{len(failures)} of {len(trained)} fits diverged and are left out: {failures[0]}.")
    data, sound = problem.data, [member for member in trained if not member.failure]
    # A user who sets the steps gets just those steps.
    may_move = not (given.steps or given.epochs or problem.has_validation)
    for member in sound:
        if member.record and len(member.record.terms) == choice.settings.steps:
            settle(member, data, problem.seed, may_move)
    check_set_noise(sound, choice, problem)
    members = [finished(replace(m, record=None), m.record, problem, choice.settings) for m in sound]
    fit = SVIFit(
        settings=choice.settings,
        inputs=data.inputs,
        targets=data.targets,
        members=members,
        tuning=choice.tuning,
        given=given.names_set,
    )
    members[0].guide.report_on_training()
    if not choice.settings.curvature:
        return fit
    rows = torch.from_numpy(data.distinct_rows)
    is_free = given.noise_scale is None and members[0].model.noise is not None
    if is_free and len(rows) < MIN_ROWS_TO_TUNE and not (data.epochs or data.targets.layout):
        few = Examples(data.x, data.y).take(rows)
        fit = replace(fit, settings=widen_for_few_rows(members, few, fit.settings))
    fit = fit._finished(data, problem.seed)
    if choice.tuning is None and len(rows) >= MIN_ROWS_TO_TUNE:
        check_curvature_rank(fit.members[0], given, problem)
    return fit
