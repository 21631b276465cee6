"""Gradient boosting with uncertainty. A regressor gives its seconds, a mean and a variance.

Like `fit`, each chooses its length on a fifth of the rows, and then trains on all of them.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Timed = tuple[float, tuple[np.ndarray, np.ndarray]]
MOST_TREES, PATIENCE, RATE = 3000, 100, 0.03
QUIET = {"verbose": False, "allow_writing_files": False, "thread_count": 1}


def catboost(x: np.ndarray, y: np.ndarray, x_new: np.ndarray) -> Timed:
    from catboost import CatBoostRegressor

    start = time.perf_counter()
    fitted = _refitted(partial(CatBoostRegressor, loss_function="RMSEWithUncertainty"), x, y)
    return time.perf_counter() - start, tuple(fitted.predict(x_new).T)


def catboost_classes(x: np.ndarray, y: np.ndarray, x_new: np.ndarray) -> np.ndarray:
    """The probabilities of the sorted labels."""
    from catboost import CatBoostClassifier

    return _refitted(CatBoostClassifier, x, y).predict_proba(x_new)


def _refitted(model: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> Any:
    cut = len(y) // 5
    trial = model(MOST_TREES, RATE, **QUIET).fit(
        x[cut:], y[cut:], eval_set=(x[:cut], y[:cut]), early_stopping_rounds=PATIENCE
    )
    return model(trial.get_best_iteration() + 1, RATE, **QUIET).fit(x, y)


def ngboost(x: np.ndarray, y: np.ndarray, x_new: np.ndarray) -> Timed:
    from ngboost import NGBRegressor

    def model(trees: int) -> NGBRegressor:
        return NGBRegressor(n_estimators=trees, verbose=False, random_state=0)

    start, cut = time.perf_counter(), len(y) // 5
    trial = model(MOST_TREES).fit(
        x[cut:], y[cut:], x[:cut], y[:cut], early_stopping_rounds=PATIENCE
    )
    fitted = model(trial.best_val_loss_itr + 1).fit(x, y)
    seconds, normal = time.perf_counter() - start, fitted.pred_dist(x_new)
    return seconds, (normal.loc, normal.scale**2)


BOOSTERS = {"CatBoost": catboost, "NGBoost": ngboost}
