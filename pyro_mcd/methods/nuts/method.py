"""NUTS as a method."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

from torch import Tensor

from pyro_mcd._utils.plain import Plain, Schema, Tensors
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.replica import Record
from pyro_mcd.likelihoods.named import LIKELIHOOD_OF_KIND, likelihood_name
from pyro_mcd.methods.base import Convergence, Fit, Run, check_exact
from pyro_mcd.methods.nuts.potentials import point_estimates
from pyro_mcd.methods.nuts.sampling import sample, start_settings
from pyro_mcd.settings.building import build_replica
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings

_SAVED = Schema(Convergence, "r_hat", "effective_draws", "divergences")

DEFAULTS = {"chains": 4, "samples": 200, "tree_depth": 7}
MAX_WEIGHTS, MAX_MULTIPLICATIONS = 10_000, 5e6


class NutsFit(Fit):
    """Its one member's guide holds the chains."""

    @property
    def _chains(self) -> Tensor:
        return self.member().guide.get_buffer("values")

    def chain_layout(self, draws: int) -> tuple[int, int]:
        # Repeated draws would flatter the effective sample size.
        chains, samples = self._chains.shape[:2]
        return chains, chains * min(samples, max(1, draws // chains))

    def parameter_count(self) -> int:
        return self._chains.shape[-1]

    def trained_further(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("NUTS cannot be trained further; run it again with more samples")

    @classmethod
    def objective(cls, fits: Sequence[Self]) -> dict[str, float]:
        return {"r_hat": max(fit.convergence.r_hat for fit in fits if fit.convergence)}

    def saved_form(self) -> tuple[Plain, Tensors]:
        return {"convergence": self.convergence and _SAVED.write(self.convergence)}, {}


def check(settings: Settings, problem: Problem, options: Options) -> None:
    check_exact(settings, problem, options)
    if problem.epochs is not None:
        raise ValueError("NUTS reads all the rows at every step, so it cannot take a DataLoader")
    if settings.lengthscale == "learned":
        raise ValueError("NUTS needs a fixed prior: give lengthscale as numbers")
    model = build_replica(
        start_settings(_with_defaults(settings, problem), problem), problem, 0
    ).model
    weights = model.weight_count
    cost = problem.size * (problem.profile.multiplications if problem.profile else weights)
    if weights > MAX_WEIGHTS or cost > MAX_MULTIPLICATIONS:
        raise ValueError(
            f"NUTS would not finish: it takes at most {MAX_WEIGHTS:,} weights, and "
            f"{MAX_MULTIPLICATIONS:,.0f} for weights × rows; these are {weights:,} and "
            f"{cost:,.0f}. Use a smaller network, or a sample of the rows."
        )
    if problem.hand_written is not None and (names := problem.hand_written.own.names):
        raise ValueError(f"NUTS needs a prior on every parameter, and {names} have none")
    built_in = likelihood_name(getattr(model, "likelihood", None)) is not None
    if points := [
        n for n in point_estimates(model) if not (built_in and n.startswith("likelihood."))
    ]:
        raise ValueError(
            f"NUTS needs a prior on every parameter, and {points} have none: freeze them"
        )


def _with_defaults(given: Settings, problem: Problem) -> Settings:
    defaults: dict[str, Any] = dict(DEFAULTS)
    if given.model is None:
        defaults |= {"lengthscale": 1.0, "likelihood": LIKELIHOOD_OF_KIND[problem.kind]}
    if given.is_built_in:
        defaults |= {"hidden": (50,), "activation": "relu"}
    return given.filled(defaults)


def fit_each(settings: Settings, problems: Sequence[Problem], run: Run) -> list[NutsFit]:
    return [_fit(_with_defaults(settings, problem), problem, run) for problem in problems]


def _fit(settings: Settings, problem: Problem, run: Run) -> NutsFit:
    member, record, convergence = sample(settings, problem, problem.seed, run.engine, run.progress)
    return NutsFit(
        settings=settings,
        inputs=problem.data.inputs,
        targets=problem.data.targets,
        members=[replace(member, record=record)],
        convergence=convergence,
    )


def restore(common: Fit, records: list[Record], content: Plain, tensors: Tensors) -> NutsFit:
    return replace(NutsFit(**vars(common)), convergence=_SAVED.read(content["convergence"]))
