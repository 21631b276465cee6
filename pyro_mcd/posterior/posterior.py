"""A fitted model."""

import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader

from pyro_mcd._utils.checks import check_count
from pyro_mcd._utils.devices import model_device, resolve_device
from pyro_mcd._utils.limits import check_numbers, check_work
from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd._utils.turns import in_turn, takes_turns
from pyro_mcd._utils.writing import PathLike
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.data.arrays import Array, check_same_rows, index_of
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.inputs import ArrayInputs
from pyro_mcd.data.pairing import labelled
from pyro_mcd.data.stream import Stream
from pyro_mcd.data.training_rows import training_rows
from pyro_mcd.io.arviz_data import to_arviz
from pyro_mcd.io.model_file import read_model, write_model
from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.methods.base import Fit
from pyro_mcd.models.batch import count_examples, parts, to_device
from pyro_mcd.models.bnn import as_network
from pyro_mcd.models.hand_written.model import NoPriorDrawsError
from pyro_mcd.posterior.conformal import Conformal
from pyro_mcd.posterior.plain_network import plain_network
from pyro_mcd.predictive.dense_prediction import DensePrediction
from pyro_mcd.predictive.draws import site_values
from pyro_mcd.predictive.functions import Functions
from pyro_mcd.predictive.prediction import Prediction
from pyro_mcd.settings.settings import Settings


@takes_turns
class Posterior:
    """What `fit` returns: one or more trained Pyro models and guides, mixed at prediction.

    Any number of threads may use it, and they take turns.

    Attributes:
        members: the (model, guide) pair of each fit in the ensemble.
        settings: every setting that was used, whether given or chosen.
        tuning: what was tried in choosing them, or None if nothing was left to choose.
        records: how each member was trained: its `mode`, `seconds` and `compile_seconds`.
        convergence: for NUTS, its `r_hat`, `effective_draws` and `divergences`; otherwise None.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self.members, self.records, self.settings = fit.members, fit.records, fit.settings
        self.tuning, self.convergence = fit.tuning, fit.convergence
        self.inputs, self.targets = fit.inputs, fit.targets

    def __repr__(self) -> str:
        return repr(self.settings).replace("Settings", "Posterior", 1)

    @property
    def model(self) -> Any:
        """The first member's Pyro model, called as `model(x, y)` on the tensors of `encode`.

        It takes, observes and returns the user's units: see `BNN`. A hand-written model returns
        what it always did.
        """
        return self._fit.member().model

    @property
    def guide(self) -> Any:
        """The first member's Pyro guide."""
        return self._fit.member().guide

    @property
    def curvature(self) -> Curvature | None:
        """The first member's `structure`, `prior_precision` and `effective_parameters`, if any."""
        return next(iter(self._fit.curvatures), None)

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
    def standardised(self) -> dict[str, bool]:
        """Whether the network sees "x", and "y", with mean 0 and spread 1."""
        return self._fit.standardised()

    @property
    def interrupted(self) -> bool:
        return any(record.interrupted for record in self.records)

    @property
    def history(self) -> pd.DataFrame:
        """The ELBO's two terms at each step of each member, for the whole training set.

        A fit with `validation` also has `validation_log_density`, per row, at some of the steps.
        """
        tables = [
            pd.DataFrame(record.terms, columns=["log_likelihood", "kl"]).assign(
                member=member,
                step=np.arange(1, len(record.terms) + 1),
                validation_log_density=[
                    record.validation.get(step + 1, np.nan) for step in range(len(record.terms))
                ],
            )
            for member, record in enumerate(self.records)
        ]
        columns = ["member", "step", "log_likelihood", "kl"]
        columns += ["validation_log_density"] * any(record.validation for record in self.records)
        return (
            pd.concat(tables, ignore_index=True)[columns]
            if tables
            else pd.DataFrame(columns=columns)
        )

    @property
    def tau(self) -> float | Array:
        """The first member's noise precision in the targets' units, for a Gaussian likelihood."""
        precision = self._fit.noise_precision().numpy()
        return precision.item() if precision.size == 1 else precision

    @property
    def log_marginal_likelihood(self) -> float:
        """For the GP: log p(y | x) of the training rows, in the targets' units."""
        return self._fit.log_marginal_likelihood()

    @property
    def parameter_count(self) -> int:
        """How many numbers were trained, over all members."""
        return self._fit.parameter_count()

    def summary(self) -> pd.DataFrame:
        """What each of the network's parameters got, and why; or the GP's hyperparameters."""
        return self._fit.summary()

    def mean_network(self, member: int = 0) -> nn.Module:
        """One member's network with its mean weights, as a torch module that needs no Pyro.

        It takes and gives your units: means, logits or log rates. That approximates the
        predictive mean, which averages over networks and not over weights.
        """
        chosen = self._fit.member(member)
        model, guide = as_network(chosen.model, "mean_network"), chosen.guide
        means = dict(zip(model.sites, guide.mean_weights(list(model.sites)), strict=True))
        return plain_network(model, means, self.targets.columns)

    def encode(self, x: Any) -> Any:
        """`x` as the tensors that `model` and `mean_network()` take, on their device."""
        return self.model.as_argument(to_device(self.inputs.encode(x), self.model.device))

    def predict(self, x: Any, draws: int = 500, seed: int = 0) -> Prediction:
        """The predictive distribution of new rows, from `draws` sets of weights."""
        return self._predict(x, draws, seed, prior=False)

    def predict_prior(self, x: Any, draws: int = 500, seed: int = 0) -> Prediction:
        """The same with weights from the prior, and the fitted observation noise."""
        return self._predict(x, draws, seed, prior=True)

    @torch.inference_mode(False)
    def sample_functions(self, n: int, seed: int = 0) -> nn.Module:
        """`n` fixed draws of the predictive mean, with the curvature and every member included.

        An input gets the same output in any call or batch, and gradients reach it.

        Args:
            n: how many functions to draw.
            seed: fixes them.

        Returns:
            A module from a tensor (rows, features) in your units, such as `encode` gives, to
            (n, rows) or (n, rows, outputs). Classes have logits. `torch.export` takes it.

        Examples:
            >>> import torch
            >>> x = torch.randn(30, 2)
            >>> functions = mcd.fit(x, x[:, 0], guide="gp").sample_functions(8)
            >>> functions(torch.zeros(5, 2)).shape
            torch.Size([8, 5])
        """
        each = self._fit.functions(check_count("n", n), check_count("seed", seed, minimum=0))
        example = self.inputs.example()
        is_table = self.inputs.is_table and isinstance(example, torch.Tensor)
        return Functions(each, self.targets, parts(example)[0].shape[1] if is_table else None)

    def to_botorch(self, draws: int = 128, seed: int = 0) -> Any:
        """This posterior as a model for BoTorch's Monte Carlo acquisition functions.

        At any points it is the Gaussian with the mean and covariance of the function's draws.

        Args:
            draws: how many of `sample_functions` it holds.
            seed: fixes them.

        Returns:
            A `botorch.models.model.Model` with one output for each target column. It needs the
            `botorch` extra.
        """
        if not self.inputs.is_table or self.targets.layout or self.targets.classes is not None:
            raise ValueError("BoTorch needs a table of inputs, and numbers as targets")
        try:
            model_class = pkgutil.resolve_name("pyro_mcd.predictive.botorch_model:DrawsModel")
        except ImportError as error:
            raise ImportError("to_botorch needs BoTorch: pip install botorch") from error
        return model_class(self.sample_functions(draws, seed), draws, self.targets.columns)

    def conformal(self, x: Any, y: Any, draws: int = 500, seed: int = 0) -> Conformal:
        """Calibrate intervals or class sets on rows that `fit` has not seen."""
        x, y = labelled(x, y)
        return Conformal(partial(self.predict, draws=draws, seed=seed), self.targets, x, y)

    def to_arviz(
        self, x: Any, y: Any = None, *, draws: int = 500, seed: int = 0, weights: bool = False
    ) -> Any:
        """Predictions for `x` as ArviZ data: an `InferenceData` in 0.23, a `DataTree` in 1.x.

        It has the posterior and prior predictive and the inputs; with `y`, the observed data and
        pointwise log-likelihood; and with `weights`, every weight's draws from the guide. A
        hand-written model's other latent variables are always there, with its plates as dimensions.
        """
        x, y = labelled(x, y)
        if weights and self.targets.layout is not None:
            raise ValueError("weights=True is not available for images or sequences as targets")
        chains, draws = self._fit.chain_layout(check_count("draws", draws))
        posterior = self.predict(x, draws, seed)
        axes = self.model.site_axes(weights) if self.members or weights else {}
        if weights:
            check_numbers("the weights", draws, self.model.weight_count)
        sites = {n: (axes[n], v) for n, v in site_values(self.members, draws, seed, axes).items()}
        with collected_notices():  # They would be the same again.
            prior = self.predict_prior(x, draws, seed)
        prior_or_none = prior if self.settings.model is None or _can_be_drawn(prior) else None
        with collected_notices():
            return to_arviz(
                posterior, prior_or_none, sites, x, y, self.inputs, self.targets, chains
            )

    def train_further(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        steps: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> "Posterior":
        """A new posterior that starts from this one and is trained on these rows.

        They are taken for the whole data set, so include the old rows with the new. Columns,
        classes and units stay as fitted. By default it takes as many steps as before, from 0.3
        of the learning rate. If it has a curvature, that is worked out again.
        """
        given = Settings(steps=steps, batch_size=batch_size, learning_rate=learning_rate)
        data = self._rows(x, y, sample_weight)
        seed = check_count("seed", seed, minimum=0)
        return Posterior(self._fit.trained_further(data, given, seed, progress))

    def with_curvature(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        curvature: Literal[True] | str = True,
        curvature_prior: float | str | None = None,
        curvature_scale: float | None = None,
        seed: int = 0,
    ) -> "Posterior":
        """This posterior with the covariance that its training rows imply. Nothing trains.

            pure = fit(x, y, guide="dropout")
            pure.with_curvature(x, y).predict(x_new).epistemic_std

        The noise stays as it was fitted. `fit(..., curvature=True)` also tunes it again.

        Args:
            x, y: the training rows, or a `DataLoader` of them.
            sample_weight, curvature, curvature_prior, curvature_scale, seed: as for `fit`.

        Returns:
            A new posterior. Any curvature that this one has is replaced.
        """
        asked = Settings(
            curvature=curvature, curvature_prior=curvature_prior, curvature_scale=curvature_scale
        )
        if not asked.curvature:
            raise ValueError("curvature must be True or a structure's name")
        data = self._rows(x, y, sample_weight)
        return Posterior(
            self._fit.with_curvature(data, asked, check_count("seed", seed, minimum=0))
        )

    def save(self, path: PathLike) -> None:
        """Write all that prediction needs to one safetensors file, which `load` reads."""
        write_model(self._fit, path)

    def _rows(self, x: Any, y: Any, sample_weight: Any) -> Dataset:
        read = partial(Dataset.of, form=(self.inputs, self.targets))
        return training_rows(read, x, y, sample_weight=sample_weight).repeated(relearns=False)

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
        if not (rows := sum(map(count_examples, chunks()))):
            raise ValueError("the loader is empty")
        check_work(draws, rows)
        check_rows = partial(check_same_rows, rows=rows, index=index_of(x))
        return (Prediction if self.targets.layout is None else DensePrediction)(
            self._fit.draws(draws, seed, prior),
            chunks,
            rows,
            self.targets,
            seed,
            index_of(x),
            check_rows,
        )


def _can_be_drawn(prior: Prediction) -> bool:
    try:
        prior.sample()
    except NoPriorDrawsError as error:
        notify(f"The prior is left out: {error}.")
        return False
    return True


@in_turn()
@torch.inference_mode(False)
def load(
    path: PathLike,
    *,
    net: nn.Module | None = None,
    model: Callable[..., Any] | None = None,
    likelihood: Likelihood | None = None,
    guide: Callable[..., Any] | None = None,
    device: str | torch.device = "auto",
) -> Posterior:
    """The posterior that `Posterior.save` wrote. The file holds no code, so none runs.

    Args:
        path: the file.
        net, model, likelihood, guide: whichever of these were your own code, such as a network of
            the same class or Pyro's `AutoNormal`. Their weights come from the file.
        device: where to put it; "auto" takes CUDA if there is one.
    """
    place = resolve_device(device if model is None else model_device(device))
    return Posterior(
        read_model(path, place, net=net, model=model, likelihood=likelihood, guide=guide)
    )


def objective(posteriors: Sequence[Posterior]) -> dict[str, float]:
    """What the one method that fitted all these has to say of them."""
    fits = [posterior._fit for posterior in posteriors]
    return type(fits[0]).objective(fits)
