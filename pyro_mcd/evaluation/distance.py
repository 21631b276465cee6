"""How far one posterior is from another, in function space."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from pyro_mcd.data.arrays import Array, as_array
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.posterior.site_draws import site_draws
from pyro_mcd.predictive.prediction import Prediction

# Correlations are compared among this many rows, and for this many of a row's outputs.
CORRELATED_ROWS, CORRELATED_OUTPUTS = 300, 10
# A spread below this share of another is rounding, and has no correlations or ratios.
NO_SPREAD = 1e-4
Differences = dict[str, Array]


def distance(prediction: Prediction | Posterior, reference: Any) -> Any:
    r"""Measure how far a prediction or a posterior is from a reference, such as a sampler's.

    For predictions, the measures are about the function, and leave the observation noise out. For
    classes, the function is the vector of probabilities. With μ for a row's mean, σ for its
    epistemic standard deviation, Q for the quantile function of its draws, ρ for the correlation
    between two rows' draws, and a star for the reference, they are

    .. math::

        \text{mean error} = \sqrt{\mathrm{mean} \, (\mu - \mu^*)^2}

        \text{spread ratio} = \mathrm{median} \, (\sigma / \sigma^*)

        \text{Wasserstein} = \mathrm{mean} \int_0^1 |Q(u) - Q^*(u)| \, du

        \text{correlation error} = \sqrt{\mathrm{mean} \, (\rho - \rho^*)^2}

    Two posteriors of one model are compared site by site, with a site's elements in place of the
    rows, and with any curvature included. Hidden units can swap places and signs without changing
    the function, so for a network with hidden layers each draw's magnitudes are sorted first. A
    distance then shows that the posteriors differ, but its absence does not show that they agree.
    Judge such a network by its predictions.

    Args:
        prediction: the `Prediction` or the `Posterior` to judge.
        reference: the `Prediction` of the same rows that is taken for the truth. It may instead be
            an array of draws of the function, without noise, from any library. Its shape is then
            (draws, rows, ...) as for `Prediction.mean_draws`, or (chains, draws, rows, ...).
            For a posterior, it is a `Posterior` of the same model and rows.

    Returns:
        A Series. `mean_error` and `wasserstein` are in the targets' units, and 0 is best, as it is
        for `correlation_error`. `spread_ratio` is best at 1, and below 1 the prediction is too
        sure. If the reference has several chains, `reference_error` is the Wasserstein distance
        between their two halves. A smaller difference between two predictions means nothing.
        Posteriors give a DataFrame with those columns and a row for each latent site. Its
        `is_identified` is False where the magnitudes were sorted.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
        >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
        >>> exact = mcd.fit(x, y, guide="gp").predict(x)
        >>> print(mcd.distance(posterior.predict(x), exact)["mean_error"] < 0.3)
        True
        >>> mcd.distance(exact, exact.mean_draws()).round(1).to_dict()
        {'mean_error': 0.0, 'spread_ratio': 1.0, 'wasserstein': 0.0, 'correlation_error': 0.0}
        >>> linear = dict(hidden=(), lengthscale=1.0, likelihood="gaussian")
        >>> laplace = mcd.fit(x, y, guide="laplace", steps=1000, **linear)
        >>> sampled = mcd.fit(x, y, guide="mclmc", thinning=5, **linear)
        >>> mcd.distance(laplace, sampled)["spread_ratio"].round().tolist()  # A slope and a bias.
        [1.0, 1.0]
    """
    if isinstance(prediction, Posterior) and isinstance(reference, Posterior):
        return _by_site(prediction, reference)
    if not isinstance(prediction, Prediction) or isinstance(reference, Posterior):
        raise TypeError("distance takes two Posteriors, or a Prediction and another or its draws")
    own = FunctionDraws.of(prediction)
    if isinstance(reference, Prediction):
        return pd.Series(own.measured_from(FunctionDraws.of(reference)))
    return pd.Series(own.measured_from(FunctionDraws.given(reference, own.mean.shape)))


def _by_site(posterior: Posterior, reference: Posterior) -> pd.DataFrame:
    temperatures = [each.settings.temperature or 1.0 for each in (posterior, reference)]
    if temperatures[0] != temperatures[1]:
        raise ValueError(
            f"the posteriors must share a target, but have the temperatures {temperatures}"
        )
    own, truth = site_draws(posterior), site_draws(reference)
    shapes = [{name: site.shape for name, site in each.items()} for each in (own, truth)]
    if shapes[0] != shapes[1] or posterior.standardised != reference.standardised:
        raise ValueError(
            "the posteriors must be of one model, standardised alike, and have the sites "
            f"{shapes[0]} and {shapes[1]}. Compare their predictions instead."
        )
    rows = {}
    for name, site in own.items():
        first, second = (FunctionDraws.of_array(s.values, s.chains) for s in (site, truth[name]))
        rows[name] = first.measured_from(second) | {"is_identified": site.is_identified}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("site")


class FunctionDraws(NamedTuple):
    """Draws of a function at some rows. `chains` has the Markov chain of each, if there are any."""

    draws: Array
    mean: Array
    std: Array
    chains: Array | None = None

    @classmethod
    def of(cls, prediction: Prediction) -> Self:
        chains = prediction.passes.draws.chain_of_each()
        return cls(prediction.mean_draws(), prediction.mean, prediction.epistemic_std, chains)

    @classmethod
    def of_array(cls, draws: Array, chains: Array | None = None) -> Self:
        return cls(draws, draws.mean(0), draws.std(0), chains)

    @classmethod
    def given(cls, draws: Any, shape: tuple[int, ...]) -> Self:
        """From the user's array, for a prediction whose mean has this shape."""
        array = as_array("the reference's draws", draws).astype(float)
        if len(shape) == 1 and array.shape[-2:] == (*shape, 1):
            array = array[..., 0]
        leading = array.shape[: -len(shape)]
        if array.shape[-len(shape) :] != shape or len(leading) not in (1, 2) or leading[-1] < 2:
            sizes = ", ".join(map(str, shape))
            raise ValueError(
                f"the reference's draws must have the shape (draws, {sizes}) or (chains, draws, "
                f"{sizes}), with at least two draws, but have {array.shape}"
            )
        if not np.isfinite(array).all():
            raise ValueError("the reference's draws are not all finite")
        chains = np.arange(leading[0]).repeat(leading[1]) if leading[1:] else None
        return cls.of_array(array.reshape(-1, *shape), chains)

    def measured_from(self, truth: "FunctionDraws") -> dict[str, float]:
        found, halves = summarised([self.differences_from(truth)]), truth.own_differences()
        return found | ({"reference_error": summarised([halves])["wasserstein"]} if halves else {})

    def differences_from(self, truth: "FunctionDraws") -> Differences:
        if self.mean.shape != truth.mean.shape:
            raise ValueError(
                "the predictions must be of the same rows and targets, but have the shapes "
                f"{self.mean.shape} and {truth.mean.shape}"
            )
        ratio = self.std / np.where(truth.std > 0, truth.std, np.nan)
        own, true = (_correlations(each.draws, ratio > NO_SPREAD) for each in (self, truth))
        return {
            "squared_error": (self.mean - truth.mean) ** 2,
            "spread_ratio": ratio,
            "wasserstein": _wasserstein(self.draws, truth.draws),
            "squared_correlation_error": (own - true) ** 2,
        }

    def own_differences(self) -> Differences | None:
        """Between the two halves of its chains. They cannot show a bias that all chains share."""
        if self.chains is None or not (last := self.chains.max()):
            return None
        first = self.chains <= (last - 1) // 2
        halves = [self.of_array(self.draws[half]) for half in (first, ~first) if half.any()]
        return halves[0].differences_from(halves[1]) if halves[1:] else None


def summarised(parts: Sequence[Differences]) -> dict[str, float]:
    """The measures of `distance`, pooled over several sets of rows."""
    rows = {key: pd.Series(np.concatenate([p[key].ravel() for p in parts])) for key in parts[0]}
    return {
        "mean_error": float(rows["squared_error"].mean() ** 0.5),
        "spread_ratio": float(rows["spread_ratio"].dropna().median()),
        "wasserstein": float(rows["wasserstein"].mean()),
        "correlation_error": float(rows["squared_correlation_error"].mean() ** 0.5),
    }


def _correlations(draws: Array, varies: Array) -> Array:
    """Those of each pair of rows, output by output, and NaN unless both rows vary."""
    rows, outputs = len(varies), varies[0].size
    some = np.s_[..., :: -(-rows // CORRELATED_ROWS), :: -(-outputs // CORRELATED_OUTPUTS)]
    centred = (table := draws.reshape(-1, rows, outputs)[some]) - table.mean(0)
    norms = np.linalg.norm(centred, axis=0)
    units = (centred / np.where(varies.reshape(rows, -1)[some] & (norms > 0), norms, np.nan)).T
    return (units @ units.swapaxes(1, 2))[:, *np.triu_indices(units.shape[1], 1)]


def _wasserstein(first: Array, second: Array) -> Array:
    """The area between two quantile functions, from samples along axis 0."""
    m, n = len(first), len(second)
    # Levels in units of 1 / (m n), between which both functions are constant.
    levels = np.union1d(np.arange(m + 1) * n, np.arange(n + 1) * m)
    gaps = np.sort(first, 0)[levels[:-1] // n] - np.sort(second, 0)[levels[:-1] // m]
    return np.tensordot(np.diff(levels) / (m * n), np.abs(gaps), 1)
