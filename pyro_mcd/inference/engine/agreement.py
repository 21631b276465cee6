"""Holding a faster form of users' code to that code itself."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.inference.engine.runners import Runner, run_all
from pyro_mcd.inference.engine.trainer import Trainer

# A check takes every row, or else one batch for this many steps of training.
STEPS_PER_TRIAL = FEWEST_TRIALS = 40
# Differences that need no excuse: beside a number itself, and beside its tensor's largest.
RELATIVE, OF_THE_LARGEST = 1e-4, 1e-5
# A nudge is a few roundings. A difference may be some times as large as what a nudge changes.
NUDGE, BF16_NUDGE, NUDGES_ALLOWED = 1e-6, 1e-2, 4


def agree(
    found: Sequence[Tensor],
    eager: Callable[[Tensor], Sequence[Tensor]],
    at: Tensor,
    nudge: float = NUDGE,
) -> bool:
    """Whether rounding explains how `found` differs from `eager(at)`.

    Rounding can matter much, as at the kink of a ReLU or under a narrow likelihood. How much is
    measured, by nudging `at` both ways.
    """
    expected = eager(at)
    excess = _excess(found, expected)
    if not excess.any():
        return True
    pattern = nudge * torch.arange(at.numel(), device=at.device).cos().to(at).view(at.shape)
    nudged = (_excess(eager(at * (1 + sign * pattern)), expected) for sign in (1, -1))
    return bool((excess <= NUDGES_ALLOWED * torch.maximum(*nudged)).all())


def _excess(found: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """For each tensor, its largest difference beyond the tolerance."""
    largest = []
    for a, b in zip(found, expected, strict=True):
        a, b = a.float(), b.float()
        size, apart = b.abs().nan_to_num(0, 0), (a - b).abs().nan_to_num(torch.inf, torch.inf)
        beyond = apart - RELATIVE * size - OF_THE_LARGEST * size.max()
        largest.append(beyond.where(a.isfinite() | b.isfinite(), 0).max().clamp_min(0))
    return torch.stack(largest)


def trains_as_eagerly(trainer: Trainer, runner: Runner) -> bool:
    """Whether `runner` gives the eager terms, gradient and buffers, from the trainer's state.

    The replicas take turns to be compared. A step whose code is all ours needs no such check.
    """
    if runner.mode == "eager" or trainer.step.signature() is not None:
        return True
    state, count = trainer.step.state, len(trainer.replicas)
    saved, device = [tensor.clone() for tensor in state], state[0].device
    # With no history, Adam's first moment is a multiple of the gradient.
    start = [saved[0], *map(torch.zeros_like, saved[1:3]), *saved[3:]]

    def of_replica(index: int, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor[index % count] if count > 1 else tensor for tensor in tensors]

    def outcome(terms: Tensor, own: Sequence[Tensor]) -> list[Tensor]:
        return [tensor for tensor in (*terms, own[1], *own[3:]) if tensor.numel()]

    def eager(index: int, inputs: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
        own = [tensor.clone() for tensor in (flat, *of_replica(index, start[1:]))]
        with seeded(index, device):
            terms = trainer.function(*(part[0, index % part.shape[1]] for part in inputs), *own)
        return outcome(terms, own)

    most = min(trainer.steps, max(FEWEST_TRIALS, trainer.steps // STEPS_PER_TRIAL))
    try:
        for index, (results, inputs) in enumerate(trainer.trials(most)):
            torch._foreach_copy_(state, start)
            try:
                with seeded(index, device):
                    run_all(runner, results, inputs, state)
            except (RuntimeError, IndexError):  # If the code itself fails, it will say so eagerly.
                return False
            found = outcome(results[0, index % count], of_replica(index, state))
            flat, nudge = of_replica(index, start)[0], BF16_NUDGE if trainer.step.bf16 else NUDGE
            if not agree(found, partial(eager, index, inputs), flat, nudge):
                return False
    finally:
        torch._foreach_copy_(state, saved)
    return True
