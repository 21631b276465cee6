"""The protocol of a method: settings and data go in, and a `Fit` comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import pandas as pd
import torch
from torch import Tensor, nn

from pyro_mcd._utils.checks import check_choice
from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import DivergenceError
from pyro_mcd._utils.plain import Plain, Tensors
from pyro_mcd.data.dataset import Dataset, Inputs
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.targets import Targets
from pyro_mcd.guides.samples import SampleGuide
from pyro_mcd.inference.replica import Record
from pyro_mcd.inference.run import Run
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.predictive.draws import Draws
from pyro_mcd.predictive.functions import functions_of
from pyro_mcd.predictive.member import Member
from pyro_mcd.predictive.passes import DrawSource
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.search import Tuning

MAX_R_HAT = 1.05


@dataclass(frozen=True)
class Convergence:
    """Judged on the outputs at up to 100 training rows, since equivalent weights never mix.

    Attributes:
        r_hat: the largest R-hat, which is rank-normalised and folded.
        effective_draws: the median effective sample size.
        divergences: how many kept draws followed a divergent step.
    """

    r_hat: float
    effective_draws: float
    divergences: int

    @property
    def converged(self) -> bool:
        return self.r_hat <= MAX_R_HAT and not self.divergences


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """What a method leaves, and `Posterior` shows. This base is a mixture of its members.

    `given` names the settings that the user set.
    """

    settings: Settings
    inputs: Inputs
    targets: Targets
    members: list[Member]
    tuning: Tuning | None = None
    convergence: Convergence | None = None
    given: frozenset[str] = frozenset()

    @property
    def records(self) -> list[Record]:
        return [member.record for member in self.members if member.record is not None]

    def member(self, index: int = 0) -> Member:
        check_choice("member", index, range(len(self.members)))
        return self.members[index]

    def draws(self, count: int, seed: int, prior: bool = False) -> DrawSource:
        return Draws(self.members, count, seed, prior)

    def functions(self, count: int, seed: int) -> list[nn.Module]:
        """Modules that between them give `count` draws, each as (draws, rows, outputs)."""
        return functions_of(self.members, count, seed)

    @property
    def chains(self) -> SampleGuide | None:
        """Its guide, if that holds several Markov chains."""
        guide = self.members[0].guide if self.members else None
        return guide if isinstance(guide, SampleGuide) and len(guide.values) > 1 else None

    def chain_layout(self, draws: int) -> tuple[int, int]:
        """The chains, and the draws in all, to export when `draws` are asked for."""
        if self.chains is None:
            return 1, draws
        # Repeated draws would flatter the effective sample size.
        chains, samples = self.chains.values.shape[:2]
        return chains, chains * min(samples, max(1, draws // chains))

    def sample_stats(self, count: int, seed: int) -> Tensors:
        """A sampler's statistics, under ArviZ's names, for the draws of such a prediction."""
        return {}

    def noise_precision(self) -> Tensor:
        if self.settings.model is not None:
            raise AttributeError(
                "tau is for a Gaussian likelihood, and your model has its own noise"
            )
        return self.member().network.likelihood.noise_precision(self.targets.columns)

    def standardised(self) -> dict[str, bool]:
        if self.settings.model is not None:
            return {"x": False, "y": False}
        model = self.member().network
        unit = torch.as_tensor(model.likelihood.target_unit())
        return {"x": model.input_centre is not None, "y": bool((unit != 1).any())}

    def parameter_count(self) -> int:
        points = [p for m in self.members for p in m.model.parameters() if p.requires_grad]
        guides = [tensor for m in self.members for tensor in m.guide.trained_tensors()]
        return sum(tensor.numel() for tensor in points + guides)

    def summary(self) -> pd.DataFrame:
        member = self.member()
        trained = member.record if member.record and len(member.record.terms) else None
        return member.model.summary_under(member.guide, trained.per_example if trained else None)

    def noise_draws(self, count: int, seed: int) -> Tensors:
        """The likelihood's parameters in those draws, if it drew them. "noise" has y's units."""
        drawn = self.chains.likelihood_draws(count, spawn_seed(seed, 0)) if self.chains else {}
        if (logs := drawn.pop("likelihood.log_noise", None)) is not None:
            likelihood: Any = self.member().network.likelihood
            with Bindings(likelihood, [likelihood.log_noise]).bound_to([logs]):
                drawn["noise"] = likelihood.noise() * likelihood.target_unit()
        return {name: values.detach().squeeze(-1) for name, values in drawn.items()}

    def log_marginal_likelihood(self) -> float:
        raise AttributeError("only the GP has a log_marginal_likelihood")

    def trained_further(
        self, data: Dataset, given: Settings, seed: int, progress: bool | None
    ) -> Self:
        """A new fit that starts from this one. `given` has the schedule that the user set."""
        raise NotImplementedError

    def with_curvature(self, data: Dataset, asked: Settings, seed: int) -> Self:
        """A new fit with the curvature of `data`. `asked` has what the user set for it."""
        raise ValueError(f"{self.settings.guide!r} is exact, and has no use for curvature")

    @classmethod
    def objective(cls, fits: Sequence[Self]) -> dict[str, float]:
        """What the method itself has to say of these fits, as columns of a comparison."""
        raise NotImplementedError

    def saved_form(self) -> tuple[Plain, Tensors]:
        """What a model file holds for this method alone, which its `restore` reads."""
        return {}, {}


class Method(Protocol):
    """A module or an object with these functions, registered in `registry.METHODS`."""

    def check(self, settings: Settings, problem: Problem, options: Options) -> None:
        """Refuse at once what could not be fitted."""

    def fit_each(
        self, settings: Settings, problems: Sequence[Problem], run: Run
    ) -> Sequence[Fit | DivergenceError]:
        """One result per problem or, after an interrupt, for those that had begun."""

    def restore(self, common: Fit, records: list[Record], content: Plain, tensors: Tensors) -> Fit:
        """The method's own fit, from what all files have and what its `saved_form` added."""


def check_exact(settings: Settings, problem: Problem, options: Options) -> None:
    """Refuse what only training by steps has a use for."""
    if options.checkpoint:
        raise ValueError(f"{settings.guide!r} has no checkpoints")
    if options.distributed:
        raise ValueError(f"{settings.guide!r} runs in one process")
    if options.callback or problem.has_validation:
        raise ValueError(
            f"{settings.guide!r} takes no training steps, so no validation or callback"
        )
    if problem.weights is not None:
        raise ValueError(f"{settings.guide!r} takes only small whole numbers as sample_weight")
