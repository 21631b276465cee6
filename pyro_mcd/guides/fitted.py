"""What the rest of the library asks of a guide, whatever its kind."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.distributions import Transform

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.plain import Plain, Tensors

Sampler = Callable[[range], list[Tensor]]

MEAN_DRAWS = 500


class FittedGuide(nn.Module):
    # Whether a call is a pure function of tensors and given noise, which `vmap` and tracing need.
    is_pure: ClassVar[bool] = False

    def sampler(self, sites: Sequence[str], count: int, seed: int) -> Sampler:
        """A function from a range of the `count` draws to their values at each of `sites`."""
        raise NotImplementedError

    def one_by_one(
        self, sites: Sequence[str], count: int, seed: int
    ) -> Callable[[int], list[Tensor]]:
        """The same for a single draw, with no leading axis."""
        sampler = self.sampler(sites, count, seed)
        return lambda draw: [values[0] for values in sampler(range(draw, draw + 1))]

    def prepare(self, *example: Any) -> None:
        """Make any parameters that it makes on its first call, given the model's arguments."""

    def likelihood_draws(self, count: int, seed: int) -> Tensors:
        """The likelihood's parameters in those draws, by name, if the guide has drawn them too."""
        return {}

    def mean_weights(self, sites: Sequence[str]) -> list[Tensor]:
        draws = self.sampler(sites, MEAN_DRAWS, spawn_seed(0, 0))(range(MEAN_DRAWS))
        return [values.mean(0) for values in draws]

    def centres(self, transforms: Mapping[str, Transform | None]) -> list[Tensor]:
        """The mean of each of these sites, on the scale before its transform."""
        if not any(transforms.values()):
            return self.mean_weights(list(transforms))
        draws = self.sampler(list(transforms), MEAN_DRAWS, spawn_seed(0, 0))(range(MEAN_DRAWS))
        pairs = zip(transforms.values(), draws, strict=True)
        return [(values if t is None else t.inv(values)).mean(0) for t, values in pairs]

    @property
    def has_spread(self) -> bool:
        """Whether its draws differ by more than rounding."""
        return True

    def drop_rates(self) -> dict[str, float]:
        """The current rate of each site that has one."""
        return {}

    def trained_tensors(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def latent_parameters(self) -> list[tuple[Tensor, Tensor]]:
        """The mean and log σ of each unconstrained latent variable that is no network's."""
        return []

    def report_on_training(self) -> None:
        """Notify the user of anything that training has done and that they should know."""

    def saved_form(self) -> tuple[Plain, Tensors]:
        """Its part of a model file. The content's "kind" says how `io.saved_guide` reads it."""
        raise NotImplementedError
