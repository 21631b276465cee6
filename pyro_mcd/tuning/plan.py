"""How much validation a problem gets, and the starting value of every unset setting."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from pyro_mcd.tuning.folds import deal_folds
from pyro_mcd.tuning.problem import Problem
from pyro_mcd.tuning.settings import Settings

MIN_ROWS_TO_TUNE = 20
FOUR_FOLD_ROWS = 600
LARGE_ROWS = 4000
MAX_VALIDATION_ROWS = 3000
MAX_SEARCH_ROWS = 100_000
CHEAP_WEIGHTS = 20_000
ENSEMBLE = 4

LIKELIHOOD_OF_KIND = {
    "real": "gaussian",
    "count": "poisson",
    "class": "categorical",
    "binary": "bernoulli",
}
SMOOTH = {"hidden": (64, 64), "activation": "silu", "gate": 1.0}
CLASSIC = {"hidden": (50,), "activation": "relu", "gate": None}
DEEP = {"hidden": (64, 64, 64), "activation": "relu", "gate": None}


@dataclass(frozen=True, eq=False)
class Plan:
    """A search's budget: the same for every guide that is given by name.

    Attributes:
        folds: the training and validation rows of each fold.
        pack: how many replicas train in one step. A fixed number needs one compiled step.
        short, long: the two amounts of training that are tried.
        thorough: whether replicas are cheap enough to go beyond the first round.
    """

    folds: list[tuple[Tensor, Tensor]]
    pack: int
    short: int
    long: int
    large: bool
    thorough: bool

    @classmethod
    def of(cls, given: Settings, problem: Problem, seed: int) -> Self:
        rows = len(problem.x)
        large = rows >= LARGE_ROWS
        built_in = given.net is None and isinstance(given.guide, str)
        thorough = built_in and _weights(given, problem) <= CHEAP_WEIGHTS
        count = 1 if large or not thorough else 4 if rows <= FOUR_FOLD_ROWS else 2
        parts = deal_folds(problem.y, problem.kind, max(5, rows // MAX_VALIDATION_ROWS), seed)
        generator = torch.Generator().manual_seed(seed)
        folds = []
        for part in parts[:count]:
            held_out = torch.from_numpy(part)
            order = torch.randperm(rows, generator=generator)
            folds.append((order[~torch.isin(order, held_out)][:MAX_SEARCH_ROWS], held_out))
        short, long = (2000, 10_000) if large else (1000, 4000)
        if not thorough:
            long = 3 * short
        if given.steps is not None:
            short, long = min(short, given.steps), min(long, given.steps)
        return cls(folds, 4 if large else 8, short, long, large, thorough)

    @property
    def other_architecture(self) -> dict[str, Any]:
        return DEEP if self.large else CLASSIC


def with_defaults(given: Settings, problem: Problem) -> Settings:
    """Where a search starts, and what is used if there is none."""
    defaults: dict[str, Any] = {
        "likelihood": LIKELIHOOD_OF_KIND[problem.kind],
        "lengthscale": "learned" if given.learns_scales else 1.0,
        "ensemble": 1,
        "steps": 3000,
        "batch_size": 128 if len(problem.x) >= LARGE_ROWS else 64,
        "learning_rate": default_learning_rate(given, problem),
        "kl_warmup": 0.5,
    }
    if given.net is None:
        defaults |= SMOOTH if given.hidden is None else {"activation": "relu"}
    if given.has_rates:
        defaults["drop_rate"] = 0.05
    return replace(given, **{k: v for k, v in defaults.items() if getattr(given, k) is None})


def default_learning_rate(given: Settings, problem: Problem) -> float:
    """Adam moves every weight by about its rate, so the output moves with depth and width."""
    if given.net is None:
        fan_ins = _widths(given, problem)
    else:
        matrices = (p for p in given.net.parameters() if not is_lazy(p) and p.dim() > 1)
        fan_ins = [matrix[0].numel() for matrix in matrices] or [1]
    return max(1e-3, 0.04 / max(1, len(fan_ins) - 1) * min(1, 64 / max(fan_ins)))


def _widths(given: Settings, problem: Problem) -> list[int]:
    return [problem.x.shape[-1], *((64, 64) if given.hidden is None else given.hidden)]


def _weights(given: Settings, problem: Problem) -> int:
    widths = [*_widths(given, problem), problem.columns]
    return sum(inputs * outputs for inputs, outputs in pairwise(widths))
