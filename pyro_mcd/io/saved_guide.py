"""A guide, from what its `saved_form` gave."""

from collections.abc import Callable
from typing import Any

import pyro
from torch import Tensor

from pyro_mcd._utils.notices import collected_notices
from pyro_mcd._utils.plain import Plain, Tensors, within
from pyro_mcd.guides.external import ExternalGuide
from pyro_mcd.guides.factor import Factor
from pyro_mcd.guides.fitted import FittedGuide
from pyro_mcd.guides.named import GUIDES
from pyro_mcd.guides.samples import SampleGuide
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import Batch
from pyro_mcd.settings.settings import Settings

Example = Callable[[], tuple[Batch, Tensor]]


def to_guide(
    content: Plain, tensors: Tensors, model: Model, own: Settings, example: Example
) -> FittedGuide:
    """`example` makes the arguments on which a guide from elsewhere sets itself up."""
    if content["kind"] == "samples":
        shapes = {name: tuple(shape) for name, shape in content["shapes"].items()}
        return SampleGuide(tensors["values"].to(model.device), shapes)
    if content["kind"] == "own":
        return _external_guide(tensors, model, own, example)
    with collected_notices():  # They would be of factors that are about to be replaced.
        guide = guide_class(content)(model)
    for key, site in zip(list(guide.factors), model.latent_sites(), strict=True):
        factor = guide.factors[key] = Factor.of_config(site, content["factors"][site.name])
        factor.load_state_dict(within(tensors, f"{site.name}/"))
    return guide


def guide_class(content: Plain) -> Any:
    """A subclass of the user's has no name, and any of ours can hold its factors."""
    if content["kind"] == "samples":
        return SampleGuide
    return GUIDES[content["name"] or "dropout"].guide_class


def _external_guide(
    tensors: Tensors, model: Model, own: Settings, example: Example
) -> ExternalGuide:
    assert callable(own.guide)
    guide = ExternalGuide(own.guide(model))
    with pyro.validation_enabled(False):
        guide.prepare(*example())
    present = guide.saved_form()[1]
    if {n: t.shape for n, t in present.items()} != {n: t.shape for n, t in tensors.items()}:
        raise ValueError(f"guide is not the saved one, whose parameters are {list(tensors)[:4]}...")
    for name, tensor in present.items():
        tensor.data.copy_(tensors[name])
    return guide
