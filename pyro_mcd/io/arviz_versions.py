"""Everything that differs between ArviZ 0.23 and 1.x. No other file asks for the version."""

import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _arviz() -> ModuleType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.0 on import.
        import arviz
    return arviz


def _is_legacy() -> bool:
    return bool(_arviz().__version__.startswith("0."))


def build(groups: Mapping[str, Any]) -> Any:
    """ArviZ's container for xarray data sets, given by group name."""
    if _is_legacy():
        return _arviz().InferenceData(**groups)
    import xarray

    return xarray.DataTree.from_dict(dict(groups))


def datasets(data: Any) -> dict[str, Any]:
    """The inverse of `build`."""
    if _is_legacy():
        return {name: data[name] for name in data.groups()}
    return {name: node.to_dataset() for name, node in data.children.items()}


def predictive_check(data: Any, samples: int, *, discrete: bool) -> Any:
    """A Matplotlib figure of the observed distribution over replicated ones."""
    arviz = _arviz()
    if _is_legacy():
        return np.ravel(arviz.plot_ppc(data, num_pp_samples=samples, random_seed=0))[0].figure
    kind = "ecdf" if discrete else "kde"
    plots = arviz.plot_ppc_dist(data, num_samples=samples, kind=kind, backend="matplotlib")
    return plots.viz["figure"].item()


def pit_check(data: Any) -> Any:
    """A Matplotlib figure of the PIT values against the uniform distribution."""
    arviz = _arviz()
    if _is_legacy():
        return np.ravel(arviz.plot_bpv(data, kind="u_value"))[0].figure
    # Its test of uniformity takes one axis of observations, so they are pooled.
    groups = {name: datasets(data)[name] for name in ("posterior_predictive", "observed_data")}
    axes = {name: list(values.dims) for name, values in groups["observed_data"].items()}
    groups = {name: _pooled(group, axes) for name, group in groups.items()}
    return arviz.plot_ppc_pit(build(groups), backend="matplotlib").viz["figure"].item()


def _pooled(group: Any, axes: Mapping[Any, list[Any]]) -> Any:
    """With one axis for each variable's `axes`."""
    import xarray

    variables = {}
    for name, own in axes.items():
        values = group[name].transpose(..., *own)
        leading = values.ndim - len(own)
        flat = values.values.reshape(*values.shape[:leading], -1)
        variables[name] = (*values.dims[:leading], f"{name}_cell"), flat
    pooled = xarray.Dataset(variables)
    return pooled.assign_coords({dim: np.arange(size) for dim, size in pooled.sizes.items()})


def pointwise_loo(data: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each row's PSIS-LOO log density and Pareto k."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The caller reports k itself.
        # The draws are independent, so their relative efficiency is 1.
        result = _arviz().loo(data, pointwise=True, reff=1.0)
    return (result.loo_i if _is_legacy() else result.elpd_i).values, result.pareto_k.values
