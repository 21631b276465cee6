"""A checkpoint's steps in `migrations`.

Earlier formats hold one digest of what was asked, and no units. So each step also gets the fit that
is resumed, from which it works out what that release would have made of it.
"""

import re
from bisect import bisect
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from pyro_mcd._utils.names import name_of
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd._utils.plain import Plain, Tensors, digest
from pyro_mcd.data.dataset import Dataset, StreamedDataset
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.units import units_for
from pyro_mcd.guides.named import guide_class
from pyro_mcd.io import schemas
from pyro_mcd.models.batch import parts
from pyro_mcd.models.frozen import shareable
from pyro_mcd.models.units import Units
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings

# The digest had these in this order, and then any other setting that was set.
_FIRST_SETTINGS = (
    *("guide", "net", "layers", "hidden", "activation", "gate", "likelihood", "noise_scale"),
    *("drop_rate", "lengthscale", "ensemble", "steps", "batch_size", "learning_rate", "kl_warmup"),
    *("chains", "samples", "tree_depth"),
)
_MIXTURE = "mixture-density"


class Resumed(NamedTuple):
    """The fit that opens a checkpoint. `fresh` is the content that it would begin one with."""

    settings: Settings
    options: Options
    data: Dataset
    problem: Problem
    fresh: Plain
    refuse: Callable[[str], NoReturn]


def _1_to_2(content: Plain, tensors: Tensors, fit: Resumed) -> None:
    content["began_in"] = 1


def _2_to_3(content: Plain, tensors: Tensors, fit: Resumed) -> None:
    # It kept no checks, and never repeated the one at which it stood.
    latest = [(int(name.split("/")[0]), len(t)) for name, t in tensors.items() if "terms" in name]
    checks = {"validation": [], "latest": latest, "stopped_at": None}
    content.update(_digests(fit), checks=checks, in_own_units=False)
    if content["notes"] and (chosen := content["notes"]["settings"])["likelihood"] == _MIXTURE:
        chosen["likelihood"] = {"name": _MIXTURE, "has_tail": False}


def _3_to_4(content: Plain, tensors: Tensors, fit: Resumed) -> None:
    old, digests = dict(content), _digests(fit)
    is_first = old["began_in"] == 1
    # The default guide had no curvature at first, and such a fit ends without it.
    settings = replace(fit.settings, guide=fit.settings.guide or "dropout")
    if is_first and settings.curvature is True:
        settings = replace(settings, curvature=False)
    if old["identity"] == _identity(settings, fit, {"own": name_of(guide_class(settings.guide))}):
        _name_the_class(old["notes"], settings)
    elif old["identity"] != _identity(settings, fit):
        fit.refuse("with other data, settings or seed")
    if old["validation"] != digests["validation"]:
        fit.refuse("with other validation rows")
    if old["frozen"] != digests["frozen"]:
        fit.refuse("whose network had other frozen weights")
    units = (
        _first_units(fit) if is_first else _units(fit, fit.problem.data, fit.options.standardise)
    )
    if fit.settings.net is not None:
        _leave_out_frozen(tensors, fit.settings.net)
    content.clear()
    content.update(
        fit.fresh,
        start=fit.fresh["start"] if old["start"] == digests["start"] else old["start"],
        units=schemas.of_units(units.left_to_network() if old["in_own_units"] else units),
        choice=old["notes"] or None,
        checks=old["checks"],
        drops_every_layer=fit.settings.model is not None,
        layers_by_type=True,
        per_example=True,
    )


def _leave_out_frozen(tensors: Tensors, net: nn.Module) -> None:
    """The network's frozen parameters came after each trainer's first three tensors."""
    frozen, shared = [n for n, p in net.named_parameters() if not p.requires_grad], shareable(net)
    gone = [3 + place for place, name in enumerate(frozen) if name in shared]
    names = [re.fullmatch(r"(\d+)/(\d+)", name) for name in tensors]
    states = {(name[1], int(name[2])): tensors.pop(name[0]) for name in names if name}
    for (seed, place), tensor in states.items():
        if place not in gone:
            tensors[f"{seed}/{place - bisect(gone, place)}"] = tensor


def _name_the_class(notes: Plain, settings: Settings) -> None:
    """A built-in guide's class counted as the user's code, and had its own default rate."""
    if notes and isinstance(settings.guide, str):
        rate = 0.05 if settings.traits.has_drop_rate else None
        notes["settings"].update(guide=settings.guide, drop_rate=rate)


def _identity(settings: Settings, fit: Resumed, guide: Plain | None = None) -> str:
    options, data = fit.options, fit.data
    chosen = {k: v for k, v in sorted(schemas.of_settings(settings).items()) if v is not None}
    named = dict.fromkeys(_FIRST_SETTINGS) | chosen | ({"guide": guide} if guide else {})
    asked = named, options.standardise, options.precision, int(options.seed)
    rows = _rows(data) + ([] if data.weights is None else [data.weights])
    rows += [] if data.validation is None else [torch.tensor(len(data.validation))]
    return digest(repr((asked, settings.net)), rows)


def _digests(fit: Resumed) -> Plain:
    """Those that format 3 added."""
    own = fit.settings.model if fit.settings.net is None else fit.settings.net
    tensors = own.state_dict(keep_vars=True) if isinstance(own, nn.Module) else {}
    tensors = {name: t for name, t in tensors.items() if isinstance(t, Tensor) and not t.is_sparse}
    frozen = [n for n, t in tensors.items() if isinstance(t, nn.Parameter) and not t.requires_grad]
    return {
        "validation": digest("", [] if fit.data.validation is None else _rows(fit.data.validation)),
        "frozen": {name: digest("", [tensors[name]]) for name in frozen},
        "start": digest("", [tensor for name, tensor in tensors.items() if name not in frozen]),
    }


def _rows(data: Dataset) -> list[Tensor]:
    """A loader was known by its targets alone."""
    if not isinstance(data, StreamedDataset):
        order = [torch.tensor(v) for v in vars(data.dependence).values() if v is not None]
        return [*parts(data.x), data.y, *order]
    if data.targets.layout is None:
        return [data.y.sort(0).values]
    mean = [data.y_moments.mean.item()] if data.y_moments else []
    return [torch.tensor([len(data), *mean], dtype=torch.float32)]


def _units(fit: Resumed, data: Dataset, standardise: bool | None) -> Units:
    if fit.settings.model is not None:
        return fit.problem.units
    with collected_notices():  # The fit has given them.
        return units_for(data, fit.settings.net, fit.settings.likelihood, standardise)


def _first_units(fit: Resumed) -> Units:
    """It knew no outliers, and standardised the inputs of a network that looked untrained."""
    net, standardise, data = fit.settings.net, fit.options.standardise, replace(fit.problem.data)
    vars(data).update(input_outliers=[], target_outliers=[])
    if standardise is None and net is not None and not _looks_trained(net):
        standardise = True
    return _units(fit, data, standardise)._replace(follows_likelihood=False)


def _looks_trained(net: nn.Module) -> bool:
    return (
        not all(parameter.requires_grad for parameter in net.parameters())
        or any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in net.modules())
        or any(isinstance(m, _NormBase) and bool(m.num_batches_tracked) for m in net.modules())
    )


STEPS: dict[int, Callable[..., None]] = {1: _1_to_2, 2: _2_to_3, 3: _3_to_4}
