"""Which rows a search holds out: as unlike its training rows as new rows will be."""

import math

import numpy as np
import torch
from torch import Tensor

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.folds import grouped_folds, stratified_folds
from pyro_mcd.data.problem import Problem
from pyro_mcd.models.batch import parts
from pyro_mcd.tuning import numbers
from pyro_mcd.tuning.numbers import MAX_SEARCH_ROWS, MAX_VALIDATION_ROWS

LONE_CELLS = 3

# Training rows, or None for a loader's; and validation rows, or None for the user's own.
Fold = tuple[Tensor | None, Tensor | None]


def validation_folds(problem: Problem, count: int, seed: int) -> list[Fold]:
    """The training and validation rows of up to `count` folds."""
    generator = torch.Generator().manual_seed(seed)
    if problem.has_validation:
        order = torch.randperm(problem.size, generator=generator)[:MAX_SEARCH_ROWS]
        return [(None if problem.epochs else order, None)]
    folds: list[Fold] = []
    times = _if_varied(problem.data.dependence.times, "time")
    for part in _held_out(problem, times, count, seed):
        held_out = torch.from_numpy(part)
        order = torch.randperm(problem.size, generator=generator)
        usable = ~torch.isin(order, held_out)
        if times is not None:
            usable = torch.from_numpy(times < times[part].min())[order]
        if len(held_out) > 2 * MAX_VALIDATION_ROWS:  # A large group.
            held_out = order[torch.isin(order, held_out)][:MAX_VALIDATION_ROWS]
        scored = held_out[~torch.isin(held_out, _lone_rows(problem))]
        folds.append((order[usable][:MAX_SEARCH_ROWS], scored if len(scored) else held_out))
    return folds


def neighbour_folds(problem: Problem, scored: int, seed: int) -> list[Fold]:
    """Folds that each hold out a run of like rows, as a new group or a later time would be.

    There are none if the rows have no neighbours, and the search has `scored` enough of them.
    """
    generator = torch.Generator().manual_seed(seed)
    shuffled = torch.randperm(problem.size, generator=generator)[:MAX_SEARCH_ROWS]
    order, distance = _most_neighbourly(problem, shuffled)
    if distance > numbers.NEIGHBOURLY and scored >= numbers.FEW_SCORED:
        return []
    runs = order.tensor_split(numbers.RUNS)[1:-1]  # The outer ones have rows on one side only.
    inside = (torch.isin(shuffled, run) for run in runs)
    return [(shuffled[~held_out], shuffled[held_out]) for held_out in inside]


def _most_neighbourly(problem: Problem, shuffled: Tensor) -> tuple[Tensor, float]:
    """These rows in their own order or in one input's, whichever puts like rows side by side.

    With it comes the squared distance of consecutive rows, as a share of that of any two. The
    targets count in that distance, and the input that is sorted does not.
    """
    x = parts(problem.x)[0].flatten(1).cpu()
    x = x[:, :: math.ceil(x.shape[1] / numbers.ORDERING_COLUMNS)]
    table = torch.cat([x, problem.y.cpu()], 1).double()
    table = (table - table.nanmean(0)).nan_to_num(0)
    table = table / table.std(0).clamp_min(1e-12)
    spreads, found = 2 * table.var(0), []
    for column in (None, *range(x.shape[1])):
        order = shuffled[(shuffled if column is None else x[shuffled, column]).argsort(stable=True)]
        others = torch.tensor([place != column for place in range(table.shape[1])])
        steps = table[order].diff(dim=0).square().mean(0)
        found.append((order, float((steps[others].sum() / spreads[others].sum()).nan_to_num(1))))
    return min(found, key=lambda each: each[1])


def _lone_rows(problem: Problem) -> Tensor:
    """Those whose outlier has too few like it to be learned. Their score would drown the rest."""
    found = problem.data.input_outliers + problem.data.target_outliers
    rows = [row for each in found if len(each.rows) <= LONE_CELLS for row in each.rows.tolist()]
    return torch.tensor(rows, dtype=torch.long)


def _held_out(problem: Problem, times: Array | None, count: int, seed: int) -> list[Array]:
    pieces = max(5, problem.size // MAX_VALIDATION_ROWS)
    if times is not None:
        # Further folds make the blocks shorter, so that each trains on half the times or more.
        moments = np.unique(times)
        blocks = np.array_split(moments, min(len(moments), pieces + count - 1))
        return [np.flatnonzero(np.isin(times, block)) for block in blocks[:0:-1][:count]]
    if (groups := _if_varied(problem.data.dependence.groups, "group")) is not None:
        return grouped_folds(groups, min(len(np.unique(groups)), pieces))[:count]
    distinct = problem.data.distinct_rows
    folds = stratified_folds(problem.y[distinct], problem.kind, min(len(distinct), pieces), seed)
    return [np.flatnonzero(np.isin(problem.data.first_copies, distinct[f])) for f in folds[:count]]


def _if_varied(labels: Array | None, name: str) -> Array | None:
    if labels is None or labels.min() < labels.max():
        return labels
    notify(f"All the training rows have one {name}, so tuning holds out random rows.")
    return None
