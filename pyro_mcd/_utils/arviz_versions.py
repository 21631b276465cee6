"""Everything that differs between ArviZ 0.23 and 1.x. No other file asks for the version."""

import io
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Literal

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


def as_netcdf(data: Any) -> bytes:
    """Made in memory, because HDF5 crashes the process when a disk refuses one of its writes."""
    file = io.BytesIO()
    for place, (name, group) in enumerate(datasets(data).items()):
        packed = {key: {"zlib": True} for key in group if group[key].dtype.kind in "biuf"}
        group.to_netcdf(file, "a" if place else "w", group=name, engine="h5netcdf", encoding=packed)
    return file.getvalue()


def diagnostic(name: Literal["rhat", "ess"], values: NDArray[Any]) -> NDArray[Any]:
    """The rank-normalised, folded R-hat or the bulk ESS of each of (chains, draws, numbers)."""
    import xarray

    numbers = xarray.Dataset({"values": (["chain", "draw", "number"], values)})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A chain that never moves gives NaN, which says so itself.
        return np.asarray(getattr(_arviz(), name)(numbers)["values"])


def predictive_check(data: Any, samples: int, ax: Any, cumulative: bool) -> list[Any]:
    """Matplotlib axes, one for each variable: its distribution in black, over replicated ones."""
    arviz = _arviz()
    if _is_legacy():
        return _stacked(
            arviz.plot_ppc,
            data,
            ax,
            kind="cumulative" if cumulative else "kde",
            num_pp_samples=samples,
            random_seed=0,
            mean=False,
            legend=False,
        )
    kind = "ecdf" if cumulative else "kde"
    visuals = {"remove_axis": False}
    return _stacked(arviz.plot_ppc_dist, data, ax, num_samples=samples, kind=kind, visuals=visuals)


def pit_check(data: Any, ax: Any) -> tuple[list[Any], str, str]:
    """The axes of the PIT values against uniform ones, what their height is, and how to read it."""
    if _is_legacy():
        reading = (
            "A calibrated curve stays near 1, mostly in the grey band. A U shape means that the "
            "intervals are too narrow, a hump that they are too wide, and a slope that they are "
            "biased."
        )
        return _stacked(_arviz().plot_bpv, data, ax, kind="u_value"), "density", reading
    reading = (
        "A calibrated curve stays near 0, and a small p is evidence of a fault. Above 0 and then "
        "below means that the intervals are too narrow, the reverse that they are too wide, and "
        "one arch that they are biased."
    )
    panels = _stacked(_arviz().plot_ppc_pit, data, ax)
    for axes in panels:  # The curve would touch the frame, and run through the p-value.
        low, high = axes.get_ylim()
        axes.set_ylim(1.1 * low, 1.35 * high)
        for text in axes.texts:
            text.set_y(1.1 * high)
    return panels, "ECDF − uniform", reading


def _stacked(plot: Callable[..., Any], data: Any, ax: Any, **options: Any) -> list[Any]:
    """One panel for each variable, in their order: those in the list `ax`, or a new column."""
    from matplotlib import pyplot

    names = list(datasets(data)["observed_data"])
    if _is_legacy():
        place = {"grid": (len(names), 1)} if ax is None else {"ax": np.array(ax)}
        return list(np.ravel(plot(data, var_names=names, **place, **options)))
    plots = plot(data, backend="matplotlib", col_wrap=1, **options)
    if ax is not None:  # It takes no axes, but draws again in a layout of its own making.
        pyplot.close(plots.viz["figure"].item())
        for name, axes in zip(names, ax, strict=True):
            plots.viz["plot"][name].values[()] = axes
        plot(data, plot_collection=plots, **options)
    return [plots.viz["plot"][name].item() for name in names]


def pointwise_loo(log_likelihood: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each row's PSIS-LOO log density and Pareto k, from terms of shape (chains, draws, rows)."""
    import xarray

    terms = xarray.Dataset({"y": (["chain", "draw", "row"], log_likelihood)})
    terms = terms.assign_coords({dim: np.arange(size) for dim, size in terms.sizes.items()})
    data = build({"posterior": terms, "log_likelihood": terms})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The caller reports k itself.
        # The draws are independent, so their relative efficiency is 1.
        result = _arviz().loo(data, pointwise=True, reff=1.0)
    return (result.loo_i if _is_legacy() else result.elpd_i).values, result.pareto_k.values
