"""The continuous ranked probability score of a mixture, by sampling."""

import math

import torch
from torch import Tensor

from pyro_mcd.predictive.mixture import Mixture

CRPS_SAMPLES = 1000


def sampled_crps(mixture: Mixture, y: Tensor, draws: int) -> Tensor:
    total, repeats = torch.zeros_like(y), math.ceil(CRPS_SAMPLES / draws)
    for _ in range(repeats):
        first, second = mixture.sample_each_row(), mixture.sample_each_row().sort(0).values
        total += (first - y).abs().mean(0) - _mean_gap(first, second) / 2
    return total / repeats


def _mean_gap(first: Tensor, ordered: Tensor) -> Tensor:
    """The mean of |a − b| over all pairs along axis 0, in O(T log T); `ordered` is sorted."""
    a, b = first.movedim(0, -1).contiguous(), ordered.movedim(0, -1).contiguous()
    count = b.shape[-1]
    below = torch.searchsorted(b, a)
    sums = torch.nn.functional.pad(b.cumsum(-1), (1, 0))
    gaps = a * (2 * below - count) - 2 * sums.gather(-1, below) + sums[..., -1:]
    return gaps.mean(-1) / count
