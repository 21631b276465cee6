"""Parameters that Pyro's optimisers can train, kept out of the global parameter store."""

import weakref
from typing import Any

import pyro
from pyro.poutine.runtime import effectful
from torch import Tensor, nn


@effectful(type="param")
def _param_site(site: str, parameter: Tensor, *, event_dim: int | None) -> Tensor:
    # Pyro finds the leaf through `.unconstrained`. That goes on a view, since a weak
    # reference on the parameter itself would stop its module from being pickled.
    value: Any = parameter.view_as(parameter)
    value.unconstrained = weakref.ref(parameter)
    return value


def local_param(name: str, parameter: Tensor, event_dim: int | None = None) -> Tensor:
    """Like `pyro.param`, for a parameter that lives on a module.

    Frozen parameters and the stand-ins of a replicated step are not Pyro's to train, and pass
    straight through.
    """
    if not (isinstance(parameter, nn.Parameter) and parameter.requires_grad):
        return parameter
    # Optimisers ask the store for a parameter's name, and for nothing else.
    names = pyro.get_param_store()._param_to_name
    if parameter not in names:
        names[_WeakKey(parameter, names)] = name
    return _param_site(name, parameter, event_dim=event_dim, name=name)


class _WeakKey:
    """Stands for a tensor as a key of `table`, until the tensor is freed."""

    def __init__(self, tensor: Tensor, table: dict[Any, str]) -> None:
        self._hash = hash(tensor)
        self._tensor = weakref.ref(tensor, lambda _: table.pop(self, None))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._tensor()
