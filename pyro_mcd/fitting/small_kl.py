"""The KL of a small network on a CPU, where the count of torch's calls is all that takes time.

It is `row_mixture_kl` summed, for mean-field and for dropout under a fixed Gaussian prior.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_mcd.family.entropy import bernoulli_entropy, twice_scale_kl
from pyro_mcd.guides.row_family import RowFamily

# Beyond this, copying the weights into one vector costs more than the calls that it saves.
MOST_WEIGHTS = 2**14


class SmallKL:
    def __init__(self, families: Sequence[Any]) -> None:
        self._families = families
        self._sizes = tuple(family.loc.numel() for family in families)
        self._rows = tuple(family.loc.numel() / family().row_length for family in families)

    @staticmethod
    def suits(families: Sequence[Any]) -> bool:
        if any(type(f) is not RowFamily or f.is_point or f.kl != "analytic" for f in families):
            return False
        is_mean_field = all(f.learn_scale and not f.drops for f in families)
        is_dropout = not any(f.learn_scale or f.learn_rate for f in families)
        return (is_mean_field or is_dropout) and sum(
            f.loc.numel() for f in families
        ) <= MOST_WEIGHTS

    def __call__(self, prior_scales: Tensor) -> Tensor:
        families, s = self._families, tuple(prior_scales.tolist())
        m = torch.cat([family.loc.flatten() for family in families])
        if families[0].learn_scale:
            precisions, offsets, halves = _gaussian_constants(self._sizes, s, m.dtype)
            t = offsets.add(torch.cat([f.log_scale.flatten() for f in families]), alpha=2)
            return torch.addcmul(t.expm1() - t, m * precisions, m).dot(halves)
        fixed = tuple((f.scale.item(), f.drop_rate.item() if f.drops else 0.0) for f in families)
        factors, constant = _dropout_constants(self._sizes, self._rows, s, fixed, m.dtype)
        return (m * m).dot(factors) + constant


@functools.lru_cache(16)
@torch.inference_mode(False)
def _gaussian_constants(sizes: Any, scales: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
    s = torch.tensor(scales, dtype=dtype).repeat_interleave(torch.tensor(sizes))
    return s**-2, -2 * s.log(), torch.full_like(s, 0.5)


@functools.lru_cache(16)
@torch.inference_mode(False)
def _dropout_constants(sizes: Any, rows: Any, scales: Any, fixed: Any, dtype: torch.dtype) -> Any:
    sizes, (scale, p) = torch.tensor(sizes), torch.tensor(fixed, dtype=torch.float64).T
    s = p.new_tensor(scales)
    constant = sizes * twice_scale_kl(scale / s) / 2 - p.new_tensor(rows) * bernoulli_entropy(p)
    return ((1 - p) / (2 * s * s)).repeat_interleave(sizes).to(dtype), constant.sum().to(dtype)
