"""Measuring a comparison's guides against a reference, which must be of the very same model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.evaluation.distance import Differences, FunctionDraws, summarised
from pyro_mcd.guides.named import SAMPLERS, traits_of
from pyro_mcd.likelihoods.base import Kind, as_likelihood
from pyro_mcd.likelihoods.named import LIKELIHOOD_OF_KIND
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.settings.settings import Settings, takes

# The keywords that say what the model is.
MODEL_KEYWORDS = (
    *("net", "model", "layers", "hidden", "activation", "gate", "bins"),
    *("likelihood", "lengthscale", "standardise", "class_axis", "ignore_index"),
)
# Chains mix on a small and smooth network. A kink, as in ReLU, forces tiny steps.
NETWORK = {"hidden": (10,), "activation": "tanh"}
# A sampler gives all its draws, up to this many times as many as a guide gives.
MORE_DRAWS = 4

Rows = dict[str, Mapping[str, Any]]


def with_reference(rows: Rows, reference: Any) -> Rows:
    """The rows of a comparison, with one for the reference unless it is among them."""
    if not isinstance(reference, str):
        raise TypeError("reference must be a name; to measure from draws, see distance")
    own = rows.get(reference, {"guide": reference})
    if own.get("guide") not in SAMPLERS:
        raise ValueError(
            f"reference must be one of {list(SAMPLERS)}, or the name of such a row of guides, "
            f"got {reference!r}"
        )
    for name, row in rows.items():
        if shares_the_model(row.get("guide")) and (keys := [k for k in MODEL_KEYWORDS if k in row]):
            raise ValueError(
                f"a distance means something only within one model, but {name!r} sets its own "
                f"{', '.join(keys)}. Give that as a keyword of compare, or leave reference out."
            )
    return rows | {reference: own}


def shares_the_model(guide: Any) -> bool:
    """The Gaussian process and an estimator are models of their own."""
    return takes(guide, "model")


def settled(given: Settings, kind: Kind) -> Settings:
    """With a fixed network, prior and likelihood in place of any that a search would choose."""
    if given.model is not None or not shares_the_model(given.guide):
        return given
    defaults = {"lengthscale": 1.0, "likelihood": LIKELIHOOD_OF_KIND[kind]}
    settings = given.filled(defaults | (NETWORK if given.is_built_in else {}))
    is_noisy = kind == "real" and as_likelihood(settings.likelihood or "gaussian").learns_noise
    if is_noisy and takes(given.guide, "noise_scale"):  # A search would rescale the likelihood.
        return replace(settings, noise_scale=given.noise_scale or 1.0)
    return settings


@dataclass(frozen=True)
class Distances:
    """Each guide's measures from the `reference`, and the same between its own two halves."""

    reference: str
    table: pd.DataFrame
    own: dict[str, float] | None

    @classmethod
    def of(
        cls,
        reference: str,
        posteriors: Mapping[str, Sequence[Posterior]],
        held_out: Iterable[Any],
        draws: int,
        seed: int,
    ) -> Self:
        """An estimator is left out, since it draws no functions."""
        parts: dict[str, list[Differences]] = {
            name: []
            for name, fits in posteriors.items()
            if name != reference and traits_of(fits[0].settings.guide).method != "estimator"
        }
        halves: list[Differences] = []
        with collected_notices():
            for index, x in enumerate(held_out):
                sampled = posteriors[reference][index]
                kept = (sampled.settings.chains or 0) * (sampled.settings.samples or 0)
                count = max(draws, min(kept, MORE_DRAWS * draws))
                truth = FunctionDraws.of(sampled.predict(x, count, seed))
                halves += filter(None, [truth.own_differences()])
                for name, found in parts.items():
                    own = FunctionDraws.of(posteriors[name][index].predict(x, draws, seed))
                    found.append(own.differences_from(truth))
        rows = {name: summarised(found) for name, found in parts.items()}
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("guide")
        if not halves:
            return cls(reference, table, None)
        error = summarised(halves)
        return cls(reference, table.assign(reference_error=error["wasserstein"]), error)

    def shown(self) -> pd.DataFrame:
        """With a column for each guide, and one for the reference's own error."""
        table = self.table.drop(columns="reference_error", errors="ignore").T
        return (
            table if self.own is None else table.assign(**{"its own halves": pd.Series(self.own)})
        )
