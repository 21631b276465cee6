"""Settings and searches as JSON values, and back. These are parts of the file formats."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd.inference.trainer import Engine
from pyro_mcd.models.likelihoods import LIKELIHOODS, Gaussian, Likelihood, StudentT
from pyro_mcd.tuning.search import Choice, Tuning
from pyro_mcd.tuning.settings import Settings, name_of

Plain = dict[str, Any]


def plain(value: Any) -> Any:
    """With lists for tuples, and Python's numbers for NumPy's."""
    return json.loads(json.dumps(value, default=_as_builtin))


def _as_builtin(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} cannot be saved: {value!r}")


def of_label(label: Any) -> Any:
    """Beyond text, numbers and booleans, a class may be a time or one of `pandas.cut`'s bins."""
    if isinstance(label, pd.Interval):
        return {"interval": [of_label(label.left), of_label(label.right), label.closed]}
    if isinstance(label, datetime | np.datetime64):
        return {"time": pd.Timestamp(label).isoformat()}
    return label


def to_label(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "time" in value:
        return pd.Timestamp(value["time"])
    return pd.Interval(*map(to_label, value["interval"]))


def of_likelihood(likelihood: str | Likelihood | None) -> Any:
    """The user's own code is recorded by its name alone."""
    if not isinstance(likelihood, Likelihood):
        return likelihood
    name = next((name for name, kind in LIKELIHOODS.items() if type(likelihood) is kind), None)
    if name is None:
        return {"own": name_of(likelihood)}
    if isinstance(likelihood, StudentT):
        return {"name": name, "df": likelihood.fixed_df}
    return {"name": name, **({"tau": likelihood.fixed_tau} if type(likelihood) is Gaussian else {})}


def to_likelihood(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return LIKELIHOODS[value["name"]](**{k: v for k, v in value.items() if k != "name"})


def of_settings(settings: Settings) -> Plain:
    guide = settings.guide if isinstance(settings.guide, str) else {"own": name_of(settings.guide)}
    return plain(
        settings.shown() | {"guide": guide, "likelihood": of_likelihood(settings.likelihood)}
    )


def to_settings(values: Plain, **own: Any) -> Settings:
    """`own` holds the settings that are objects of the user's, and takes precedence."""
    values = {name: value for name, value in values.items() if name not in own}
    if "likelihood" in values:
        values["likelihood"] = to_likelihood(values["likelihood"])
    return Settings(**values, **own)


def of_tuning(tuning: Tuning | None) -> Plain | None:
    if tuning is None:
        return None
    return plain({**vars(tuning), "table": tuning.table.to_dict("list")})


def to_tuning(values: Plain | None) -> Tuning | None:
    if values is None:
        return None
    table = pd.DataFrame(values["table"]).map(lambda v: tuple(v) if isinstance(v, list) else v)
    return replace(Tuning(**values), table=table)


def of_choice(choice: Choice) -> Plain:
    settings, tuning = of_settings(choice.settings), of_tuning(choice.tuning)
    return {"settings": settings, "tuning": tuning, "reuse": choice.engine.reuse}


def to_choice(values: Plain, given: Settings, engine: Engine) -> Choice:
    own = {f.name: v for f in fields(given) if (v := getattr(given, f.name)) is not None}
    settings = to_settings(values["settings"], **own)
    return Choice(settings, replace(engine, reuse=values["reuse"]), to_tuning(values["tuning"]))
