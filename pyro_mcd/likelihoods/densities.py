"""The likelihoods' distributions. Their `log_prob`s are cheap, which shows in a small step."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, StudentT, constraints
from torch.distributions.utils import broadcast_all

# exp of this is finite in float32, and its fourth power in float64.
MAX_LOG = 80.0


class LeanNormal(dist.Normal):
    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        z = (value - self.loc) / self.scale
        return -torch.addcmul(self.scale.log() + math.log(2 * math.pi) / 2, z, z, value=0.5)


class LeanStudentT(dist.StudentT):
    """For one `df` above 2, whose log-gamma terms are worked out once and not for each row."""

    def __init__(self, df: Tensor, loc: Tensor, scale: Tensor) -> None:
        self._one_df = df
        self.df, self.loc, self.scale = broadcast_all(df, loc, scale)
        Distribution.__init__(self, self.loc.shape)

    @property
    def _chi2(self) -> Any:
        """Made only for sampling: it copies a number from the host, for which a GPU waits."""
        return dist.Chi2(self.df)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * (self._one_df / (self._one_df - 2))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "LeanStudentT":
        return LeanStudentT(self._one_df, self.loc.expand(batch_shape), self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        df, z = self._one_df, (value - self.loc) / self.scale
        constant = torch.lgamma((df + 1) / 2) - torch.lgamma(df / 2) - (df * math.pi).log() / 2
        return constant - self.scale.log() - (df + 1) / 2 * torch.log1p(z * z / df)


class LeanLogNormal(dist.TorchDistribution):
    """exp of a Gaussian with this `loc` and `scale`. Only positive values have a density."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.positive

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=False)

    def in_logs(self) -> LeanNormal:
        return LeanNormal(self.loc, self.scale, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "LeanLogNormal":
        return LeanLogNormal(self.loc.expand(batch_shape), self.scale)

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale.square() / 2).clamp_max(MAX_LOG).exp()

    @property
    def variance(self) -> Tensor:
        return self.mean.square() * self.scale.square().clamp_max(MAX_LOG).expm1()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.in_logs().sample(sample_shape).clamp_max(MAX_LOG).exp()

    def log_prob(self, value: Tensor) -> Tensor:
        logs = value.masked_fill(value <= 0, 1).log()
        return (self.in_logs().log_prob(logs) - logs).masked_fill(value <= 0, -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return torch.special.ndtr((value.clamp_min(0).log() - self.loc) / self.scale)


class NormalMixture(dist.TorchDistribution):
    """`loc` plus a mixture of Gaussians, whose other arguments have a last axis of components."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(self, loc: Tensor, offsets: Tensor, scale: Tensor, log_weights: Tensor) -> None:
        self.loc, self.offsets, self.scale, self.log_weights = loc, offsets, scale, log_weights
        super().__init__(loc.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "NormalMixture":
        return NormalMixture(
            self.loc.expand(batch_shape), self.offsets, self.scale, self.log_weights
        )

    def average(self, by_component: Tensor) -> Tensor:
        return (self.log_weights.exp() * by_component).sum(-1)

    @property
    def mean(self) -> Tensor:
        return self.loc + self.average(self.offsets)

    @property
    def variance(self) -> Tensor:
        centred = self.offsets - self.average(self.offsets).unsqueeze(-1)
        return self.average(centred.square() + self.scale.square()).expand(self.batch_shape)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = *sample_shape, *self.batch_shape, self.offsets.shape[-1]
        picks = dist.Categorical(logits=self.log_weights.expand(shape)).sample().unsqueeze(-1)
        offset, scale = (
            t.expand(shape).gather(-1, picks)[..., 0] for t in (self.offsets, self.scale)
        )
        return torch.normal(self.loc + offset, scale)

    def _z(self, value: Tensor) -> Tensor:
        return ((value - self.loc).unsqueeze(-1) - self.offsets) / self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        z = self._z(value)
        terms = torch.addcmul(self.log_weights - self.scale.log(), z, z, value=-0.5)
        return terms.logsumexp(-1) - math.log(2 * math.pi) / 2

    def cdf(self, value: Tensor) -> Tensor:
        return self.average(torch.special.ndtr(self._z(value)))


# The distributions of a real target that have a location and a scale.
REAL_FAMILIES = Normal, StudentT, LeanLogNormal, NormalMixture


def on_additive_scale(observation: Any, y: Tensor) -> tuple[Any, Tensor]:
    """Both in logarithms if the noise is log-normal, and otherwise as they are."""
    if isinstance(observation, LeanLogNormal):
        return observation.in_logs(), y.log()
    return observation, y


class LeanCategorical(dist.Categorical):
    """For prediction. It normalises in one pass, wherever the classes lie in memory."""

    def __init__(self, logits: Tensor) -> None:
        if logits.is_contiguous():
            self.logits = self._param = logits.log_softmax(-1)
        else:
            order = sorted(range(logits.dim()), key=logits.stride, reverse=True)
            normalised = logits.permute(order).log_softmax(order.index(logits.dim() - 1))
            self.logits = self._param = normalised.movedim(list(range(logits.dim())), order)
        self._num_events = logits.shape[-1]
        Distribution.__init__(self, logits.shape[:-1])

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "LeanCategorical":
        return LeanCategorical(self.logits.expand(*batch_shape, -1))


class OneColumn(dist.TorchDistribution):
    """`base` without its last batch axis, which has length one."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, base: Any) -> None:
        self.base = base
        super().__init__(base.batch_shape[:-1], validate_args=False)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("base", self).arg_constraints:
            raise AttributeError(name)
        return getattr(self.base, name).squeeze(-1)

    @property
    def support(self) -> Any:
        return self.base.support

    @property
    def mean(self) -> Tensor:
        return self.base.mean.squeeze(-1)

    @property
    def variance(self) -> Tensor:
        return self.base.variance.squeeze(-1)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "OneColumn":
        return OneColumn(self.base.expand((*batch_shape, 1)))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base.sample(sample_shape).squeeze(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base.log_prob(value.unsqueeze(-1)).squeeze(-1)
