"""Predictions as ArviZ data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Inputs
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.batch import parts
from pyro_mcd.posterior import arviz_versions
from pyro_mcd.predictive.prediction import Prediction

Variable = tuple[Sequence[str], Array]


def to_arviz(
    posterior: Prediction,
    prior: Prediction,
    weights: Mapping[str, Tensor],
    x: Any,
    y: Any,
    inputs: Inputs,
    targets: Targets,
) -> Any:
    """Observations are the variable "y", and each draw's expected observation is "mean"."""
    import xarray

    rows = len(posterior)
    one_column = targets.flat or targets.kind == "class"
    y_dims = ["row"] if one_column else ["row", "output"]
    mean_dims = ["row", "class"] if targets.kind == "class" else y_dims
    # ArviZ tells discrete from continuous data by type.
    y_type = np.float64 if targets.kind == "real" else np.int64

    def drawn(dims: Sequence[str], values: Array) -> Variable:
        return ["chain", "draw", *dims], values[None]

    groups: dict[str, dict[str, Variable]] = {}
    for name, prediction in (("posterior", posterior), ("prior", prior)):
        groups[name] = {"mean": drawn(mean_dims, prediction.mean_draws())}
        groups[f"{name}_predictive"] = {"y": drawn(y_dims, prediction.sample().astype(y_type))}
    for site, values in weights.items():
        dims = [f"{site}_dim_{axis}" for axis in range(values.dim() - 1)]
        groups["posterior"][site] = drawn(dims, values.cpu().numpy())
    if not isinstance(x, DataLoader):
        groups["constant_data"] = _input_variables(x, inputs)
    if y is not None:
        groups["log_likelihood"] = {"y": drawn(["row"], posterior.log_likelihoods(y))}
        observed = targets.encode(y).numpy().astype(y_type)
        groups["observed_data"] = {
            "y": (y_dims, observed.reshape(rows) if one_column else observed)
        }

    labels = {"feature": inputs.names, "output": targets.names, "class": targets.classes}
    attributes = {"inference_library": "pyro_mcd", "target": ", ".join(targets.names or ["y"])}
    datasets = {}
    for name, variables in groups.items():
        dataset = xarray.Dataset(variables, attrs=attributes)
        coordinates = {
            dim: np.arange(size) if (names := labels.get(str(dim))) is None else [*map(str, names)]
            for dim, size in dataset.sizes.items()
        }
        datasets[name] = dataset.assign_coords(coordinates)
    return arviz_versions.build(datasets)


def _input_variables(x: Any, inputs: Inputs) -> dict[str, Variable]:
    arrays = [part.numpy() for part in parts(inputs.encode(x))]
    if inputs.is_table:
        return {"x": (["row", "feature"], arrays[0])}
    names = [f"x_{key}" for key in inputs.keys or range(len(arrays))] if inputs.several else ["x"]
    return {
        name: (["row", *(f"{name}_dim_{axis}" for axis in range(array.ndim - 1))], array)
        for name, array in zip(names, arrays, strict=True)
    }
