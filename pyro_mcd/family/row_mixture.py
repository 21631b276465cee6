"""The variational family behind dropout."""

import copy
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any, ClassVar, Literal, Self

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.special import ndtr

from pyro_mcd._utils.checks import check_choice, check_count, check_positive, check_rate
from pyro_mcd.family.noise import Noise, TorchNoise

KLForm = Literal["analytic", "exact"]

BISECTIONS = 64


class RowMixture(TorchDistribution):
    """Rows of weights, each drawn from two Gaussians of which one sits at zero.

        q(w) = (1 − p) N(w; m, diag σ²) + p N(w; 0, diag σ²)

    As σ → 0 this is dropout without its 1/(1 − p) rescaling; at p = 0 it is mean-field.

        q = RowMixture(torch.randn(3, 5), 1e-3, 0.1)         # three rows of five weights
        kl_divergence(q, Normal(0.0, 1.0).expand([3, 5]).to_event(1))   # three values

    Args:
        loc: m, the mean of a row that is kept.
        scale: σ, a standard deviation that broadcasts with `loc`.
        drop_rate: p in [0, 1), the probability of dropping: one value, or one per row.
        kl: "analytic" is Gal's lower bound; "exact" adds the overlap of the two Gaussians.
        row_dims: the negative axes along which one row extends. A torch layer stores its
            weight transposed, so its rows have `row_dims=(-2,)`.
        groups: how many equal parts the first of those axes is cut into, each with rows of its
            own, as in a grouped convolution.
        event_dims: how many trailing axes make up one event.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "drop_rate": constraints.half_open_interval(0.0, 1.0),
    }
    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor | float,
        drop_rate: Tensor | float,
        kl: KLForm = "analytic",
        *,
        row_dims: tuple[int, ...] = (-1,),
        groups: int = 1,
        event_dims: int = 1,
        validate_args: bool | None = None,
    ) -> None:
        check_choice("kl", kl, ("analytic", "exact"))
        loc = torch.as_tensor(loc)
        if not loc.is_floating_point():
            loc = loc.to(torch.get_default_dtype())
        # A plain zero makes this a Gaussian, which then skips all work on masks.
        self.drops = isinstance(drop_rate, Tensor) or check_rate("drop_rate", drop_rate) > 0
        if not isinstance(scale, Tensor):
            scale = loc.new_full((), check_positive("scale", scale))
        if not isinstance(drop_rate, Tensor):
            drop_rate = loc.new_full((), drop_rate)
        # Parameters stay unexpanded, so that one σ per layer costs one logarithm.
        self.loc, self.scale, self.drop_rate = loc, scale, drop_rate
        self.kl, self.row_dims = kl, tuple(sorted(row_dims))
        if loc.dim() < event_dims or not all(-loc.dim() <= dim < 0 for dim in row_dims):
            raise ValueError(
                f"loc of shape {tuple(loc.shape)} has no rows along the axes {row_dims}"
            )
        self.groups = groups
        if groups != 1:
            self._check_groups()
        shape = loc.shape
        if drop_rate.dim() or (scale.dim() and scale.shape != shape):
            shape = self._broadcast_shape()
        split = len(shape) - event_dims
        super().__init__(shape[:split], shape[split:], validate_args=validate_args)

    def _check_groups(self) -> None:
        groups = check_count("groups", self.groups)
        if not self.row_dims or self.loc.shape[self.row_dims[0]] % groups or self.drop_rate.dim():
            raise ValueError(f"{groups} groups need one drop_rate, and a row axis that they divide")

    def _broadcast_shape(self) -> torch.Size:
        if self.drop_rate.numel() > 1 and self.drop_rate.shape == (*self.loc.shape[:-1], 1):
            raise ValueError("drop_rate must be one value or one per row, with no axis for the row")
        try:
            return torch.broadcast_shapes(self.loc.shape, self.scale.shape, self.row_rate.shape)
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"scale {tuple(self.scale.shape)} must broadcast with loc {tuple(self.loc.shape)}, "
                f"and drop_rate {tuple(self.drop_rate.shape)} must be one value or one per row"
            ) from error

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        return constraints.independent(constraints.real, len(self.event_shape))

    @property
    def row_rate(self) -> Tensor:
        """`drop_rate`, shaped to broadcast with the weights."""
        rate = self.drop_rate
        for dim in reversed(self.row_dims):
            if rate.dim() > 0 and rate.dim() >= -dim - 1:
                rate = rate.unsqueeze(dim)
        return rate

    @property
    def row_length(self) -> int:
        """K, the number of weights that are kept or dropped together."""
        shape = self.shape()
        return math.prod(shape[dim] for dim in self.row_dims) // self.groups

    @property
    def mean(self) -> Tensor:
        return ((1 - self.row_rate) * self.loc).expand(self.shape())

    @property
    def variance(self) -> Tensor:
        p = self.row_rate
        return (p * (1 - p) * self.loc.square() + self.scale.square()).expand(self.shape())

    def quantile(self, level: float) -> Tensor:
        """That of each weight's own distribution, a mixture of two Gaussians."""
        loc, scale, p = self.loc.double(), self.scale.double(), self.row_rate.double()
        offset = scale * NormalDist().inv_cdf(level)
        if not self.drops:
            return (loc + offset).to(self.loc).expand(self.shape())
        # It lies between the two Gaussians' own.
        low, high = loc.clamp_max(0) + offset, loc.clamp_min(0) + offset
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            below = (1 - p) * ndtr((middle - loc) / scale) + p * ndtr(middle / scale) < level
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return high.to(self.loc).expand(self.shape())

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        # Pyro's own `expand` would return a wrapper, for which no KL is registered.
        if torch.broadcast_shapes(self.batch_shape, batch_shape) != tuple(batch_shape):
            raise ValueError(f"cannot expand {tuple(self.batch_shape)} to {tuple(batch_shape)}")
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def keep(self, uniform: Tensor) -> Tensor:
        """z, the mask of kept rows, from one uniform variate per row."""
        if self.drop_rate.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "drop_rate requires a gradient, but a hard mask passes none to it, so the rate "
                "would be trained by the KL alone. Detach it, or use AutoConcreteDropout."
            )
        return uniform >= self.row_rate

    def draw(self, noise: Noise, sample_shape: Sequence[int] = ()) -> Tensor:
        """w = z m + σ ε, with z and ε taken from `noise`."""
        shape = (*sample_shape, *self.batch_shape, *self.event_shape)
        centre = self.draw_centre(noise, sample_shape)
        return torch.addcmul(centre, self.scale, noise.normal(shape, self.loc))

    def draw_centre(self, noise: Noise, sample_shape: Sequence[int] = ()) -> Tensor:
        """z m, which broadcasts to the shape of a draw."""
        shape = (*sample_shape, *self.batch_shape, *self.event_shape)
        centre = self.loc
        if self.drops:
            rows = [1 if dim in self.row_dims else n for dim, n in enumerate(shape, -len(shape))]
            if self.groups > 1:
                rows[self.row_dims[0]] = self.groups
            centre = centre * self._over_groups(self.keep(noise.uniform(rows, self.loc)))
        return centre

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.draw(TorchNoise(), sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        value = value.expand(torch.broadcast_shapes(value.shape, self.shape()))
        kept = -((value - self.loc) / self.scale).square() / 2
        normaliser = self.sum_events(self.scale.log() + math.log(2 * math.pi) / 2)
        if not self.drops:
            return self.sum_events(kept) - normaliser
        dropped = -(value / self.scale).square() / 2
        p = self.row_rate
        log_p = torch.where(p > 0, torch.where(p > 0, p, 0.5).log(), -math.inf)
        rows = torch.logaddexp(
            self._sum_rows(kept) + torch.log1p(-p), self._sum_rows(dropped) + log_p
        )
        # Where a row spans a batch axis, each of its parts gets an equal share.
        shares = self.sum_events(rows, factor=1 / self.row_length) - normaliser
        return shares.expand(value.shape[: value.dim() - len(self.event_shape)])

    def separation(self) -> Tensor:
        """‖m / σ‖ for each row: how many standard deviations part its two Gaussians."""
        ratio = (self.loc / self.scale).expand(self.shape())
        if not self.row_dims:
            return ratio.abs()
        return self._reduce_rows(torch.linalg.vector_norm, ratio)

    def sum_events(self, term: Tensor, *, factor: float = 1.0) -> Tensor:
        """Sum over each event a term that broadcasts with the weights, without expanding it.

        With a `factor` of 1 / K, the term counts once for each row and not for each weight.
        """
        events = self._event_shape
        repeats = events.numel() * factor
        total = term
        if events and term.dim():
            whole = term.dim() <= len(events)
            total = term.sum() if whole else term.sum(tuple(range(-len(events), 0)))
            repeats /= term.shape[-len(events) :].numel()
        return total if repeats == 1 else total * repeats

    def _sum_rows(self, term: Tensor) -> Tensor:
        return self._reduce_rows(torch.sum, term) if self.row_dims else term

    def _reduce_rows(self, reduce: Callable[..., Tensor], term: Tensor) -> Tensor:
        """One value for each row, shaped to broadcast with the weights."""
        if self.groups == 1:
            return reduce(term, dim=self.row_dims, keepdim=True)
        axis = self.row_dims[0]
        parts = term.unflatten(axis, (self.groups, -1))
        return self._over_groups(reduce(parts, dim=self.row_dims, keepdim=True).squeeze(axis))

    def _over_groups(self, by_group: Tensor) -> Tensor:
        if self.groups == 1:
            return by_group
        axis = self.row_dims[0]
        return by_group.repeat_interleave(self.loc.shape[axis] // self.groups, axis)
