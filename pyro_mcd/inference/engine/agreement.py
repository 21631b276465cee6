"""Whether two results differ by no more than rounding explains."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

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

    Rounding can matter much, as at the kink of a ReLU, under a narrow likelihood, or where a
    gradient is the small sum of large terms. How much is measured, by nudging `at` both ways.
    """
    expected = eager(at)
    excess = _differences(found, expected, RELATIVE, OF_THE_LARGEST)
    if not excess.any():
        return True
    pattern = nudge * torch.arange(at.numel(), device=at.device).cos().to(at).view(at.shape)
    nudged = (eager(at * (1 + sign * pattern)) for sign in (1, -1))
    changes = (_differences(each, expected, RELATIVE, 0.0) for each in nudged)
    return bool((excess <= NUDGES_ALLOWED * torch.maximum(*changes)).all())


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
