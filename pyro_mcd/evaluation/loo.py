"""PSIS-LOO, never without the diagnostic that says whether to believe it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.io import arviz_versions

MAX_PARETO_K = 0.7


@dataclass(frozen=True, eq=False)
class Loo:
    """The estimated log density per left-out row, and the share of rows where it failed."""

    log_density: float
    failed_share: float
    pareto_k: Array = field(repr=False)


def loo(data: Any) -> Loo:
    """PSIS-LOO from `posterior.to_arviz(x, y)` of the training rows. Do not rank guides by it."""
    if "log_likelihood" not in arviz_versions.datasets(data):
        raise ValueError("LOO needs the log-likelihood: pass y to to_arviz")
    pointwise, k = arviz_versions.pointwise_loo(data)
    failed = float(np.mean(~np.isfinite(k) | (k > MAX_PARETO_K)))
    if failed:
        notify(
            f"Pareto k is above {MAX_PARETO_K} or not finite for {failed:.1%} of the rows, so "
            "this LOO estimate is unreliable. Use held-out rows, as compare does."
        )
    return Loo(float(pointwise.mean()), failed, k)
