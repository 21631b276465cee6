"""What both samplers begin with, and what both leave."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pyro_mcd._utils.notices import DivergenceError
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.run import Run
from pyro_mcd.inference.schedule import Schedule
from pyro_mcd.methods.sampling.potentials import Potential

# From a chain's number to the untrained fit that it starts from.
Build = Callable[[int], Replica]


@dataclass(eq=False)
class Sampled:
    """A sampler's `draws` of a potential's vector and their `stats`, as (chains, samples, ...).

    `state` is what the chains would need in order to go on.
    """

    potential: Potential
    draws: Tensor = field(default_factory=lambda: torch.empty(0))
    stats: Tensors = field(default_factory=dict)
    state: Tensors = field(default_factory=dict)
    compile_seconds: float = 0.0
    interrupted: bool = False


def short_fits(potential: Potential, build: Build, chains: int, run: Run) -> Tensor:
    """A vector for each chain to start from."""
    fits = [build(chain) for chain in range(chains)]
    schedule = replace(Schedule(0, potential.problem.size), **potential.START)
    # They are over too soon for any wait but that of a replayed step.
    records = train(fits, schedule, run.aside(compile=run.compile and "auto"))
    if records[-1].interrupted:
        raise KeyboardInterrupt
    if failures := [record.failure for record in records if record.failure]:
        raise DivergenceError(f"The fit that starts a chain diverged: {failures[0]}.")
    return potential.starts(fits)
