"""A fitted model."""

import pkgutil
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader

from pyro_mcd._utils.checks import check_count
from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.limits import check_numbers, check_work
from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd._utils.rows import rows_among
from pyro_mcd._utils.turns import takes_turns
from pyro_mcd._utils.writing import PathLike
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.data.arrays import Array, index_of
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.inputs import ArrayInputs
from pyro_mcd.data.pairing import labelled, rows_of
from pyro_mcd.data.reader import Reader
from pyro_mcd.data.reading import read_rows
from pyro_mcd.data.reports import report_rows
from pyro_mcd.data.spool import spooled
from pyro_mcd.data.stream import array_inputs
from pyro_mcd.data.tables.table_inputs import TableInputs
from pyro_mcd.guides.named import is_estimator
from pyro_mcd.io.arviz_data import to_arviz
from pyro_mcd.io.model_file import write_model
from pyro_mcd.methods.base import Fit
from pyro_mcd.methods.for_model import trainable, trained_further
from pyro_mcd.models.batch import count_examples, parts, to_device
from pyro_mcd.models.bnn import BNN, as_network
from pyro_mcd.models.hand_written.model import NoPriorDrawsError
from pyro_mcd.models.roles import Layers
from pyro_mcd.posterior.conformal import Conformal
from pyro_mcd.posterior.plain_network import plain_network
from pyro_mcd.posterior.pyro_program import WholePosterior
from pyro_mcd.predictive.functions import Functions
from pyro_mcd.predictive.latest import LatestDraws
from pyro_mcd.predictive.member import site_values
from pyro_mcd.predictive.member_draws import NonFiniteOutputError
from pyro_mcd.predictive.passes import Passes
from pyro_mcd.predictive.prediction import Prediction
from pyro_mcd.settings.settings import Settings


class ModelAndGuide(NamedTuple):
    model: Any
    guide: Any


@takes_turns
class Posterior:
    """A fitted model, which predicts, exports to ArviZ and saves.

    You get one from `fit`, `load`, `adopt`, `as_posterior` or `Bayesian.posterior`, and do not
    construct it yourself. It holds one or more trained Pyro models with their guides, and predicts
    by a mixture of these members. Any number of threads may use it, and they take turns.

    Attributes:
        settings: every setting that was used, whether you gave it or tuning chose it. Each is an
            attribute with the name of its keyword in `fit`.
        tuning: what the search tried, or None if nothing was left to choose. Its `table` has a
            row for each candidate.
        members: the (model, guide) pair of each fit in the ensemble. The Gaussian process has none.
        records: how each member was trained, as its `mode`, `seconds` and `compile_seconds`.
        convergence: for a sampler, its `r_hat`, `effective_draws` and `divergences`. It is None for
            every other guide.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
        >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
        >>> posterior.settings.guide, posterior.settings.curvature
        ('dropout', 'full')
        >>> posterior.predict(x[:5]).mean.shape
        (5,)
    """

    def __init__(self, fit: Fit) -> None:
        self._fit, self._latest = fit, LatestDraws()
        self.members = []
        self.records, self.settings = fit.records, fit.settings
        self.tuning, self.convergence = fit.tuning, fit.convergence
        self.inputs, self.targets = fit.inputs, fit.targets
        for member in fit.members:
            others = {"the curvature": member.curvature, "the other members": fit.members[1:]}
            left_out = " and ".join(name for name, part in others.items() if part)
            self.members.append(ModelAndGuide(member.model.as_part(left_out), member.guide))

    def __repr__(self) -> str:
        return repr(self.settings).replace("Settings", "Posterior", 1)

    @property
    def model(self) -> Any:
        """The first member's Pyro model, called as `model(x, y)` on the tensors of `encode`.

        For a network it is a `BNN` that takes, observes and returns your own units. A hand-written
        model returns what it always did. With `guide` it is one member without curvature, so
        predicting from the two gives a `Notice` if the posterior has more. See `to_pyro`.
        """
        self._fit.member()  # The Gaussian process says here that it has none.
        return self.members[0].model

    @property
    def guide(self) -> Any:
        """The first member's Pyro guide.

        A guide from elsewhere, such as Pyro's `AutoNormal`, is wrapped so that it has a parameter
        store of its own, and `guide.inner` is the original. The curvature is not part of the
        guide, since it does not act through the network's weights.
        """
        return self._fit.member().guide

    @property
    def curvature(self) -> Curvature | None:
        """The first member's curvature, or None if the fit has none.

        Its `structure` is "full", "low-rank" or "diagonal". Its `prior_precision` is λ, or None
        if each site has its own. Its `effective_parameters` counts the directions in the space of
        weights that the training rows determine. `with_curvature` gives the equations.
        """
        return next((member.curvature for member in self._fit.members), None)

    @property
    def classes(self) -> Array | None:
        """The class labels, in the order of `Prediction.probs`, or None for numeric targets."""
        return self.targets.classes

    @property
    def columns(self) -> dict[str, str]:
        """How each named input column was read, as "number", "boolean", "date" or "category".

        It is empty if the inputs had no column names.
        """
        if isinstance(self.inputs, ArrayInputs):
            return dict.fromkeys(self.inputs.names or (), "number")
        return {column.name: column.kind for column in self.inputs.columns}

    @property
    def standardised(self) -> dict[str, bool]:
        """Whether the network sees "x", and whether it sees "y", with mean 0 and spread 1."""
        return self._fit.standardised()

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C cut the training short."""
        return any(record.interrupted for record in self.records)

    @property
    def history(self) -> pd.DataFrame:
        """The course of training, as a DataFrame with a row for each step of each member.

        The columns are `member`, `step`, `log_likelihood` and `kl`. The last two are the ELBO's
        terms, scaled to the whole training set. A fit with `validation` also has the column
        `validation_log_density`, which is a mean over rows and is filled at some of the steps.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
            >>> list(posterior.history.columns), len(posterior.history)
            (['member', 'step', 'log_likelihood', 'kl'], 300)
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
        """The first member's noise precision τ, which is one over the variance of the noise.

        It is in the targets' units, and only a Gaussian likelihood has it. It is a float for one
        target column, and an array of shape (columns,) for several.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> posterior = mcd.fit(x, y, guide="gp")
            >>> round(posterior.tau**-0.5, 1)
            0.5
        """
        precision = self._fit.noise_precision().numpy()
        return precision.item() if precision.size == 1 else precision

    @property
    def log_marginal_likelihood(self) -> float:
        """The Gaussian process's log p(y | x) of the training rows, in the targets' units.

        Only a fit with `guide="gp"` has it.
        """
        return self._fit.log_marginal_likelihood()

    @property
    def parameter_count(self) -> int:
        """How many numbers were trained, over all the members."""
        return self._fit.parameter_count()

    def summary(self) -> pd.DataFrame:
        """Show how each parameter of the model was treated.

        Returns:
            A DataFrame. For a network it has a row for each parameter, with its shape, its
            treatment, its drop rate and the reason. For a hand-written model it has a row for each
            latent site, and for the Gaussian process the hyperparameters of each target column.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
            >>> posterior.summary()["drop_rate"].round(2).tolist()  # Two weights and their biases.
            [0.0, 0.0, 0.01, 0.0]
        """
        return self._fit.summary()

    def mean_network(self, member: int = 0) -> nn.Module:
        """Make an ordinary torch module that has one member's mean weights.

        Its output only approximates the predictive mean, which averages over networks and not
        over weights. A hand-written model and the Gaussian process have no such network.

        Args:
            member: the position of the member in the ensemble.

        Returns:
            A module that needs no Pyro. It maps inputs in your units, such as `encode` gives, to
            means in your units, logits or log rates, of shape (rows, outputs).

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
            >>> output = posterior.mean_network()(posterior.encode([[1.0]]))
            >>> output.shape, round(output.item())
            (torch.Size([1, 1]), 3)
        """
        chosen = self._fit.member(member)
        model, guide = as_network(chosen.model, "mean_network"), chosen.guide
        means = dict(zip(model.sites, guide.mean_weights(list(model.sites)), strict=True))
        return plain_network(model, means, self.targets.columns)

    def encode(self, x: Any) -> Any:
        """Turn rows into the tensors that `model`, `mean_network` and `sample_functions` take.

        Args:
            x: rows in the form that `fit` was given. A table's categories, dates and gaps are
                encoded as they were in training.

        Returns:
            A tensor on the model's device, which for a table has the shape (rows, features). If
            the network takes a tuple or dict of tensors, the result is one too.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
            >>> posterior.encode(x[:5]).shape
            torch.Size([5, 1])
        """
        rows = self.inputs.encode(x)
        if not self._fit.members:  # The GP, which runs on the CPU.
            return rows
        return self.model.as_argument(to_device(rows, self.model.device))

    def predict(self, x: Any, draws: int = 500, seed: int = 0) -> Prediction:
        r"""Give the predictive distribution of new rows.

        It is an equal mixture over T draws of the weights, with any curvature included:

        .. math::

            p(y \mid x) \approx \frac{1}{T} \sum_{t=1}^{T} p(y \mid x, w_t), \quad w_t \sim q

        Args:
            x: the new rows, in the form that `fit` was given, or a `DataLoader` of arrays that
                keeps its data set's order. The columns of a DataFrame are matched by name.
            draws: T, the number of draws. Each is one set of weights for all the rows.
            seed: the seed of the draws. The same seed gives the same prediction.

        Returns:
            A `Prediction`, whose results are computed when you first ask for them.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
            >>> posterior.predict([[-1.0], [1.0]]).mean.round()
            array([-3.,  3.])
        """
        return self._predict(x, draws, seed, prior=False)

    def predict_prior(self, x: Any, draws: int = 500, seed: int = 0) -> Prediction:
        """Give the predictive distribution of rows when the weights come from their prior.

        The observation noise has no prior, so it stays as it was fitted.

        Args:
            x, draws, seed: as for `predict`.

        Returns:
            A `Prediction`, with the same shapes as that of `predict`.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
            >>> before, after = posterior.predict_prior(x), posterior.predict(x)
            >>> print((before.epistemic_std > after.epistemic_std).all())
            True
        """
        return self._predict(x, draws, seed, prior=True)

    @torch.inference_mode(False)
    def sample_functions(self, n: int, seed: int = 0, *, noise: bool = False) -> nn.Module:
        """Draw fixed functions from the posterior, for Thompson sampling, optimisation or serving.

        Each is one draw of the predictive mean, with the curvature and every member. Ten or more
        are the very draws that `predict` takes with the same seed, unless the targets are images or
        sequences. An input gets the same output in any batch, and gradients reach it.

        Args:
            n: how many functions to draw.
            seed: the seed of the draws.
            noise: whether the module returns a pair, whose second tensor has the standard
                deviation of an observation under each draw. It needs numeric targets.

        Returns:
            A torch module, which exports with `torch.export` and to ONNX. It maps a tensor of shape
            (rows, features) in your units, such as `encode` gives, to one of shape (n, rows) or
            (n, rows, outputs) on the same device. For classes, the outputs are logits.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
            >>> functions = posterior.sample_functions(4)
            >>> candidates = posterior.encode([[-1.0], [1.5], [0.0]])
            >>> functions(candidates).shape
            torch.Size([4, 3])
            >>> functions(candidates).argmax(1)  # The best candidate under each function.
            tensor([1, 1, 1, 1])
        """
        each = self._fit.functions(check_count("n", n), check_count("seed", seed, minimum=0))
        example = self.inputs.example()
        is_table = self.inputs.is_table and isinstance(example, torch.Tensor)
        width = parts(example)[0].shape[1] if is_table else None
        return Functions(each, self.targets, width, noise)

    def to_pyro(self) -> ModelAndGuide:
        """Give the whole posterior, with all members and curvature, as a Pyro model and guide.

        Pyro's `Predictive` then agrees with `predict` in distribution, also with `parallel=True`.
        The model may be called inside a larger one, and the guide inside that model's guide.
        Nothing in the two is trained further. The Gaussian process has no weights to offer.
        Without the guide, the model draws from its prior or, if that is improper, as fitted.

        Returns:
            The pair `(model, guide)`. Each is called as `(x, y=None)`, on the tensors of `encode`.
            The model returns the expected observation or, for classes, the logits. Its sites are:

            - those of `Posterior.model`, such as "net.0.weight";
            - "member", the choice among an ensemble, and "curvature", the standard normal noise
              behind δ, if the posterior has them;
            - "y", the observation, in the shape of your targets, with classes as their indices;
            - "mean", which is what the model returns.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> from pyro.infer import Predictive
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
            >>> model, guide = posterior.to_pyro()
            >>> predictive = Predictive(model, guide=guide, num_samples=400, parallel=True)
            >>> draws = predictive(posterior.encode([[-1.0], [1.0]]))["y"]
            >>> draws.shape, draws.mean(0).round().tolist()
            (torch.Size([400, 2]), [-3.0, 3.0])
        """
        self._fit.member()  # The Gaussian process says here that it has none.
        whole = WholePosterior(self._fit.members, self.targets)
        return ModelAndGuide(whole.model, whole.guide)

    def to_botorch(self, draws: int = 128, seed: int = 0) -> Any:
        """Make a model of this posterior for BoTorch's Monte Carlo acquisition functions.

        At any set of points, the model is the Gaussian with the mean and covariance of the drawn
        functions. It needs BoTorch, a table of inputs, and numbers as targets.

        Args:
            draws: how many functions from `sample_functions` the model holds.
            seed: the seed of those draws.

        Returns:
            A `botorch.models.model.Model` with one output for each target column.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
            >>> model = posterior.to_botorch()
            >>> model.posterior(posterior.encode([[-1.0], [1.0]])).mean.round().tolist()
            [[-3.0], [3.0]]
        """
        if not self.inputs.is_table or self.targets.layout or self.targets.classes is not None:
            raise ValueError("BoTorch needs a table of inputs, and numbers as targets")
        try:
            model_class = pkgutil.resolve_name("pyro_mcd.predictive.botorch_model:DrawsModel")
        except ImportError as error:
            raise ImportError("to_botorch needs BoTorch: pip install botorch") from error
        return model_class(self.sample_functions(draws, seed), draws, self.targets.columns)

    def conformal(self, x: Any, y: Any, draws: int = 500, seed: int = 0) -> Conformal:
        """Calibrate intervals or sets of classes, so that their coverage is guaranteed.

        The guarantee holds on average over new rows, however wrong the model is. It needs
        calibration rows that `fit` never saw, and that are exchangeable with the new ones.

        Args:
            x, y: the calibration rows and their targets.
            draws, seed: as for `predict`.

        Returns:
            A `Conformal`, whose `interval` and `class_sets` take new rows.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> posterior = mcd.fit(x[:100], y[:100], guide="gp")
            >>> lower, upper = posterior.conformal(x[100:], y[100:]).interval([[1.0]], 0.9)
            >>> lower.round(), upper.round()
            (array([2.]), array([4.]))
        """
        x, y = labelled(x, y, self.targets.missing)
        return Conformal(partial(self.predict, draws=draws, seed=seed), self.targets, x, y)

    def to_arviz(
        self, x: Any, y: Any = None, *, draws: int = 500, seed: int = 0, weights: bool = False
    ) -> Any:
        """Export the predictions for some rows as ArviZ data.

        Args:
            x: the rows to predict.
            y: their targets. Without them there is no observed data and no log-likelihood.
            draws, seed: as for `predict`.
            weights: whether to add the guide's draws of every weight to the `posterior` group.
                A network's curvature is part of every prediction, but not of these weights. That
                of a hand-written model is in the draws of every site that is not dropped.

        Returns:
            An `InferenceData` under ArviZ 0.23, or a `DataTree` under ArviZ 1.x. It has the groups
            below, in which classes appear as their index. The dimension `output` is there only if
            the targets have a column axis.

            - `posterior` and `prior` hold each draw's expected observation, as the variable
              "mean". Its dimensions are chain, draw, row, and output or class.
            - `posterior_predictive` and `prior_predictive` hold new observations, as "y", by
              chain, draw, row and output. The prior predictive uses the fitted noise.
            - `log_likelihood` holds "y" by chain, draw and row.
            - `observed_data` holds "y" by row and output.
            - `constant_data` holds "x" by row and feature.
            - `sample_stats` holds a sampler's statistics. Its `posterior` also has the "noise".

            The latent variables of a hand-written model, other than a network's, are always in
            `posterior`, with the model's plates as their dimensions. So are the values that it
            computes from them alone, such as the effects of a non-centred model. An ensemble's
            draws are shuffled. A row that is wholly masked has a log-likelihood of 0, and the
            coordinate `is_scored` marks the others.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
            >>> data = posterior.to_arviz(x, y, draws=100)
            >>> dict(data.posterior_predictive["y"].sizes)
            {'chain': 1, 'draw': 100, 'row': 200}
        """
        x, y = labelled(x, y, self.targets.missing)
        chains, draws = self._fit.chain_layout(check_count("draws", draws))
        posterior = self.predict(x, draws, seed)
        axes = {n: a for m in self._fit.members for n, a in m.model.site_axes(weights).items()}
        if weights:
            check_numbers("the weights", draws, self.model.weight_count)
        values = site_values(self._fit.members, draws, seed, list(axes))
        sites = {name: (axes[name], values[name]) for name in values}
        for name, noise in self._fit.noise_draws(draws, seed).items():
            sites[name] = [f"{name}_dim_{axis}" for axis in range(noise.dim() - 1)], noise
        with collected_notices():  # They would be the same again.
            prior = self.predict_prior(x, draws, seed)
        is_ours = self.settings.model is None and not is_estimator(self.settings.guide)
        prior_or_none = prior if is_ours or _can_be_drawn(prior) else None
        # ArviZ takes a chain's draws to be exchangeable, but members come in turn, and δ in pairs.
        order = np.arange(draws)
        if len(self.members) > 1 or (self.curvature and self.curvature.replaces_draws):
            np.random.default_rng(spawn_seed(seed, 1, 3)).shuffle(order)
        with collected_notices():
            return to_arviz(
                posterior,
                prior_or_none,
                sites,
                self._fit.sample_stats(draws, seed),
                x,
                y,
                self.inputs,
                self.targets,
                order.reshape(chains, -1),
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
        """Train a copy of this posterior for more steps, on the same rows or on more.

        The rows are taken for the whole data set, so include the old rows with the new. Every row
        counts, as in `fit`. Columns, classes and units stay as they were fitted, so a label that
        the first fit has no input for is refused. Any curvature is worked out again. The chains of
        "mclmc" go on sampling, and keep their draws if the rows are the same.

        Args:
            x, y, sample_weight: all the training rows, as for `fit`.
            steps: how many steps to take. By default it takes as many as the first fit did.
            batch_size: how many rows each step takes. By default it stays as it was.
            learning_rate: Adam's starting rate. By default it is 0.3 of the first fit's.
            seed, progress: as for `fit`.

        Returns:
            A new `Posterior`. This one is not changed.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> early = mcd.fit(x[:50], y[:50], likelihood="gaussian", **settings)
            >>> later = early.train_further(x, y, steps=200)
            >>> print(later.predict(x).epistemic_std.mean() < early.predict(x).epistemic_std.mean())
            True
        """
        given = Settings(steps=steps, batch_size=batch_size, learning_rate=learning_rate)
        data = self._rows(x, y, sample_weight)
        seed = check_count("seed", seed, minimum=0)
        if isinstance(self.inputs, TableInputs):
            self.inputs.check_learnable(rows_of(x, np.unique(data.positions)))
        if self.members and isinstance(self.model, BNN):
            with rows_among(data.row_labels):
                self.model.likelihood.check_targets(data.y)
        report_rows(data)
        return Posterior(trained_further(self._fit, data, given, seed, progress))

    @torch.inference_mode(False)
    def with_curvature(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        curvature: Literal[True] | str = True,
        curvature_prior: float | str | None = None,
        curvature_scale: float | None = None,
        layers: Layers | None = None,
        seed: int = 0,
    ) -> "Posterior":
        r"""Add the covariance that the training rows imply, without training again.

        The uncertainty then grows away from those rows. A draw of the function becomes

        .. math::

            f(x) = \mathrm{net}(x; w) + c \, J(x) \, \delta

            \delta \sim \mathcal{N}(0, (G + \lambda I)^{-1})

            G = \sum_n J(x_n)^\top \Lambda(x_n) J(x_n)

        Here w is a draw from the guide, J is the Jacobian of the network's outputs at its mean
        weights, and Λ is the likelihood's Fisher information about those outputs. The noise stays
        as it was fitted, whereas `fit` with `curvature=True` also tunes it again. Logits and
        log means also get an offset, so that δ does not raise the mean of a rare class or a count.

        For a hand-written model, the curvature of its own prior stands in place of λI. The sites
        that dropout does not drop then take their whole spread from δ, and none from the guide.

        Args:
            x, y: the training rows, or a `DataLoader` of them.
            sample_weight, seed: as for `fit`.
            curvature: the structure of G, which is "full", "low-rank" or "diagonal". True chooses
                one by the size of the problem.
            curvature_prior: λ, as for `fit`.
            curvature_scale: c, a factor on the spread that the curvature adds.
            layers: which of the random layers it covers, chosen as for `fit`. By default it
                covers them all. "last" is far quicker for a large network.

        Returns:
            A new `Posterior`. Any curvature that this one has is replaced in it.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> pure = mcd.fit(x, y, guide="dropout", likelihood="gaussian", **settings)
            >>> curved = pure.with_curvature(x, y)
            >>> curved.predict([[10.0]]).epistemic_std > pure.predict([[10.0]]).epistemic_std
            array([ True])
        """
        asked = Settings(
            curvature=curvature,
            curvature_prior=curvature_prior,
            curvature_scale=curvature_scale,
            layers=layers,
        )
        if not asked.curvature:
            raise ValueError("curvature must be True or a structure's name")
        data = self._rows(x, y, sample_weight)
        seed = check_count("seed", seed, minimum=0)
        return Posterior(trainable(self._fit, data, seed).with_curvature(data, asked, seed))

    def save(self, path: PathLike) -> None:
        """Write all that prediction needs to one safetensors file, which `load` reads.

        The file holds no code. It does hold your column names and category labels, and that of a
        Gaussian process holds its training rows.

        Args:
            path: the file to write. If the save fails, any old file there is left as it was.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
            >>> posterior.save("model.safetensors")
            >>> mcd.load("model.safetensors").settings.hidden
            (20,)
        """
        write_model(self._fit, path)

    def _rows(self, x: Any, y: Any, sample_weight: Any) -> Dataset:
        reader = Reader(inputs=self.inputs, targets=self.targets)
        return read_rows(x, y, reader, sample_weight=sample_weight).repeated(relearns=False)

    def _predict(self, x: Any, draws: int, seed: int, *, prior: bool) -> Prediction:
        draws, seed = check_count("draws", draws), check_count("seed", seed, minimum=0)
        check_work(draws, len(x) if hasattr(x, "shape") and len(x.shape) else 1)
        unknown = None
        if isinstance(x, DataLoader):
            chunks: Any = spooled(x, array_inputs(self.inputs))
            rows = chunks.rows
        elif isinstance(self.inputs, TableInputs):
            chunks, unknown = self.inputs.encode_for_draws(x, draws, spawn_seed(seed, 1, 4))
            rows = len(chunks.table)
        else:
            chunks = [self.inputs.encode(x)]
            rows = count_examples(chunks[0])
        check_work(draws, rows)
        make = self._fit.draws
        source = make(draws, seed, prior) if prior else self._latest.of(make, draws, seed)
        passes = Passes(source, chunks, rows, self.targets, unknown)
        return Prediction(passes, self.targets, seed, index_of(x))


def _can_be_drawn(prior: Prediction) -> bool:
    try:
        prior.sample()
    # Torch refuses to sample from a negative or NaN scale.
    except (NoPriorDrawsError, NonFiniteOutputError, RuntimeError) as error:
        notify(f"The prior is left out: {error}.")
        return False
    return True
