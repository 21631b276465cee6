"""The guides that have a name. It imports no torch, so that the command line's help is quick."""

import pkgutil
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class GuideTraits:
    """What fitting, tuning, comparing and loading need to know of a guide.

    Attributes:
        path: its class, as "module:name" in this package. An exact method has none.
        method: the key in `methods.registry.METHODS` of what fits it.
        rates: whether it has drop rates, and whether a search or the ELBO sets them.
        learns_scales: whether it learns σ, and so regularises itself.
        is_point: whether it is a point estimate, which has no finite KL.
    """

    path: str | None = None
    method: str = "svi"
    rates: Literal["tuned", "learned"] | None = None
    learns_scales: bool = False
    is_point: bool = False

    @property
    def guide_class(self) -> Any:
        return self.path and pkgutil.resolve_name(f"{__package__}.{self.path}")


GUIDES = {
    "dropout": GuideTraits("dropout:AutoDropout", rates="tuned"),
    "mean-field": GuideTraits("mean_field:AutoMeanField", learns_scales=True),
    "concrete-dropout": GuideTraits("concrete:AutoConcreteDropout", rates="learned"),
    "mixture": GuideTraits("mixture:AutoMixture", rates="learned", learns_scales=True),
    "map": GuideTraits("point:AutoPoint", is_point=True),
    "gp": GuideTraits(method="gp"),
    "nuts": GuideTraits(method="nuts"),
    "mclmc": GuideTraits(method="mclmc"),
}
SAMPLERS = "mclmc", "nuts"


# Names for a guide with its curvature added.
SUFFIX, ALIASES = "+curvature", {"laplace": "map+curvature"}


def guide_names() -> list[str]:
    trained = [name for name, traits in GUIDES.items() if traits.method == "svi"]
    return [*GUIDES, *(name + SUFFIX for name in trained), *ALIASES]


def split_name(guide: Any) -> tuple[Any, bool]:
    """The guide itself, and whether its name asks for curvature. None is dropout."""
    if not isinstance(guide, str):
        return "dropout" if guide is None else guide, False
    guide = ALIASES.get(guide, guide)
    return guide.removesuffix(SUFFIX), guide.endswith(SUFFIX)


def is_estimator(guide: Any) -> bool:
    """Whether it is one of scikit-learn's, which a comparison takes in place of a guide."""
    return hasattr(guide, "fit") and hasattr(guide, "get_params")


def traits_of(guide: Any) -> GuideTraits:
    """Of a name, an estimator, or a function that makes a guide, of which nothing is assumed."""
    if is_estimator(guide):
        return GuideTraits(method="estimator")
    guide = split_name(guide)[0]
    return GUIDES.get(guide, GuideTraits()) if isinstance(guide, str) else GuideTraits()


def registered_name(guide: Any) -> str | None:
    return next((name for name, each in GUIDES.items() if type(guide) is each.guide_class), None)
