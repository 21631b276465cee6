"""`fit` as scikit-learn estimators."""

import copy
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from pyro_mcd._utils.limits import MAX_NUMBERS, check_limit
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.data.arrays import Array, is_more_than_numbers
from pyro_mcd.data.pairing import checked_weights
from pyro_mcd.data.tables.columns import Column
from pyro_mcd.data.tables.table_inputs import TableInputs
from pyro_mcd.data.targets import check_one_kind
from pyro_mcd.fitting.fit import fit
from pyro_mcd.settings.settings import has_curvature, takes


@dataclass(eq=False, repr=False)
class _Estimator(BaseEstimator):
    hidden: tuple[int, ...] | None = (50,)
    _: KW_ONLY
    effort: str | None = None
    net: nn.Module | None = None
    activation: str | None = None
    guide: str | Callable[..., Any] | None = None
    curvature: bool | str | None = None
    drop_rate: Any = (0.0, 0.05)
    lengthscale: Any = "auto"
    likelihood: Any = "auto"
    ensemble: int | None = 1
    steps: int | None = 1000
    batch_size: int | None = None
    learning_rate: float | None = None
    standardise: bool | None = None
    draws: int = 200
    device: str = "auto"
    random_state: Any = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def _validated(self, x: Any, y: Any = "no_validation", **checks: Any) -> Any:
        """A DataFrame that is more than numbers stays as it is, for `fit` to encode."""
        reset = not isinstance(y, str)
        if reset:
            self._takes_tables = is_more_than_numbers(x)
        if self._takes_tables:
            y = validate_data(self, y=y, **checks) if reset else y
            x = validate_data(self, x, reset=reset, skip_check_array=True)
        else:
            checks |= {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}
            valid = validate_data(self, x, y, reset=reset, dtype=np.float64, **checks)
            x, y = valid if reset else (valid, y)
        if hasattr(x, "toarray"):
            check_limit("rows × inputs", math.prod(x.shape), MAX_NUMBERS, "use fewer categories")
            x = x.toarray()
        return x, y

    def _fit(self, x: Any, y: Array, sample_weight: Any, likelihood: str) -> Self:
        with collected_notices():  # `fit` gives them.
            weights = checked_weights(sample_weight, len(x), None)
        self._as_table = None
        if not self._takes_tables:
            # In one order, a weight of 2 gives exactly what the row twice does, wherever it stood.
            codes = np.unique(y, axis=0 if y.ndim > 1 else None, return_inverse=True)[1]
            order = np.lexsort([codes.ravel(), *x.T])
            x, y, weights = x[order], y[order], None if weights is None else weights[order]
            if np.isnan(x).any():
                x = pd.DataFrame(x)
            else:  # `fit` gets an array, which can have no gaps in new rows either.
                table = pd.DataFrame(x if weights is None else x[weights > 0]).add_prefix("x")
                columns = tuple(Column.of(cells) for _, cells in table.items())
                self._as_table = TableInputs(columns, tuple(table.columns))
        settings = self.get_params(deep=False)
        options = {name: settings.pop(name) for name in ("standardise", "device")}
        for name in ("draws", "random_state", *["hidden"] * (self.net is not None)):
            del settings[name]
        if self.effort:
            settings |= {
                k: None for k, v in settings.items() if repr(v) == repr(getattr(_Estimator, k))
            }
        # Left open, a classifier's likelihood would take labels such as 0.0 and 1.0 for numbers.
        if settings["likelihood"] in ("auto", *[None] * is_classifier(self)):
            settings["likelihood"] = likelihood
        if isinstance(settings["lengthscale"], str) and settings["lengthscale"] == "auto":
            settings["lengthscale"] = 1.0
            if has_curvature(settings):
                settings["curvature_prior"] = "evidence"
        settings = {k: v for k, v in settings.items() if takes(self.guide, k) or k == "effort"}
        self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
        options |= {"sample_weight": weights, "seed": self.seed_, "progress": False}
        self.posterior_ = fit(x, y, **settings, **options)
        # In float32, a row's prediction would depend in its last digits on the rows beside it.
        for model, guide in self.posterior_.members:
            if isinstance(self.guide, str | None) and self.net is None:
                model.double(), guide.double()
        return self

    def _predict(self, x: Any, *results: str) -> list[Array]:
        check_is_fitted(self)
        x, posterior = self._validated(x)[0], copy.copy(self.posterior_)
        if self._as_table is not None and np.isnan(x).any():
            posterior.inputs = self._as_table  # It gives the same inputs, and allows for gaps.
        prediction = posterior.predict(x, self.draws, self.seed_)
        return [getattr(prediction, result) for result in results]


class MCDRegressor(RegressorMixin, _Estimator):
    """A Bayesian neural network as a scikit-learn regressor, for `Pipeline` and `GridSearchCV`.

    It passes scikit-learn's estimator checks. Its parameters are the main keywords of
    `pyro_mcd.fit`, but their defaults are fixed, since the search is usually yours. Set `hidden`,
    `drop_rate`, `lengthscale`, `likelihood` or `steps` to None, and it is tuned instead. A
    parameter that the guide has no use for is ignored.

    Args:
        hidden: the widths of the hidden layers.
        effort: "high" is as for `pyro_mcd.fit`, and tunes whatever you leave at its default.
        net: your own network, which replaces `hidden`.
        activation: the activation of the hidden layers, which is ReLU by default.
        guide: a guide's name, or a function from a model to a guide. By default it is dropout.
        curvature: whether to add the curvature, or its structure. By default it is added unless
            you name a guide or a network.
        drop_rate: one rate, a pair (input layer, later layers), or a mapping by site name.
        lengthscale: l, of the prior N(0, I / l²). "auto" trains with l = 1, and leaves the
            curvature's prior to the evidence.
        likelihood: a name or a `Likelihood`. "auto" is Gaussian here, and categorical in
            `MCDClassifier`.
        ensemble: how many independent fits to mix.
        steps: how many Adam steps to take.
        batch_size, learning_rate, standardise, device: as for `pyro_mcd.fit`.
        draws: how many posterior draws each prediction takes.
        random_state: an integer, a `RandomState` or None, from which the seed of the fit is drawn.

    Attributes:
        posterior_: the fitted `Posterior`.
        seed_: the seed that fitting and prediction use.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> regressor = mcd.MCDRegressor(steps=300).fit(x, y)
        >>> mean, std = regressor.predict([[-1.0], [1.0]], return_std=True)
        >>> mean.round(), std.shape
        (array([-3.,  3.]), (2,))
        >>> from sklearn.model_selection import GridSearchCV
        >>> GridSearchCV(regressor, {"drop_rate": [0.01, 0.6]}, cv=2).fit(x, y).best_params_
        {'drop_rate': 0.01}
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the network.

        Args:
            X: the inputs, of shape (rows, features). They may be an array, a sparse matrix, or a
                DataFrame with categories and dates. Each may have gaps.
            y: the targets, of shape (rows,) or (rows, columns).
            sample_weight: how many times each row counts, as one number or of shape (rows,).

        Returns:
            The estimator itself.
        """
        check_one_kind(y, "real")
        X, y = self._validated(X, y, y_numeric=True, multi_output=True)
        return self._fit(X, y.astype(np.float64), sample_weight, "gaussian")

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the targets of new rows.

        Args:
            X: the new rows, of shape (rows, features).
            return_std: whether to return the standard deviation of a new observation too.

        Returns:
            The mean, which is shaped like the targets, or else the pair (mean, std).
        """
        mean, std = self._predict(X, "mean", "std")
        return (mean, std) if return_std else mean

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class MCDClassifier(ClassifierMixin, _Estimator):
    """A Bayesian neural network as a scikit-learn classifier, for `Pipeline` and `GridSearchCV`.

    It passes scikit-learn's estimator checks, and has the same parameters and defaults as
    `MCDRegressor`.

    Args:
        hidden, net, activation: the network, as for `MCDRegressor`.
        effort, guide, curvature, drop_rate, lengthscale, ensemble: as for `MCDRegressor`.
        likelihood: a name or a `Likelihood`. "auto" and None are categorical.
        steps, batch_size, learning_rate, standardise: the training, as for `MCDRegressor`.
        draws, device, random_state: as for `MCDRegressor`.

    Attributes:
        classes_: the class labels, in the order of the columns of `predict_proba`.
        posterior_: the fitted `Posterior`.
        seed_: the seed that fitting and prediction use.

    Examples:
        >>> import pyro_mcd as mcd
        >>> from sklearn.datasets import load_iris
        >>> x, y = load_iris(return_X_y=True)
        >>> classifier = mcd.MCDClassifier(steps=300).fit(x[::2], y[::2])
        >>> classifier.score(x[1::2], y[1::2]) > 0.9
        True
        >>> classifier.predict_proba(x[:5]).shape
        (5, 3)
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the network.

        Args:
            X: the inputs, of shape (rows, features). They may be an array, a sparse matrix, or a
                DataFrame with categories and dates. Each may have gaps.
            y: the labels, of shape (rows,).
            sample_weight: how many times each row counts, as one number or of shape (rows,).

        Returns:
            The estimator itself.
        """
        X, y = self._validated(X, y)
        check_classification_targets(y)
        self.classes_ = self._fit(X, y, sample_weight, "categorical").posterior_.classes
        return self

    def predict_proba(self, X: Any) -> Array:
        """Predict the class probabilities of new rows, averaged over the posterior's draws.

        Args:
            X: the new rows, of shape (rows, features).

        Returns:
            An array of shape (rows, classes), in the order of `classes_`.
        """
        return self._predict(X, "probs")[0]

    def predict(self, X: Any) -> Array:
        """Predict the most probable class of new rows.

        Args:
            X: the new rows, of shape (rows, features).

        Returns:
            The labels, of shape (rows,).
        """
        return self._predict(X, "labels")[0]
