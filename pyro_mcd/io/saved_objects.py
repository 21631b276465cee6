"""A prior or a loss as its class's name and its arguments, and back.

Names resolve among Pyro's and torch's own classes. Anything else is the user's code.
"""

import inspect
from typing import Any

import pyro.distributions
import pyro.infer
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_mcd._utils.names import name_of
from pyro_mcd._utils.plain import Plain, plain

# Where each setting's classes are, and what they must derive from.
_CLASSES: dict[str, tuple[list[Any], type]] = {
    "prior": ([pyro.distributions, torch.distributions], Distribution),
    "loss": ([pyro.infer], pyro.infer.ELBO),
}
OBJECT_SETTINGS = tuple(_CLASSES)


def of_object(setting: str, value: Any) -> Plain:
    name, own = type(value).__name__, {"own": name_of(value)}
    if not any(getattr(place, name, None) is type(value) for place in _CLASSES[setting][0]):
        return own
    held = {
        key: getattr(value, key)
        for key in inspect.signature(type(value)).parameters
        if hasattr(value, key)
    }
    try:
        described = {"class": name, "arguments": plain(_with_lists(held))}
        to_object(setting, described)
    except (TypeError, ValueError):  # Its arguments are other objects, or are not kept by name.
        return own
    return described


def to_object(setting: str, described: Plain) -> Any:
    (place, *_), base = _CLASSES[setting]
    cls = getattr(place, described["class"], None)
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise ValueError(f"the file's {setting} is a {described['class']}, which Pyro lacks")
    arguments = described["arguments"]
    if base is Distribution:
        arguments = {key: torch.tensor(value) for key, value in arguments.items()}
    return cls(**arguments)


def _with_lists(values: Plain) -> Plain:
    return {key: v.tolist() if isinstance(v, Tensor) else v for key, v in values.items()}
