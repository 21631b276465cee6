"""`fit` as scikit-learn estimators."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from pyro_mcd.data.arrays import Array
from pyro_mcd.fitting.fit import fit
from pyro_mcd.settings.settings import has_curvature, takes


class _Estimator(BaseEstimator):
    def __init__(
        self,
        hidden: tuple[int, ...] | None = (50,),
        *,
        net: nn.Module | None = None,
        activation: str | None = None,
        guide: str | Callable[..., Any] | None = None,
        curvature: bool | str | None = None,
        drop_rate: Any = (0.0, 0.05),
        lengthscale: Any = "auto",
        likelihood: Any = "auto",
        ensemble: int | None = 1,
        steps: int | None = 1000,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        draws: int = 200,
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.hidden, self.net, self.activation, self.guide = hidden, net, activation, guide
        self.drop_rate, self.lengthscale, self.likelihood = drop_rate, lengthscale, likelihood
        self.ensemble, self.steps, self.batch_size = ensemble, steps, batch_size
        self.learning_rate, self.draws = learning_rate, draws
        self.curvature, self.device, self.random_state = curvature, device, random_state

    def _fit(self, x: Array, y: Array, likelihood: str) -> Self:
        settings = self.get_params(deep=False)
        for name in ("draws", "device", "random_state", *["hidden"] * (self.net is not None)):
            del settings[name]
        if isinstance(self.likelihood, str) and self.likelihood == "auto":
            settings["likelihood"] = likelihood
        if isinstance(self.lengthscale, str) and self.lengthscale == "auto":
            settings["lengthscale"] = 1.0
            if has_curvature(settings):
                settings["curvature_prior"] = "evidence"
        settings = {name: value for name, value in settings.items() if takes(self.guide, name)}
        self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
        self.posterior_ = fit(x, y, **settings, seed=self.seed_, device=self.device, progress=False)
        # In float32, a row's prediction would depend in its last digits on the rows beside it.
        for model, guide in self.posterior_.members:
            if isinstance(self.guide, str | None) and self.net is None:
                model.double(), guide.double()
        return self

    def _predict(self, x: Any, *results: str) -> list[Array]:
        check_is_fitted(self)
        x = validate_data(self, x, reset=False, dtype=np.float64)
        prediction = self.posterior_.predict(x, self.draws, self.seed_)
        return [getattr(prediction, result) for result in results]


class MCDRegressor(RegressorMixin, _Estimator):
    """A Bayesian neural network for `Pipeline` and `GridSearchCV`.

    Its parameters are those of `fit`, with fixed defaults since the search is usually yours. One
    that is None is tuned. `net` replaces `hidden`, and those that a guide has no use for are
    ignored. `lengthscale="auto"` trains with l = 1, and leaves the curvature's prior to the
    evidence. `posterior_` is the fitted `Posterior`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, multi_output=True)
        return self._fit(X, y.astype(np.float64), "gaussian")

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean and, with `return_std`, the standard deviation of a new observation."""
        mean, std = self._predict(X, "mean", "std")
        return (mean, std) if return_std else mean

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class MCDClassifier(ClassifierMixin, _Estimator):
    """The classifier that goes with `MCDRegressor`, and has the same parameters."""

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        return self._fit(X, y, "categorical")

    def predict_proba(self, X: Any) -> Array:
        return self._predict(X, "probs")[0]

    def predict(self, X: Any) -> Array:
        return self._predict(X, "labels")[0]
