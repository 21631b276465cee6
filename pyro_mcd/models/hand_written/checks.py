"""Trying a hand-written model out, to learn how to call it and whether it can predict new rows."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.notices import notify
from pyro_mcd.guides.sites import Message, is_computed
from pyro_mcd.models.batch import Batch, count_examples, describe, parts, take
from pyro_mcd.models.hand_written.model import CallSignature, HandWritten, Sites
from pyro_mcd.models.hand_written.precision import has_large_counts, loses_differences
from pyro_mcd.models.hand_written.terms import Term, check_support, is_data, is_evidence
from pyro_mcd.models.layers import shake
from pyro_mcd.models.layout import is_observed
from pyro_mcd.models.probe import MisfitError

COMPARED_ROWS = 200
# What Python and torch raise when code meets arguments that it was not written for.
_MISFITS = RuntimeError, TypeError, IndexError, AttributeError, AssertionError, KeyError


def tried_out(
    function: Callable[..., Any],
    x: Batch,
    y: Tensor,
    signature: CallSignature,
    *,
    trained: bool = False,
) -> HandWritten:
    """The model, with its observed site found, in the default precision if that serves."""
    errors = []
    forms = [(False, False)] * (torch.get_default_dtype() != torch.float64) + [(True, False)]
    is_fine = any(map(loses_differences, [*parts(x), y]))
    for float64, promotes in [(True, True)] * (is_fine or signature.promotes) + forms:
        try:
            with explained(f"the model fails on x as {describe(x)}, and y"):
                own = replace(signature, float64=float64, promotes=promotes)
                model = HandWritten(function, own, (x, y), trained=trained)
                sites = model.run(model.typical_values(), x, y)
        except MisfitError as error:
            errors.append(error)
            continue
        if not model.sites:
            raise ValueError("the model has no latent site, so there is no posterior to find")
        name = _observing(sites, y.to(model.dtype))
        model.signature = replace(model.signature, observed=name)
        model.observe(sites[name])
        is_large = model.kind == "count" and has_large_counts(Term.of(sites[name]).distribution, y)
        if is_large and not signature.promotes:
            return tried_out(function, x, y, replace(signature, promotes=True), trained=trained)
        return model
    raise errors[0]


@torch.no_grad()
def checked(model: HandWritten, x: Batch, y: Tensor) -> HandWritten:
    """`model`, whose example is all these rows, once it has shown that it can serve others."""
    values, rows, name = model.typical_values(), count_examples(x), model.signature.observed
    some = torch.linspace(0, rows - 1, min(rows, COMPARED_ROWS)).long()
    picks = torch.tensor([len(some) - 1, 0, len(some) // 2][: max(1, len(some) - 1)])
    few = some[picks]
    with seeded(0, model.device):
        whole = model.run(values, x, y)
        _check_targets(whole[name], y)
        with explained(
            "the model fails on fewer rows, so it cannot predict others; take its sizes from "
            "x, and its data from its arguments"
        ):
            more, fewer = (model.run(values, take(x, each), y[each]) for each in (some, few))
            if extra := sorted(more.keys() ^ fewer.keys() | more.keys() ^ whole.keys()):
                raise ValueError(
                    f"the model has the sites {extra[:3]} only for some rows, so it cannot "
                    "predict others"
                )
            _check_targets(fewer[name], y[few])
            model.example = take(x, few), y[few]
            model.find_row_terms()
        with explained("the model fails without y, so it cannot predict"):
            unseen = model.unobserved(values, take(x, few))
        swapped = model.run(values, take(x, some), y[some].roll(1, 0))
        moved = copy.deepcopy(model)
        shake(list(moved.own.leaves))  # A layer that starts at zero would hide a leak before it.
        runs = [more, fewer, *(moved.run(values, take(x, each), y[each]) for each in (some, few))]
    (term, others), others_among_more = model.row_terms(fewer), model.row_terms(more)[1]
    found = [model.row_terms(run)[0].log_probs() for run in runs]
    if not (_agree(found[1], found[0][picks]) and _agree(found[3], found[2][picks])):
        raise ValueError(
            f"a row's distribution at {name!r} changes with the rows beside it, or from call to "
            "call, so a prediction would too. Work out means and scales of x outside the model, "
            "put dropout and batch normalisation in eval(), and draw only by pyro.sample."
        )
    if not _agree(term.log_probs(), term._replace(distribution=unseen).log_probs()):
        raise ValueError(f"the distribution at {name!r} depends on y, so it cannot predict y")
    if any(other.endswith("_observed") for other in whole):
        _check_nothing_is_imputed(whole)

    prior = [n for n, site in whole.items() if n not in model.row_axes and not is_computed(site)]
    by_row = _agree(others, others_among_more[picks])
    unscored = [n for n in prior if is_evidence(whole[n]) and not _same_term(n, more, swapped)]
    if unscored := unscored + [n for n in model.row_axes if n != name and not by_row]:
        notify(
            f"The terms {unscored} depend on the rows, but not row by row, so scores such as "
            "log_prob do not hold them as training does. Put each in the rows' plate, and hide "
            "the rows that lack it by poutine.mask."
        )
    same_prior = all(_same_term(n, fewer, run) for n in prior for run in (more, whole, swapped))
    takes_batches = same_prior and by_row and not model.corrects_for_batches
    model.signature = replace(model.signature, takes_batches=takes_batches)
    return model


def _observing(sites: Sites, y: Tensor) -> str:
    """The site that observes the most elements of y."""
    names = [name for name, site in sites.items() if is_data(site)]
    counts = {name: _elements_of(y, Term.of(sites[name])) for name in names}
    if len(names) == 1 or any(counts.values()):
        return max(names, key=lambda name: (counts[name], name == "y"))
    raise ValueError(
        f"the model must observe y at one site, as in pyro.sample(..., obs=y), but observes "
        f"{names[:5] or 'nothing'}. Hide the rows that a site lacks by poutine.mask. For any "
        "other model, train by Pyro's SVI and use from_svi."
    )


def _elements_of(y: Tensor, term: Term) -> int:
    """How many elements of y the term observes, or 0 if it observes anything else."""
    if term.value.shape[:1] != y.shape[:1] or term.is_observed.numel() != y.numel():
        return 0
    observed = term.is_observed.reshape(y.shape) & is_observed(y)
    same = _agree(term.value.reshape(y.shape)[observed].double(), y[observed].double())
    return int(observed.sum()) * same


def _check_targets(site: Message, y: Tensor) -> None:
    name, term = site["name"], Term.of(site)
    value, shape = term.value, site["fn"].shape()
    if len(shape) > value.dim() or any(
        n not in (1, m) for n, m in zip(shape[::-1], value.shape[::-1], strict=False)
    ):
        raise ValueError(
            f"the distribution at {name!r} has the shape {tuple(shape)}, and y has "
            f"{tuple(value.shape)}, so they would be broadcast against each other"
        )
    if not _elements_of(y, term) and (value.numel() != y.numel() or term.is_observed.any()):
        raise ValueError(
            f"the site {name!r} must observe y itself, but observes something else. Transform y "
            "before the call, or use a distribution such as LogNormal. To leave rows out, hide "
            "them by poutine.mask."
        )
    if len(term.distribution.event_shape) >= value.dim():
        raise ValueError(
            f"the distribution at {name!r} is joint over the rows; it needs one for each"
        )
    check_support(name, term, y)


def _check_nothing_is_imputed(sites: Sites) -> None:
    for name, site in sites.items():
        if not is_computed(site) and Term.of(site).log_probs().isnan().any():
            raise ValueError(
                f"the site {name!r} depends on values that an obs_mask hides, which are then a "
                "latent variable for each row. Train such a model by Pyro's SVI, and use from_svi."
            )


def _same_term(name: str, first: Sites, second: Sites) -> bool:
    return name in second and _agree(*(Term.of(run[name]).log_probs() for run in (first, second)))


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(
        first, second, rtol=1e-4, atol=1e-4, equal_nan=True
    )


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except _MISFITS as error:
        raise MisfitError(f"{what}: {type(error).__name__}: {error}") from error
    except ValueError as error:
        if "Shape mismatch inside plate" not in str(error):
            raise
        raise MisfitError(f"{what}: {error}") from error
