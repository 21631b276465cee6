"""The KL of all a network's sites at once, in far fewer operations than site by site.

It is `row_mixture_kl` summed, to within a rounding error for each weight.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_mcd.family.entropy import bernoulli_entropy, twice_scale_kl
from pyro_mcd.family.prior import CentredNormal
from pyro_mcd.family.relaxed import RelaxedRowMixture
from pyro_mcd.family.row_mixture import RowMixture

Pairs = Sequence[tuple[Any, CentredNormal]]


def can_be_summed(q: Any, prior: Any) -> bool:
    """Whether it is mean-field or dropout with the analytic KL, under a network's usual prior."""
    if type(q) not in (RowMixture, RelaxedRowMixture) or type(prior) is not CentredNormal:
        return False
    if q.batch_shape or prior.batch_shape or not q.loc.shape == q.event_shape == prior.event_shape:
        return False
    if q.log_scale is not None:
        return not q.drops
    return q.kl == "analytic" and not (q.scale.dim() or q.drop_rate.dim())


def summed_kls(pairs: Pairs) -> list[Tensor]:
    """Terms that add up to the KL of these distributions from their priors."""
    learned = [pair for pair in pairs if pair[0].log_scale is not None]
    fixed = [pair for pair in pairs if pair[0].log_scale is None]
    return [kl(some) for kl, some in [(_mean_field_kl, learned), (_dropout_kl, fixed)] if some]


def _mean_field_kl(pairs: Pairs) -> Tensor:
    """Σ (m² + σ² − s²) / 2s² − (log σ − log s), which takes no logarithm for each weight."""
    s = torch.stack([prior.scale for _, prior in pairs])
    tensors = [tensor for q, _ in pairs for tensor in (q.loc, q.scale, q.log_scale)]
    squares, logs = _CentredSums.apply(s.detach(), *tensors)
    kl = (squares / (2 * s * s) - logs).sum()
    if s.requires_grad:  # This is zero, as is its gradient, but the second derivative needs it.
        kl = kl + (_halved_sizes(pairs, s) * twice_scale_kl(s.detach() / s)).sum()
    return kl - kl.detach().clamp_max(0)  # At the prior itself, rounding may leave it below zero.


def _dropout_kl(pairs: Pairs) -> Tensor:
    qs, s = [q for q, _ in pairs], torch.stack([prior.scale for _, prior in pairs])
    scale, p = torch.stack([q.scale for q in qs]), torch.stack([q.drop_rate for q in qs])
    rows = _counts(tuple(q.loc.numel() / q.row_length for q in qs), s)
    widths = _halved_sizes(pairs, s) * twice_scale_kl(scale / s)
    constant = torch.addcmul(widths, rows, bernoulli_entropy(p), value=-1)
    squares = torch.stack([(q.loc * q.loc).sum() for q in qs])
    return torch.addcmul(constant, squares, (1 - p) / (s * s), value=0.5).sum()


class _CentredSums(torch.autograd.Function):
    """Each site's Σ m² + σ² − s² and Σ log σ − log s, from constant s and then each m, σ and log σ.

    Without s, the two sums would nearly cancel in the KL, and leave it few digits. Torch's own
    gradient would make twice as many passes over the weights.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(s: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        locs, scales, log_scales = tensors[::3], tensors[1::3], tensors[2::3]
        squares = [
            torch.addcmul(torch.addcmul(offset, scale, scale), loc, loc).sum()
            for offset, loc, scale in zip((-s * s).unbind(), locs, scales, strict=True)
        ]
        logs = [(own - log).sum() for own, log in zip(log_scales, s.log().unbind(), strict=True)]
        return torch.stack(squares), torch.stack(logs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[1::3], *inputs[2::3])

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        locs, scales = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        twice, of_logs = (outer[0] + outer[0]).unbind(), outer[1].unbind()
        gradients: list[Tensor | None] = [None]
        for loc, scale, factor, of_log in zip(locs, scales, twice, of_logs, strict=True):
            # All that σ is due goes straight to log σ.
            gradients += [loc * factor, None, torch.addcmul(of_log, scale * factor, scale)]
        return tuple(gradients)


# Torch would work this out in every call, which takes as long as a small network's sums.
vars(_CentredSums.forward)["__signature__"] = inspect.signature(_CentredSums.forward)


def _halved_sizes(pairs: Pairs, like: Tensor) -> Tensor:
    return _counts(tuple(q.loc.numel() / 2 for q, _ in pairs), like)


def _counts(counts: tuple[float, ...], like: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return like.new_tensor(counts)
    return _kept_counts(counts, like.dtype, like.device)


@functools.lru_cache(256)
@torch.inference_mode(False)
def _kept_counts(counts: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Sending them to a GPU in every step would make the host wait for it."""
    return torch.tensor(counts, dtype=dtype, device=device)
