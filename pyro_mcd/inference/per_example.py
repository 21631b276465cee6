"""Per-example noise: each row of a minibatch sees its own draw of the weights.

The expected log-likelihood is a sum over examples, so this leaves the ELBO as it is and makes
its gradient less noisy. The network is not changed: it is handed weights that are not yet drawn.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pyro_mcd.family.noise import Noise
from pyro_mcd.family.row_mixture import RowMixture
from pyro_mcd.guides.uses import UseRecorder
from pyro_mcd.models.bnn import BNN


class UndrawnWeight:
    """Stands in for a weight that one `linear` call will read, and draws it there."""

    def __init__(self, q: RowMixture, noise: Noise) -> None:
        self.q, self.noise = q, noise
        self.shape, self.dtype, self.device = q.loc.shape, q.loc.dtype, q.loc.device
        self._used = False

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Tensor:
        if func is not functional.linear:
            raise _changed_use()
        return _linear(*args, **(kwargs or {}))

    def take(self) -> RowMixture:
        if self._used:
            raise _changed_use()
        self._used = True
        return self.q


def _changed_use() -> RuntimeError:
    return RuntimeError(
        "the network uses its weights differently from one batch to the next, "
        "which per-example noise cannot follow"
    )


def _linear(input: Tensor, weight: Any, bias: Any = None) -> Tensor:
    """(x ⊙ z) Mᵀ + m_b + sqrt(x² σ²ᵀ + σ_b²) ⊙ ε, with z and ε drawn anew for each example."""
    if not isinstance(weight, UndrawnWeight):
        return functional.linear(input, weight, bias.take().draw(bias.noise))
    q, noise = weight.take(), weight.noise
    squares = input.square()
    if q.scale.dim() == 0:
        variance = squares.sum(-1, keepdim=True) * q.scale.square()
    else:
        variance = functional.linear(squares, q.scale * q.scale)
    if isinstance(bias, UndrawnWeight):
        bias_q = bias.take()
        variance, bias = variance + bias_q.scale.square(), bias_q.loc
    else:
        # The root has no gradient at zero, and adding a constant would inflate a small σ.
        variance = variance.clamp_min(torch.finfo(variance.dtype).tiny)
    if q.drops:
        input = input * q.keep(noise.uniform(input.shape, q.loc))
    mean = functional.linear(input, q.loc, bias)
    # The ELBO needs only each example's own distribution to be right. Dropout's one narrow σ
    # adds next to no gradient noise, so its examples share an ε and save drawing the rest.
    shape = mean.shape if q.scale.dim() else mean.shape[-1:]
    return torch.addcmul(mean, variance.sqrt(), noise.normal(shape, q.loc))


def per_example_sites(model: BNN, guide: Any, x: Tensor) -> frozenset[str]:
    """The sites that each example uses exactly once, in a linear layer.

    A shape cannot show that an axis is the batch, so the network runs on two batch sizes. Any
    other site shares one draw over the batch, which is always valid.
    """
    sites = {name for name, q in guide.distributions().items() if _has_layer_rows(q)}
    saved = [buffer.clone() for buffer in model.buffers()]
    for rows in (2, 3):
        with torch.no_grad(), UseRecorder() as recorder:
            weights = [start.clone() for start in model.starts()]
            for name, weight in zip(model.row_dims, weights, strict=True):
                recorder.watch(name, weight)
            model.outputs(weights, x[torch.arange(rows, device=x.device) % len(x)])
        for name in model.row_dims:
            uses = recorder.uses[name]
            if [(u.function, u.is_input, u.input_shape[:-1]) for u in uses] != [
                ("linear", False, (rows,))
            ]:
                sites.discard(name)
    for buffer, value in zip(model.buffers(), saved, strict=True):
        buffer.copy_(value)
    return frozenset(sites)


def _has_layer_rows(q: Any) -> bool:
    if not isinstance(q, RowMixture):
        return False
    return not q.drops or (q.loc.dim() == 2 and q.row_dims == (-2,))
