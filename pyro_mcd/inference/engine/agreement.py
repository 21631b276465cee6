"""Whether two results differ by no more than rounding explains."""

from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor

# Differences that need no excuse: beside a number itself, and beside its tensor's largest.
RELATIVE, OF_THE_LARGEST = 1e-4, 1e-5
# A nudge is a few roundings. A difference may be some times as large as what a nudge changes.
NUDGE, BF16_NUDGE, NUDGES_ALLOWED = 1e-6, 1e-2, 4
# One nudge may round just as before, as a confident classifier's log-probabilities often do.
PATTERNS = 8


def agree(
    found: Sequence[Tensor],
    eager: Callable[[Tensor], Sequence[Tensor]],
    at: Tensor,
    nudge: float = NUDGE,
) -> bool:
    """Whether rounding explains how `found` differs from `eager(at)`.

    Rounding can matter much, as at the kink of a ReLU, under a narrow likelihood, or where a
    gradient is the small sum of large terms. How much is measured, by nudging `at`.
    """
    expected = eager(at)
    excess = _differences(found, expected, RELATIVE, OF_THE_LARGEST)
    places, moved = torch.arange(at.numel(), device=at.device), torch.zeros_like(excess)
    for frequency, sign in product(range(1, PATTERNS + 1), (1, -1)):
        if (excess <= NUDGES_ALLOWED * moved).all():
            break
        pattern = sign * nudge * (frequency * places).cos().to(at).view(at.shape)
        moved = moved.maximum(_differences(eager(at * (1 + pattern)), expected, RELATIVE, 0.0))
    return bool((excess <= NUDGES_ALLOWED * moved).all())


def _differences(
    found: Sequence[Tensor], expected: Sequence[Tensor], relative: float, of_the_largest: float
) -> Tensor:
    """For each tensor, its largest difference beyond these tolerances."""
    largest = []
    for a, b in zip(found, expected, strict=True):
        a, b = a.float(), b.float()
        size, apart = b.abs().nan_to_num(0, 0), (a - b).abs().nan_to_num(torch.inf, torch.inf)
        beyond = apart - relative * size - of_the_largest * size.max()
        largest.append(beyond.where(a.isfinite() | b.isfinite(), 0).max().clamp_min(0))
    return torch.stack(largest)
