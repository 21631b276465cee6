"""PSIS-LOO, never without the diagnostic that says whether to believe it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyro_mcd._utils import arviz_versions
from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array

MAX_PARETO_K = 0.7


@dataclass(frozen=True, eq=False)
class Loo:
    """The estimated log density per left-out row, and the share of rows where it failed."""

    log_density: float
    failed_share: float
    pareto_k: Array = field(repr=False)


def loo(data: Any) -> Loo:
    r"""Estimate the leave-one-out log density by Pareto-smoothed importance sampling (PSIS-LOO).

    .. math::

        \frac{1}{N} \sum_{n=1}^{N} \log p(y_n \mid x_n, \text{the other rows})

    Each of the N terms is estimated by reweighting the draws of the one fit. For a network those
    weights are usually too uneven, so do not rank guides by the result, but use `compare`. A
    `Notice` comes if the estimate failed for any row.

    Args:
        data: the result of `Posterior.to_arviz` for the training rows, with their targets, or of
            `from_svi`. A row has the terms of every site in the plate of the one that is called
            "y", or else of the first that is observed.

    Returns:
        An object with three attributes. `log_density` is the estimate. `pareto_k` is each row's
        diagnostic, of shape (rows,). `failed_share` is the share of rows whose diagnostic is above
        0.7 or not finite. A row that is wholly masked counts in neither, and its diagnostic is NaN.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> posterior = mcd.fit(x, y, guide="gp")
        >>> result = mcd.loo(posterior.to_arviz(x, y))
        >>> -0.9 < result.log_density < -0.6, result.pareto_k.shape
        (True, (200,))
    """
    if (terms := arviz_versions.datasets(data).get("log_likelihood")) is None:
        raise ValueError("LOO needs the log-likelihood: pass y to to_arviz")
    by_row = _by_row(terms)
    scored = np.ones(by_row.shape[2:], bool)
    if "is_scored" in terms.coords:
        scored = (
            terms["is_scored"].broadcast_like(by_row[0, 0]).transpose(*by_row.dims[2:]).values > 0
        )
    pointwise, found = arviz_versions.pointwise_loo(by_row.values[:, :, scored])
    k = np.full(scored.shape, np.nan)
    k[scored] = found
    failed = float(np.mean(~np.isfinite(found) | (found > MAX_PARETO_K)))
    if failed:
        notify(
            f"Pareto k is above {MAX_PARETO_K} or not finite for {failed:.1%} of the rows, so "
            "this LOO estimate is unreliable. Use held-out rows, as compare does."
        )
    return Loo(float(pointwise.mean()), failed, k)


def _by_row(terms: Any) -> Any:
    """The sum of the variables that share their rows with "y", or else with the first."""
    names = list(terms.data_vars)
    main = terms[next((name for name in names if name in ("y", "y_observed")), names[0])]
    return sum(values for values in terms.values() if values.dims == main.dims)
