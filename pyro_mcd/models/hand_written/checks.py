"""Trying a hand-written model out, to learn how to call it and whether it can predict new rows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import MaskedDistribution
from torch import Tensor
from torch.distributions import Categorical, constraints

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.family.kl import unwrap
from pyro_mcd.guides.sites import Message
from pyro_mcd.likelihoods.base import Kind
from pyro_mcd.models.batch import Batch, count_examples, describe, take
from pyro_mcd.models.hand_written.model import CallSignature, HandWritten, log_density

COMPARED_ROWS = 200
# What Python and torch raise when code meets arguments that it was not written for.
_MISFITS = RuntimeError, TypeError, IndexError, AttributeError, AssertionError, KeyError


class MisfitError(ValueError):
    """The model raised an error on these arguments."""


def first_run(
    function: Callable[..., Any],
    x: Batch,
    y: Tensor,
    signature: CallSignature,
    *,
    trained: bool = False,
) -> HandWritten:
    """The model, in the default precision if it runs in that, with its observed site found."""
    errors = []
    for float64 in dict.fromkeys([torch.get_default_dtype() == torch.float64, True]):
        try:
            with explained(f"the model fails on x as {describe(x)}, and y"):
                model = HandWritten(
                    function, replace(signature, float64=float64), (x, y), trained=trained
                )
                observed = _observed(model.run(model.typical_values(), x, y))
        except MisfitError as error:
            errors.append(error)
            continue
        if not model.sites:
            raise ValueError("the model has no latent site, so there is no posterior to find")
        model.signature = replace(model.signature, observed=observed)
        return model
    raise errors[0]


def kind_of_target(model: HandWritten) -> tuple[Kind, int]:
    """And the number of classes, if it has any."""
    observation = elementwise(
        model.run(model.typical_values(), *model.example)[model.signature.observed]["fn"]
    )
    if isinstance(observation, Categorical):
        return "class", observation.param_shape[-1]
    if observation.support is constraints.boolean:
        return "binary", 2
    return "count" if observation.support.is_discrete else "real", 0


def elementwise(distribution: Any) -> Any:
    """Without the wrappers that only say which axes make up an event."""
    while isinstance(distribution := unwrap(distribution), MaskedDistribution):
        distribution = distribution.base_dist
    return distribution


@torch.no_grad()
def checked(model: HandWritten, x: Batch, y: Tensor) -> HandWritten:
    """`model`, whose example is all these rows, once it has shown that it can serve others."""
    values, rows = model.typical_values(), count_examples(x)
    some = torch.linspace(0, rows - 1, min(rows, COMPARED_ROWS)).long()
    picks = torch.tensor([len(some) - 1, 0, len(some) // 2][: max(1, len(some) - 1)])
    few = some[picks]
    with seeded(0, model.device):
        whole = model.run(values, x, y)
        _check_targets(model, whole[model.signature.observed], y)
        with explained(
            "the model fails on fewer rows, so it cannot predict others; take its sizes from "
            "x, and its data from its arguments"
        ):
            more, fewer = (model.run(values, take(x, each), y[each]) for each in (some, few))
        with explained("the model fails without y, so it cannot predict"):
            unseen = model.run(values, take(x, few))[model.signature.observed]
    name = model.signature.observed
    if extra := sorted(more.keys() ^ fewer.keys() | more.keys() ^ whole.keys()):
        raise ValueError(
            f"the model has the sites {extra[:3]} only for some rows, so it cannot predict others"
        )
    _check_targets(model, fewer[name], y[few])
    by_row = row_log_densities(fewer[name]["fn"], fewer[name]["value"], len(few))
    if not _agree(
        by_row, row_log_densities(more[name]["fn"], more[name]["value"], len(some))[picks]
    ):
        raise ValueError(
            f"a row's distribution at {name!r} changes with the rows beside it, or from call to "
            "call, so a prediction would too. Work out means and scales of x outside the model, "
            "put dropout and batch normalisation in eval(), and draw only by pyro.sample."
        )
    if not _agree(by_row, row_log_densities(unseen["fn"], fewer[name]["value"], len(few))):
        raise ValueError(f"the distribution at {name!r} depends on y, so it cannot predict y")
    same_rest = all(
        _agree(log_density(s), log_density(fewer[n])) for n, s in more.items() if n != name
    )
    same_weight = _agree(
        *(torch.as_tensor(run[name]["scale"]).double().mean() for run in (more, fewer))
    )
    has_factor = any(isinstance(unwrap(site["fn"]), dist.Unit) for site in more.values())
    model.signature = replace(
        model.signature, takes_batches=same_rest and same_weight and not has_factor
    )
    model.example = take(x, few), y[few]
    return model


def row_log_densities(distribution: Any, value: Tensor, rows: int) -> Tensor:
    return elementwise(distribution).log_prob(value).reshape(rows, -1).sum(1)


def _observed(sites: Mapping[str, Message]) -> str:
    names = [
        name
        for name, site in sites.items()
        if site["is_observed"] and not isinstance(unwrap(site["fn"]), dist.Unit)
    ]
    if len(names) != 1:
        raise ValueError(
            f"the model must observe y at one site, as in pyro.sample(..., obs=y), but observes "
            f"{names[:5] or 'nothing'}. For any other model, train by Pyro's SVI and use from_svi."
        )
    return names[0]


def _check_targets(model: HandWritten, site: Message, y: Tensor) -> None:
    name, value, observation = site["name"], site["value"], elementwise(site["fn"])
    same = value.shape[:1] == y.shape[:1] and value.numel() == y.numel()
    if not (same and _agree(value.reshape(y.shape).double(), y.to(model.dtype).double())):
        raise ValueError(
            f"the site {name!r} must observe y itself, but observes something else. Transform y "
            "before the call, or use a distribution such as LogNormal."
        )
    shape = site["fn"].shape()
    if len(shape) > value.dim() or any(
        n not in (1, m) for n, m in zip(shape[::-1], value.shape[::-1], strict=False)
    ):
        raise ValueError(
            f"the distribution at {name!r} has the shape {tuple(shape)}, and y has "
            f"{tuple(value.shape)}, so they would be broadcast against each other"
        )
    if len(observation.event_shape) >= value.dim():
        raise ValueError(
            f"the distribution at {name!r} is joint over the rows; it needs one for each"
        )
    support = observation.support
    if not (constraints.is_dependent(support) or (inside := support.check(value)).all()):
        row = int((~inside).reshape(len(y), -1).any(1).int().argmax())
        raise ValueError(
            f"y is {y[row].squeeze().tolist()} at row {row}, which the "
            f"{type(observation).__name__} at {name!r} cannot give"
        )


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
