"""Draws, means and quantiles of any distribution, with randomness from a given `Noise`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Independent
from torch.overrides import TorchFunctionMode

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.family.noise import Noise, TorchNoise

T = TypeVar("T")

# How many draws stand in for a mean or a quantile that has no closed form, and how many at once.
SUMMARY_DRAWS, AT_ONCE = 1000, 20
# Samplers take logarithms of uniform variates and of their complements.
_EDGE = 2.0**-24


def unwrap(distribution: Any) -> Any:
    """The distribution inside any wrappers that change only its shape."""
    while isinstance(distribution, Independent | ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def innermost(support: Any) -> Any:
    """A support without the wrappers that only join values into events."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def draw(q: Any, noise: Noise, shape: Sequence[int] = ()) -> Tensor:
    """A distribution may have a `draw` of its own, which is quicker than following `rsample`."""
    if hasattr(q, "draw"):
        return q.draw(noise, shape)
    return with_noise(noise, q.rsample, torch.Size(shape))


def with_noise(noise: Noise, function: Callable[..., T], *args: Any) -> T:
    """Call code that draws from torch, and give it variates from `noise` instead.

    That makes it a pure function, which replicas can share and a compiler can trace. The rarer
    samplers, such as the gamma's, still use torch's generator.
    """
    if noise == TorchNoise():
        return function(*args)
    with _Redirected(noise) as mode:
        return mode.as_filled(function(*args))


def mean_of(q: Any) -> Tensor:
    with suppress(NotImplementedError):
        return q.mean
    with seeded(0, device_of(q)):
        parts = [q.rsample((AT_ONCE,)).mean(0) for _ in range(SUMMARY_DRAWS // AT_ONCE)]
    return torch.stack(parts).mean(0)


def quantile_of(q: Any, level: float) -> Tensor:
    """Of each element."""
    if hasattr(inner := unwrap(q), "quantile"):
        return inner.quantile(level)
    with suppress(NotImplementedError):
        return inner.icdf(torch.full_like(inner.mean, level))
    with seeded(0, device_of(q)):
        return q.rsample((SUMMARY_DRAWS,)).kthvalue(1 + int(level * SUMMARY_DRAWS), 0).values


def device_of(q: Any) -> torch.device | None:
    return next((t.device for t in vars(unwrap(q)).values() if isinstance(t, Tensor)), None)


class _Redirected(TorchFunctionMode):
    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self._noise = noise
        # Under `vmap` an empty tensor cannot take each replica's variates, so they stand for it.
        self._filled: dict[int, tuple[Tensor, Tensor]] = {}

    def as_filled(self, values: Any) -> Any:
        if type(values) in (tuple, list):
            return type(values)(map(self.as_filled, values))
        if type(values) is dict:
            return {key: self.as_filled(value) for key, value in values.items()}
        return self._filled.get(id(values), (values, values))[1]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = self.as_filled((args, kwargs or {}))
        name = getattr(func, "__name__", "")
        if (value := self._variates(name, *args, **kwargs)) is None:
            return func(*args, **kwargs)
        if name.endswith("_"):
            self._filled[id(args[0])] = args[0], value
        return value

    def _variates(self, name: str, /, *args: Any, **options: Any) -> Tensor | None:
        """What torch's sampler of this name would give, or None if it is not one of these."""
        normal, uniform = self._normal, self._uniform
        if name in ("randn", "rand", "randint") and options.keys() <= {"dtype", "device"}:
            like = torch.empty((), device=options.get("device"))
            if name == "randint":
                low, (high, size) = args[0] if len(args) == 3 else 0, args[-2:]
                return (uniform(like, size) * (high - low)).long().add(low).to(**options)
            fill = normal if name == "randn" else uniform
            return fill(like, torch.empty(*args, device="meta").shape).to(**options)
        match name, args, options:
            case ("randn_like" | "normal_", [like], _) if not options:
                return normal(like)
            case ("rand_like" | "uniform_", [like], _) if not options:
                return uniform(like)
            case ("uniform_", [like, low, high], _) if not options:
                return low + (high - low) * uniform(like)
            case ("exponential_", [like], _) if not options:
                return -uniform(like).log()
            case ("normal", [Tensor() as mean, Tensor() as std], _) if not options:
                return (mean + std * normal(mean + std)).detach()
            case ("bernoulli", [probs], _) if not options:
                return (uniform(probs) < probs).to(probs.dtype)
            case ("multinomial", [probs, count, True], _):
                ends = probs.cumsum(-1)[..., None, :]
                places = uniform(probs, (*probs.shape[:-1], count, 1)) * ends[..., -1:]
                return (places > ends).sum(-1)
        return None

    def _normal(self, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        return self._noise.normal(like.shape if shape is None else shape, like).to(like.dtype)

    def _uniform(self, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        variates = self._noise.uniform(like.shape if shape is None else shape, like)
        return variates.clamp(_EDGE, 1 - _EDGE).to(like.dtype)
