"""Starting and running the chains."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import DivergenceError, notify
from pyro_mcd._utils.progress import progress_bar
from pyro_mcd._utils.turns import yield_to_threads
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.engine.agreement import agree
from pyro_mcd.inference.engine.choice import Announce, Forms, Work, fastest
from pyro_mcd.inference.engine.native.program import OutOfRangeError
from pyro_mcd.inference.engine.purity import habits_in
from pyro_mcd.inference.engine.runners import Runner, Stepwise, run_all
from pyro_mcd.inference.engine.trainer import Engine
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Record
from pyro_mcd.methods.base import Convergence
from pyro_mcd.methods.nuts.chains import judge, run_chain, sampling_conditions
from pyro_mcd.methods.nuts.potentials import ModelPotential, NetworkPotential, Potential
from pyro_mcd.models.batch import parts, rebuilt
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.building import build_replica
from pyro_mcd.settings.settings import Settings

GRADIENTS_TO_COMPILE = 50_000
# At how many of the draws a compiled energy is held to the eager one.
TRIALS = 40


def sample(
    settings: Settings, problem: Problem, seed: int, engine: Engine, progress: bool | None
) -> tuple[Member, Record, Convergence]:
    """Each chain starts from its own short fit, and warms up for as long as it samples."""
    assert settings.chains and settings.samples  # noqa: PT018
    clock, start = time.perf_counter(), start_settings(settings, problem)
    chains = range(settings.chains)
    fits = [build_replica(start, problem, spawn_seed(seed, c), reset=c > 0) for c in chains]
    potential = _potential_class(settings)(copy.deepcopy(fits[0].model).eval(), problem)
    fitting = engine if settings.model is not None else replace(engine, compile=False)
    records = train(fits, start.schedule, fitting, progress=progress)
    if records[-1].interrupted:
        raise KeyboardInterrupt
    if failures := [record.failure for record in records if record.failure]:
        raise DivergenceError(f"The fit that starts NUTS diverged: {failures[0]}.")
    initial = potential.starts(fits)
    with progress_bar(2 * settings.samples * settings.chains, "NUTS", progress) as bar:

        def run_chains() -> Iterator[tuple[Tensor, int]]:
            for chain in chains:
                yield_to_threads()
                yield run_chain(energy, initial[chain], settings, spawn_seed(seed, chain, 1), bar)

        compile_seconds = -time.perf_counter()
        energy = _Energy(potential)
        energy.accelerate(torch.stack(initial), settings, engine, bar.set_postfix_str)
        compile_seconds += time.perf_counter()
        bar.set_postfix_str("")
        runs = None
        with suppress(OutOfRangeError):
            runs = list(run_chains())
        if runs is None or not energy.holds_at(torch.cat([d for d, _ in runs]), energy.runner):
            notify("The compiled step cannot be trusted, so sampling starts again without it.")
            bar.reset()
            energy = _Energy(potential)
            runs = list(run_chains())
    guide, judged = potential.result(torch.stack([draws for draws, _ in runs]))
    convergence = judge(judged, sum(divergences for _, divergences in runs))
    seconds = time.perf_counter() - clock - compile_seconds
    record = Record(np.empty((0, 2)), "nuts", seconds, compile_seconds)
    return Member(potential.model, guide), record, convergence


def _potential_class(settings: Settings) -> type[Potential]:
    return NetworkPotential if settings.model is None else ModelPotential


def start_settings(settings: Settings, problem: Problem) -> Settings:
    start: dict[str, Any] = {"batch_size": problem.size, **_potential_class(settings).START}
    return replace(settings, **start, chains=None, samples=None, tree_depth=None)


class _Energy:
    """A point's potential energy, followed by its gradient. It runs as a training step would."""

    def __init__(self, potential: Potential) -> None:
        self._potential = potential
        self._rows = [part.contiguous() for part in (*parts(potential.x), potential.y)]
        self.runner: Runner = Stepwise(self._eager)

    def __call__(self, flat: Tensor, runner: Runner | None = None) -> Tensor:
        results, inputs = flat.new_empty(1, 1, len(flat) + 1), [flat.contiguous()[None, None]]
        return run_all(runner or self.runner, results, inputs, self._rows)[0, 0]

    def _eager(self, flat: Tensor, *rows: Tensor) -> Tensor:
        return self._potential.with_gradient(flat, rebuilt(self._potential.x, rows[:-1]), rows[-1])

    @sampling_conditions()
    def accelerate(
        self, starts: Tensor, settings: Settings, engine: Engine, announce: Announce
    ) -> None:
        assert settings.chains and settings.samples and settings.tree_depth  # noqa: PT018
        asked, potential, flat = engine.compile is True, self._potential, starts[0]
        if not (asked or (engine.compile and potential.traces)):
            return
        gradients = 2 * settings.chains * settings.samples * 2**settings.tree_depth
        pays = asked or (potential.compiles and gradients >= GRADIENTS_TO_COMPILE)
        results = self(flat)[None, None]
        habits = habits_in(lambda: self(flat), potential, ())
        work = Work(self._eager, results, [flat[None, None]], self._rows, habits)
        forms = Forms(True, True, compiled=pays and flat.is_cpu, expected=asked or pays)
        points = torch.cat([starts, starts + torch.arange(len(flat)).cos().to(flat)])
        self.runner = fastest(work, forms, partial(self.holds_at, points), announce)

    @sampling_conditions()
    def holds_at(self, points: Tensor, runner: Runner) -> bool:
        def split(runner: Runner, flat: Tensor) -> Sequence[Tensor]:
            return self(flat, runner).split([1, len(flat)])

        eager, some = partial(split, Stepwise(self._eager)), points[:: 1 + len(points) // TRIALS]
        return runner.mode == "eager" or all(agree(split(runner, p), eager, p) for p in some)
