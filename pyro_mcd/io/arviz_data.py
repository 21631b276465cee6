"""Predictions as ArviZ data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_mcd._utils import arviz_versions
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Inputs
from pyro_mcd.data.tables.table_inputs import TableInputs
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.batch import parts
from pyro_mcd.models.layout import IGNORED
from pyro_mcd.predictive.prediction import Prediction

Variable = tuple[Sequence[str], Array]


def to_arviz(
    posterior: Prediction,
    prior: Prediction | None,
    sites: Mapping[str, tuple[Sequence[str], Tensor]],
    sample_stats: Mapping[str, Tensor],
    x: Any,
    y: Any,
    inputs: Inputs,
    targets: Targets,
    order: Array,
) -> Any:
    """Observations are the variable "y", and each draw's expected observation is "mean".

    `order` has the place of each chain's draws among the prediction's.
    """
    one_column = targets.flat or targets.kind == "class"
    y_dims = ["row"] if one_column else ["row", "output"]
    mean_dims = ["row", "class"] if targets.kind == "class" else y_dims
    if (layout := targets.layout) is not None:
        y_dims = ["row", *(f"y_dim_{axis}" for axis in range(layout.axes))]
        mean_dims = list(y_dims)
        if targets.kind == "class" and layout.axis is not None:
            place = len(y_dims) + layout.axis + (not layout.shares_axis)
            mean_dims[place : place + layout.shares_axis] = ["class"]
    # ArviZ tells discrete from continuous data by type.
    y_type = np.float64 if targets.kind == "real" else np.int64

    def typed(values: Array) -> Array:
        return (values if targets.kind == "real" else np.nan_to_num(values, nan=IGNORED)).astype(
            y_type
        )

    def drawn(dims: Sequence[str], values: Array) -> Variable:
        return ["chain", "draw", *dims], values[order]

    groups: dict[str, dict[str, Variable]] = {}
    for name, prediction in (("posterior", posterior), ("prior", prior)):
        if prediction is None:
            continue
        groups[name] = {"mean": drawn(mean_dims, prediction.mean_draws())}
        groups[f"{name}_predictive"] = {"y": drawn(y_dims, typed(prediction.sample()))}
    for site, (dims, values) in sites.items():
        own = [name + "_" * (name in ("mean", "row", "output", "class")) for name in (site, *dims)]
        groups["posterior"][own[0]] = drawn(own[1:], values.cpu().numpy())
    if sample_stats:
        groups["sample_stats"] = {name: drawn([], v.numpy()) for name, v in sample_stats.items()}
    if y is not None:
        groups["log_likelihood"] = {"y": drawn(["row"], posterior.log_likelihoods(y))}
        encoded, observed, scored = posterior.masks(y)
        # Where another term of the row stands for it, as for a censored time, it is still data.
        has_other = scored & ~observed.reshape(len(scored), -1).any(1)
        kept = observed | has_other.reshape(-1, *[1] * (observed.dim() - 1))
        given = targets.like_targets(encoded.double().where(kept, np.nan)).numpy()
        groups["observed_data"] = {"y": (y_dims, typed(given))}

    labels = {"output": targets.names, "class": targets.classes}
    target = {"target": ", ".join(targets.names or ["y"])}
    datasets = {
        name: as_dataset(group, labels).assign_attrs(target) for name, group in groups.items()
    }
    if y is not None:
        datasets["log_likelihood"] = marking_scored(
            datasets["log_likelihood"], ["row"], scored.numpy()
        )
    if not isinstance(x, DataLoader):
        datasets["constant_data"] = input_dataset(x, inputs)
    return arviz_versions.build(datasets)


def marking_scored(log_likelihood: Any, dims: Sequence[str], is_scored: Array) -> Any:
    """With the coordinate by which `loo` knows the rows that are wholly masked."""
    return log_likelihood.assign_coords(is_scored=(dims, is_scored.astype(np.int8)))


def input_dataset(x: Any, inputs: Inputs) -> Any:
    """The inputs as they were given. A table's categories and dates are in "x_text"."""
    if isinstance(inputs, TableInputs):
        table = inputs.read(x)
        numbers = table[[c.name for c in inputs.columns if c.kind in ("number", "boolean")]]
        text = table.drop(columns=numbers.columns).astype("string").fillna("")
        variables = {
            "x": (["row", "feature"], numbers.to_numpy(np.float64, na_value=np.nan)),
            "x_text": (["row", "text_feature"], text.to_numpy(str)),
        }
        labels = {"feature": numbers.columns, "text_feature": text.columns}
        return as_dataset({name: v for name, v in variables.items() if v[1].size}, labels)
    arrays = [part.numpy() for part in parts(inputs.encode(x))]
    if inputs.is_table:
        return as_dataset({"x": (["row", "feature"], arrays[0])}, {"feature": inputs.names})
    names = [f"x_{key}" for key in inputs.keys or range(len(arrays))] if inputs.several else ["x"]
    variables = {
        name: (["row", *(f"{name}_dim_{axis}" for axis in range(array.ndim - 1))], array)
        for name, array in zip(names, arrays, strict=True)
    }
    return as_dataset(variables, {})


def as_dataset(variables: Mapping[str, Variable], labels: Mapping[str, Any]) -> Any:
    import xarray

    dataset = xarray.Dataset(variables, attrs={"inference_library": "pyro_mcd"})
    coordinates = {
        dim: np.arange(size) if (names := labels.get(str(dim))) is None else [*map(str, names)]
        for dim, size in dataset.sizes.items()
    }
    return dataset.assign_coords(coordinates)
