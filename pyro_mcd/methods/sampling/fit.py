"""A posterior that is a sampler's draws."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import pad

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.limits import check_numbers
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Plain, Tensors, prefixed
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.replica import Record
from pyro_mcd.inference.run import Run
from pyro_mcd.methods.base import Fit
from pyro_mcd.methods.sampling import mclmc
from pyro_mcd.methods.sampling.convergence import judge, judged_values
from pyro_mcd.methods.sampling.learned_scales import potential_for
from pyro_mcd.methods.sampling.starts import Sampled
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import FEWEST_SAMPLES, Settings

REMEDIES = {
    "nuts": "Raise samples and tree_depth, or take guide='mclmc'.",
    "mclmc": "Raise thinning, or go on with train_further.",
}
# Other rows give the chains other energies. The same rows give the same ones, but for rounding.
SAME_ENERGY: dict[str, Any] = {"rtol": 1e-5, "atol": 0.05}


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledFit(Fit):
    """Its one member's guide holds the chains. `stats` and `state` are as in `Sampled`."""

    stats: Tensors = field(default_factory=dict)
    state: Tensors = field(default_factory=dict)

    @classmethod
    def of(cls, sampled: Sampled, settings: Settings, seconds: float) -> Self:
        potential, name = sampled.potential, str(settings.guide)
        problem, guide = potential.problem, potential.guide_of(sampled.draws)
        stats = sampled.stats | {"diverging": sampled.stats["diverging"].bool()}
        values = judged_values(potential.model, guide, problem.x, problem.y)
        convergence = judge(values, int(stats["diverging"].sum()), name.upper(), REMEDIES[name])
        waited = sampled.compile_seconds
        record = Record(np.empty((0, 2)), name, seconds - waited, waited, sampled.interrupted)
        return cls(
            settings=replace(settings, samples=sampled.draws.shape[1]),
            inputs=problem.data.inputs,
            targets=problem.data.targets,
            members=[Member(potential.finished_model(guide), guide, record)],
            convergence=convergence,
            stats=stats,
            state=sampled.state,
        )

    def sample_stats(self, count: int, seed: int) -> Tensors:
        if not (self.stats and self.chains):
            return {}
        places = self.chains.spread(count, spawn_seed(seed, 0))
        # A divergence at a draw that is left out shows at the one before it.
        totals = pad(self.stats["diverging"].flatten().cumsum(0), (1, 0))
        diverging = torch.cat([totals[:1], totals[places[1:]], totals[-1:]]).diff() > 0
        found = {name: values.flatten()[places] for name, values in self.stats.items()}
        return found | {"diverging": diverging}

    def parameter_count(self) -> int:
        return self.member().guide.get_buffer("values").shape[-1]

    @torch.inference_mode(False)
    def trained_further(
        self, data: Dataset, given: Settings, seed: int, progress: bool | None
    ) -> Self:
        if not self.state:
            raise ValueError("NUTS cannot be trained further; run it again with more samples")
        if given.batch_size or given.learning_rate or data.epochs or data.weights is not None:
            raise ValueError(
                "MCLMC reads every row at each step and sets its own step size, so it takes no "
                "batch_size, learning_rate, DataLoader or fractional sample_weight"
            )
        clock, model = time.perf_counter(), copy.deepcopy(self.member().model)
        problem = Problem.resumed(data, model)
        potential = potential_for(self.settings, problem)(model, problem)
        device = problem.like.device
        potential.frame = self.state["frame"].to(device)
        rounds = mclmc.Rounds.of(self.settings.samples or 0, self.settings.thinning or 0)
        state = mclmc.saved_state(self.state, device)
        seed = spawn_seed(seed, rounds.samples, 3)
        if given.steps:
            samples = max(FEWEST_SAMPLES, -(-given.steps // rounds.thinning))
            rounds = replace(rounds, samples=samples)
        kept = rounds.samples + len(self.stats["lp"][0])
        check_numbers("the chains", kept, state.position.numel())
        fresh = mclmc.state_at(potential, state.position.clone(), seed)
        if same_rows := np.allclose(fresh.energy.cpu(), state.energy.cpu(), **SAME_ENERGY):
            rounds = replace(rounds, warm_up_steps=0)
        else:
            notify("These are other rows, so the chains warm up again and leave their old draws.")
        walk = mclmc.Walk.starting(state if same_rows else fresh, rounds)
        sampled = mclmc.run_chains(potential, walk, rounds, seed, Run(progress=progress))
        if same_rows:
            earlier = potential.vectors_of(self.member().guide)
            sampled.draws = torch.cat([earlier, sampled.draws], 1)
            sampled.stats = {k: torch.cat([self.stats[k], v], 1) for k, v in sampled.stats.items()}
        return self.of(sampled, self.settings, time.perf_counter() - clock)

    def with_curvature(self, data: Dataset, asked: Settings, seed: int) -> Self:
        raise ValueError("a sampler's draws have their own spread, and no use for curvature")

    @classmethod
    def objective(cls, fits: Sequence[Self]) -> dict[str, float]:
        return {"r_hat": max(fit.convergence.r_hat for fit in fits if fit.convergence)}

    def saved_form(self) -> tuple[Plain, Tensors]:
        return {}, prefixed(self.stats, "sample_stats/") | prefixed(self.state, "chains/")
