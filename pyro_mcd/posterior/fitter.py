"""From checked data to posteriors: settings, replicas, training, and back to the user's units."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch

from pyro_mcd.checks import check_choice, check_positive
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.files import PathLike, digest
from pyro_mcd.guides.learned import COLLAPSED_RATE, AutoConcreteDropout
from pyro_mcd.inference.checkpoint import Checkpoint
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Record, spawn_seed
from pyro_mcd.inference.shard import Shard
from pyro_mcd.inference.trainer import Engine
from pyro_mcd.models.batch import parts
from pyro_mcd.models.likelihoods import as_likelihood, scale_noise
from pyro_mcd.notices import DivergenceError, notify
from pyro_mcd.posterior import plain_data
from pyro_mcd.posterior.gp_posterior import GPPosterior
from pyro_mcd.posterior.placement import as_problem, resolve_device, scalings
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.draws import Member
from pyro_mcd.reference import nuts
from pyro_mcd.reference.gp import GaussianProcess, check_gp
from pyro_mcd.tuning.problem import Problem
from pyro_mcd.tuning.search import Choice, choose
from pyro_mcd.tuning.settings import REFERENCES, Settings
from pyro_mcd.tuning.validation import Fit


class Task(NamedTuple):
    data: Dataset
    seed: int


@dataclass(frozen=True, eq=False)
class Fitter:
    """Fits one set of settings to any number of data sets, as replicas where it can."""

    settings: Settings
    standardise: bool | None = None
    device: str | torch.device = "auto"
    compile: bool | Literal["auto"] = "auto"
    precision: Literal["full", "bf16"] = "full"
    progress: bool | None = None
    shard: Shard | None = None
    checkpoint: PathLike | None = None
    checkpoint_seconds: float = 60.0

    def __post_init__(self) -> None:
        check_choice("compile", self.compile, (True, False, "auto"))
        check_choice("precision", self.precision, ("full", "bf16"))
        check_choice("standardise", self.standardise, (True, False, None))
        check_positive("checkpoint_seconds", self.checkpoint_seconds)

        if self.is_reference and (self.shard or self.checkpoint):
            raise ValueError(f"{self.settings.guide!r} has no checkpoints, and runs in one process")

    @property
    def is_reference(self) -> bool:
        return isinstance(self.settings.guide, str) and self.settings.guide in REFERENCES

    def check(self, data: Dataset) -> None:
        """Refuse at once what could not be fitted."""
        self._problem(data)

    @torch.inference_mode(False)
    def fit_each(self, tasks: Sequence[Task]) -> list[Posterior | DivergenceError]:
        """One result per task or, after an interrupt, for those that had begun."""
        problems = [self._problem(task.data) for task in tasks]
        survey = problems[0].survey
        cost = survey.multiplications if survey else None
        engine = Engine(self.compile, bf16=self.precision == "bf16", multiplications=cost)
        if self.is_reference:
            pairs = zip(problems, tasks, strict=True)
            return [self._reference(problem, task, engine) for problem, task in pairs]
        checkpoint = self._checkpoint(tasks)
        choices = []
        for problem, task in zip(problems, tasks, strict=True):
            choice = self._choose(problem, spawn_seed(task.seed), engine, checkpoint)
            if choice.salvaged:
                return [_assemble(choice.salvaged, problem, choice, task.data)]
            choices.append(choice)
        groups = defaultdict(list)
        for index, (choice, task) in enumerate(zip(choices, tasks, strict=True)):
            for member in range(choice.settings.ensemble or 1):
                seed = spawn_seed(task.seed, member)
                replica = choice.settings.replica(problems[index], seed, reset=member > 0)
                # A table's splits may differ in their categories, and so in their inputs.
                inputs = tuple(part.shape[1:] for part in parts(problems[index].x))
                groups[choice.settings.shape, inputs].append((index, replica))
        trained = defaultdict(list)
        for group in groups.values():
            indices, replicas = zip(*group, strict=True)
            schedules = [choices[index].settings.schedule for index in indices]
            engine = replace(choices[0].engine, shard=self.shard)
            records = train(
                replicas, schedules, engine, progress=self.progress, checkpoint=checkpoint
            )
            for index, replica, record in zip(indices, replicas, records, strict=False):
                trained[index].append((replica, record))
            if records[-1].interrupted:
                break
        return [
            _assemble(trained[index], problems[index], choices[index], tasks[index].data)
            for index in sorted(trained)
        ]

    def _problem(self, data: Dataset) -> Problem:
        settings = self.settings
        noisy = data.targets.kind == "real" and as_likelihood(settings.likelihood or "gaussian")
        if settings.noise_scale is not None and not (noisy and noisy.learns_noise):
            raise ValueError("noise_scale needs a likelihood whose noise is learned")
        if data.stream is not None and settings.batch_size is not None:
            raise ValueError("a DataLoader makes its own batches, so leave batch_size out")
        device = resolve_device(self.device, distributed=self.shard is not None)
        problem = as_problem(data, settings.net, scalings(data, settings, self.standardise), device)
        if self.is_reference:
            (check_gp if settings.guide == "gp" else nuts.check_nuts)(settings, problem)
        return problem

    def _reference(self, problem: Problem, task: Task, engine: Engine) -> Posterior:
        form, clock = (task.data.inputs, task.data.targets), time.perf_counter()
        if self.settings.guide == "gp":
            gp = GaussianProcess.fitted(self.settings, problem)
            record = Record(np.empty((0, 2)), "exact", time.perf_counter() - clock, 0.0)
            settings = replace(self.settings, activation=self.settings.activation or "relu")
            return GPPosterior(gp, [record], settings, *form)
        settings = nuts.with_defaults(self.settings, problem)
        member, record, convergence = nuts.sample(
            settings, problem, task.seed, engine, self.progress
        )
        problem.restore_units(member.model)
        return Posterior([member], [record], settings, None, *form, convergence)

    def _checkpoint(self, tasks: Sequence[Task]) -> Checkpoint | None:
        """Also makes sure that several processes have been asked for the same fit."""
        if self.checkpoint is None and self.shard is None:
            return None
        ((data, seed),) = tasks
        asked = plain_data.of_settings(self.settings), self.standardise, self.precision, seed
        # A loader's first batch need not be the same twice, nor in every process.
        rows = [*parts(data.x), data.y] if data.stream is None else [data.y.sort(0).values]
        identity = digest(repr((asked, self.settings.net)), rows)
        if self.shard is not None and len(set(self.shard.gather(identity))) > 1:
            raise ValueError(
                "every process must pass the same rows, settings and seed: fit shares out each "
                "batch itself. Only a DataLoader with a DistributedSampler may differ."
            )
        if self.checkpoint is None:
            return None
        writes = self.shard is None or self.shard.rank == 0
        return Checkpoint(self.checkpoint, identity, self.checkpoint_seconds, writes=writes)

    def _choose(
        self, problem: Problem, seed: int, engine: Engine, checkpoint: Checkpoint | None
    ) -> Choice:
        """Search, unless a checkpoint has the result. Of several processes, the first decides."""
        if checkpoint is not None and checkpoint.notes:
            return plain_data.to_choice(checkpoint.notes, self.settings, engine)
        choice = choose(self.settings, problem, seed, engine, self.progress)
        if choice.salvaged or (self.shard is None and checkpoint is None):
            return choice
        notes = plain_data.of_choice(choice)
        if self.shard is not None:
            notes = self.shard.gather(notes)[0]
        if checkpoint is not None:
            checkpoint.notes = notes
            checkpoint.write()
        return plain_data.to_choice(notes, self.settings, engine)


def _assemble(
    trained: list[Fit], problem: Problem, choice: Choice, data: Dataset
) -> Posterior | DivergenceError:
    failures = [record.failure for _, record in trained if record.failure]
    if len(failures) == len(trained):
        return DivergenceError(f"Training diverged: {failures[0]}.")
    if failures:
        notify(f"{len(failures)} of {len(trained)} fits diverged and are left out: {failures[0]}.")
    members, records = [], []
    for replica, record in trained:
        if record.failure is None:
            problem.restore_units(replica.model)
            scale_noise(replica.model.likelihood, choice.settings.noise_scale or 1)
            members.append(Member(replica.model, replica.guide))
            records.append(problem.in_users_units(record))
    guide = members[0].guide
    if isinstance(guide, AutoConcreteDropout) and guide.collapsed_rates():
        notify(
            f"The guide's drop rates collapsed below {COLLAPSED_RATE}, so it may be overconfident. "
            "guide='dropout' chooses its rates on held-out rows instead."
        )
    return Posterior(members, records, choice.settings, choice.tuning, data.inputs, data.targets)
