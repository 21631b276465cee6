"""Gradient boosting with uncertainty. Each gives its seconds to fit, and a mean and a variance.

Like `fit`, each chooses its length on a fifth of the rows, and then trains on all of them.
"""

import time

import numpy as np

Timed = tuple[float, tuple[np.ndarray, np.ndarray]]
MOST_TREES, PATIENCE = 3000, 100


def catboost(x: np.ndarray, y: np.ndarray, x_new: np.ndarray) -> Timed:
    from catboost import CatBoostRegressor

    def model(trees: int) -> CatBoostRegressor:
        quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
        return CatBoostRegressor(trees, 0.03, loss_function="RMSEWithUncertainty", **quiet)

    start, cut = time.perf_counter(), len(y) // 5
    trial = model(MOST_TREES).fit(
        x[cut:], y[cut:], eval_set=(x[:cut], y[:cut]), early_stopping_rounds=PATIENCE
    )
    fitted = model(trial.get_best_iteration() + 1).fit(x, y)
    return time.perf_counter() - start, tuple(fitted.predict(x_new).T)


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


BOOSTERS = {"CatBoost with uncertainty": catboost, "NGBoost": ngboost}
