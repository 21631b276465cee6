"""Per-example noise: each example of a minibatch sees its own draw of the weights.

The expected log-likelihood is a sum over examples, so this leaves the ELBO as it is and makes
its gradient less noisy. The network is not changed: it is handed weights that are not yet drawn.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Normal
from torch.nn import functional

from pyro_mcd.family.drawing import unwrap, with_noise
from pyro_mcd.family.noise import Noise
from pyro_mcd.family.row_mixture import RowMixture
from pyro_mcd.guides.uses import CONVOLUTIONS


class LayerUse(NamedTuple):
    """How a network reads a weight.

    Attributes:
        function: the name of the torch function that takes it.
        axis: the axis of that function's input along which the examples lie.
        once: whether an example meets it in one call and, in a linear layer, at one position.
        narrow: whether its σ is fixed and negligible beside the noise of its masks.
        own: its family's `per_example`, if that draws it.
    """

    function: str
    axis: int
    once: bool
    narrow: bool
    own: Callable[[Tensor], Tensor] | None = None


def as_row_mixture(q: Any) -> RowMixture | None:
    """The form in which this module can draw a distribution itself, if it has one."""
    if type(q) is RowMixture:  # The usual case, and much quicker than what follows.
        return q
    if type(inner := unwrap(q)) in (Normal, dist.Normal):
        return RowMixture(
            inner.loc, inner.scale, 0.0, row_dims=(), event_dims=0, validate_args=False
        )
    return inner if isinstance(inner, RowMixture) else None


class UndrawnWeight:
    """Stands in for a weight, and draws it inside the layer that reads it.

    Every shape that is asked of `examples` has the examples along its first axis.
    """

    def __init__(self, q: Any, use: LayerUse, shared: Noise, examples: Noise) -> None:
        self.q: Any = as_row_mixture(q)
        self.use, self.shared, self.examples = use, shared, examples
        self.shape = q.batch_shape + q.event_shape
        if self.q is not None:
            self.dtype, self.device = self.q.loc.dtype, self.q.loc.device
        self._used = False
        self._drawn: dict[str, Tensor] = {}

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Tensor:
        kwargs = kwargs or {}
        if func is functional.linear:
            return _linear(*args, **kwargs)
        if func is functional.embedding:
            return _embedding(*args, **kwargs)
        if func.__name__ in CONVOLUTIONS:
            return _convolution(func, *args, **kwargs)
        raise _changed_use()

    def take(self) -> RowMixture:
        if self._used:
            raise _changed_use()
        self._used = True
        return self.q

    def gaussian(self) -> Tensor:
        """σ ε for the whole batch, the same at every use."""
        if "gaussian" not in self._drawn:
            self._drawn["gaussian"] = self.q.scale * self.shared.normal(self.shape, self.q.loc)
        return self._drawn["gaussian"]

    def by_unit(self, role: str, like: Tensor, channel: int, *, normal: bool = False) -> Tensor:
        """A variate for each example and channel of `like`, the same at every position and use."""
        axis, shape = self.use.axis, [1] * like.dim()
        shape[axis], shape[channel] = like.shape[axis], like.shape[channel]
        if role not in self._drawn:
            draw = self.examples.normal if normal else self.examples.uniform
            self._drawn[role] = draw((shape[axis], shape[channel]), self.q.loc)
        if len(self._drawn[role]) != shape[axis]:
            raise _changed_use()
        return self._drawn[role].reshape(shape)


def _changed_use() -> RuntimeError:
    return RuntimeError(
        "the network uses its weights differently from one batch to the next, "
        "which per-example noise cannot follow"
    )


def _linear(input: Tensor, weight: Any, bias: Any = None) -> Tensor:
    once = isinstance(weight, UndrawnWeight) and weight.use.once
    if once and weight.use.own is None and (not isinstance(bias, UndrawnWeight) or bias.use.once):
        return _linear_once(input, weight, bias)
    return _at_every_position(functional.linear, -1, input, weight, bias)


def _convolution(
    func: Callable[..., Tensor], input: Tensor, weight: Any, bias: Any = None, *args: Any, **kw: Any
) -> Tensor:
    return _at_every_position(lambda x, w, b: func(x, w, b, *args, **kw), 1, input, weight, bias)


def _linear_once(input: Tensor, weight: UndrawnWeight, bias: Any) -> Tensor:
    """(x ⊙ z) Mᵀ + m_b + sqrt(x² σ²ᵀ + σ_b²) ⊙ ε, with z and ε drawn anew for each example."""
    q = weight.take()
    bias_q = bias.take() if isinstance(bias, UndrawnWeight) else None
    variance = _variance(input * input, q.scale * q.scale, bias_q)
    if q.drops:
        input = input * q.keep(weight.examples.uniform(input.shape, q.loc))
    mean = functional.linear(input, q.loc, bias if bias_q is None else bias_q.loc)
    # The ELBO needs only each example's own distribution to be right. Dropout's one narrow σ
    # adds next to no gradient noise, so its examples share an ε and save drawing the rest.
    if q.scale.dim():
        epsilon = weight.examples.normal(mean.shape, q.loc)
    else:
        epsilon = weight.shared.normal(mean.shape[-1:], q.loc)
    return torch.addcmul(mean, variance.sqrt(), epsilon)


def _variance(squares: Tensor, own: Tensor, bias: RowMixture | None) -> Tensor:
    """x² σ²ᵀ + σ_b², which is above zero, where its root would have no gradient."""
    added = None if bias is None else bias.scale * bias.scale
    # One call is quicker than two, but autocast could round σ_b² to zero in it.
    if added is not None and own.dim() and not torch.is_autocast_enabled(own.device.type):
        return functional.linear(squares, own, added)
    variance = functional.linear(squares, own) if own.dim() else squares.sum(-1, keepdim=True) * own
    # Adding a constant would inflate a small σ.
    return (
        variance.clamp_min(torch.finfo(variance.dtype).tiny) if added is None else variance + added
    )


def _at_every_position(
    layer: Callable[..., Tensor], channel: int, input: Tensor, weight: Any, bias: Any
) -> Tensor:
    """For a weight that an example meets many times, and must find the same each time."""
    centre = bias.q.loc if isinstance(bias, UndrawnWeight) else bias
    if isinstance(weight, UndrawnWeight):
        output = _with_own_weights(layer, channel, input, weight, centre)
    else:
        output = layer(input, weight, centre)
    if not isinstance(bias, UndrawnWeight):
        return output
    scale = bias.q.scale.reshape(-1, *[1] * (output.dim() - 1 - channel % output.dim()))
    return torch.addcmul(output, scale, bias.by_unit("bias", output, channel, normal=True))


def _with_own_weights(
    layer: Callable[..., Tensor], channel: int, input: Tensor, weight: UndrawnWeight, bias: Any
) -> Tensor:
    if weight.use.own is not None:
        weight.take()
        output = with_noise(weight.examples, weight.use.own, input)
        return output if bias is None else output + bias
    q = weight.q
    kept = input * q.keep(weight.by_unit("mask", input, channel)) if q.drops else input
    if weight.use.narrow:
        # Kept rows carry the dropped rows' share of σ², which saves a second pass. The weights'
        # means and covariances are still exactly those of q.
        widened = torch.addcmul(q.loc, weight.gaussian(), (1 - q.drop_rate).rsqrt())
        return layer(kept, widened, bias)
    # Flipout: random signs turn one Gaussian draw into a different one for each example.
    flipped = input * _signs(weight.by_unit("input signs", input, channel), input)
    noise = layer(flipped, weight.gaussian(), None)
    signs = _signs(weight.by_unit("output signs", noise, channel), noise)
    return torch.addcmul(layer(kept, q.loc, bias), noise, signs)


def _signs(uniform: Tensor, like: Tensor) -> Tensor:
    return (uniform < 0.5).to(like.dtype) * 2 - 1


def _embedding(input: Tensor, weight: UndrawnWeight, *args: Any, **kwargs: Any) -> Tensor:
    """Draws only the rows that are looked up. A token that an example repeats is drawn once."""
    q, axis = weight.take(), weight.use.axis
    by_example = input.movedim(axis, 0)
    tokens = by_example.reshape(len(by_example), -1).contiguous()
    places = torch.searchsorted(tokens.sort().values, tokens)  # Equal just where tokens are equal.
    centre = functional.embedding(tokens, q.loc, *args, **kwargs)
    if q.drops:
        uniform = weight.examples.uniform(tokens.shape, q.loc)
        centre = centre * q.keep(uniform.gather(1, places)).unsqueeze(-1)
    scale = functional.embedding(tokens, q.scale) if q.scale.dim() else q.scale
    epsilon = weight.examples.normal(centre.shape, q.loc)
    epsilon = epsilon.gather(1, places.unsqueeze(-1).expand(centre.shape))
    return torch.addcmul(centre, scale, epsilon).reshape(*by_example.shape, -1).movedim(0, axis)
