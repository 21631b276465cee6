"""ArviZ's checks of a predictive distribution."""

from typing import Any

from matplotlib.figure import Figure

from pyro_mcd.io import arviz_versions
from pyro_mcd.plotting.style import titled

REPLICATIONS = 50


def plot_ppc(data: Any) -> Figure:
    """ArviZ's predictive check: the observed targets over data sets that the model simulates."""
    observed = _observed(data)
    draws = arviz_versions.datasets(data)["posterior_predictive"].sizes["draw"]
    discrete = all(values.dtype.kind == "i" for values in observed.values())
    figure = arviz_versions.predictive_check(data, min(REPLICATIONS, draws), discrete=discrete)
    return titled(figure, f"Predictive check: {observed.attrs.get('target', 'y')}")


def plot_pit(data: Any) -> Figure:
    """ArviZ's check that the targets' predictive quantiles are uniform, as calibration implies."""
    title = f"PIT: {_observed(data).attrs.get('target', 'y')}"
    return titled(arviz_versions.pit_check(data), title)


def _observed(data: Any) -> Any:
    groups = arviz_versions.datasets(data)
    if "observed_data" not in groups:
        raise ValueError("this plot needs the observed targets: pass y to to_arviz")
    return groups["observed_data"]
