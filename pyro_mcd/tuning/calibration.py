"""Scoring widths of the noise and of the curvature, and setting them on the training rows."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.notices import notify
from pyro_mcd.data.dataset import Examples
from pyro_mcd.data.problem import Problem
from pyro_mcd.models.batch import take
from pyro_mcd.models.log_likelihood import LogLikelihood
from pyro_mcd.predictive.draws import Block, Draws
from pyro_mcd.predictive.member import Member
from pyro_mcd.predictive.member_draws import NonFiniteOutputError
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning import numbers
from pyro_mcd.tuning.links import nat_of, with_links

# A link is fitted and judged on up to this many training rows, and this many activations.
LINK_ROWS, LINK_ACTIVATIONS = 1000, 2**26
# The built-in network's draws are cheap, and the offset of a rare class needs many.
LINK_DRAWS, BUILT_IN_LINK_DRAWS = 32, 128
# A curvature that the user named is reported if it costs the training labels this many nats.
REPORTED_COST = 0.05

# Members that are mixed, and the rows to score them on.
Group = tuple[Sequence[Member], Iterable[Examples]]


@dataclass(frozen=True)
class Score:
    """Mean held-out log density at the best noise scale, and RMSE, in the user's units."""

    log_density: float = -math.inf
    rmse: float = math.nan
    noise_scale: float = 1.0


class Scored(NamedTuple):
    """`densities` has the shape (curvature scales, noise scales, rows)."""

    block: Block
    targets: LogLikelihood
    weights: Tensor
    densities: Tensor


def scored_blocks(
    groups: Iterable[Group],
    columns: int,
    scales: Sequence[float],
    noises: Sequence[float],
    count: int,
    seed: int,
) -> Iterator[Scored]:
    """Each block of rows, at each scale of the curvature and of the noise."""
    for members, batches in groups:
        draws = Draws(members, count, seed)
        for x, y, given in batches:
            weights = torch.ones(len(y)).double() if given is None else given
            for block in draws.blocks([x], columns, together=draws.model.kind == "real"):
                with block.running():
                    targets = block.log_likelihood(y[block.rows].cpu())
                    grid = [
                        torch.stack([mixture.with_noise_scale(n).log_prob(targets) for n in noises])
                        for mixture in map(block.with_curvature_scale, scales)
                    ]
                own = weights[block.rows] * targets.is_scored
                yield Scored(block, targets, own, torch.stack(grid))


def held_out_score(
    problem: Problem,
    groups: Sequence[tuple[Tensor | None, Sequence[Member]]],
    noises: Sequence[float],
    count: int,
    seed: int,
) -> Score:
    """Of each group's mixture on its own rows, at the best of these scales of the noise."""
    densities, weights, squares, elements = [], [], 0.0, 0.0
    scored = [(members, problem.held_out(rows)) for rows, members in groups]
    try:
        for block, targets, weight, grid in scored_blocks(
            scored, problem.columns, [1], noises, count, seed
        ):
            observed = targets.is_observed
            densities.append(grid[0] + problem.log_jacobians(observed))
            weights.append(weight)
            if problem.kind == "real":
                with block.running():
                    errors = (block.mixture.mean() - targets.y) * problem.y_scaling.unit
                observed = observed & ~errors.isnan()
                squares += float(weight @ errors.where(observed, 0).flatten(1).square().sum(1))
                elements += float(weight @ observed.flatten(1).sum(1).double())
    except NonFiniteOutputError:
        return Score()
    shares = torch.cat(weights) / torch.cat(weights).sum()
    density, best = (torch.cat(densities, 1) * shares).sum(1).nan_to_num(-math.inf).max(0)
    rmse = math.sqrt(squares / elements) if elements else math.nan
    return Score(float(density), rmse, noises[int(best)])


def is_laplace(settings: Settings, member: Member) -> bool:
    """Whether the curvature is the Laplace approximation of a model that the user stated."""
    if member.model.is_hand_written:
        return not any(member.guide.drop_rates().values())
    return settings.traits.is_point and settings.curvature_prior != "evidence"


def is_fixed(settings: Settings, member: Member, given: Collection[str]) -> bool:
    """Whether the curvature's scale is 1, because its prior is the user's.

    A length-scale that suits training is often far too wide a prior for a logit or a log rate, so
    for those it takes `curvature_prior` among the `given` settings.
    """
    if member.model.is_hand_written or is_laplace(settings, member):
        return True
    is_meant = member.model.kind == "real" or "curvature_prior" in given
    return is_meant and settings.curvature_prior != "evidence"


def open_scales(settings: Settings, member: Member, given: Collection[str]) -> Sequence[float]:
    """Those from which the curvature's scale is chosen, in order of preference."""
    if settings.curvature_scale or is_fixed(settings, member, given):
        return [settings.curvature_scale or 1.0]
    return numbers.CURVATURE_SCALES if member.model.kind == "real" else numbers.LINKED_SCALES


def with_doubt(members: Sequence[Member], doubt: float) -> list[Member]:
    """Each with its curvature widened by its own quantile of log-uniform(1 / `doubt`, `doubt`)."""
    powers = ((2 * place + 1) / len(members) - 1 for place in range(len(members)))
    return [member.widened(doubt**power) for member, power in zip(members, powers, strict=True)]


def needs_link(member: Member) -> bool:
    """Whether its outputs are logits or logarithms."""
    assert member.curvature is not None
    return member.model.kind != "real" or nat_of(member.model, member.curvature.outputs) is not None


def link_rows(member: Member, batches: Iterable[Examples], seed: int) -> list[Examples]:
    """As many of these training rows as a link can afford."""
    with seeded(seed), (jacobian := member.jacobian()).differentiating():
        first = next(batches := iter(batches))
        example = jacobian.prepared(take(first.x, slice(2)))
        activations = sum(member.model.activations(example, member.model.sites))
        wanted = min(LINK_ROWS, math.ceil(LINK_ACTIVATIONS / max(1, activations)))
        return list(first_rows(chain([first], batches), wanted))


def linked(
    members: Sequence[Member],
    rows: Sequence[Examples],
    columns: int,
    settings: Settings,
    scales: Sequence[float],
    most_draws: int = BUILT_IN_LINK_DRAWS,
) -> list[Member]:
    """With a link for each of the `scales`, fitted to these training `rows`, if they need any."""
    if is_laplace(settings, members[0]):
        return list(members)
    draws = most_draws if members[0].model.is_built_in else LINK_DRAWS
    return [with_links(member, rows, columns, scales, draws) for member in members]


def scale_on_training_rows(
    members: Sequence[Member], rows: Sequence[Examples], columns: int, scales: Sequence[float]
) -> float:
    """The first whose offsets are small and, for labels, that costs the training rows little."""
    scales = with_small_offsets(members, scales)
    if len(scales) == 1 or not has_labels(members[0]):
        return scales[0]
    if members[0].model.is_dense:  # Its draws are not kept, so each scale runs the network again.
        rows = list(first_rows(rows, LINK_ROWS // len(scales)))
    unweighted = [each._replace(weights=None) for each in rows]
    scored = list(scored_blocks([(members, unweighted)], columns, scales, [1.0], LINK_DRAWS, 0))
    return scales[choose_widths(scored, numbers.TRAINING_TOLERANCE, 1)[0]]


def report_bent_labels(members: Sequence[Member], rows: Sequence[Examples], columns: int) -> None:
    """Say so if a curvature whose width the user named costs the training labels much."""
    if not has_labels(members[0]):
        return
    scored = list(scored_blocks([(members, rows)], columns, [1.0, 0.0], [1.0], LINK_DRAWS, 0))
    weights = torch.cat([each.weights for each in scored]).double()
    labels = torch.cat([s.targets.is_observed.reshape(len(s.weights), -1).sum(1) for s in scored])
    totals = torch.cat([each.densities[:, 0] for each in scored], 1) @ weights
    curved, plain = (-totals / (labels * weights).sum()).tolist()
    if curved - plain > REPORTED_COST:
        remedy = "Lower curvature_scale" + ", or leave it unset with curvature_prior='evidence'" * (
            not members[0].model.is_hand_written
        )
        notify(
            f"This curvature flattens the class probabilities: the log loss of the training rows "
            f"is {curved:.2g} with it, and {plain:.2g} without. {remedy}."
        )


def has_labels(member: Member) -> bool:
    return member.model.kind in ("class", "binary")


def with_small_offsets(members: Sequence[Member], scales: Sequence[float]) -> Sequence[float]:
    def is_small(scale: float) -> bool:
        links = [m.curvature.links[scale] for m in members if m.curvature and m.curvature.links]
        total = sum(float(link.offset.abs().max()) for link in links)
        return total <= numbers.MOST_OFFSET * len(links)

    return [*filter(is_small, scales)] or scales[-1:]


def first_rows(batches: Iterable[Examples], wanted: int) -> Iterator[Examples]:
    for batch in batches:
        yield batch.take(slice(wanted))
        if (wanted := wanted - len(batch.y)) <= 0:
            return


def choose_widths(
    scored: Sequence[Scored], tolerance: float, standard_errors: float
) -> tuple[int, list[int]]:
    """The place of the first scale that is nearly best, and those of its nearly best noises.

    It may lose `tolerance` nats a row or, since few rows cannot show that it is wrong, this many
    `standard_errors` of that loss.
    """
    weights = torch.cat([each.weights for each in scored])
    by_row = torch.cat([each.densities for each in scored], -1).nan_to_num(-1e30, neginf=-1e30)
    by_row = by_row * (weights / weights.mean())
    means = by_row.mean(-1)
    at_best_noise = by_row[range(len(means)), means.argmax(1)]
    losses = at_best_noise[means.amax(1).argmax()] - at_best_noise
    errors = standard_errors * losses.std(1, correction=0) / math.sqrt(losses.shape[1])
    first = int((losses.mean(1) <= errors.clamp_min(tolerance)).int().argmax())
    is_near = means[first] >= means[first].max() - numbers.NOISE_TOLERANCE
    return first, is_near.nonzero()[:, 0].tolist()
