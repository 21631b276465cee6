"""Fitting a curvature's `Link` to the draws of the training rows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Gamma, NegativeBinomial, Poisson

from pyro_mcd.curvature.link import Link
from pyro_mcd.data.dataset import Examples
from pyro_mcd.likelihoods.densities import LeanLogNormal
from pyro_mcd.models.base import Model
from pyro_mcd.predictive.draws import Draws
from pyro_mcd.predictive.member import Member

# The most outputs that are held, over all draws. A dense target gives a sample of its elements.
HELD_OUTPUTS = 2**23
# An offset is held towards zero by this many expected labels, since a class may have no more.
PRIOR_COUNT = 0.5
ITERATIONS, CONVERGED = 100, 1e-3
# A logarithm's limit is this many times the spread of all but the most doubtful training rows.
LIMIT_SPREADS, DOUBTFUL_SHARE, LEAST_LIMIT = 3.0, 0.1, 0.5
# This share of the training rows may have extreme inputs, and so outputs far above any target.
WILD_SHARE = 0.01


@torch.no_grad()
def with_links(
    member: Member, rows: Sequence[Examples], columns: int, scales: Sequence[float], draws: int
) -> Member:
    """With a link for each of these scales of its curvature, if its observation needs one."""
    curvature = member.curvature
    assert curvature is not None
    if (nat := nat_of(member.model, curvature.outputs)) is None:
        return member
    outputs, shifts, weights = _drawn(member, rows, columns, draws)
    if member.model.kind in ("class", "binary"):
        is_binary = member.model.kind == "binary"
        plain = _probs(outputs, is_binary).mean(0)
        wanted = torch.einsum("e,eck->ck", weights, plain)
        links = [Link(_offset(outputs + c * shifts, weights, wanted, is_binary)) for c in scales]
    else:
        links = [_of_logs(outputs, c * shifts, weights, member, nat) for c in scales]
    return replace(
        member, curvature=replace(curvature, links=dict(zip(scales, links, strict=True)))
    )


@torch.no_grad()
def nat_of(model: Model, informed: Tensor) -> Tensor | None:
    """The change of each `informed` output that adds 1 to its logit, or to its log mean.

    It is None for any other observation, and for a user's own that is not linear in that way.
    """
    if not informed.any():
        return None
    ramp = torch.arange(1, len(informed) + 1) / len(informed) * informed
    # Low outputs are clear of the likelihood's ceiling.
    probes = torch.tensor([-2.0, -1.0, 0.0])[:, None, None] * ramp
    observation = model.observation(probes.double().to(model.device))
    if isinstance(observation, Categorical | Bernoulli):
        nats = observation.logits
    elif isinstance(observation, Poisson | NegativeBinomial | Gamma):
        nats = observation.mean.log()
    elif isinstance(observation, LeanLogNormal):
        nats = observation.loc
    else:
        return None
    steps, ramp = nats.cpu().diff(dim=0).flatten(1), ramp[informed].double()
    if steps.shape[1] != len(ramp):
        return None
    if isinstance(observation, Categorical):  # Its logits are known only up to a constant.
        steps, ramp = steps[:, 1:] - steps[:, :1], ramp[1:] - ramp[0]
    slopes = steps / ramp
    nat = torch.ones(len(informed), dtype=torch.float32)
    if isinstance(observation, Categorical | Bernoulli):
        return nat if informed.all() and ((slopes - 1).abs() < 0.01).all() else None
    nat[informed] = 1 / slopes[0].float()
    return nat if slopes.min() > 0 and slopes[0].allclose(slopes[1], rtol=0.01) else None


def _drawn(
    member: Member, rows: Iterable[Examples], columns: int, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs and shifts of shape (draws, elements, width), and each element's weight."""
    draws, found, generator = Draws([member], count, 0), [], torch.Generator().manual_seed(0)
    total = sum(len(batch.y) for batch in rows)
    for x, y, given in rows:
        for block in draws.blocks([x], columns):
            with block.running():
                observed, kept, own = block.masks(y[block.rows].cpu()).is_observed, None, []
                for outputs, shifts, *_ in block.drawn:
                    assert shifts is not None
                    if kept is None:
                        known = observed[tuple(map(slice, outputs.shape[1:-1]))]
                        known = known.reshape(*outputs.shape[1:-1], -1).any(-1)
                        most = HELD_OUTPUTS * len(known) / (total * count * outputs.shape[-1])
                        places = known.flatten().nonzero()[:, 0]
                        order = torch.randperm(len(places), generator=generator)
                        kept = places[order[: math.ceil(most)]]
                    own.append([t.flatten(1, -2)[:, kept].cpu().float() for t in (outputs, shifts)])
            weights = (torch.ones(len(y)) if given is None else given)[block.rows].cpu().float()
            by_element = weights.repeat_interleave(known[0].numel())[kept]
            found.append([*map(torch.cat, zip(*own, strict=True)), by_element[None]])
    outputs, shifts, weights = (torch.cat(each, 1) for each in zip(*found, strict=True))
    return outputs, shifts, weights[0]


def _probs(logits: Tensor, is_binary: bool) -> Tensor:
    """Of shape (..., columns, classes). Each yes-or-no column has two classes."""
    if is_binary:
        return torch.stack([-logits, logits], -1).sigmoid()
    return logits.softmax(-1).unsqueeze(-2)


def _offset(logits: Tensor, weights: Tensor, wanted: Tensor, is_binary: bool) -> Tensor:
    """By iterative scaling, that under which the draws expect each class as often as `wanted`."""
    probs = _probs(logits, is_binary).flatten(0, 1).transpose(0, 1)
    shares = (weights / len(logits)).repeat(len(logits))
    factors = torch.ones_like(wanted)
    for _ in range(ITERATIONS):
        totals = (probs @ factors[..., None])[..., 0]
        expected = factors * (((shares / totals)[:, None] @ probs)[:, 0] + PRIOR_COUNT)
        ratios = (wanted + PRIOR_COUNT) / expected
        factors = factors * ratios
        if ratios.log().abs().max() < CONVERGED:
            break
    logs = factors.log()
    if is_binary:
        return logs[:, 1] - logs[:, 0]
    return logs[0] - logs[0] @ wanted[0] / wanted.sum()


def _of_logs(outputs: Tensor, shifts: Tensor, weights: Tensor, member: Member, nat: Tensor) -> Link:
    def observe(values: Tensor) -> Any:
        return member.model.observation(values.double().to(member.model.device))

    assert member.curvature is not None
    informed = member.curvature.outputs
    spread = shifts.square().mean(0).sqrt().quantile(1 - DOUBTFUL_SHARE, 0)
    highest = outputs.median(0).values.quantile(1 - WILD_SHARE, 0)
    limit = (LIMIT_SPREADS * spread).clamp_min(LEAST_LIMIT)
    link = Link(torch.zeros_like(highest), limit, highest, nat)
    # A logarithm with Gaussian noise has a Gaussian posterior, whose mean needs no correction.
    if not isinstance(observe(outputs[:1]), LeanLogNormal):
        plain, shifted = (
            weights.double() @ observe(each).mean.mean(0).cpu()
            for each in (outputs, link.moved(outputs, shifts))
        )
        link.offset[informed] = (plain / shifted).log().float().nan_to_num(0) * nat[informed]
    return link
