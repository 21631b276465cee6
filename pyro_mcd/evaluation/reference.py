"""Giving a comparison's rows one model, and each of their targets a reference that samples it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyro_mcd.data.dataset import Dataset
from pyro_mcd.evaluation.results import Results
from pyro_mcd.evaluation.rows import MODEL, TARGET, Row, target_names
from pyro_mcd.evaluation.splits import Split
from pyro_mcd.guides.named import SAMPLERS
from pyro_mcd.likelihoods.base import Kind, as_likelihood
from pyro_mcd.likelihoods.named import LIKELIHOOD_OF_KIND
from pyro_mcd.settings.settings import takes

# Chains mix on a small and smooth network. A kink, as in ReLU, forces tiny steps.
NETWORK = {"hidden": (10,), "activation": "tanh"}
# A search would stop training wherever held-out rows like it best, which is not convergence.
FIRST_STEPS = 4000

Asked = dict[str, Mapping[str, Any]]


def with_sampler(asked: Asked, reference: Any) -> Asked:
    """With a row for the sampler, unless it is among them."""
    if not isinstance(reference, str):
        raise TypeError("reference must be a name or a Comparison; for draws, see distance")
    own = asked.get(reference, {"guide": reference})
    if own.get("guide") not in SAMPLERS:
        raise ValueError(
            f"reference must be one of {list(SAMPLERS)}, or the name of such a row of guides, "
            f"got {reference!r}"
        )
    for name, row in asked.items():
        if takes(row.get("guide"), "model") and (keys := [key for key in MODEL if key in row]):
            raise ValueError(
                f"a distance means something only within one model, but {name!r} sets its own "
                f"{', '.join(keys)}. Give that as a keyword of compare, or leave reference out."
            )
    return asked | {reference: own}


def with_references(rows: dict[str, Row], name: str, is_listed: bool, kind: Kind) -> dict[str, Row]:
    """The row `name` is the pattern of the references. It stays if the user `is_listed` it."""
    rows = {key: _settled(row, kind) for key, row in rows.items()}
    pattern = rows[name] if is_listed else rows.pop(name)
    labels, samplers = target_names(rows), {name: pattern} if is_listed else {}
    samplers |= {key: row for key, row in rows.items() if row.method == pattern.method}
    for key, row in list(rows.items()):
        if row.shares_the_model:
            found = next((n for n, each in samplers.items() if each.target == row.target), None)
            if found is None:
                found = (
                    f"{name}, {labels[key]}" if labels and row.target != pattern.target else name
                )
                found += f", for {key}" * (found in rows)
                settings = replace(
                    pattern.settings, **{k: getattr(row.settings, k) for k in TARGET}
                )
                fitter = replace(pattern.fitter, settings=settings)
                rows[found] = samplers[found] = Row(fitter, reference=found)
            rows[key] = replace(row, reference=found)
    return rows if any(row.reference for row in rows.values()) else rows | {name: pattern}


def _settled(row: Row, kind: Kind) -> Row:
    """With a fixed network, prior and likelihood in place of any that a search would choose."""
    given, defaults = row.settings, dict[str, Any]()
    trains_on = row.method == "svi" and not (given.steps or given.epochs)
    if given.model is None and row.shares_the_model:
        defaults = {"lengthscale": 1.0, "likelihood": LIKELIHOOD_OF_KIND[kind]}
        defaults |= (
            NETWORK | {"steps": FIRST_STEPS if trains_on else None} if given.is_built_in else {}
        )
        is_noisy = kind == "real" and as_likelihood(given.likelihood or "gaussian").learns_noise
        defaults["noise_scale"] = 1.0 if is_noisy and row.method == "svi" else None
    fitter = replace(row.fitter, settings=given.filled(defaults))
    return replace(row, fitter=fitter, trains_on=trains_on)


def reusing(
    earlier: Results, rows: dict[str, Row], data: Dataset, splits: Sequence[Split]
) -> dict[str, Row]:
    """With each reference's fits taken from an earlier comparison, which must be of the same."""
    if data.digest != earlier.data.digest:
        raise ValueError("the reference was sampled on other rows, so sample it again by its name")
    for name, row in rows.items():
        if row.reference == name:
            olds = [n for n in earlier.posteriors if earlier.rows[n].reference == n]
            old, unlike = min(
                ((n, row.unlike(earlier.rows[n])) for n in olds), key=lambda o: len(o[1])
            )
            if unlike:
                raise ValueError(
                    f"the reference is of another model or sampler, which differs in {unlike}. "
                    "Give both comparisons the same, or sample it again by its name."
                )
            kept = earlier.fits_by_split(old)
            if any(split.key not in kept for split in splits):
                raise ValueError(
                    "the reference was sampled on other splits. Give both comparisons the same "
                    "splits, away and seed, or sample it again by its name."
                )
            rows[name] = replace(row, kept=kept)
    return rows
