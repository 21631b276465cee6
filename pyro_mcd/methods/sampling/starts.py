"""What both samplers begin with, and what both leave."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import DivergenceError
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.engine.trainer import Engine
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Replica
from pyro_mcd.methods.sampling.potentials import Potential, potential_class
from pyro_mcd.models.base import Model
from pyro_mcd.settings.building import build_replica
from pyro_mcd.settings.settings import Settings


@dataclass(eq=False)
class Sampled:
    """A sampler's `draws` of a potential's vector and their `stats`, as (chains, samples, ...).

    `state` is what the chains would need in order to go on.
    """

    potential: Potential
    mode: str
    draws: Tensor = field(default_factory=lambda: torch.empty(0))
    stats: Tensors = field(default_factory=dict)
    state: Tensors = field(default_factory=dict)
    compile_seconds: float = 0.0
    interrupted: bool = False


def untrained_model(settings: Settings, problem: Problem) -> Model:
    return _replica(settings, problem, 0).model.eval()


def untrained_potential(settings: Settings, problem: Problem, precise: bool = False) -> Potential:
    return potential_class(problem)(untrained_model(settings, problem), problem, precise)


def short_fits(
    settings: Settings, problem: Problem, engine: Engine, progress: bool | None
) -> list[Replica]:
    """One for each chain to start from."""
    fits = [_replica(settings, problem, chain) for chain in range(settings.chains or 0)]
    # They are over too soon for any wait but that of a replayed step.
    engine = replace(engine, compile=engine.compile and "auto")
    records = train(fits, _start_settings(settings, problem).schedule, engine, progress=progress)
    if records[-1].interrupted:
        raise KeyboardInterrupt
    if failures := [record.failure for record in records if record.failure]:
        raise DivergenceError(f"The fit that starts a chain diverged: {failures[0]}.")
    return fits


def _replica(settings: Settings, problem: Problem, chain: int) -> Replica:
    seed = spawn_seed(problem.seed, chain)
    return build_replica(_start_settings(settings, problem), problem, seed, reset=chain > 0)


def _start_settings(settings: Settings, problem: Problem) -> Settings:
    start: dict[str, Any] = {"batch_size": problem.size, **potential_class(problem).START}
    return replace(settings, **start, chains=None, samples=None, tree_depth=None, thinning=None)
