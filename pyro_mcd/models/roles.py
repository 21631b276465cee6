"""Which of a network's parameters are random, which get point estimates, and why."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from inspect import getattr_static
from math import prod
from typing import Any, NamedTuple

import pandas as pd
from pyro.nn import PyroModule
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from pyro_mcd._utils.notices import notify
from pyro_mcd.guides.uses import Rows
from pyro_mcd.models.rows import rows_of

_NORMALISERS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.PReLU)
NO_RULE = "no rule for this parameter; see register_layer"
NOT_CHOSEN = "not among the chosen layers"
_LISTED = 6


@dataclass(frozen=True)
class Role:
    """`kind` is "random", "point estimate" or "frozen". Only a random parameter has `rows`."""

    kind: str
    why: str
    rows: Rows | None = None


Selector = str | type[nn.Module]
# A mapping is a choice that has already been made, as in a saved model.
Layers = Selector | Sequence[Selector] | Mapping[str, Role]


class _Place(NamedTuple):
    """Where a parameter is kept. A tied one has several."""

    path: str
    layer: nn.Module
    name: str

    def __str__(self) -> str:
        return f"{self.path or 'net'!r} ({type(self.layer).__name__})"


def assign_roles(net: nn.Module, layers: Layers = "all", by_type: bool = False) -> dict[str, Role]:
    """Each parameter's role, by name. With `by_type`, only a type that has a rule is random."""
    check_usable(net)
    if isinstance(layers, Mapping):
        return dict(layers)
    choice = last_layer(net, by_type=by_type) if layers == "last" else layers
    trained = _trained(net) or (set() if layers == "all" else parameters_in(net, choice))
    if not trained and [*net.parameters()]:
        raise ValueError(
            "all of the network is frozen, so nothing says which part is to be random. Name that "
            "with layers, as in layers='last', or layers='*' for the whole network."
        )
    chosen, frozen = _chosen_layers(net, choice), Role("frozen", "requires_grad is off")
    roles = {
        name: _role(places, chosen, by_type)
        if name in trained and net.get_parameter(name).is_floating_point()
        else frozen
        for name, places in _places(net).items()
    }
    if not sites_of(roles):
        where = "" if layers == "all" else f" among {layers!r}"
        raise ValueError(
            f"the network has no trainable layer of a known type{where}, such as Linear, "
            "so nothing can be uncertain"
        )
    if unknown := [name for name, role in roles.items() if role.why == NO_RULE]:
        more = f" and {len(unknown) - _LISTED} more" * (len(unknown) > _LISTED)
        notify(
            f"The parameters {unknown[:_LISTED]}{more} belong to no known layer and get point "
            "estimates. register_layer can make them random."
        )
    return roles


def _trained(net: nn.Module) -> set[str]:
    """The parameters that are not frozen or, if all are, those that its layers declare adapters."""
    adapters = tuple(
        f"{path}.{name}.".removeprefix(".")
        for path, layer in net.named_modules()
        for name in getattr_static(layer, "adapter_layer_names", ())
    )
    named = dict(net.named_parameters())
    trainable = {name for name, parameter in named.items() if parameter.requires_grad}
    return trainable or {name for name in named if f"{name}.".startswith(adapters)}


def sites_of(roles: Mapping[str, Role]) -> dict[str, Rows]:
    return {f"net.{name}": role.rows for name, role in roles.items() if role.rows is not None}


def frozen_in(roles: Mapping[str, Role]) -> set[str]:
    return {name for name, role in roles.items() if role.kind == "frozen"}


def check_usable(net: nn.Module) -> None:
    if any(isinstance(layer, PyroModule) for layer in net.modules()):
        raise ValueError(
            "the network is or holds a PyroModule. Pass a plain nn.Module, or pass the whole "
            "Pyro model as model=."
        )
    for place, *_ in _places(net).values():
        parameter = place.layer.get_parameter(place.name)
        if is_lazy(parameter):
            raise ValueError(f"the layer {place} is lazy: run the network once to give it a shape")
        if parameter.requires_grad and getattr(place.layer, "max_norm", None) is not None:
            raise ValueError(
                f"the layer {place} has a max_norm, which rewrites its weights as it runs. "
                "Remove it, or freeze the layer with requires_grad_(False)."
            )


def last_layer(
    net: nn.Module,
    order: Iterable[str] | None = None,
    is_trained: bool = False,
    by_type: bool = False,
) -> list[str]:
    """The last trainable layer with rows, by the given order of parameters or as declared.

    If the network `is_trained`, or is all frozen, a frozen layer counts too.
    """
    places, trained = _places(net), set() if is_trained else _trained(net)
    for name in reversed(list(places if order is None else order)):
        place = places[name][-1]
        rule = rows_of(place.layer, place.name, by_type)
        if rule and rule[0].dims and (name in trained or not trained):
            return [place.path]
    return []


def parameters_in(net: nn.Module, layers: Any) -> set[str]:
    """The names of those that the chosen layers hold."""
    chosen = _chosen_layers(net, layers)
    return {name for name, places in _places(net).items() if {p.layer for p in places} & chosen}


def summary_table(net: nn.Module, roles: Mapping[str, Role]) -> pd.DataFrame:
    table = {}
    for name, (place, *_) in _places(net).items():
        role, shape = roles[name], tuple(net.get_parameter(name).shape)
        dims, groups = role.rows or Rows()
        table[name] = {
            "layer": type(place.layer).__name__,
            "shape": shape,
            "treatment": role.kind,
            "rows": groups * prod(shape) // prod(shape[dim] for dim in dims) if dims else 0,
            "why": role.why,
        }
    return pd.DataFrame.from_dict(table, orient="index").rename_axis("parameter")


def _places(net: nn.Module) -> dict[str, list[_Place]]:
    by_identity = defaultdict(list)
    for path, layer in net.named_modules():
        for name, parameter in layer.named_parameters(recurse=False):
            by_identity[id(parameter)].append(_Place(path, layer, name))
    return {name: by_identity[id(parameter)] for name, parameter in net.named_parameters()}


def _chosen_layers(net: nn.Module, layers: Selector | Sequence[Selector]) -> set[nn.Module]:
    """The layers that match, and all that they hold."""
    if layers == "all":
        return set(net.modules())
    named, chosen = dict(net.named_modules(remove_duplicate=False)), set()
    for choice in [layers] if isinstance(layers, str | type) else layers:
        if isinstance(choice, type):
            matches = [layer for layer in named.values() if isinstance(layer, choice)]
        elif isinstance(choice, str):
            matches = [layer for path, layer in named.items() if fnmatchcase(path, choice)]
        else:
            raise TypeError(f"layers takes names and types, got a {type(choice).__name__}")
        if not matches:
            raise ValueError(
                f"layers: nothing in the network matches {choice!r}; its outer layers are "
                f"{[name for name, _ in net.named_children()]}"
            )
        chosen |= {part for layer in matches for part in layer.modules()}
    return chosen


def _role(places: Sequence[_Place], chosen: set[nn.Module], by_type: bool) -> Role:
    wanted = [place for place in places if place.layer in chosen]
    for place in wanted:
        if rule := rows_of(place.layer, place.name, by_type):
            rows, unit = rule
            why = f"one mask per {unit}" if rows.dims else "never dropped, like any bias"
            tied = "".join(f"; tied to {other}" for other in places[1:])
            return Role("random", why + tied, rows)
    if isinstance(places[0].layer, _NORMALISERS) or places[0].name.endswith("weight_g"):
        return Role("point estimate", "a normalisation or activation layer")
    return Role("point estimate", NO_RULE if wanted else NOT_CHOSEN)
