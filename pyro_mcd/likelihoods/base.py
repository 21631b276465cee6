"""What every likelihood answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, ClassVar, Literal

from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from pyro_mcd._utils.checks import check_choice, check_known
from pyro_mcd._utils.plain import Plain
from pyro_mcd.family.drawing import innermost
from pyro_mcd.likelihoods.named import LIKELIHOODS, likelihood_class

Kind = Literal["real", "count", "class", "binary"]


class Likelihood(nn.Module):
    """The base class of likelihoods, which say how an observation depends on a network's outputs.

    To write your own, subclass it and define `forward`. That maps outputs of shape
    (..., rows, width) to a Pyro distribution of batch shape (..., rows, columns). Any
    `nn.Parameter` of yours is trained. Intervals for real targets need the distribution's `cdf`.

    Set the class attribute `kind` to "count", "class" or "binary" if the targets are not real.
    Define `width(columns)` if each column needs more than one output, and `check_targets(y)` to
    refuse targets that have no density. The targets reach your likelihood in their own units.

    Define `priors()` to return a distribution for each of your parameters, by name. The samplers
    need those, and a guide then takes each parameter's mode under its prior. A parameter is
    unconstrained, so hold a scale as its logarithm.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pyro.distributions as dist
        >>> import torch
        >>> class Waiting(mcd.Likelihood):
        ...     def forward(self, output):
        ...         return dist.Exponential((-output).exp())
        >>> Waiting()(torch.zeros(1, 1)).mean
        tensor([[1.]])
    """

    kind: ClassVar[Kind] = "real"
    # Whether `fit` standardises the targets for it.
    standardises_targets: ClassVar[bool] = False
    # Whether a few outlying targets leave its fit as it would be without them.
    tolerates_outliers: ClassVar[bool] = False
    # False if the expected observation takes more than a change of the first outputs' units.
    location_is_mean: ClassVar[bool] = True
    # Parameters that are logarithms, to which the samplers give a weak prior unless `priors` does.
    logarithms: ClassVar[tuple[str, ...]] = ()
    _warmup_in_training: Tensor | None = None
    # Where the warm-up stood, if training was stopped before its end.
    warmup_reached: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("warmup_reached", None)

    @property
    def noise_warmup(self) -> Tensor | float:
        """Rises from 0 to 1 as `fit` trains, for parts that should wait for the mean."""
        shares = self._warmup_in_training, self.warmup_reached
        return next((share for share in shares if share is not None), 1.0)

    @contextmanager
    def warming_up(self, share: Tensor) -> Iterator[None]:
        self._warmup_in_training = share
        try:
            yield
        finally:
            self._warmup_in_training = None

    @property
    def learns_noise(self) -> bool:
        return False

    def priors(self) -> dict[str, Any]:
        return {}

    def log_priors(self) -> list[Tensor]:
        return [
            prior.log_prob(attrgetter(name)(self)).sum() for name, prior in self.priors().items()
        ]

    def check_priors(self) -> None:
        check_known(
            "the likelihood's priors", priors := self.priors(), dict(self.named_parameters())
        )
        for name, prior in priors.items():
            shape = attrgetter(name)(self).shape
            if not isinstance(prior, Distribution):
                raise TypeError(f"the prior of the likelihood's {name!r} must be a distribution")
            if innermost(prior.support) is not constraints.real:
                raise ValueError(
                    f"the prior of the likelihood's {name!r} must cover all real numbers, as a "
                    "parameter does: hold a scale as its logarithm"
                )
            if (prior.batch_shape + prior.event_shape).numel() not in (1, shape.numel()):
                raise ValueError(
                    f"the prior of the likelihood's {name!r} must have the shape {tuple(shape)}"
                )

    def width(self, columns: int) -> int:
        """How many network outputs it takes to describe this many target columns or classes."""
        return columns

    def check_targets(self, y: Tensor) -> None:
        """Refuse the user's targets if it can give them no density."""

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        """Prepare to train on `y`, which is the user's targets divided by `unit`."""

    def forward(self, output: Tensor) -> Any:
        raise NotImplementedError

    def limit_to(self, y: Tensor) -> None:
        """Training is over. From now on, predict only what its targets `y` give grounds for."""

    def restore_units(self, centre: Tensor, unit: Tensor) -> None:
        """Answer in the user's units from now on, having trained on standardised targets."""

    def release_units(self) -> tuple[Tensor, Tensor] | None:
        """Undo `restore_units`, and return its arguments."""
        return None

    def output_offset(self) -> Tensor | None:
        """What it adds to the network's outputs before it reads them."""
        return None

    def in_users_units(self, output: Tensor) -> Tensor:
        """The network's outputs, with those that have the targets' units put into them."""
        return output

    def function_of(self, output: Tensor) -> Tensor:
        """The expected observation or, for labels, the logits."""
        if self.kind in ("class", "binary"):
            return self(output).logits
        return self(output).mean

    def scale_noise(self, factor: float | Tensor) -> None:
        """Multiply the learned noise, if it `learns_noise`, by one factor or one per column."""

    def target_unit(self) -> Tensor | float:
        """What the targets were divided by for training."""
        return 1.0

    def noise_precision(self, columns: int) -> Tensor:
        """τ for each target column, in the targets' units."""
        raise AttributeError(f"tau is for a Gaussian likelihood, not {self}")

    def saved_arguments(self) -> Plain:
        """Those of its constructor, for a model file. Its tensors are saved anyway."""
        return {}


def as_likelihood(likelihood: str | Likelihood) -> Likelihood:
    if isinstance(likelihood, Likelihood):
        return likelihood
    if isinstance(likelihood, type):
        raise TypeError(f"likelihood must be a name or an instance, as in {likelihood.__name__}()")
    check_choice("likelihood", likelihood, LIKELIHOODS)
    return likelihood_class(likelihood)()
