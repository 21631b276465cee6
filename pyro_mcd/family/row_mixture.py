"""The variational family behind dropout."""

import copy
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any, ClassVar, Literal, Self

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions.utils import lazy_property
from torch.special import ndtr

from pyro_mcd._utils.checks import check_choice, check_count, check_positive, check_rate
from pyro_mcd.family.entropy import bernoulli_entropy, overlap_entropy
from pyro_mcd.family.noise import Noise, TorchNoise

KLForm = Literal["analytic", "exact"]

BISECTIONS = 64


class RowMixture(TorchDistribution):
    r"""The distribution behind dropout, in which each row of weights is kept or dropped as a whole.

    A row w of K weights is drawn from two Gaussians, one of which sits at zero:

    .. math::

        q(w) = (1 - p) \, \mathcal{N}(w; m, \sigma^2) + p \, \mathcal{N}(w; 0, \sigma^2)

    As σ goes to 0, this is dropout without its rescaling by 1/(1 − p). At p = 0 it is mean-field.
    It is a Pyro distribution, and torch's `kl_divergence` knows its KL from a Gaussian prior. For
    one row and the prior N(0, I / l²), the analytic form is

    .. math::

        \frac{l^2}{2} \left( (1 - p) \| m \|^2 + \sum_k \sigma_k^2 \right)
        - \frac{K}{2} - \sum_k \log (l \sigma_k) - H(p)

    where H(p) is the entropy of a coin that shows heads with probability p.

    Args:
        loc: m, the mean of a row that is kept. By default its shape is (..., rows, K).
        scale: σ, a standard deviation that broadcasts with `loc`.
        drop_rate: p, the probability of dropping a row, which is at least 0 and below 1. Give one
            value, or one for each row.
        kl: the form of the KL. "analytic" is Gal's lower bound, as above. "exact" adds what the
            overlap of the two Gaussians contributes, by quadrature.
        row_dims: the negative axes along which one row extends. A torch layer stores its weight
            transposed, so its rows have `row_dims=(-2,)`. In a `Family`, give `site.row_dim`.
        groups: how many equal parts the first of those axes is cut into. Each part has rows of its
            own, as in a grouped convolution.
        event_dims: how many trailing axes make up one event.
        validate_args: whether to check arguments and samples, as in torch's distributions.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> from pyro.distributions import Normal
        >>> q = mcd.RowMixture(torch.ones(3, 5), scale=0.001, drop_rate=0.1)  # Three rows of five.
        >>> q.sample().shape, q.mean[0]
        (torch.Size([3, 5]), tensor([0.9000, 0.9000, 0.9000, 0.9000, 0.9000]))
        >>> prior = Normal(0.0, 1.0).expand([3, 5]).to_event(1)
        >>> torch.distributions.kl_divergence(q, prior)
        tensor([33.9637, 33.9637, 33.9637])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "drop_rate": constraints.half_open_interval(0.0, 1.0),
    }
    has_rsample = True
    # A family that learns log σ for each weight puts it here, which spares the KL a logarithm.
    log_scale: Tensor | None = None

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor | float,
        drop_rate: Tensor | float,
        kl: KLForm = "analytic",
        *,
        row_dims: int | tuple[int, ...] | None = (-1,),
        groups: int = 1,
        event_dims: int = 1,
        validate_args: bool | None = None,
    ) -> None:
        check_choice("kl", kl, ("analytic", "exact"))
        loc = loc if isinstance(loc, Tensor) else torch.as_tensor(loc)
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
        row_dims = (row_dims,) if isinstance(row_dims, int) else row_dims or ()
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

    @classmethod
    def unchecked(cls, loc: Tensor, event_dims: int, **attributes: Any) -> Self:
        """One of `loc`'s shape. The constructor's checks would be a tenth of a small step."""
        q, split = object.__new__(cls), loc.dim() - event_dims
        shapes = {"_batch_shape": loc.shape[:split], "_event_shape": loc.shape[split:]}
        q.__dict__.update(attributes, loc=loc, _validate_args=False, **shapes)
        return q

    @lazy_property
    def drop_rate(self) -> Tensor:
        """That of an `unchecked` one that was given none."""
        return self.loc.new_zeros(())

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
        return math.prod([shape[dim] for dim in self.row_dims]) // self.groups

    @property
    def mean(self) -> Tensor:
        """The mean of each weight, (1 − p) m, shaped like one draw."""
        return ((1 - self.row_rate) * self.loc).expand(self.shape())

    @property
    def variance(self) -> Tensor:
        """The variance of each weight, p (1 − p) m² + σ², shaped like one draw."""
        p = self.row_rate
        return (p * (1 - p) * self.loc.square() + self.scale.square()).expand(self.shape())

    def quantile(self, level: float) -> Tensor:
        """Find a quantile of each weight's own distribution, which is a mixture of two Gaussians.

        Args:
            level: the probability that lies below the quantile.

        Returns:
            A tensor shaped like one draw.
        """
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
        r"""Draw weights, through which gradients reach `loc` and `scale`.

        .. math::

            w = z m + \sigma \epsilon

        Here ε is standard normal, and z is one number for the whole row, which is 0 with
        probability p and otherwise 1.

        Args:
            sample_shape: the shape of the leading axes, along which draws are independent.

        Returns:
            A tensor of shape `sample_shape + batch_shape + event_shape`.
        """
        return self.draw(TorchNoise(), sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """Give the exact log density of some weights.

        Args:
            value: the weights, which broadcast with one draw.

        Returns:
            A tensor with one value for each event, which by default is each row.
        """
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

    def entropy(self) -> Tensor:
        """Give the entropy, in the form that `kl` names.

        Returns:
            A tensor with one value for each event. The analytic form is an upper bound.
        """
        gaussians = self.sum_events(self.scale.log() + (1 + math.log(2 * math.pi)) / 2)
        return (gaussians + self.mask_entropy() if self.drops else gaussians).expand(
            self.batch_shape
        )

    def mask_entropy(self) -> Tensor:
        """What the masks add to each event's entropy: H(p) for each row, less any overlap."""
        entropy = bernoulli_entropy(p := self.row_rate)
        if self.kl == "exact":
            entropy = entropy - overlap_entropy(self.separation(), p)
        return self.sum_events(entropy, factor=1 / self.row_length)

    def separation(self) -> Tensor:
        """Measure how many standard deviations lie between each row's two Gaussians, ‖m / σ‖.

        Returns:
            A tensor with a value for each row, shaped to broadcast with the weights. Where it is
            large, the analytic KL is close to the exact one.
        """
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
