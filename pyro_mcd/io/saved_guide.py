"""A guide as JSON values and named tensors, and back.

A class is looked for among this library's and those that the user passes. Nothing is imported.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.names import class_name
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd._utils.plain import Plain, Tensors, named_tensors, within
from pyro_mcd.family.drawing import draw
from pyro_mcd.family.noise import EvenNoise
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.external import ExternalGuide
from pyro_mcd.guides.family import Family, is_family
from pyro_mcd.guides.fitted import FittedGuide
from pyro_mcd.guides.named import TRAINED, guide_class
from pyro_mcd.guides.row_family import RowFamily
from pyro_mcd.guides.samples import SampleGuide
from pyro_mcd.guides.sites import Site
from pyro_mcd.guides.uses import Rows
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import Batch
from pyro_mcd.settings.settings import Settings

Example = Callable[[], tuple[Batch, Tensor]]

OURS: dict[str, Any] = {
    class_name(each): each
    for each in (*map(guide_class, TRAINED), AutoFamily, RowFamily, SampleGuide)
}
# How many values of a draw are kept, by which `load` knows a family of the user's again.
KEPT_VALUES = 64


def of_guide(guide: FittedGuide) -> tuple[Plain, Tensors]:
    content, tensors = guide.saved_form()
    families = guide.families() if isinstance(guide, AutoFamily) else {}
    for name, family in families.items():
        if class_name(type(family)) not in OURS:
            first, second = (_some(fixed_draw(family, seed)) for seed in (0, 1))
            tensors |= {f"draws/{name}": first} if first.equal(second) else {}
    return content | {"class": class_name(type(guide))}, tensors


def classes_of_the_user(content: Plain) -> list[str]:
    names = [content["class"], *(each["class"] for each in content.get("families", {}).values())]
    return [name for name in dict.fromkeys(names) if name not in OURS]


def to_guide(
    content: Plain, tensors: Tensors, model: Model, own: Settings, example: Example
) -> FittedGuide:
    """`example` makes the arguments on which a guide from elsewhere sets itself up."""
    if content["kind"] == "samples":
        shapes = {name: tuple(shape) for name, shape in content["shapes"].items()}
        return SampleGuide(tensors["values"].to(model.device), shapes)
    if content["kind"] == "own":
        return _external_guide(tensors, model, own, example)
    with collected_notices():  # They would be of families that are about to be replaced.
        guide = _untrained(content, model, own.guide)
    for name, family in guide.families().items():
        _fill(named_tensors(family), within(tensors, f"{name}/"))
        kept = tensors.get(f"draws/{name}")
        if kept is not None and not _some(fixed_draw(family)).allclose(kept.cpu(), 1e-3, 1e-6):
            raise ValueError(
                f"{class_name(type(family))} has the saved parameters of site {name!r}, but "
                "makes another distribution of them; check its forward method"
            )
    return guide


def _untrained(content: Plain, model: Model, code: Any) -> AutoFamily:
    """`code` is what the user passed, or else a name."""
    makes_guide = callable(code) and not is_family(code)
    make = code if makes_guide else OURS.get(content["class"], AutoFamily)
    rebuilt = partial(_family, content["families"])
    guide = AutoFamily(model, partial(rebuilt, code)) if make is AutoFamily else make(model)
    if classes_of_the_user(content) or not isinstance(guide, AutoFamily):
        _check_class(content["class"], guide)
    for made in () if make is AutoFamily else guide.families().values():
        guide.put(made.site, partial(rebuilt, made))
    return guide


def _family(families: Plain, offered: Any, site: Site) -> Family:
    """`offered` is the user's class, or the family that their guide has made for the site."""
    saved = families[site.name]
    _check_class(saved["class"], make := OURS.get(saved["class"], offered))
    if isinstance(make, Family) and saved["arguments"] is None:
        return make
    site = replace(site, rows=Rows.of_plain(saved["rows"]), role=saved["role"])
    return (type(make) if isinstance(make, Family) else make)(site, **saved["arguments"] or {})


def _check_class(saved: str, found: Any) -> None:
    found = getattr(found, "func", found)
    if (name := class_name(found if isinstance(found, type) else type(found))) != saved:
        raise ValueError(f"guide is not the saved one: that has {saved}, and it {name}")


@torch.no_grad()
def fixed_draw(family: Family, seed: int = 0) -> Tensor:
    """It differs with the `seed` only if the family's sampler takes no `Noise`."""
    with seeded(seed, family.site.start.device):
        return draw(family(), EvenNoise())


def _some(values: Tensor) -> Tensor:
    return values.flatten()[:: 1 + values.numel() // KEPT_VALUES].cpu()


def _external_guide(
    tensors: Tensors, model: Model, own: Settings, example: Example
) -> ExternalGuide:
    assert callable(own.guide)
    if is_family(own.guide):
        raise ValueError("guide is not the saved one, which was no Family")
    guide = ExternalGuide(own.guide(model))
    with pyro.validation_enabled(False):
        guide.prepare(*example())
    _fill(guide.saved_form()[1], tensors)
    return guide


def _fill(present: Tensors, saved: Tensors) -> None:
    if {n: t.shape for n, t in present.items()} != {n: t.shape for n, t in saved.items()}:
        raise ValueError(f"guide is not the saved one, whose parameters are {list(saved)[:4]}...")
    for name, tensor in present.items():
        tensor.data.copy_(saved[name])
