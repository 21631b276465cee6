"""From checked data to posteriors: settings, replicas, training, and back to the user's units."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch

from pyro_mcd.checks import check_choice
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.guides.learned import COLLAPSED_RATE, AutoConcreteDropout
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import spawn_seed
from pyro_mcd.inference.trainer import Engine
from pyro_mcd.models.likelihoods import Likelihood, LocationScale, as_likelihood
from pyro_mcd.notices import DivergenceError, notify
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.draws import Member
from pyro_mcd.tuning.problem import Problem
from pyro_mcd.tuning.search import Choice, choose
from pyro_mcd.tuning.settings import Settings
from pyro_mcd.tuning.validation import Fit


class Task(NamedTuple):
    data: Dataset
    seed: int


@dataclass(frozen=True, eq=False)
class Fitter:
    """Fits one set of settings to any number of data sets, as replicas where it can."""

    settings: Settings
    standardise: bool = True
    device: str | torch.device = "auto"
    compile: bool | Literal["auto"] = "auto"
    precision: Literal["full", "bf16"] = "full"
    progress: bool | None = None

    def __post_init__(self) -> None:
        check_choice("compile", self.compile, (True, False, "auto"))
        check_choice("precision", self.precision, ("full", "bf16"))

    @torch.inference_mode(False)
    def fit_each(self, tasks: Sequence[Task]) -> list[Posterior | DivergenceError]:
        """One result per task or, after an interrupt, for those that had begun."""
        engine = Engine(self.compile, bf16=self.precision == "bf16")
        problems = [self._problem(task.data) for task in tasks]
        choices = []
        for problem, task in zip(problems, tasks, strict=True):
            choice = choose(self.settings, problem, spawn_seed(task.seed), engine, self.progress)
            if choice.salvaged:
                return [_assemble(choice.salvaged, problem, choice, task.data)]
            choices.append(choice)
        groups = defaultdict(list)
        for index, (choice, task) in enumerate(zip(choices, tasks, strict=True)):
            for member in range(choice.settings.ensemble or 1):
                seed = spawn_seed(task.seed, member)
                replica = choice.settings.replica(problems[index], seed, reset=member > 0)
                groups[choice.settings.shape].append((index, replica))
        trained = defaultdict(list)
        for group in groups.values():
            indices, replicas = zip(*group, strict=True)
            schedules = [choices[index].settings.schedule for index in indices]
            records = train(replicas, schedules, choices[0].engine, progress=self.progress)
            for index, replica, record in zip(indices, replicas, records, strict=False):
                trained[index].append((replica, record))
            if records[-1].interrupted:
                break
        return [
            _assemble(trained[index], problems[index], choices[index], tasks[index].data)
            for index in sorted(trained)
        ]

    def _problem(self, data: Dataset) -> Problem:
        net, likelihood = self.settings.net, self.settings.likelihood
        types = (
            [p.dtype for p in net.parameters() if p.is_floating_point()] if net is not None else []
        )
        dtype = types[0] if types else torch.float32
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"the network is in {dtype}: pass net.float() and precision='bf16'")
        rescalable = likelihood is None or isinstance(as_likelihood(likelihood), LocationScale)
        learns_noise = (
            data.targets.kind == "real" and as_likelihood(likelihood or "gaussian").learns_noise
        )
        if self.settings.noise_scale is not None and not learns_noise:
            raise ValueError("noise_scale needs a likelihood whose noise is learned")
        return Problem.of(
            data.x,
            data.y,
            data.targets.kind,
            data.targets.columns,
            scale_x=self.standardise,
            scale_y=self.standardise and rescalable and data.targets.kind == "real",
            like=torch.empty(0, dtype=dtype, device=resolve_device(self.device)),
        )


def resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind = str(device).partition(":")[0]
    check_choice("device", kind, ("auto", "cpu", "cuda"))
    if kind == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {str(device)!r}, but this torch finds no CUDA device")
    return torch.device(device)


def _assemble(
    trained: list[Fit], problem: Problem, choice: Choice, data: Dataset
) -> Posterior | DivergenceError:
    failures = [record.failure for _, record in trained if record.failure]
    if len(failures) == len(trained):
        return DivergenceError(f"Training diverged: {failures[0]}.")
    if failures:
        notify(f"{len(failures)} of {len(trained)} fits diverged and are left out: {failures[0]}.")
    members, records = [], []
    shift = np.array([problem.log_jacobian * len(problem.x), 0.0])
    for replica, record in trained:
        if record.failure is None:
            problem.restore_units(replica.model)
            _scale_noise(replica.model.likelihood, choice.settings.noise_scale)
            members.append(Member(replica.model, replica.guide))
            records.append(replace(record, terms=record.terms + shift))
    guide = members[0].guide
    if isinstance(guide, AutoConcreteDropout) and guide.collapsed_rates():
        notify(
            f"The guide's drop rates collapsed below {COLLAPSED_RATE}, so it may be overconfident. "
            "guide='dropout' chooses its rates on held-out rows instead."
        )
    return Posterior(members, records, choice.settings, choice.tuning, data.inputs, data.targets)


def _scale_noise(likelihood: Likelihood, factor: float | None) -> None:
    if factor is not None:
        likelihood.get_parameter("log_noise").data += np.log(factor)
