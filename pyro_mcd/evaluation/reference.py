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
SAMPLING = "guide", "chains", "samples", "thinning", "tree_depth"

Asked = dict[str, Mapping[str, Any]]


def with_sampler(asked: Asked, reference: Any) -> tuple[Asked, str]:
    """With a row for the sampler, unless it is among them; and that row's name."""
    sampler = reference
    if isinstance(reference, Results) and reference.options["reference"]:
        sampler = reference.rows[str(reference.reference)].method
        reference = reference.options["reference"]
    if not isinstance(reference, str):
        raise TypeError("reference must be a name, or a Comparison that was given one")
    own = asked.get(reference, {"guide": sampler})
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
    return asked | {reference: own}, reference


def with_references(rows: dict[str, Row], name: str, is_listed: bool, kind: Kind) -> dict[str, Row]:
    """The row `name` is the pattern of the references. It stays if the user `is_listed` it."""
    rows = {key: _settled(row, kind) for key, row in rows.items()}
    pattern = rows[name] if is_listed else rows.pop(name)
    has_several, samplers = target_names(rows), {name: pattern} if is_listed else {}
    samplers |= {key: row for key, row in rows.items() if row.method == pattern.method}
    for key, row in [(key, row) for key, row in rows.items() if row.shares_the_model]:
        found = next((n for n, each in samplers.items() if each.target == row.target), None)
        if found is None:
            label = has_several and target_names({key: row, name: pattern}).get(key)
            found = f"{name}, {label}" if label else name
            found += f", for {key}" * (found in rows)
            settings = replace(pattern.settings, **{k: vars(row.settings)[k] for k in TARGET})
            fitter = replace(pattern.fitter, settings=settings)
            rows[found] = samplers[found] = Row(fitter, reference=found)
        rows[key] = replace(row, reference=found)
    return rows if any(row.reference for row in rows.values()) else rows | {name: pattern}


def _settled(row: Row, kind: Kind) -> Row:
    """With a fixed network, prior and likelihood in place of any that a search would choose."""
    given, defaults = row.settings, dict[str, Any]()
    trains_on = row.method == "svi" and not row.has_set_steps
    if given.model is None and row.shares_the_model:
        defaults = {"lengthscale": 1.0, "likelihood": LIKELIHOOD_OF_KIND[kind]}
        if given.is_built_in:
            defaults |= NETWORK | {"steps": FIRST_STEPS if trains_on else None}
        is_noisy = kind == "real" and as_likelihood(given.likelihood or "gaussian").learns_noise
        defaults["noise_scale"] = 1.0 if is_noisy and row.method == "svi" else None
    fitter = replace(row.fitter, settings=given.filled(defaults))
    return replace(row, fitter=fitter, trains_on=trains_on)


def reusing(
    earlier: Results, rows: dict[str, Row], data: Dataset, splits: Sequence[Split]
) -> dict[str, Row]:
    """With each reference's fits taken from an earlier comparison, which must be of the same."""
    advice = "Give both comparisons the same, or sample it again by its name."
    if data.digest != earlier.data.digest:
        raise ValueError(f"the reference was sampled on other rows. {advice}")
    olds = {n: earlier.rows[n] for n in earlier.trials if earlier.rows[n].reference == n}
    for name, row in [(name, row) for name, row in rows.items() if row.reference == name]:
        old = next((n for n in olds if olds[n].target == row.target), next(iter(olds)))
        stated = {key: value for key in SAMPLING if (value := vars(row.settings)[key])}
        used = vars(earlier.posteriors[old][0].settings) | olds[old].model
        if unlike := [key for key, value in (row.model | stated).items() if value != used[key]]:
            raise ValueError(f"the reference was sampled with another {unlike[0]}. {advice}")
        rows[name] = replace(row, kept=(kept := earlier.fits_by_split(old)))
        if any(split.key not in kept for split in splits):
            raise ValueError(f"the reference was sampled on other splits. {advice}")
    return rows
