"""Parameters that Pyro's optimisers can train, kept out of the global parameter store."""

import weakref
from typing import Any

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
    return _param_site(name, parameter, event_dim=event_dim, name=name)
