"""Starting and running the chains."""

import copy
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import DivergenceError
from pyro_mcd._utils.progress import progress_bar
from pyro_mcd._utils.turns import yield_to_threads
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.engine import compiler
from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.program import Program
from pyro_mcd.inference.engine.native.recorder import UnsupportedError
from pyro_mcd.inference.engine.trainer import Engine
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Record
from pyro_mcd.methods.base import Convergence
from pyro_mcd.methods.nuts.chains import Energy, judge, run_chain, sampling_conditions
from pyro_mcd.methods.nuts.potentials import ModelPotential, NetworkPotential, Potential
from pyro_mcd.models.batch import parts, rebuilt
from pyro_mcd.predictive.draws import Member
from pyro_mcd.settings.building import build_replica
from pyro_mcd.settings.settings import Settings

GRADIENTS_TO_COMPILE = 50_000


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
    initial, runs = potential.starts(fits), []
    with progress_bar(2 * settings.samples * settings.chains, "NUTS", progress) as bar:
        compile_seconds = -time.perf_counter()
        with sampling_conditions():
            energy = _accelerated(potential, initial[0], settings, engine, bar.set_postfix_str)
        compile_seconds += time.perf_counter()
        bar.set_postfix_str("")
        for chain in chains:
            yield_to_threads()
            runs.append(
                run_chain(energy, initial[chain], settings, spawn_seed(seed, chain, 1), bar)
            )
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


def _accelerated(
    potential: Potential,
    flat: Tensor,
    settings: Settings,
    engine: Engine,
    announce: Callable[[str], object],
) -> Energy:
    """Traced and compiled as a training step would be."""
    assert settings.chains and settings.samples and settings.tree_depth  # noqa: PT018
    rows = [*parts(potential.x), potential.y]

    def run(flat: Tensor, *rows: Tensor) -> Tensor:
        return potential.with_gradient(flat, rebuilt(potential.x, rows[:-1]), rows[-1])

    fastest: compiler.Step = run
    if engine.compile is True or (engine.compile and potential.traces):
        if replayed := _replayed(lambda flat: run(flat, *rows), flat):
            return replayed
        gradients = 2 * settings.chains * settings.samples * 2**settings.tree_depth
        pays = engine.compile is True or (potential.compiles and gradients >= GRADIENTS_TO_COMPILE)
        fastest, _ = compiler.accelerated(
            run, [flat, *rows], None, announce, compiles=pays and flat.is_cpu
        )
    return lambda flat: fastest(flat, *rows)


def _replayed(energy: Energy, flat: Tensor) -> Energy | None:
    """In C++, if every operation has a kernel and the result holds at another point."""
    if not flat.is_cpu or flat.dtype != torch.float32:
        return None
    try:
        examples = [flat.new_empty(len(flat) + 1), flat]
        program = Program(lambda result, flat: result.copy_(energy(flat)), examples)
    except UnsupportedError:
        return None

    def replayed(flat: Tensor) -> Tensor:
        program([result := flat.new_empty(len(flat) + 1), flat.contiguous()], 1, 1)
        return result

    other = flat + torch.arange(len(flat)).cos()
    holds = kernels() is not None and replayed(other).allclose(energy(other), 1e-3, 1e-2)
    return replayed if holds else None
