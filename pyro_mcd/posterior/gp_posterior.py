"""The fitted Gaussian process, which predicts as any posterior does."""

from collections.abc import Sequence
from typing import NoReturn

import pandas as pd

from pyro_mcd.data.dataset import Inputs
from pyro_mcd.data.targets import Targets
from pyro_mcd.inference.replica import Record
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.prediction import Array
from pyro_mcd.reference.gp import GaussianProcess, Hyperparameters, ProcessDraws
from pyro_mcd.tuning.settings import Settings


class GPPosterior(Posterior):
    """What `fit(x, y, guide="gp")` returns. It has no weights, and so no model or guide."""

    def __init__(
        self,
        gp: GaussianProcess,
        records: Sequence[Record],
        settings: Settings,
        inputs: Inputs,
        targets: Targets,
    ) -> None:
        super().__init__([], records, settings, None, inputs, targets)
        self.gp = gp

    @property
    def log_marginal_likelihood(self) -> float:
        """log p(y | x) of the training rows, in the targets' units."""
        return self.gp.log_marginal_likelihood

    @property
    def tau(self) -> float | Array:
        precision = self.gp.noise_std.numpy() ** -2
        return precision.item() if precision.size == 1 else precision

    @property
    def parameter_count(self) -> int:
        return len(Hyperparameters._fields) * len(self.gp.processes)

    def summary(self) -> pd.DataFrame:
        """Each target column's hyperparameters, on the standardised data."""
        fitted = [process.hyperparameters for process in self.gp.processes]
        return pd.DataFrame(fitted, index=self.targets.names and list(self.targets.names))

    def _draws(self, count: int, seed: int, prior: bool = False) -> ProcessDraws:
        return ProcessDraws(self.gp, count, seed, prior)

    def _member(self, index: int = 0) -> NoReturn:
        raise AttributeError("the GP has no network, so it has no model, guide or weights")
