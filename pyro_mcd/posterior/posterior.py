"""A fitted model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd.checks import check_count
from pyro_mcd.data.arrays import check_same_rows, index_of
from pyro_mcd.data.inputs import Inputs
from pyro_mcd.data.targets import Targets
from pyro_mcd.guides.foreign import ForeignGuide
from pyro_mcd.inference.replica import Record
from pyro_mcd.models.bnn import BNN
from pyro_mcd.posterior.conformal import Conformal
from pyro_mcd.posterior.export import to_arviz
from pyro_mcd.predictive.draws import Draws, Member
from pyro_mcd.predictive.prediction import Array, Prediction
from pyro_mcd.tuning.search import Tuning
from pyro_mcd.tuning.settings import Settings


class Posterior:
    """What `fit` returns: one or more trained Pyro models and guides, mixed at prediction.

    Attributes:
        members: the (model, guide) pair of each fit in the ensemble.
        settings: every setting that was used, whether given or chosen.
        tuning: what was tried in choosing them, or None if nothing was left to choose.
        records: how each member was trained: its `mode`, `seconds` and `compile_seconds`.
    """

    def __init__(
        self,
        members: Sequence[Member],
        records: Sequence[Record],
        settings: Settings,
        tuning: Tuning | None,
        inputs: Inputs,
        targets: Targets,
    ) -> None:
        self.members, self.records, self.settings = list(members), list(records), settings
        self.tuning, self.inputs, self.targets = tuning, inputs, targets

    def __repr__(self) -> str:
        return repr(self.settings).replace("Settings", "Posterior", 1)

    @property
    def model(self) -> BNN:
        """The first member's Pyro model. It takes tensors in the user's units."""
        return self.members[0].model

    @property
    def guide(self) -> Any:
        """The first member's Pyro guide."""
        return self.members[0].guide

    @property
    def classes(self) -> Array | None:
        """The class labels, in the order of `Prediction.probs`; None for numeric targets."""
        return self.targets.classes

    @property
    def interrupted(self) -> bool:
        return any(record.interrupted for record in self.records)

    @property
    def history(self) -> pd.DataFrame:
        """The ELBO's two terms at each step of each member, for the whole training set."""
        tables = [
            pd.DataFrame(record.terms, columns=["log_likelihood", "kl"]).assign(
                member=member, step=np.arange(1, len(record.terms) + 1)
            )
            for member, record in enumerate(self.records)
        ]
        return pd.concat(tables, ignore_index=True)[["member", "step", "log_likelihood", "kl"]]

    @property
    def parameter_count(self) -> int:
        """How many numbers were trained, over all members."""
        total = 0
        for model, guide in self.members:
            assert guide is not None
            leaves = guide.leaves() if isinstance(guide, ForeignGuide) else guide.parameters()
            total += sum(t.numel() for t in (*model.parameters(), *leaves) if t.requires_grad)
        return total

    def predict(self, x: Any, draws: int = 500, seed: int = 0) -> Prediction:
        """The predictive distribution of new rows, from `draws` sets of weights."""
        return self._predict(self.members, x, draws, seed)

    def predict_prior(self, x: Any, draws: int = 500, seed: int = 0) -> Prediction:
        """The same with weights from the prior, and the fitted observation noise."""
        return self._predict([Member(model, None) for model, _ in self.members], x, draws, seed)

    def conformal(self, x: Any, y: Any, draws: int = 500, seed: int = 0) -> Conformal:
        """Calibrate intervals or class sets on rows that `fit` has not seen."""
        return Conformal(partial(self.predict, draws=draws, seed=seed), self.targets, x, y)

    def to_arviz(
        self, x: Any, y: Any = None, *, draws: int = 500, seed: int = 0, weights: bool = False
    ) -> Any:
        """Predictions for `x` as ArviZ data: an `InferenceData` in 0.23, a `DataTree` in 1.x.

        It has the posterior and prior predictive and the inputs; with `y`, the observed data and
        pointwise log-likelihood; and with `weights`, every site's draws.
        """
        posterior, prior = self.predict(x, draws, seed), self.predict_prior(x, draws, seed)
        sites = Draws(self.members, draws, seed).weights() if weights else {}
        return to_arviz(posterior, prior, sites, x, y, self.inputs, self.targets)

    def _predict(self, members: Sequence[Member], x: Any, draws: int, seed: int) -> Prediction:
        draws, seed = check_count("draws", draws), check_count("seed", seed, minimum=0)
        rows = self.inputs.encode(x)
        check_rows = partial(check_same_rows, rows=len(rows), index=index_of(x))
        return Prediction(Draws(members, draws, seed), rows, self.targets, seed, check_rows)
