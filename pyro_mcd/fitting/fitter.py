"""From checked data to posteriors: standardise it, and hand it to the guide's method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from pyro_mcd._utils.devices import model_device, resolve_device
from pyro_mcd._utils.notices import DivergenceError, notify
from pyro_mcd._utils.rows import rows_among
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.dense import dense_targets
from pyro_mcd.data.for_model import problem_for
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.reader import Reader
from pyro_mcd.data.reports import report_rows
from pyro_mcd.data.units import units_for
from pyro_mcd.inference.shard import Shard
from pyro_mcd.io.checkpoint_file import Checkpoint
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.methods import for_model
from pyro_mcd.methods.base import Method
from pyro_mcd.methods.registry import METHODS
from pyro_mcd.models.probe import output_shape
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.settings.keywords import take_keywords
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings


@dataclass(frozen=True, eq=False)
class Fitter:
    """Fits one set of settings to any number of data sets."""

    settings: Settings
    options: Options

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        own = [name for name in ("guide", "net", "model") if keywords.get(name) is not None]
        if own and keywords.get("effort"):
            raise ValueError(
                f"effort='high' chooses the networks and their guides, so it cannot keep your "
                f"{own[0]}. Leave one of the two out. To spend longer on your own, raise ensemble "
                "and steps, or a sampler's thinning."
            )
        return cls(take_keywords(Settings, keywords), take_keywords(Options, keywords))

    @property
    def method(self) -> Method:
        return METHODS[self.settings.method]

    @property
    def device(self) -> torch.device:
        device = (
            self.options.device
            if self.settings.model is None
            else model_device(self.options.device)
        )
        return resolve_device(device, distributed=self.options.distributed)

    @property
    def reader(self) -> Reader:
        settings = self.settings
        return Reader(settings.target_options, settings.net, settings.model, device=self.device)

    @torch.inference_mode(False)
    def problem(self, data: Dataset, seed: int) -> Problem:
        """It refuses at once what could not be fitted."""
        settings, data = self.settings, data.repeated()
        if settings.model is not None and self.options.standardise:
            raise ValueError("a model gets its rows as they are, so standardise them yourself")
        with rows_among(data.row_labels):
            if settings.model is None:
                problem = self._for_network(data)
            else:
                problem = problem_for(settings.model, data, self.device)
        self.method.check(settings, problem, self.options)
        report_rows(data)
        return replace(problem, seed=seed)

    def _for_network(self, data: Dataset) -> Problem:
        settings, standardise = self.settings, self.options.standardise
        # The rows of a comparison were read for one of its fits, which may not be this one.
        if data.targets.as_given:
            replace(data.targets, as_given=False).encode(data.labels)
        if data.targets.layout is not None:
            if settings.net is None:
                raise ValueError("an image or a sequence as a target needs a net= for every guide")
            first = data.targets.like_targets(data.y[:2]).numpy()
            options = settings.target_options._replace(kind=data.targets.kind)
            targets = dense_targets(first, output_shape(settings.net, data.x), options)
            data = replace(data, targets=targets)
        likelihood = as_likelihood(settings.likelihood or "gaussian")
        likelihood.check_targets(data.y)
        units = units_for(data, settings.net, settings.likelihood, standardise)
        is_open = standardise is None and likelihood.standardises_targets
        is_open &= data.targets.kind == "real"
        return Problem.for_network(
            data, settings.net, units, self.device, trains=True, may_keep_units=is_open
        )

    @torch.inference_mode(False)
    def fit_each(
        self,
        problems: Sequence[Problem],
        shard: Shard | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> list[Posterior | DivergenceError]:
        """One result per problem or, after an interrupt, for those that had begun."""
        if any(problem.in_own_units for problem in problems):
            notify(
                "Your network's outputs are already in the units of y, so y is not standardised. "
                "Pass standardise=False to say so, or True to scale both x and y."
            )
        run = replace(self.options.run, shard=shard, checkpoint=checkpoint)
        run = replace(run, per_example=(checkpoint or run).per_example)
        fit_each = self.method.fit_each if self.settings.model is None else for_model.fit_each
        fits = fit_each(self.settings, problems, run)
        return [fit if isinstance(fit, DivergenceError) else Posterior(fit) for fit in fits]
