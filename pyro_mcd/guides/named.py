"""The guides that have a name. It imports no torch, so that the command line's help is quick."""

import pkgutil
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class GuideTraits:
    """What fitting, tuning and comparing need to know of a guide.

    `method` is the key in `methods.registry.METHODS` of what fits it. The others are the attributes
    of its class that `Family` describes. Of a function that makes a guide, nothing is assumed.
    """

    method: str = "svi"
    has_drop_rate: bool = False
    learns_drop_rate: bool = False
    learns_scales: bool = False
    is_point: bool = False


# Each class, as "module:name" in this package.
TRAINED = {
    "dropout": "dropout:AutoDropout",
    "mean-field": "mean_field:AutoMeanField",
    "concrete-dropout": "concrete:AutoConcreteDropout",
    "mixture": "mixture:AutoMixture",
    "map": "point:AutoPoint",
}
# Each of the others is the name of its own method.
GUIDES = *TRAINED, "gp", "nuts", "mclmc"
SAMPLERS = "mclmc", "nuts"


# Names for a guide with its curvature added.
SUFFIX, ALIASES = "+curvature", {"laplace": "map+curvature"}


def guide_names() -> list[str]:
    return [*GUIDES, *(name + SUFFIX for name in TRAINED), *ALIASES]


def guide_class(guide: Any) -> Any:
    """The class that a trained guide's name stands for. Anything else stands for itself."""
    path = TRAINED.get(guide) if isinstance(guide, str) else None
    return pkgutil.resolve_name(f"{__package__}.{path}") if path else guide


def split_name(guide: Any) -> tuple[Any, bool]:
    """The guide itself, by its name if it has one, and whether that asks for curvature."""
    if not isinstance(guide, str):
        names = (name for name in TRAINED if guide is guide_class(name))
        return "dropout" if guide is None else next(names, guide), False
    guide = ALIASES.get(guide, guide)
    return guide.removesuffix(SUFFIX), guide.endswith(SUFFIX)


def is_estimator(guide: Any) -> bool:
    """Whether it is one of scikit-learn's, which a comparison takes in place of a guide."""
    return hasattr(guide, "fit") and hasattr(guide, "get_params")


def traits_of(guide: Any) -> GuideTraits:
    if is_estimator(guide):
        return GuideTraits("estimator")
    guide = guide_class(split_name(guide)[0])
    if isinstance(guide, str):
        return GuideTraits(guide if guide in GUIDES else "svi")
    cls, fixed = getattr(guide, "func", guide), getattr(guide, "keywords", {})
    traits = {each.name: getattr(cls, each.name, False) for each in fields(GuideTraits)[1:]}
    # A `partial` may have settled the rate.
    traits["has_drop_rate"] &= "drop_rate" not in fixed
    return GuideTraits("svi", **traits)
