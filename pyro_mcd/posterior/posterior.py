"""A fitted model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader

from pyro_mcd.checks import check_choice, check_count
from pyro_mcd.data.arrays import check_same_rows, index_of
from pyro_mcd.data.dataset import Dataset, Inputs
from pyro_mcd.data.inputs import ArrayInputs
from pyro_mcd.data.pairing import labelled
from pyro_mcd.data.stream import Stream
from pyro_mcd.data.targets import Targets
from pyro_mcd.files import PathLike
from pyro_mcd.guides.base import RowGuide
from pyro_mcd.guides.foreign import ForeignGuide
from pyro_mcd.guides.samples import SampleGuide
from pyro_mcd.inference.replica import Record
from pyro_mcd.limits import check_numbers, check_work
from pyro_mcd.models.batch import count_rows
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.likelihoods import Gaussian
from pyro_mcd.notices import collected_notices
from pyro_mcd.posterior.conformal import Conformal
from pyro_mcd.posterior.export import to_arviz
from pyro_mcd.posterior.further import train_further
from pyro_mcd.posterior.plain_network import plain_network
from pyro_mcd.predictive.draws import Draws, Member
from pyro_mcd.predictive.prediction import Array, DrawSource, Prediction
from pyro_mcd.reference.nuts import Convergence
from pyro_mcd.tuning.search import Tuning
from pyro_mcd.tuning.settings import Settings

MEAN_DRAWS = 500


class Posterior:
    """What `fit` returns: one or more trained Pyro models and guides, mixed at prediction.

    Attributes:
        members: the (model, guide) pair of each fit in the ensemble.
        settings: every setting that was used, whether given or chosen.
        tuning: what was tried in choosing them, or None if nothing was left to choose.
        records: how each member was trained: its `mode`, `seconds` and `compile_seconds`.
        convergence: for NUTS, its `r_hat`, `effective_draws` and `divergences`; otherwise None.
    """

    def __init__(
        self,
        members: Sequence[Member],
        records: Sequence[Record],
        settings: Settings,
        tuning: Tuning | None,
        inputs: Inputs,
        targets: Targets,
        convergence: Convergence | None = None,
    ) -> None:
        self.convergence = convergence
        self.members, self.records, self.settings = list(members), list(records), settings
        self.tuning, self.inputs, self.targets = tuning, inputs, targets

    def __repr__(self) -> str:
        return repr(self.settings).replace("Settings", "Posterior", 1)

    @property
    def model(self) -> BNN:
        """The first member's Pyro model. It takes tensors in the user's units."""
        return self._member().model

    @property
    def guide(self) -> Any:
        """The first member's Pyro guide."""
        return self._member().guide

    @property
    def classes(self) -> Array | None:
        """The class labels, in the order of `Prediction.probs`; None for numeric targets."""
        return self.targets.classes

    @property
    def columns(self) -> dict[str, str]:
        """The named columns that are used, each as "number", "boolean", "date" or "category"."""
        if isinstance(self.inputs, ArrayInputs):
            return dict.fromkeys(self.inputs.names or (), "number")
        return {column.name: column.kind for column in self.inputs.columns}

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
        columns = ["member", "step", "log_likelihood", "kl"]
        return (
            pd.concat(tables, ignore_index=True)[columns]
            if tables
            else pd.DataFrame(columns=columns)
        )

    @property
    def tau(self) -> float | Array:
        """The first member's noise precision in the targets' units, for a Gaussian likelihood."""
        likelihood = self.model.likelihood
        if type(likelihood) is not Gaussian:
            raise AttributeError(f"tau is for a Gaussian likelihood, not {likelihood}")
        if likelihood.fixed_tau is not None:
            return likelihood.fixed_tau
        output = self.model.starts()[0].new_zeros(self.targets.columns, dtype=torch.float64)
        precision = likelihood(output).scale.detach().cpu().numpy() ** -2
        return precision.item() if precision.size == 1 else precision

    @property
    def parameter_count(self) -> int:
        """How many numbers were trained, over all members."""
        total = 0
        for model, guide in self.members:
            assert guide is not None
            if isinstance(guide, SampleGuide):
                return guide.values.shape[-1]
            leaves = guide.leaves() if isinstance(guide, ForeignGuide) else guide.parameters()
            total += sum(t.numel() for t in (*model.parameters(), *leaves) if t.requires_grad)
        return total

    def summary(self) -> pd.DataFrame:
        """What each of the network's parameters got, and why."""
        table = self.model.summary()
        sites = self.guide.distributions() if isinstance(self.guide, RowGuide) else {}
        rates = {site: q.drop_rate.item() for site, q in sites.items() if q.drops}
        table.insert(4, "drop_rate", [rates.get(f"net.{name}", 0.0) for name in table.index])
        if self.records and len(self.records[0].terms):
            noise = dict.fromkeys(self.model.sites, "shared")
            noise |= dict.fromkeys(self.records[0].per_example, "per example")
            table.insert(5, "noise", [noise.get(f"net.{name}", "") for name in table.index])
        return table

    def mean_network(self, member: int = 0) -> nn.Module:
        """One member's network with its mean weights, as a torch module that needs no Pyro.

        It takes and gives your units: means, logits or log rates. That approximates the
        predictive mean, which averages over networks and not over weights.
        """
        model, guide = self._member(member)
        if isinstance(guide, RowGuide):
            means = {site: q.mean.detach() for site, q in guide.distributions().items()}
        elif isinstance(guide, SampleGuide):
            raise ValueError(
                "NUTS's chains have their units in different orders, so no mean network"
            )
        else:
            draws = Draws([self.members[member]], MEAN_DRAWS, 0).weights()
            means = {site: values.mean(0) for site, values in draws.items()}
        return plain_network(model, means, self.targets.columns)

    def encode(self, x: Any) -> Any:
        """`x` as the tensors that `model` and `mean_network()` take, on the CPU."""
        rows, model = self.inputs.encode(x), self.model
        # Inputs that are still to be standardised need all their digits until then.
        return model.network_input(rows) if model.input_centre is None else rows

    def predict(self, x: Any, draws: int = 500, seed: int = 0) -> Prediction:
        """The predictive distribution of new rows, from `draws` sets of weights."""
        return self._predict(x, draws, seed, prior=False)

    def predict_prior(self, x: Any, draws: int = 500, seed: int = 0) -> Prediction:
        """The same with weights from the prior, and the fitted observation noise."""
        return self._predict(x, draws, seed, prior=True)

    def conformal(self, x: Any, y: Any, draws: int = 500, seed: int = 0) -> Conformal:
        """Calibrate intervals or class sets on rows that `fit` has not seen."""
        x, y = labelled(x, y)
        return Conformal(partial(self.predict, draws=draws, seed=seed), self.targets, x, y)

    def to_arviz(
        self, x: Any, y: Any = None, *, draws: int = 500, seed: int = 0, weights: bool = False
    ) -> Any:
        """Predictions for `x` as ArviZ data: an `InferenceData` in 0.23, a `DataTree` in 1.x.

        It has the posterior and prior predictive and the inputs; with `y`, the observed data and
        pointwise log-likelihood; and with `weights`, every site's draws.
        """
        (x, y), chains = labelled(x, y), 1
        if self.convergence is not None:
            # Repeated draws would flatter the effective sample size.
            chains, samples = self.guide.values.shape[:2]
            draws = chains * min(samples, max(1, check_count("draws", draws) // chains))
        posterior = self.predict(x, draws, seed)
        with collected_notices():  # They would be the same again.
            prior = self.predict_prior(x, draws, seed)
        sites = {}
        if weights:
            check_numbers("the weights", draws, sum(start.numel() for start in self.model.starts()))
            sites = Draws(self.members, draws, seed).weights()
        with collected_notices():
            return to_arviz(posterior, prior, sites, x, y, self.inputs, self.targets, chains)

    def train_further(
        self,
        x: Any,
        y: Any = None,
        *,
        steps: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> "Posterior":
        """A new posterior that starts from this one and is trained on these rows.

        They are taken for the whole data set, so include the old rows with the new. Columns,
        classes and units stay as fitted. By default it takes as many steps as before, from 0.3
        of the learning rate.
        """
        if not self.members:
            raise ValueError("the GP is exact, so it cannot be trained further: fit it again")
        given = Settings(steps=steps, batch_size=batch_size, learning_rate=learning_rate)
        data = Dataset.of(x, y, form=(self.inputs, self.targets))
        seed = check_count("seed", seed, minimum=0)
        members, records = train_further(self.members, data, self.settings, given, seed, progress)
        for index, earlier in enumerate(self.records[: len(records)]):
            terms = np.concatenate([earlier.terms, records[index].terms])
            records[index] = replace(records[index], terms=terms)
        records += self.records[len(records) :]
        return Posterior(members, records, self.settings, self.tuning, self.inputs, self.targets)

    def save(self, path: PathLike) -> None:
        """Write all that prediction needs to one safetensors file, which `load` reads."""
        from pyro_mcd.posterior.saved import save

        save(self, path)

    def _member(self, index: int = 0) -> Member:
        check_choice("member", index, range(len(self.members)))
        return self.members[index]

    def _draws(self, count: int, seed: int, prior: bool = False) -> DrawSource:
        members = [Member(model, None) for model, _ in self.members] if prior else self.members
        return Draws(members, count, seed)

    def _predict(self, x: Any, draws: int, seed: int, *, prior: bool) -> Prediction:
        draws, seed = check_count("draws", draws), check_count("seed", seed, minimum=0)
        check_work(draws, len(x) if hasattr(x, "shape") and len(x.shape) else 1)
        if isinstance(x, DataLoader):
            if not isinstance(self.inputs, ArrayInputs):
                raise ValueError(
                    "the model was fitted on a DataFrame, so it cannot take a DataLoader"
                )
            chunks: Any = partial(Stream(x).inputs, self.inputs)
        else:
            chunks = partial(list, [self.inputs.encode(x)])
        if not (rows := sum(map(count_rows, chunks()))):
            raise ValueError("the loader is empty")
        check_work(draws, rows)
        check_rows = partial(check_same_rows, rows=rows, index=index_of(x))
        return Prediction(
            self._draws(draws, seed, prior),
            chunks,
            rows,
            self.targets,
            seed,
            index_of(x),
            check_rows,
        )
