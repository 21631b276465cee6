"""The parameters of a hand-written model, kept on a module of ours and out of the global store."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import constraints, transform_to
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.params import local_param

_TABLES = "_params", "_param_to_name", "_constraints"


@contextmanager
def private_store(*, inherits: bool = False) -> Iterator[Any]:
    """A parameter store that is empty, or `inherits` the global one's entries, and is then dropped.

    Pyro's own `scope` would take `.unconstrained` off the user's parameters.
    """
    store = pyro.get_param_store()
    before = {name: getattr(store, name) for name in _TABLES}
    vars(store).update({name: dict(table) if inherits else {} for name, table in before.items()})
    try:
        yield store
    finally:
        for name, leaf in store._params.items():
            if name not in before["_params"]:
                vars(leaf).pop("unconstrained", None)  # It would stop a module from being pickled.
        vars(store).update(before)


@contextmanager
def trained_guide(
    guide: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[Callable[[], dict[str, Tensor]]]:
    """A function that draws from a guide which the user has trained, leaving the store as it is."""

    def draw() -> dict[str, Tensor]:
        nodes = poutine.trace(guide).get_trace(*args, **kwargs).nodes
        return {
            name: site["value"].detach()
            for name, site in nodes.items()
            if site["type"] == "sample" and not site_is_subsample(site)
        }

    untrained = ValueError("the guide has not been trained, or Pyro's parameter store was cleared")
    if isinstance(guide, AutoFamily) and not guide.is_set_up and not guide.state_dict():
        raise untrained
    with private_store(inherits=True) as store:
        known, holds_own = set(store.keys()), isinstance(guide, nn.Module) and guide.state_dict()
        if not holds_own:
            draw()
            if store.keys() - known:
                raise untrained
        yield draw


class OwnParameters(nn.Module):
    """Copies of whatever `run` declares by `pyro.param`, `pyro.module` or a `PyroModule`.

    With `trained`, they start from the global store's values.
    """

    def __init__(self, run: Callable[[], Any], *, trained: bool) -> None:
        super().__init__()
        self.names: list[str] = []
        self.leaves = nn.ParameterList()
        self._constraints: list[Any] = []
        self._in_modules = False
        with private_store(inherits=trained) as store, _through_the_store(), poutine.block():
            trace = poutine.trace(run, param_only=True).get_trace()
            for name, site in trace.nodes.items():
                if site["type"] != "param":
                    continue
                own = _module_parameter(site)
                leaf = store._params[name] if own is None else own
                self.names.append(name)
                self.leaves.append(nn.Parameter(leaf.detach().clone(), leaf.requires_grad))
                self._constraints.append(store._constraints[name] if own is None else None)
                self._in_modules |= own is not None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if not self.names:
            yield
            return
        values = {
            name: transform_to(constraint or constraints.real)(local_param(name, leaf))
            for name, leaf, constraint in zip(
                self.names, self.leaves, self._constraints, strict=True
            )
        }
        swap = _Swap()
        swapping = swap if self._in_modules else nullcontext()
        with private_store(), _through_the_store(), _Given(values, swap), swapping:
            yield


def _through_the_store() -> Any:
    return pyro.settings.context(module_local_params=False)


def _module_parameter(site: Mapping[str, Any]) -> Tensor | None:
    """A module reads its own parameter, whatever `pyro.param` returns."""
    return next((value for value in site["args"] if isinstance(value, nn.Parameter)), None)


class _Swap(TorchFunctionMode):
    """Gives torch's functions other tensors in place of some, which are known by their ids."""

    def __init__(self) -> None:
        super().__init__()
        self.instead: dict[int, Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # `pyro.module` must see that the parameter itself is still trainable, and is its own.
        if getattr(func, "__self__", None) not in (
            Tensor.requires_grad,
            torch._C.TensorBase._cdata,
        ):
            args, kwargs = tree_map(lambda t: self.instead.get(id(t), t), (args, kwargs))
        return func(*args, **kwargs or {})


class _Given(Messenger):
    def __init__(self, values: Mapping[str, Tensor], swap: _Swap) -> None:
        super().__init__()
        self.values, self.swap = values, swap

    def _pyro_param(self, message: dict[str, Any]) -> None:
        name, own = message["name"], _module_parameter(message)
        if name not in self.values:
            raise ValueError(f"the model declares the parameter {name!r} only in some calls")
        if own is not None:
            self.swap.instead[id(own)] = self.values[name]
        message.update(value=self.values[name] if own is None else own, stop=True)
