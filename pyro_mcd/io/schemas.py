"""How settings, searches, records and the data's form stand in files."""

from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_mcd._utils.names import name_of
from pyro_mcd._utils.plain import Plain, Schema, Tensors, as_tuple, plain, prefixed, within
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.link import Link
from pyro_mcd.data.dataset import Inputs
from pyro_mcd.data.inputs import ArrayInputs, Part
from pyro_mcd.data.tables.columns import Column
from pyro_mcd.data.tables.table_inputs import TableInputs
from pyro_mcd.data.targets import Targets
from pyro_mcd.inference.replica import Record
from pyro_mcd.inference.run import Checks
from pyro_mcd.io.saved_objects import OBJECT_SETTINGS, of_object, to_object
from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.likelihoods.named import likelihood_class, likelihood_name
from pyro_mcd.methods.base import Convergence
from pyro_mcd.models.layout import Layout
from pyro_mcd.models.units import Scaling, Units
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.search import Tuning

RECORD = Schema(
    Record, "mode", "seconds", "compile_seconds", "interrupted", "failure", "per_example"
)
CONVERGENCE = Schema(Convergence, "r_hat", "effective_draws", "divergences")
_CURVATURE = Schema(Curvature, "structure", "prior_precision", "effective_parameters")
_CURVATURE_TENSORS = "scale", "basis", "shrinkage", "outputs"
_TUNING = Schema(Tuning, "folds", "replica_steps", "seconds", "compile_seconds")
_TARGETS = Schema(Targets, "kind", "columns", "flat", "names")
_LAYOUT = Schema(Layout, "axes", "width", "axis", "shares_axis")
_ARRAYS = Schema(ArrayInputs, "names", "keys", "several")
_TABLE = Schema(TableInputs, "given")
_COLUMN = Schema(
    Column,
    *("name", "kind", "fill", "span", "quantiles", "flags_missing", "cycles", "zoned"),
    *("levels", "shares", "pools"),
)


def of_settings(settings: Settings) -> Plain:
    """A key is its keyword of `fit`."""
    guide = settings.guide if isinstance(settings.guide, str) else {"own": name_of(settings.guide)}
    values = settings.shown() | {"guide": guide, "likelihood": of_likelihood(settings.likelihood)}
    objects = {name: getattr(settings, name) for name in OBJECT_SETTINGS}
    values |= {name: of_object(name, each) for name, each in objects.items() if each is not None}
    return plain(values)


def to_settings(values: Plain, **own: Any) -> Settings:
    """`own` holds the settings that are objects of the user's, and takes precedence."""
    values = {name: value for name, value in values.items() if name not in own}
    if "likelihood" in values:
        values["likelihood"] = to_likelihood(values["likelihood"])
    values |= {name: to_object(name, values[name]) for name in OBJECT_SETTINGS if values.get(name)}
    return Settings(**values, **own)


def of_likelihood(likelihood: str | Likelihood | None) -> Any:
    """The user's own code is recorded by its name alone."""
    if not isinstance(likelihood, Likelihood):
        return likelihood
    if (name := likelihood_name(likelihood)) is None:
        return {"own": name_of(likelihood)}
    return {"name": name, **likelihood.saved_arguments()}


def to_likelihood(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return likelihood_class(value["name"])(**{k: v for k, v in value.items() if k != "name"})


def of_tuning(tuning: Tuning | None) -> Plain | None:
    if tuning is None:
        return None
    return plain({"table": tuning.table.to_dict("list"), **_TUNING.write(tuning)})


def to_tuning(values: Plain | None) -> Tuning | None:
    if values is None:
        return None
    return _TUNING.read(values, table=pd.DataFrame(values["table"]).map(as_tuple))


def of_checks(checks: Checks) -> Plain:
    """JSON's keys are text, so mappings from numbers stand as lists of pairs."""
    return {
        "validation": [(seed, [*scores.items()]) for seed, scores in checks.validation.items()],
        "latest": [*checks.latest.items()],
        "stopped_at": checks.stopped_at,
    }


def to_checks(values: Plain) -> Checks:
    validation = {seed: dict(scores) for seed, scores in values["validation"]}
    return Checks(validation, dict(values["latest"]), values["stopped_at"])


def of_units(units: Units) -> Plain:
    return {
        name: plain({k: t if t is None else t.numpy() for k, t in vars(value).items()})
        if isinstance(value, Scaling)
        else value
        for name, value in units._asdict().items()
    }


def to_units(values: Plain) -> Units:
    def scaling(parts: Plain) -> Any:
        return Scaling(**{k: v and torch.tensor(v, dtype=torch.float64) for k, v in parts.items()})

    return Units(**{k: scaling(v) if isinstance(v, dict) else v for k, v in values.items()})


def of_curvature(curvature: Curvature) -> tuple[Plain, Tensors]:
    content = _CURVATURE.write(curvature) | {"sites": [*curvature.sites.items()]}
    tensors = {name: getattr(curvature, name) for name in _CURVATURE_TENSORS}
    link = vars(curvature.link) if curvature.link else {}
    return content, tensors | prefixed({k: v for k, v in link.items() if v is not None}, "link/")


def to_curvature(values: Plain, tensors: Tensors, device: torch.device) -> Curvature:
    placed = {name: tensors[name].to(device) for name in _CURVATURE_TENSORS}
    sites, link = dict(values["sites"]), within(tensors, "link/")
    placed["outputs"] = tensors["outputs"]
    return _CURVATURE.read(values, **placed, sites=sites, links={1.0: Link(**link)} if link else {})


def of_inputs(inputs: Inputs) -> Plain:
    if isinstance(inputs, TableInputs):
        return {"table": {"columns": [*map(_COLUMN.write, inputs.columns)], **_TABLE.write(inputs)}}
    shapes = [(part.shape, part.integers) for part in inputs.parts]
    return {"arrays": {"parts": shapes, **_ARRAYS.write(inputs)}}


def to_inputs(values: Plain) -> Inputs:
    if table := values.get("table"):
        return _TABLE.read(table, columns=tuple(map(_COLUMN.read, table["columns"])))
    shapes = tuple(Part(tuple(shape), integers) for shape, integers in values["arrays"]["parts"])
    return _ARRAYS.read(values["arrays"], parts=shapes)


def of_targets(targets: Targets) -> Plain:
    classes = targets.classes
    labels = None if classes is None else list(map(_of_label, classes))
    return {
        "targets": {**_TARGETS.write(targets), "classes": labels},
        "ignore_index": targets.ignore_index,
        "as_given": targets.as_given,
        "layout": targets.layout and _LAYOUT.write(targets.layout),
        "class_type": None if classes is None else classes.dtype.str,
    }


def to_targets(content: Plain) -> Targets:
    labels = content["targets"]["classes"]
    classes = labels and np.array(list(map(_to_label, labels)), dtype=content["class_type"])
    layout = content["layout"] and _LAYOUT.read(content["layout"])
    others = {"ignore_index": content["ignore_index"], "as_given": content["as_given"]}
    return _TARGETS.read(content["targets"], classes=classes, layout=layout, **others)


def _of_label(label: Any) -> Any:
    """Beyond text, numbers and booleans, a class may be a time or one of `pandas.cut`'s bins."""
    if isinstance(label, pd.Interval):
        return {"interval": [_of_label(label.left), _of_label(label.right), label.closed]}
    if isinstance(label, datetime | np.datetime64):
        return {"time": pd.Timestamp(label).isoformat()}
    return label


def _to_label(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "time" in value:
        return pd.Timestamp(value["time"])
    return pd.Interval(*map(_to_label, value["interval"]))
