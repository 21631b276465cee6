"""NUTS and MCLMC as methods."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.limits import check_numbers
from pyro_mcd._utils.plain import Plain, Tensors, within
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.replica import Record, Replica
from pyro_mcd.inference.run import Run
from pyro_mcd.likelihoods.named import LIKELIHOOD_OF_KIND
from pyro_mcd.methods.base import Fit, check_exact
from pyro_mcd.methods.sampling import mclmc, nuts
from pyro_mcd.methods.sampling.fit import SampledFit
from pyro_mcd.methods.sampling.learned_scales import potential_for
from pyro_mcd.methods.sampling.potentials import (
    multiplications,
    point_estimates,
    potential_class,
    weak_priors,
)
from pyro_mcd.methods.sampling.starts import Sampled
from pyro_mcd.models.bnn import BNN
from pyro_mcd.settings.building import build_replica
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings


@dataclass(frozen=True)
class Sampling:
    """A `Method`. Its `network` and `noise` are for a fit that describes no network of its own.

    `sample` takes a potential, a `Build`, a `Run`, and the settings that `defaults` names.
    """

    name: str
    sample: Callable[..., Sampled]
    defaults: dict[str, int]
    network: dict[str, Any]
    noise: str
    max_weights: int
    max_multiplications: float
    resumes: bool
    precise: bool

    def with_defaults(self, given: Settings, problem: Problem) -> Settings:
        defaults: dict[str, Any] = dict(self.defaults)
        if given.model is None:
            defaults |= {"lengthscale": 1.0, "likelihood": LIKELIHOOD_OF_KIND[problem.kind]}
        if given.is_built_in:
            defaults["activation"] = "relu"
        if given.is_built_in and given.hidden is None:
            defaults |= self.network | (
                {"likelihood": self.noise} if problem.kind == "real" else {}
            )
        return given.filled(defaults)

    def check(self, settings: Settings, problem: Problem, options: Options) -> None:
        name, settings = self.name, self.with_defaults(settings, problem)
        check_exact(
            settings, problem, replace(options, checkpoint=None) if self.resumes else options
        )
        if problem.epochs is not None:
            raise ValueError(
                f"{name} reads all the rows at every step, so it cannot take a DataLoader"
            )
        model: Any = _replica(settings, problem, 0).model
        weights, cost = model.weight_count, multiplications(model, problem)
        if weights > self.max_weights or cost > self.max_multiplications:
            raise ValueError(
                f"{name} would not finish: it takes at most {self.max_weights:,} weights, and "
                f"{self.max_multiplications:,.0f} for weights × rows; these are {weights:,} and "
                f"{cost:,.0f}. Use a smaller network, or a sample of the rows."
            )
        check_numbers("the chains", (settings.chains or 0) * (settings.samples or 0), weights)
        if isinstance(model, BNN):
            given = [f"likelihood.{each}" for each in model.likelihood.priors()]
            points = [n for n in point_estimates(model) if n not in given + weak_priors(model)]
            remedy = ": freeze them, or give a Likelihood's own in its priors method"
        else:
            points, remedy = model.own.names, ""
        if points:
            raise ValueError(
                f"{name} needs a prior on every parameter, and {points} have none{remedy}"
            )

    def work(self, settings: Settings, problem: Problem) -> float:
        """Weights × rows, with which the time of a step grows."""
        model = _replica(self.with_defaults(settings, problem), problem, 0).model
        return multiplications(model, problem)

    def fit_each(self, settings: Settings, problems: Sequence[Problem], run: Run) -> list[Fit]:
        fits: list[Fit] = []
        for problem in problems:
            clock, complete = time.perf_counter(), self.with_defaults(settings, problem)
            build = partial(_replica, complete, problem)
            potential = potential_for(complete, problem)(
                build(0).model.eval(), problem, self.precise
            )
            lengths = {name: getattr(complete, name) for name in self.defaults}
            sampled = self.sample(potential, build, run, **lengths)
            fits.append(SampledFit.of(sampled, complete, time.perf_counter() - clock))
        return fits

    def restore(self, common: Fit, records: list[Record], content: Plain, tensors: Tensors) -> Fit:
        stats, state = within(tensors, "sample_stats/"), within(tensors, "chains/")
        return SampledFit(**vars(common), stats=stats, state=state)


def _replica(settings: Settings, problem: Problem, chain: int) -> Replica:
    seed, guide = spawn_seed(problem.seed, chain), potential_class(problem).GUIDE
    if settings.lengthscale == "learned":  # The potential puts its own prior in place of this.
        settings = replace(settings, lengthscale=1.0)
    return build_replica(settings, problem, seed, reset=chain > 0, guide=guide)


NUTS = Sampling(
    "NUTS",
    nuts.sample,
    defaults={"chains": 4, "samples": 200, "tree_depth": 7},
    network={"hidden": (50,)},
    noise="gaussian",
    max_weights=10_000,
    max_multiplications=5e6,
    resumes=False,
    precise=True,
)
MCLMC = Sampling(
    "MCLMC",
    mclmc.sample,
    defaults={"chains": 8, "samples": 250, "thinning": 100},
    # The layers are those of the bde package's benchmark. A smooth activation allows longer steps.
    network={"hidden": (16, 16, 16, 16), "activation": "silu"},
    noise="heteroscedastic",
    max_weights=100_000,
    max_multiplications=1e8,
    resumes=True,
    precise=False,
)
